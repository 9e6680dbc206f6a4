"""One pass over the stored examples for a block of queries.

It finds each query's nearest examples of every label, and its hits: the examples whose neighbour
it may become. The screen prunes almost every pair; the rest are measured exactly. Threads claim
tiles from an atomic counter and keep separate results, so a preempted thread delays no other.
"""

from typing import Any

import numpy as np

from conformal.arrays import Ints, Vectors
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.distances import Space, measure_distance
from conformal.kernels.screen import (
    LIMIT,
    MIN_ROW,
    OTHER_CAP,
    SAME_CAP,
    Panels,
    Tile,
    compute_bounds,
    get_lanes,
    pack_row,
    set_lanes,
)
from conformal.kernels.simd import (
    PANEL_SIZE,
    fetch_increment,
    find_lowest_bit,
    get_address,
    mask_less,
    prefetch,
    splat,
    where_less,
)
from conformal.kernels.tables import (
    ALL_HITS,
    NO_HITS,
    NO_INDEX,
    SAME_HITS,
    ExampleStore,
    Queries,
    Records,
    SearchResults,
    get_members,
    insert_neighbour,
    round_up,
)

_DIRECT_FLOATS = 2**16  # a tile stays in cache from one query to the next


@inlined
def get_search_radius(results: SearchResults, label: Any, query: Any, member: Any) -> float:
    """Return the distance below which a pair changes `results`."""
    scope, same, other = results.hit_scope[label, query], member.same, member.other
    same_radius = same if scope >= SAME_HITS else np.float32(0)
    other_radius = other if scope == ALL_HITS else np.float32(0)
    return float(max(results.distances[label, query, -1], max(same_radius, other_radius)))


@inlined
def _add_hit(results: SearchResults, label: int, query: int, slot: int, distance: float) -> None:
    count = results.hit_counts[query]
    if count == results.hits.shape[1]:
        results.hit_scope[label, query] = NO_HITS
        return
    hit = results.hits[query, count]
    hit.slot, hit.distance = slot, distance
    results.hit_counts[query] = count + 1


@inlined
def record_distance(
    results: SearchResults, label: int, query: int, member: Any, distance: float
) -> None:
    distances, neighbours = results.distances[label, query], results.neighbours[label, query]
    insert_neighbour(distances, neighbours, distance, member.slot)
    scope = results.hit_scope[label, query]
    if scope >= SAME_HITS and distance < member.same:
        _add_hit(results, label, query, member.slot, distance)
    elif scope == ALL_HITS and distance < member.other:
        # Most of the query's cluster can be such a hit, and they are rarely needed.
        if results.other_hit_quota[label, query] == 0:
            results.hit_scope[label, query] = SAME_HITS
        else:
            results.other_hit_quota[label, query] -= 1
            _add_hit(results, label, query, member.slot, distance)


@inner
def _refine_tile(
    space: Space,
    queries: Queries,
    results: SearchResults,
    panel: int,
    label: int,
    members: Records,
    vectors: int,
    tile: Tile,
) -> None:
    """Measure the pairs of a tile and a panel that their lower bounds do not prune."""
    first, bounds, limits = panel * PANEL_SIZE, tile.bounds[0], tile.lanes
    for cap in (LIMIT, SAME_CAP, OTHER_CAP):
        set_lanes(limits, cap, splat(np.float32(0), PANEL_SIZE))
    # Measure each query's row with the lowest bound first: its distance prunes most others.
    for lane in range(min(PANEL_SIZE, len(queries.vectors) - first)):
        query, row = first + lane, int(limits[MIN_ROW, lane])
        if bounds[row, lane] < results.distances[label, query, -1]:
            bounds[row, lane] = np.inf
            _refine_pair(space, queries, results, label, query, members[row], vectors, row)
        _set_limits(results, label, query, limits, lane)

    row = len(members)
    while row > 0:
        # This inner loop keeps its limits in registers, which refining would spill.
        limit, candidates = get_lanes(limits, LIMIT), 0
        same_cap, other_cap = get_lanes(limits, SAME_CAP), get_lanes(limits, OTHER_CAP)
        while row > 0 and not candidates:
            row -= 1
            same = splat(members[row].same, PANEL_SIZE)
            other = splat(members[row].other, PANEL_SIZE)
            radius = _max_lanes(_min_lanes(same, same_cap), _min_lanes(other, other_cap))
            candidates = mask_less(get_lanes(bounds, row), _max_lanes(limit, radius))
        while candidates:
            lane = find_lowest_bit(candidates)
            candidates &= candidates - 1
            _refine_pair(space, queries, results, label, first + lane, members[row], vectors, row)
            _set_limits(results, label, first + lane, limits, lane)


@inlined
def _min_lanes(a: Any, b: Any) -> Any:
    return where_less(a, b, a, b)


@inlined
def _max_lanes(a: Any, b: Any) -> Any:
    return where_less(a, b, b, a)


@inlined
def _set_limits(results: SearchResults, label: int, query: int, limits: Vectors, lane: int) -> None:
    """Vector form of `get_search_radius`: the kth distance, and caps on a member's two radii."""
    scope = results.hit_scope[label, query]
    limits[LIMIT, lane] = round_up(results.distances[label, query, -1])
    limits[SAME_CAP, lane] = np.inf if scope >= SAME_HITS else 0
    limits[OTHER_CAP, lane] = np.inf if scope == ALL_HITS else 0


