"""Exact nearest neighbours of each label, in the inverted lists that a query probes.

The scan goes list by list, so a vector is read once for all queries. Float32 only prunes pairs.
Each query visits its rows in a fixed order, so tie-breaking is independent of the other queries.
"""

from typing import Any, NamedTuple

import numpy as np

from conformal.arrays import Floats, Ints, Vectors
from conformal.kernels.compiler import inlined, inner, ir_inlined, kernel
from conformal.kernels.distances import CHUNK_SIZE, Space, measure_distance
from conformal.kernels.simd import (
    get_address,
    load_lanes,
    load_masked,
    multiply_add,
    prefetch,
    splat,
    sum_lanes,
    view_memory,
)
from conformal.kernels.tables import NO_INDEX, insert_neighbour

GROUP_SIZE = 4
LOOKAHEAD = 8  # members to prefetch, since they are scattered in memory


class IndexMembers(NamedTuple):
    """Reference examples, by ascending ID."""

    example_ids: Ints
    labels: Ints  # NO_INDEX for a removed example
    addresses: Ints


class InvertedLists(NamedTuple):
    """List i is `items[starts[i] : starts[i + 1]]`."""

    starts: Ints
    items: Ints


class NearestNeighbours(NamedTuple):
    distances: Floats  # [label, query, k]: squared, ascending; ∞ where there are too few
    example_ids: Ints


@inlined
def _prefetch_members(space: Space, members: IndexMembers, items: Ints, item: int) -> None:
    later = items[min(item + 2 * LOOKAHEAD, len(items) - 1)]
    prefetch(get_address(members.labels) + 8 * later)
    prefetch(get_address(members.addresses) + 8 * later)
    vector = members.addresses[items[min(item + LOOKAHEAD, len(items) - 1)]]
    for line in range(0, min(4 * space.feature_count, 1024), 64):
        prefetch(vector + line)


@inlined
def _add_square(sums: Any, a: Any, b: Any) -> Any:
    difference = a - b
    return multiply_add(difference, difference, sums)


@inlined
def _estimate_distances(
    vector: int, rows: tuple[int, int, int, int], dim: int
) -> tuple[float, float, float, float]:
    a, b, c, d = rows
    to_a = to_b = to_c = to_d = splat(np.float32(0), CHUNK_SIZE)
    tail = dim % CHUNK_SIZE
    end = 4 * (dim - tail)
    for offset in range(0, end, 4 * CHUNK_SIZE):
        query = load_lanes(vector + offset, CHUNK_SIZE)
        to_a = _add_square(to_a, query, load_lanes(a + offset, CHUNK_SIZE))
        to_b = _add_square(to_b, query, load_lanes(b + offset, CHUNK_SIZE))
        to_c = _add_square(to_c, query, load_lanes(c + offset, CHUNK_SIZE))
        to_d = _add_square(to_d, query, load_lanes(d + offset, CHUNK_SIZE))
    if tail:
        query = load_masked(vector + end, CHUNK_SIZE, tail)
        to_a = _add_square(to_a, query, load_masked(a + end, CHUNK_SIZE, tail))
        to_b = _add_square(to_b, query, load_masked(b + end, CHUNK_SIZE, tail))
        to_c = _add_square(to_c, query, load_masked(c + end, CHUNK_SIZE, tail))
        to_d = _add_square(to_d, query, load_masked(d + end, CHUNK_SIZE, tail))
    return sum_lanes(to_a), sum_lanes(to_b), sum_lanes(to_c), sum_lanes(to_d)


@inlined
def _bound_below(estimate: float, dim: int) -> float:
    """Subtract the worst float32 error from overflow, rounding and underflow."""
    return max(min(estimate, 1e38) * (1 - (dim + 32) * 2.0**-23) - dim * 1e-37, 0.0)


@ir_inlined
def _get_limits(results: NearestNeighbours, label: int) -> Floats:
    """Return a view with each query's kth distance for `label` at index `query * k`."""
    _, query_count, k = results.distances.shape
    first = get_address(results.distances) + 8 * (label * query_count * k + k - 1)
    limits: Floats = view_memory(first, (query_count - 1) * k + 1, np.float64)
    return limits


@inner
def _refine_pair(
    space: Space,
    members: IndexMembers,
    member: int,
    vector: int,
    query: int,
    results: NearestNeighbours,
) -> None:
    label = members.labels[member]
    distance = measure_distance(space, vector, members.addresses[member])
    distances, ids = results.distances[label, query], results.example_ids[label, query]
    insert_neighbour(distances, ids, distance, members.example_ids[member])


@inlined
def _scan_group(
    space: Space,
    members: IndexMembers,
    group: Ints,
    size: int,
    vectors: Vectors,
    queries: Ints,
    results: NearestNeighbours,
) -> None:
    # A short group is padded with its last member. The padding is never refined.
    a, b = group[0], group[min(1, size - 1)]
    c, d = group[min(2, size - 1)], group[size - 1]
    addresses, labels, k = members.addresses, members.labels, results.distances.shape[2]
    rows = addresses[a], addresses[b], addresses[c], addresses[d]
    limits_a, limits_b = _get_limits(results, labels[a]), _get_limits(results, labels[b])
    limits_c, limits_d = _get_limits(results, labels[c]), _get_limits(results, labels[d])
    for query in queries:
        vector = get_address(vectors) + 4 * space.feature_count * query
        last = np.uint64(query * k)
        to_a, to_b, to_c, to_d = _estimate_distances(vector, rows, space.feature_count)
        if _bound_below(to_a, space.feature_count) < limits_a[last]:
            _refine_pair(space, members, a, vector, query, results)
        if _bound_below(to_b, space.feature_count) < limits_b[last] and size > 1:
            _refine_pair(space, members, b, vector, query, results)
        if _bound_below(to_c, space.feature_count) < limits_c[last] and size > 2:
            _refine_pair(space, members, c, vector, query, results)
        if _bound_below(to_d, space.feature_count) < limits_d[last] and size > 3:
            _refine_pair(space, members, d, vector, query, results)


@kernel
def scan_lists(
    space: Space,
    members: IndexMembers,
    lists: InvertedLists,
    query_lists: InvertedLists,
    vectors: Vectors,
    group: Ints,
    results: NearestNeighbours,
) -> None:
    """Scan `lists[i]` for the queries in `query_lists[i]`. `group` is scratch space."""
    for index in range(len(query_lists.starts) - 1):
        queries = query_lists.items[query_lists.starts[index] : query_lists.starts[index + 1]]
        if len(queries) == 0:
            continue
        size, stop = 0, lists.starts[index + 1]
        for item in range(lists.starts[index], stop):
            _prefetch_members(space, members, lists.items, item)
            if members.labels[lists.items[item]] != NO_INDEX:
                group[size] = lists.items[item]
                size += 1
            if size == GROUP_SIZE or (size and item == stop - 1):
                _scan_group(space, members, group, size, vectors, queries, results)
                size = 0
