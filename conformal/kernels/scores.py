"""The nearest-neighbour measure (Vovk et al. 2003, section 5), from lists of squared distances."""

import math

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.tables import NO_INDEX, insert_neighbour


@inlined
def sum_distances(distances: Floats, candidate: float) -> float:
    """Return the score's numerator or denominator, as if `candidate` were inserted in `distances`.

    For k = 1 it is the squared distance, since a root could merge or split ties. Otherwise it is
    the sum of the k distances, in ascending order.
    """
    if len(distances) == 1:
        return min(float(distances[0]), candidate)
    total = 0.0
    for distance in distances:
        total += math.sqrt(min(distance, candidate))
        candidate = max(distance, candidate)
    return total


@inlined
def divide_sums(same: float, other: float) -> float:
    return 1.0 if same == other else same / other  # 0/0 = ∞/∞ = 1


@inlined
def compute_score(same: Floats, other: Floats) -> float:
    return divide_sums(sum_distances(same, np.inf), sum_distances(other, np.inf))


@inner
def find_other_neighbours(
    distances: Floats, neighbours: Ints, query: int, label: int, out: Floats, out_neighbours: Ints
) -> None:
    """Merge a query's neighbour lists of all labels except `label`."""
    for index in range(len(out)):
        out[index], out_neighbours[index] = np.inf, NO_INDEX
    for other in range(len(distances)):
        for index in range(len(out) if other != label else 0):
            distance, slot = distances[other, query, index], neighbours[other, query, index]
            if slot == NO_INDEX or not insert_neighbour(out, out_neighbours, distance, slot):
                break


@inner
def score_query(
    distances: Floats, neighbours: Ints, query: int, others: Floats, slots: Ints, out: Floats
) -> None:
    """Write a query's score under each label. `others` (k) and `slots` (2k) are scratch space."""
    k = len(others)
    nearest_of_all = slots[k:]
    find_other_neighbours(distances, neighbours, query, NO_INDEX, others, nearest_of_all)
    overall = sum_distances(others, np.inf)
    for label in range(len(distances)):
        other, nearest = overall, neighbours[label, query, 0]
        # Excluding a label changes the overall k nearest only if it is among them.
        for slot in nearest_of_all:
            if slot == nearest and slot != NO_INDEX:
                find_other_neighbours(distances, neighbours, query, label, others, slots[:k])
                other = sum_distances(others, np.inf)
        out[label] = divide_sums(sum_distances(distances[label, query], np.inf), other)


@kernel
def score_queries(
    distances: Floats, neighbours: Ints, others: Floats, slots: Ints, out: Floats
) -> None:
    for query in range(len(out)):
        score_query(distances, neighbours, query, others, slots, out[query])
