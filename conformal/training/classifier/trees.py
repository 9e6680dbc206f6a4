"""Decision trees as arrays, with one value for each class in a leaf."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformal.alarms.compiled import compiled
from conformal.arrays import Floats, Vectors

LEAF = -1  # in `Trees.features`


class Trees(NamedTuple):
    """An object goes to a node's right child if its feature is above the threshold."""

    roots: NDArray[np.int32]
    features: NDArray[np.int32]  # by node
    thresholds: Vectors  # by node
    children: NDArray[np.int32]  # [node, left or right]; in a leaf, its row of `values`
    values: Vectors  # [leaf, class]

    def sum_values(self, objects: Vectors) -> Floats:
        """Return the sum over the trees, by `[object, class]`."""
        sums = np.zeros((len(objects), self.values.shape[1]))
        _add_leaf_values(*self, np.ascontiguousarray(objects), sums)
        return sums


def concatenate_trees(parts: Sequence[Trees], class_count: int, scale: float = 1.0) -> Trees:
    """Return all the trees of `parts`, with their values multiplied by `scale`."""
    indices, values = np.empty(0, np.int32), np.empty((0, class_count), np.float32)
    shifted = [Trees(indices, indices, np.empty(0, np.float32), indices.reshape(0, 2), values)]
    node_count = leaf_count = 0
    for part in parts:
        offsets = np.where(part.features == LEAF, leaf_count, node_count).astype(np.int32)
        shifted.append(
            part._replace(
                roots=part.roots + node_count,
                children=part.children + offsets[:, None],
                values=part.values * np.float32(scale),
            )
        )
        node_count, leaf_count = node_count + len(part.features), leaf_count + len(part.values)
    return Trees(*map(np.concatenate, zip(*shifted, strict=True)))


@compiled
def _add_leaf_values(
    roots: NDArray[np.int32],
    features: NDArray[np.int32],
    thresholds: Vectors,
    children: NDArray[np.int32],
    values: Vectors,
    objects: Vectors,
    sums: Floats,
) -> None:
    """Each sum is taken in the order of the trees.

    A block of objects descends a tree one level at a time, so that their memory reads overlap.
    """
    block_size = 256
    nodes, active = np.empty(block_size, np.uint32), np.empty(block_size, np.uint32)
    for start in range(0, len(objects), block_size):
        block, block_sums = objects[start : start + block_size], sums[start : start + block_size]
        for root in roots:
            for index in range(len(block)):
                nodes[index], active[index] = root, index
            active_count = len(block) if features[root] != LEAF else 0
            while active_count:
                kept_count = 0
                for index in range(active_count):
                    row = active[index]
                    node = nodes[row]
                    side = np.uint32(block[row, np.uint32(features[node])] > thresholds[node])
                    child = np.uint32(children[node, side])
                    nodes[row], active[np.uint32(kept_count)] = child, row
                    kept_count += features[child] != LEAF
                active_count = kept_count
            for index in range(len(block)):
                leaf = np.uint32(children[nodes[index], 0])
                for column in range(values.shape[1]):
                    block_sums[index, column] += values[leaf, column]
