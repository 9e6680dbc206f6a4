"""Score bounds for a batch and the examples near it, under a partial labelling.

`allowed[object, label]` marks the remaining labels. A score is lowest when every object that may
have its label does, and highest when only those that must have it do. With one label left for
each object, both bounds equal the exact score. `near` is a `Neighbourhood`.
"""

from typing import Any, NamedTuple

import numpy as np

from conformal.arrays import Bools, Floats, Ints
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.scores import compute_score
from conformal.kernels.tables import OTHER, SAME, insert_neighbour


class SearchWorkspace(NamedTuple):
    label_counts: Ints  # by object: allowed labels
    low: Floats  # [object, label]: score bounds
    high: Floats
    candidates: Ints  # the examples whose scores can still change
    changed: Ints  # the candidates whose new score differs from the old
    old_scores: Floats  # by example
    new_scores: Floats  # by example: the upper bound
    distances: Floats  # [SAME or OTHER, k]
    slots: Ints  # k


@inlined
def _bound_score(
    same: Floats,
    other: Floats,
    to_batch: Floats,
    label: int,
    allowed: Bools,
    work: SearchWorkspace,
    high: bool,
) -> float:
    new_same, new_other = work.distances[SAME], work.distances[OTHER]
    for index in range(len(same)):
        new_same[index], new_other[index] = same[index], other[index]
    for member in range(len(to_batch)):
        if to_batch[member] < max(same[-1], other[-1]):
            is_allowed = allowed[member, label]
            is_same = is_allowed and work.label_counts[member] == 1 if high else is_allowed
            target = new_same if is_same else new_other
            insert_neighbour(target, work.slots, to_batch[member], member)
    return compute_score(new_same, new_other)


@inner
def bound_scores(near: Any, allowed: Bools, work: SearchWorkspace, candidate_count: int) -> int:
    """Fill `work` for the `allowed` labels. Return the number of changed examples."""
    for member in range(len(allowed)):
        work.label_counts[member] = 0
        for label in range(allowed.shape[1]):
            work.label_counts[member] += allowed[member, label]
    for member in range(len(allowed)):
        for label in range(allowed.shape[1]):
            if allowed[member, label]:
                same = near.same_label_distances[member, label]
                other = near.other_label_distances[member, label]
                batch = near.batch_distances[member]
                work.low[member, label] = _bound_score(
                    same, other, batch, label, allowed, work, False
                )
                work.high[member, label] = _bound_score(
                    same, other, batch, label, allowed, work, True
                )
    count = 0
    for example in work.candidates[:candidate_count]:
        same, other = near.example_distances[example, SAME], near.example_distances[example, OTHER]
        label, batch = near.example_labels[example], near.distances_to_examples[example]
        work.new_scores[example] = _bound_score(same, other, batch, label, allowed, work, True)
        if work.new_scores[example] != work.old_scores[example]:
            work.changed[count] = example
            count += 1
    return count


@inner
def select_candidates(near: Any, allowed: Bools, work: SearchWorkspace) -> int:
    """List the examples that some allowed labelling gives a new neighbour. Return their count."""
    count = 0
    for example in range(len(near.example_labels)):
        same, other = near.example_distances[example, SAME], near.example_distances[example, OTHER]
        work.old_scores[example] = compute_score(same, other)
        for member in range(len(allowed)):
            distance = near.distances_to_examples[example, member]
            may_share = allowed[member, near.example_labels[example]]
            may_differ = not may_share or work.label_counts[member] > 1
            if (may_share and distance < same[-1]) or (may_differ and distance < other[-1]):
                work.candidates[count] = example
                count += 1
                break
    return count


@kernel
def score_labelling(
    near: Any, labels: Ints, allowed: Bools, work: SearchWorkspace, scores: Floats
) -> int:
    """Write the exact `scores` under `labels`. Return the number of changed examples."""
    for member in range(len(labels)):
        work.label_counts[member] = 1
        for label in range(allowed.shape[1]):
            allowed[member, label] = label == labels[member]
    count = bound_scores(near, allowed, work, select_candidates(near, allowed, work))
    for member in range(len(labels)):
        scores[member] = work.low[member, labels[member]]
    return count


def allocate_workspace(near: Any, size: int, label_count: int) -> SearchWorkspace:
    example_count, k = len(near.example_labels), near.same_label_distances.shape[2]
    return SearchWorkspace(
        np.full(size, label_count),
        np.empty((size, label_count)),
        np.empty((size, label_count)),
        np.empty(example_count, np.int64),
        np.empty(example_count, np.int64),
        np.empty(example_count),
        np.empty(example_count),
        np.empty((2, k)),
        np.empty(k, np.int64),
    )
