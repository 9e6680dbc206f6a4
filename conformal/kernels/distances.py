"""Exact squared distances in float64, summed in the same order on every CPU.

A vector is the address of its `dim` float32 features. Under tangent distance an image is
followed by its orthonormal tangent vectors, each as long as the image.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from conformal.kernels.compiler import inlined, inner
from conformal.kernels.simd import load_lanes, load_masked, splat, sum_lanes, to_f64

EUCLIDEAN, COSINE, TANGENT = range(3)
TANGENT_COUNT = 7
CHUNK_SIZE = 16

# Parallel vectors can round to unit vectors a few ulps apart.
COSINE_NOISE = 1e-28


class Space(NamedTuple):
    metric: int
    feature_count: int
    width: int  # floats stored for each object


@inlined
def load_f32(address: int, start: int, dim: int) -> Any:
    if start + CHUNK_SIZE <= dim:
        return load_lanes(address + 4 * start, CHUNK_SIZE)
    return load_masked(address + 4 * start, CHUNK_SIZE, dim - start)


@inlined
def load_f64(address: int, start: int, dim: int) -> Any:
    return to_f64(load_f32(address, start, dim))


@inlined
def _measure_euclidean(a: int, b: int, dim: int) -> float:
    sums, aligned = splat(np.float64(0), CHUNK_SIZE), dim & -CHUNK_SIZE
    # With the tail outside the loop, each load and its conversion become one instruction.
    for byte in range(0, 4 * aligned, 4 * CHUNK_SIZE):
        difference = to_f64(load_lanes(a + byte, CHUNK_SIZE)) - to_f64(
            load_lanes(b + byte, CHUNK_SIZE)
        )
        sums = sums + difference * difference
    if aligned < dim:
        difference = load_f64(a, aligned, dim) - load_f64(b, aligned, dim)
        sums = sums + difference * difference
    return float(sum_lanes(sums))


@inner
def compute_dot(a: int, b: int, dim: int) -> float:
    sums = splat(np.float64(0), CHUNK_SIZE)
    for start in range(0, dim, CHUNK_SIZE):
        sums = sums + load_f64(a, start, dim) * load_f64(b, start, dim)
    return float(sum_lanes(sums))


@inner
def get_inverse_norm(a: int, dim: int) -> float:
    return 1 / math.sqrt(compute_dot(a, a, dim))


@inner
def _measure_chord(a: int, b: int, dim: int) -> float:
    """Return 2 − 2 cos, the squared distance between the unit vectors."""
    # Dot products preserve the ties of integer features, but cancel at small angles.
    norms = math.sqrt(compute_dot(a, a, dim) * compute_dot(b, b, dim))
    chord = 2 - 2 * compute_dot(a, b, dim) / norms
    if chord > 1e-4:
        return chord
    scale_a = splat(get_inverse_norm(a, dim), CHUNK_SIZE)
    scale_b = splat(get_inverse_norm(b, dim), CHUNK_SIZE)
    sums = splat(np.float64(0), CHUNK_SIZE)
    for start in range(0, dim, CHUNK_SIZE):
        difference = load_f64(a, start, dim) * scale_a - load_f64(b, start, dim) * scale_b
        sums = sums + difference * difference
    chord = sum_lanes(sums)
    return chord if chord > COSINE_NOISE else 0.0


@inner
def _measure_projection(a: int, b: int, dim: int) -> float:
    """Return the squared norm of the projection of a − b on a's tangent plane."""
    stride = 4 * dim
    t1 = t2 = t3 = t4 = t5 = t6 = t7 = splat(np.float64(0), CHUNK_SIZE)
    for start in range(0, dim, CHUNK_SIZE):
        difference = load_f64(a, start, dim) - load_f64(b, start, dim)
        t1 = t1 + difference * load_f64(a + stride, start, dim)
        t2 = t2 + difference * load_f64(a + 2 * stride, start, dim)
        t3 = t3 + difference * load_f64(a + 3 * stride, start, dim)
        t4 = t4 + difference * load_f64(a + 4 * stride, start, dim)
        t5 = t5 + difference * load_f64(a + 5 * stride, start, dim)
        t6 = t6 + difference * load_f64(a + 6 * stride, start, dim)
        t7 = t7 + difference * load_f64(a + 7 * stride, start, dim)
    projection = 0.0
    for term in (
        sum_lanes(t1),
        sum_lanes(t2),
        sum_lanes(t3),
        sum_lanes(t4),
        sum_lanes(t5),
        sum_lanes(t6),
        sum_lanes(t7),
    ):
        projection += term * term
    return projection


@inlined
def measure_distance(space: Space, a: int, b: int) -> float:
    """Return the squared distance between `a` and `b`."""
    if space.metric == COSINE:
        return _measure_chord(a, b, space.feature_count)
    squared = _measure_euclidean(a, b, space.feature_count)
    if space.metric == EUCLIDEAN:
        return squared
    # The smaller distance from one image to the other's tangent plane.
    projection_a = _measure_projection(a, b, space.feature_count)
    return max(squared - max(projection_a, _measure_projection(b, a, space.feature_count)), 0.0)
