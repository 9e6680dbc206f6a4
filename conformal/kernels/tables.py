"""Memory layouts of the kernels' inputs and outputs.

A slot is a stored example's index, oldest first. A cell holds the examples of one (type, label).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformal.arrays import Floats, Ints, Vectors
from conformal.kernels.compiler import inlined, ir_inlined
from conformal.kernels.distances import Space
from conformal.kernels.simd import view_memory

Records = NDArray[Any]

SAME, OTHER = 0, 1  # an example's neighbours: with its own label, and with any other
NO_INDEX = -1

# `count` excludes the examples that are in the cell's index but not yet learned.
CELL = np.dtype([("vectors", "i8"), ("members", "i8"), ("count", "i8"), ("label", "i8")])

# A cell's entry for an example: its radii, the kth SAME and OTHER distances rounded up.
MEMBER = np.dtype([("slot", "i4"), ("same", "f4"), ("other", "f4")])

EXAMPLE = np.dtype(
    [("cell", "i4"), ("position", "i4"), ("label", "i4"), ("type", "i4"), ("score", "f8")]
)

# A stored example whose neighbour a query may become.
HIT = np.dtype([("slot", "i8"), ("distance", "f8")])

# Which of a query's hits among one label's examples are complete: none, those for which it would
# be a same-label neighbour, or also those for which it would be an other-label neighbour.
NO_HITS, SAME_HITS, ALL_HITS = range(3)


class ExampleStore(NamedTuple):
    space: Space
    cells: Records
    examples: Records  # by slot
    distances: Floats  # [slot, SAME or OTHER, k]: squared, ascending
    neighbours: Ints  # their slots


class Queries(NamedTuple):
    vectors: Vectors
    own_slots: Ints  # the query's own slot, if it is stored


class SearchResults(NamedTuple):
    """A scan's output. Initial `distances` of 0 request no neighbour of that label."""

    distances: Floats  # [label, query, k]: squared, ascending
    neighbours: Ints
    hit_scope: NDArray[np.int8]  # [label, query]
    other_hit_quota: NDArray[np.int8]  # [label, query]: other-label hits left to record
    hits: Records  # [query, n]
    hit_counts: Ints


@ir_inlined
def get_members(cell: Any) -> Records:
    members: Records = view_memory(cell.members, cell.count, MEMBER)
    return members


@inlined
def get_vector_address(store: ExampleStore, slot: int) -> int:
    example = store.examples[slot]
    return int(store.cells[example.cell].vectors + 4 * store.space.width * example.position)


@inlined
def round_up(value: float) -> np.float32:
    rounded = np.float32(value)
    if rounded < value:
        return np.float32(rounded * np.float32(1 + 2**-22) + np.float32(2**-126))
    return rounded


@inlined
def insert_neighbour(distances: Floats, neighbours: Ints, distance: float, slot: int) -> bool:
    """Insert into a sorted neighbour list if nearer than its last entry. Return whether it was."""
    index = len(distances) - 1
    if distance >= distances[index]:
        return False
    while index > 0 and distance < distances[index - 1]:
        distances[index], neighbours[index] = distances[index - 1], neighbours[index - 1]
        index -= 1
    distances[index], neighbours[index] = distance, slot
    return True
