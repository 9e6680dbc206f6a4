"""Full conformal prediction for a block of operations, in order.

The scan covered the examples stored before the block. Each operation scans those learned since,
ranks its object under every label, and then learns it if it has a label.
"""

from typing import NamedTuple

import numpy as np

from conformal.arrays import Floats, Ints, Vectors
from conformal.kernels import ranks
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.distances import measure_distance
from conformal.kernels.ranks import EQUAL, GREATER, SIZE
from conformal.kernels.scan import get_search_radius, record_distance
from conformal.kernels.scores import (
    compute_score,
    divide_sums,
    find_other_neighbours,
    score_query,
    sum_distances,
)
from conformal.kernels.simd import PANEL_SIZE, get_address
from conformal.kernels.tables import (
    ALL_HITS,
    NO_INDEX,
    OTHER,
    SAME,
    SAME_HITS,
    ExampleStore,
    Records,
    SearchResults,
    get_members,
    get_vector_address,
    insert_neighbour,
    round_up,
)


class Block(NamedTuple):
    vectors: Vectors  # by query
    types: Ints  # [query, label]
    queries: Ints  # by operation
    labels: Ints  # by operation: the label to learn, or NO_INDEX
    bounds: Vectors  # [panel, example learned in the block, lane]; empty if nothing was screened
    first_slot: int
    by_label: bool  # whether a type holds one label only


class BlockWorkspace(NamedTuple):
    next_slots: Ints  # by query: the first slot not yet scanned
    members: Records  # copies of those learned in the block; their radii can only shrink
    labels: Ints  # by member
    scores: Floats  # by label
    scopes: Ints  # by label: the hit scope that the operation needs
    others: Floats  # k
    slots: Ints  # 2k
    hits: Records  # one entry for each stored example


@kernel
def select_block(
    rows: Ints, labels: Ints, queries: Ints, selected: Ints, learned: Ints
) -> tuple[int, int, int]:
    """Take operations until `selected` is full. Count the operations, distinct rows and examples.

    `queries` maps a row to its index in `selected`, and may hold stale indices.
    """
    count = learned_count = 0
    for op in range(len(rows)):
        row = rows[op]
        if not (queries[row] < count and selected[queries[row]] == row):
            if count == len(selected):
                return op, count, learned_count
            queries[row], selected[count] = count, row
            count += 1
        if labels[op] != NO_INDEX:
            learned[learned_count] = queries[row]
            learned_count += 1
    return len(rows), count, learned_count


@inner
def _scan_new_examples(
    store: ExampleStore,
    block: Block,
    results: SearchResults,
    scratch: BlockWorkspace,
    query: int,
    stop: int,
) -> None:
    start, panel, lane = scratch.next_slots[query], query // PANEL_SIZE, query % PANEL_SIZE
    for slot in range(start, stop):
        index = np.uint64(slot - block.first_slot)
        member, label = scratch.members[index], scratch.labels[index]
        lower = block.bounds[panel, index, lane] if block.bounds.size else 0.0
        if lower < get_search_radius(results, np.uint64(label), np.uint64(query), member):
            vector = get_address(block.vectors[query])
            distance = measure_distance(store.space, vector, get_vector_address(store, slot))
            record_distance(results, label, query, member, distance)
    scratch.next_slots[query] = stop


@inner
def _set_scopes(block: Block, scratch: BlockWorkspace, label: int, ranked: bool) -> None:
    """Choose the labels whose other-label hits this operation needs.

    Learning changes the other-label neighbours of every other label. A postulated label does too,
    but that affects ranks only in a type of mixed labels. There, with k = 1, an example that is
    only an other-label hit scores at most 1, so it cannot outrank a query that scores more.
    """
    plausible, only = 0, NO_INDEX
    if ranked and not block.by_label:
        for postulated in range(len(scratch.scores)):
            if scratch.scores[postulated] <= 1 or len(scratch.others) > 1:
                plausible, only = plausible + 1, postulated
    for other in range(len(scratch.scopes)):
        is_full = plausible > 1 or (plausible == 1 and other != only) or NO_INDEX != label != other
        scratch.scopes[other] = ALL_HITS if is_full else SAME_HITS


@inner
def collect_hits(
    store: ExampleStore,
    results: SearchResults,
    query: int,
    vector: int,
    scopes: Ints,
    hits: Records,
) -> int:
    """Copy the scan's hits to `hits`, rescanning any label that overflowed. Return the count."""
    count, overflowed = 0, False
    for hit in results.hits[query, : results.hit_counts[query]]:
        label = store.examples[hit.slot].label
        if results.hit_scope[label, query] >= scopes[label]:
            hits[count].slot, hits[count].distance = hit.slot, hit.distance
            count += 1
    for label in range(len(scopes)):
        overflowed |= results.hit_scope[label, query] < scopes[label]
    for cell in store.cells[: len(store.cells) if overflowed else 0]:
        members, needs_all = get_members(cell), scopes[cell.label] == ALL_HITS
        rescan = results.hit_scope[cell.label, query] < scopes[cell.label]
        for row in range(cell.count if rescan else 0):
            member, other = members[row], cell.vectors + 4 * store.space.width * row
            distance = measure_distance(store.space, vector, other)
            if distance < member.same or (needs_all and distance < member.other):
                hits[count].slot, hits[count].distance = member.slot, distance
                count += 1
    return count


