"""Fits FAISS's k-means and indexes, on one thread: its pools spin, which slows shared cores."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from conformal.arrays import Ints, State, Vectors
from conformal.storage.vector_store import read_rows
from conformal.training.factory_strings import get_min_training_size
from conformal.training.metric import to_float32

MAX_CENTROIDS = 4096
SAMPLES_PER_CENTROID = 32
TRAINING_SIZE = 65_536
_MAX_COORDINATE = 1e3  # in units of a typical vector's distance from the centre

_log = logging.getLogger(__name__)


@contextmanager
def limit_faiss_threads() -> Iterator[None]:
    previous = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(previous)


def standardise_vectors(vectors: Vectors, scaling: State) -> Vectors:
    """Centre, scale and clip: offsets and extreme values break float32 products."""
    scaled = vectors.astype(np.float64)
    scaled -= scaling["centre"]
    scaled /= scaling["scale"]
    return to_float32(scaled.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=scaled))


def fit_centroids(addresses: Ints, width: int, seed: int) -> State:
    count = max(1, min(2 * math.isqrt(len(addresses)), MAX_CENTROIDS, len(addresses) // 2))
    sample, scaling = _draw_sample(addresses, width, count * SAMPLES_PER_CENTROID, seed)
    kmeans = faiss.Kmeans(width, count, niter=10, seed=seed % 2**31, min_points_per_centroid=1)
    with threadpool_limits(1):
        kmeans.train(sample)
    return {"centroids": to_float32(kmeans.centroids * scaling["scale"] + scaling["centre"])}


def fit_index(description: str, addresses: Ints, width: int, seed: int) -> State:
    """Returns an empty state, for exact search, if FAISS can't build the index."""
    size = max(TRAINING_SIZE, get_min_training_size(description))
    sample, scaling = _draw_sample(addresses, width, size, seed)
    try:
        with threadpool_limits(1):
            index = faiss.index_factory(width, description)
            index.train(sample)
            for part in _split_range(len(addresses), width):
                index.add(standardise_vectors(read_rows(addresses[part], width), scaling))
            serialised = faiss.serialize_index(index)
            faiss.deserialize_index(serialised).search(sample[:1], 1)
    except RuntimeError as error:
        _log.warning("Searching exactly: FAISS could not build index %r: %s", description, error)
        return {}
    return {"index": serialised, **scaling}


def set_probe_count(index: Any, count: int) -> None:
    """FAISS's default is to visit a single list."""
    ef = 4 * count
    for name, value in (("nprobe", count), ("efSearch", ef), ("quantizer_efSearch", ef)):
        with suppress(RuntimeError):  # this kind of index has no such parameter
            faiss.ParameterSpace().set_index_parameter(index, name, value)


def _split_range(count: int, width: int) -> list[slice]:
    size = max(1, 2**20 // width)
    return [slice(start, start + size) for start in range(0, count, size)]


def _draw_sample(addresses: Ints, width: int, size: int, seed: int) -> tuple[Vectors, State]:
    """Return standardised training vectors, and their centre and scale."""
    rng = np.random.default_rng(seed)
    sample = read_rows(rng.choice(addresses, min(size, len(addresses)), replace=False), width)
    head = sample[:1024].astype(np.float64)
    centre = np.median(head, axis=0)
    spans = np.abs(head - centre).max(axis=1)
    scale = np.array(np.median(spans[spans > 0]) if spans.any() else 1)
    scaling = {"centre": centre, "scale": scale}
    for part in _split_range(len(sample), width):
        sample[part] = standardise_vectors(sample[part], scaling)
    return sample, scaling
