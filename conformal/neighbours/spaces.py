"""Each distance's `Space` for the kernels, and the vectors that it stores for objects."""

import numpy as np

from conformal.arrays import Floats, Vectors
from conformal.kernels.distances import COSINE, EUCLIDEAN, TANGENT, TANGENT_COUNT, Space
from conformal.kernels.tangents import add_tangents
from conformal.settings import ModelSettings
from conformal.training.metric import to_unit_vectors


def get_space(settings: ModelSettings, feature_count: int) -> Space:
    if settings.distance == "tangent":
        return Space(TANGENT, feature_count, feature_count * (TANGENT_COUNT + 1))
    cosine = settings.distance == "cosine" and not _stores_unit_vectors(settings)
    return Space(COSINE if cosine else EUCLIDEAN, feature_count, feature_count)


def embed_objects(settings: ModelSettings, objects: Vectors) -> Vectors:
    if _stores_unit_vectors(settings):
        return to_unit_vectors(objects)
    if settings.image_shape is None:
        return objects
    planes = np.empty((TANGENT_COUNT + 1, *settings.image_shape))
    embedded = np.empty((len(objects), *planes.shape), np.float32)
    add_tangents(objects.reshape(-1, *settings.image_shape), planes, embedded)
    return embedded.reshape(len(objects), planes.size)


def to_reported_distances(settings: ModelSettings, squared: Floats) -> Floats:
    return squared / 2 if settings.distance == "cosine" else np.sqrt(squared)


def _stores_unit_vectors(settings: ModelSettings) -> bool:
    """Approximate indexes are Euclidean, which between unit vectors is cosine distance."""
    return settings.distance == "cosine" and settings.mode == "inductive"
