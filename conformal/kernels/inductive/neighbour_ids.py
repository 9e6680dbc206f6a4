"""The reference examples that a score depends on. It is valid until one of them is removed."""

from conformal.arrays import Floats, Ints
from conformal.kernels.compiler import kernel
from conformal.kernels.scores import find_other_neighbours
from conformal.kernels.tables import OTHER, SAME


@kernel
def find_neighbour_ids(
    distances: Floats, neighbours: Ints, queries: Ints, labels: Ints, scratch: Floats, out: Ints
) -> None:
    """Fill `out[example, SAME or OTHER, k]` for `queries` with the given `labels`."""
    for example in range(len(queries)):
        query, label = queries[example], labels[example]
        for index in range(len(scratch)):
            out[example, SAME, index] = neighbours[label, query, index]
        find_other_neighbours(distances, neighbours, query, label, scratch, out[example, OTHER])
