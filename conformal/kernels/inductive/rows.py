"""Vector copies and transforms, bit-identical on every CPU."""

import math

import numpy as np

from conformal.arrays import Floats, Ints, Vectors
from conformal.kernels.compiler import kernel
from conformal.kernels.distances import compute_dot
from conformal.kernels.simd import get_address, view_memory


@kernel
def copy_rows(sources: Ints, targets: Ints, width: int) -> None:
    """Copy `width` floats from each source address to its target address."""
    for row in range(len(sources)):
        source = view_memory(sources[row], width, np.float32)
        target = view_memory(targets[row], width, np.float32)
        for feature in range(np.uint64(width)):
            target[feature] = source[feature]


@kernel
def normalise_rows(objects: Vectors, out: Vectors) -> None:
    """Scale each row to unit length. A zero row stays zero."""
    dim = objects.shape[1]
    for row in range(len(objects)):
        address = get_address(objects[row])
        norm = math.sqrt(compute_dot(address, address, dim))
        for feature in range(dim):
            out[row, feature] = objects[row, feature] / norm if norm else 0.0


@kernel
def interpolate_features(objects: Vectors, knots: Floats, levels: Floats, out: Vectors) -> None:
    """Apply each feature's piecewise linear function, which is constant outside its knots.

    Whether `np.interp` uses fused multiply-add depends on its build.
    """
    last = knots.shape[1] - 1
    for feature in range(objects.shape[1]):
        xs, ys = knots[feature], levels[feature]
        for row in range(len(objects)):
            x, low, high = objects[row, feature], 0, last
            if x <= xs[0] or x >= xs[last]:
                out[row, feature] = ys[0] if x <= xs[0] else ys[last]
                continue
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if xs[middle] <= x else (low, middle)
            fraction = (x - xs[low]) / (xs[high] - xs[low])
            out[row, feature] = ys[low] + fraction * (ys[high] - ys[low])