@inner
def _rank_query(
    store: ExampleStore,
    lists: Records,
    types: Ints,
    by_label: bool,
    scores: Floats,
    hits: Records,
    counts: Ints,
    op: int,
) -> None:
    greater, equal = counts[GREATER, op], counts[EQUAL, op]
    for label in range(len(scores)):
        greater[label], equal[label] = ranks.rank_score(lists[types[label]], scores[label])
        counts[SIZE, op, label] = ranks.get_size(lists[types[label]])
        ranks.record_score(counts, op, label, scores[label])
    # The postulated example changes the scores of those whose neighbour it becomes.
    for hit in hits:
        example = store.examples[hit.slot]
        if example.type != types[example.label]:
            continue
        same, other = store.distances[hit.slot, SAME], store.distances[hit.slot, OTHER]
        as_same = divide_sums(sum_distances(same, hit.distance), sum_distances(other, np.inf))
        as_other = divide_sums(sum_distances(same, np.inf), sum_distances(other, hit.distance))
        first, stop = (example.label, example.label + 1) if by_label else (0, len(scores))
        for label in range(first, stop):
            new_score = as_same if label == example.label else as_other
            greater[label] += int(new_score > scores[label]) - int(example.score > scores[label])
            equal[label] += int(new_score == scores[label]) - int(example.score == scores[label])


@inlined
def _refresh_score(store: ExampleStore, slot: int) -> None:
    """Compute an example's score and radii from its neighbours."""
    example = store.examples[slot]
    same, other = store.distances[slot, SAME], store.distances[slot, OTHER]
    member = get_members(store.cells[example.cell])[example.position]
    member.same, member.other = round_up(same[-1]), round_up(other[-1])
    example.score = compute_score(same, other)


@inner
def _rescore_example(store: ExampleStore, lists: Records, slot: int) -> None:
    example = store.examples[slot]
    old_score = example.score
    _refresh_score(store, slot)
    if example.score != old_score:
        ranks.remove_type_score(lists, example.type, old_score)
        ranks.add_type_score(lists, example.type, example.score)


@inner
def _copy_neighbours(
    store: ExampleStore, results: SearchResults, query: int, slot: int, side: int
) -> None:
    """Set a stored example's SAME or OTHER neighbours from the query's results."""
    label = store.examples[slot].label
    distances, neighbours = store.distances[slot, side], store.neighbours[slot, side]
    if side == OTHER:
        find_other_neighbours(
            results.distances, results.neighbours, query, label, distances, neighbours
        )
        return
    for index in range(len(distances)):
        distances[index] = results.distances[label, query, index]
        neighbours[index] = results.neighbours[label, query, index]


@inner
def _learn_example(
    store: ExampleStore,
    lists: Records,
    results: SearchResults,
    query: int,
    slot: int,
    hits: Records,
) -> None:
    example = store.examples[slot]
    for hit in hits:
        side = SAME if store.examples[hit.slot].label == example.label else OTHER
        distances, neighbours = store.distances[hit.slot, side], store.neighbours[hit.slot, side]
        if insert_neighbour(distances, neighbours, hit.distance, slot):
            _rescore_example(store, lists, hit.slot)
    store.cells[example.cell].count += 1
    _copy_neighbours(store, results, query, slot, SAME)
    _copy_neighbours(store, results, query, slot, OTHER)
    _refresh_score(store, slot)
    ranks.add_type_score(lists, example.type, example.score)


@kernel
def run_block(
    store: ExampleStore,
    lists: Records,
    block: Block,
    results: SearchResults,
    scratch: BlockWorkspace,
    counts: Ints,
    first_op: int,
) -> None:
    slot, ranked = block.first_slot, counts.size > 0
    for op in range(len(block.queries)):
        query, label = block.queries[op], block.labels[op]
        _scan_new_examples(store, block, results, scratch, query, slot)
        scores = scratch.scores
        if ranked:
            score_query(
                results.distances, results.neighbours, query, scratch.others, scratch.slots, scores
            )
        _set_scopes(block, scratch, label, ranked)
        vector = get_address(block.vectors[query])
        hit_count = collect_hits(store, results, query, vector, scratch.scopes, scratch.hits)
        hits = scratch.hits[:hit_count]
        if ranked:
            types = block.types[query]
            _rank_query(store, lists, types, block.by_label, scores, hits, counts, first_op + op)
        if label != NO_INDEX:
            _learn_example(store, lists, results, query, slot, hits)
            example, index = store.examples[slot], slot - block.first_slot
            scratch.members[index] = get_members(store.cells[example.cell])[example.position]
            scratch.labels[index] = label
            slot += 1


@kernel
def repair_neighbours(
    store: ExampleStore, lists: Records, results: SearchResults, slots: Ints, side: int
) -> None:
    """Replace the neighbour lists that lost an example."""
    for query in range(len(slots)):
        _copy_neighbours(store, results, query, slots[query], side)
        _rescore_example(store, lists, slots[query])


@kernel
def refresh_scores(store: ExampleStore, count: int) -> None:
    for slot in range(count):
        _refresh_score(store, slot)


@kernel
def compute_batch_distances(
    store: ExampleStore,
    block: Block,
    results: SearchResults,
    scratch: BlockWorkspace,
    other: Floats,
    between: Floats,
) -> None:
    """Write a batch's other-label neighbour distances, and its pairwise distances."""
    for query in range(len(block.vectors)):
        for label in range(other.shape[1]):
            out, slots = other[query, label], scratch.slots
            find_other_neighbours(results.distances, results.neighbours, query, label, out, slots)
        between[query, query], vector = np.inf, get_address(block.vectors[query])
        for earlier in range(query):
            distance = measure_distance(store.space, vector, get_address(block.vectors[earlier]))
            between[query, earlier] = between[earlier, query] = distance


@kernel
def collect_all_hits(
    store: ExampleStore, block: Block, results: SearchResults, scratch: BlockWorkspace, query: int
) -> int:
    for label in range(len(scratch.scopes)):
        scratch.scopes[label] = ALL_HITS
    vector = get_address(block.vectors[query])
    return collect_hits(store, results, query, vector, scratch.scopes, scratch.hits)
