"""A learned metric is Euclidean distance after a transform, which is stored as arrays.

With no arrays it is the identity. Only correctly rounded operations are used, in a fixed order.
"""

import numpy as np

from conformal.arrays import Floats, State, Vectors
from conformal.kernels.inductive.rows import interpolate_features, normalise_rows

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def to_float32(values: Floats) -> Vectors:
    vectors: Vectors = values.clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32, order="C")
    return vectors


def to_unit_vectors(objects: Vectors) -> Vectors:
    units = np.empty(objects.shape, np.float32)
    normalise_rows(np.ascontiguousarray(objects), units)
    return units


def has_fitted_values(metric: State) -> bool:
    """Whether the metric holds values of its training examples, or statistics of them."""
    return "knots" in metric or "weights" in metric


def estimate_objects(metric: State, vectors: Vectors) -> Vectors:
    """Invert `apply_metric` as far as possible. It clips values, and may ignore a feature."""
    values = vectors.astype(np.float64)
    if "weights" in metric:
        weights = metric["weights"]
        values = np.divide(values, weights, out=np.zeros_like(values), where=weights != 0)
        return to_float32(values + metric["centre"])
    for column, knots, levels in zip(values.T, metric["knots"], metric["levels"], strict=True):
        # The midpoints of the knots: a knot itself is a training example's exact value.
        knots, levels = (knots[:-1] + knots[1:]) / 2, (levels[:-1] + levels[1:]) / 2
        column[:] = knots[np.searchsorted(levels, column).clip(max=len(knots) - 1)]
    return to_float32(values)


def apply_metric(metric: State, objects: Vectors) -> Vectors:
    if "unit" in metric:
        objects = to_unit_vectors(objects)
    if "knots" in metric:
        objects, raw = np.empty(objects.shape, np.float32), objects
        interpolate_features(raw, metric["knots"], metric["levels"], objects)
    if "weights" in metric:
        objects = to_float32((objects.astype(np.float64) - metric["centre"]) * metric["weights"])
    return objects