@inlined
def _refine_pair(
    space: Space,
    queries: Queries,
    results: SearchResults,
    label: int,
    query: int,
    member: Any,
    vectors: int,
    row: int,
) -> None:
    if member.slot != queries.own_slots[query]:
        vector = vectors + 4 * space.width * row
        distance = measure_distance(space, get_address(queries.vectors[query]), vector)
        record_distance(results, label, query, member, distance)


@inlined
def _prefetch_page(space: Space, vector: int) -> None:
    """Prefetch the next page: hardware prefetching stops at page boundaries."""
    for line in range(0, 4 * space.width, 64):
        prefetch(vector + 4096 + line)


@inlined
def _is_requested(results: SearchResults, label: int, first: int, stop: int) -> bool:
    for query in range(first, stop):
        if results.distances[label, query, -1] > 0 or results.hit_scope[label, query] != NO_HITS:
            return True
    return False


@kernel
def scan_screened(
    store: ExampleStore,
    queries: Queries,
    panels: Panels,
    tile: Tile,
    results: SearchResults,
    counter: Ints,
) -> None:
    space, size, rows = store.space, len(queries.vectors), tile.norms.shape[1]
    first_task, task = 0, fetch_increment(get_address(counter))
    for cell in store.cells:
        tile_count = (cell.count + rows - 1) // rows
        while task < first_task + tile_count:
            tile_index = tile_count - 1 - (task - first_task)
            start = cell.count * tile_index // tile_count
            stop = cell.count * (tile_index + 1) // tile_count
            members, vectors = get_members(cell)[start:stop], cell.vectors + 4 * space.width * start
            packed = False
            for panel in range(len(panels.vectors)):
                first = panel * PANEL_SIZE
                if not _is_requested(results, cell.label, first, min(size, first + PANEL_SIZE)):
                    continue
                for row in range(0 if packed else len(members)):
                    _prefetch_page(space, vectors + 4 * space.width * row)
                    pack_row(space, panels, tile, row, vectors + 4 * space.width * row)
                packed = True
                compute_bounds(space, panels, panel, tile, len(members))
                _refine_tile(space, queries, results, panel, cell.label, members, vectors, tile)
            task = fetch_increment(get_address(counter))
        first_task += tile_count


@kernel
def scan_direct(
    store: ExampleStore, queries: Queries, results: SearchResults, counter: Ints
) -> None:
    """Measure every pair exactly: with few queries, the scan is memory-bound."""
    space, rows = store.space, _DIRECT_FLOATS // store.space.width + 1
    first_task, task = 0, fetch_increment(get_address(counter))
    for cell in store.cells:
        tile_count = (cell.count + rows - 1) // rows
        while task < first_task + tile_count:
            start = (tile_count - 1 - (task - first_task)) * rows
            members, label = get_members(cell), cell.label
            for query in range(len(queries.vectors)):
                if not _is_requested(results, label, query, query + 1):
                    continue
                vector = get_address(queries.vectors[query])
                nearest = results.distances[label, query, -1]
                for row in range(start, min(cell.count, start + rows)):
                    member, other = members[row], cell.vectors + 4 * space.width * row
                    if query == 0:
                        _prefetch_page(space, other)
                    distance = measure_distance(space, vector, other)
                    in_range = distance < max(nearest, member.same, member.other)
                    if in_range and member.slot != queries.own_slots[query]:
                        record_distance(results, label, query, member, distance)
                        nearest = results.distances[label, query, -1]
            task = fetch_increment(get_address(counter))
        first_task += tile_count


@kernel
def compute_block_bounds(
    space: Space, queries: Queries, rows: Ints, panels: Panels, tile: Tile, out: Vectors
) -> None:
    """Write the bounds between the block's `rows` and its queries to `out[panel, row, lane]`."""
    size = tile.norms.shape[1]
    for start in range(0, len(rows), size):
        count = min(size, len(rows) - start)
        for row in range(count):
            pack_row(space, panels, tile, row, get_address(queries.vectors[rows[start + row]]))
        for panel in range(len(panels.vectors)):
            compute_bounds(space, panels, panel, tile, count)
            for row in range(count):
                set_lanes(out[panel], start + row, get_lanes(tile.bounds[0], row))


@kernel
def merge_results(examples: Records, results: SearchResults, part: SearchResults) -> None:
    label_count, size, k = results.distances.shape
    for label in range(label_count):
        for query in range(size):
            scope = min(results.hit_scope[label, query], part.hit_scope[label, query])
            results.hit_scope[label, query] = scope
            distances = results.distances[label, query]
            neighbours = results.neighbours[label, query]
            for index in range(k):
                slot = part.neighbours[label, query, index]
                if slot != NO_INDEX:
                    distance = part.distances[label, query, index]
                    insert_neighbour(distances, neighbours, distance, slot)
    for query in range(size):
        for hit in part.hits[query, : part.hit_counts[query]]:
            _add_hit(results, examples[hit.slot].label, query, hit.slot, hit.distance)
