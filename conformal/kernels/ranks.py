"""Sorted scores of each type, with ranking in O(log n).

A type has three sorted lists in one array: a buffer of added scores, a buffer of removed scores,
and the merged list. A buffer holds about √n scores and is merged when full, so updates cost O(√n).
"""

from typing import Any

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.kernels.compiler import inlined, inner, ir_inlined, kernel
from conformal.kernels.simd import view_memory
from conformal.kernels.tables import Records

# `pool` is the negative index of a list that also holds this list's scores, or NO_POOL.
SCORE_LIST = np.dtype(
    [(key, "i8") for key in ("address", "buffer", "added", "removed", "merged", "pool")]
)
NO_POOL = 0

GREATER, EQUAL, SIZE = range(3)  # the counts of formula (9), without the ranked example itself
SCORE = 3  # an optional fourth plane of the counts: the bits of the ranked float64 score


@ir_inlined
def _get_part(scores: Any, part: int, length: int) -> Floats:
    values: Floats = view_memory(scores.address + 8 * scores.buffer * part, length, np.float64)
    return values


@inlined
def count_below(values: Floats, value: float, inclusive: bool) -> int:
    """Binary search without branches, which would be mispredicted half of the time."""
    start, length = np.uint64(0), np.uint64(len(values))
    if length == 0:
        return 0
    while length > 1:
        half = length >> np.uint64(1)
        probe = values[start + half]
        start += half * np.uint64(probe <= value if inclusive else probe < value)
        length -= half
    is_below = values[start] <= value if inclusive else values[start] < value
    return int(np.int64(start) + is_below)


@inlined
def _rank_sorted(values: Floats, score: float) -> tuple[int, int]:
    if len(values) == 0 or values[len(values) - 1] < score:
        return 0, 0
    below = count_below(values, score, False)
    at_most = count_below(values, score, True) if values[below] == score else below
    return len(values) - at_most, at_most - below


@inlined
def get_size(scores: Any) -> int:
    return int(scores.merged + scores.added - scores.removed)


@inner
def rank_score(scores: Any, score: float) -> tuple[int, int]:
    """Count the type's scores that are greater than `score`, and those equal to it."""
    greater, equal = _rank_sorted(_get_part(scores, 2, scores.merged), score)
    more_greater, more_equal = _rank_sorted(_get_part(scores, 0, scores.added), score)
    less_greater, less_equal = _rank_sorted(_get_part(scores, 1, scores.removed), score)
    return greater + more_greater - less_greater, equal + more_equal - less_equal


@inner
def _merge_buffers(scores: Any) -> None:
    added, removed = _get_part(scores, 0, scores.added), _get_part(scores, 1, scores.removed)
    merged = _get_part(scores, 2, scores.merged + scores.added)
    old, new = scores.merged - 1, scores.added - 1
    while new >= 0:
        while old >= 0 and merged[old] > added[new]:
            merged[old + new + 1] = merged[old]
            old -= 1
        merged[old + new + 1] = added[new]
        new -= 1
    index = count_below(merged, removed[0], False) if len(removed) else len(merged)
    for skipped in range(len(removed)):
        while merged[index] < removed[skipped]:
            merged[index - skipped] = merged[index]
            index += 1
        index += 1
    for rest in range(index, len(merged)):
        merged[rest - len(removed)] = merged[rest]
    scores.merged = len(merged) - len(removed)
    scores.added = scores.removed = 0


@inlined
def _insert_sorted(values: Floats, score: float) -> None:
    """The last element of `values` must be unused."""
    last = len(values) - 1
    index = count_below(values[:last], score, True)
    for step in range(last - index):
        values[np.uint64(last - step)] = values[np.uint64(last - step - 1)]
    values[index] = score


@inner
def add_score(scores: Any, score: float) -> None:
    if scores.added == scores.buffer:
        _merge_buffers(scores)
    scores.added += 1
    _insert_sorted(_get_part(scores, 0, scores.added), score)


@inner
def remove_score(scores: Any, score: float) -> None:
    if scores.removed == scores.buffer:
        _merge_buffers(scores)
    scores.removed += 1
    _insert_sorted(_get_part(scores, 1, scores.removed), score)


@inlined
def add_type_score(lists: Records, type_: int, score: float) -> None:
    add_score(lists[type_], score)
    if lists[type_].pool != NO_POOL:
        add_score(lists[lists[type_].pool], score)


@inlined
def remove_type_score(lists: Records, type_: int, score: float) -> None:
    remove_score(lists[type_], score)
    if lists[type_].pool != NO_POOL:
        remove_score(lists[lists[type_].pool], score)


@inlined
def record_score(counts: Ints, operation: int, label: int, score: float) -> None:
    if len(counts) > SCORE:
        counts[SCORE, operation, label] = np.float64(score).view(np.int64)


@ir_inlined
def get_sorted_scores(scores: Any) -> Floats:
    if scores.added or scores.removed:
        _merge_buffers(scores)
    return _get_part(scores, 2, scores.merged)


@kernel
def merge_buffers(lists: Records, type_: int) -> None:
    get_sorted_scores(lists[type_])


@kernel
def remove_scores(lists: Records, types: Ints, scores: Floats) -> None:
    for index in range(len(types)):
        remove_type_score(lists, types[index], scores[index])


@kernel
def rank_fixed_scores(
    lists: Records, scores: Floats, types: Ints, rows: Ints, labels: Ints, counts: Ints
) -> None:
    """Rank and learn in order, for a measure under which no example changes another's score."""
    for operation in range(len(rows)):
        row, label = rows[operation], labels[operation]
        if counts.size:
            for candidate in range(scores.shape[1]):
                score_list = lists[types[row, candidate]]
                greater, equal = rank_score(score_list, scores[row, candidate])
                counts[GREATER, operation, candidate] = greater
                counts[EQUAL, operation, candidate] = equal
                counts[SIZE, operation, candidate] = get_size(score_list)
                record_score(counts, operation, candidate, scores[row, candidate])
        if label >= 0:
            add_type_score(lists, types[row, label], scores[row, label])
