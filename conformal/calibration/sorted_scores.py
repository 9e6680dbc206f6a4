"""The sorted scores of every type. Owns the memory that `kernels.ranks` works on."""

import math

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.kernels import ranks

UNRANKED = -1  # the type of examples that only serve as neighbours: the table's last row


def get_pool_row(pool_index: int) -> int:
    """Return the negative index that selects a pool wherever a type selects its own scores."""
    return UNRANKED - 1 - pool_index


class SortedScores:
    """A pool is a list with the scores of several types, updated whenever theirs are."""

    def __init__(self, pool_count: int = 0) -> None:
        self._reserved_count = pool_count + 1  # the last rows: the pools, and UNRANKED
        self.table = np.zeros(self._reserved_count, ranks.SCORE_LIST)
        self._capacities = np.zeros(self._reserved_count, np.int64)
        self._arrays: dict[int, Floats] = {}

    def ensure_type_count(self, type_count: int) -> None:
        """Give each type a list, which takes no memory while it is empty."""
        stop = len(self.table) - self._reserved_count
        if stop < type_count:
            added = max(type_count - stop, stop // 2)
            indices = np.full(added, stop)
            self.table = np.insert(self.table, indices, np.zeros(1, ranks.SCORE_LIST))
            self._capacities = np.insert(self._capacities, indices, 0)

    def has_pool(self, pool_row: int) -> bool:
        return pool_row in self._arrays

    def create_pool(self, pool_row: int, types: Ints) -> None:
        """Pool the scores of the distinct `types`."""
        scores = np.sort(np.concatenate([np.empty(0), *map(self.get_type_scores, types.tolist())]))
        self._allocate_list(pool_row, scores, len(scores))
        self.assign_pool(pool_row, types)

    def assign_pool(self, pool_row: int, types: Ints) -> None:
        """Each of `types` must be empty, or have `pool_row` already. It may be NO_POOL."""
        self.table["pool"][types] = pool_row

    def delete_pool(self, pool_row: int) -> None:
        if self._arrays.pop(pool_row, None) is not None:
            self.table["pool"][self.table["pool"] == pool_row] = ranks.NO_POOL
            self.table[pool_row], self._capacities[pool_row] = 0, 0

    def get_sizes(self) -> Ints:
        sizes: Ints = self.table["merged"] + self.table["added"] - self.table["removed"]
        return sizes

    def reserve_capacity(self, types: Ints) -> None:
        """Allocate for one more score for each entry of `types`."""
        row_count, pools = len(self.table), self.table["pool"][types]
        if pools.any():
            types = np.concatenate([types, pools[pools != ranks.NO_POOL]])
        required = self.get_sizes() + np.bincount(types % row_count, minlength=row_count)
        for row in (required > self._capacities).nonzero()[0].tolist():
            type_ = row - row_count if row >= row_count - self._reserved_count else row
            self._allocate_list(type_, self.get_type_scores(type_), int(required[type_]))

    def get_type_scores(self, type_: int) -> Floats:
        """Return a sorted view, valid until the next change."""
        if type_ not in self._arrays:
            return np.empty(0)
        ranks.merge_buffers(self.table, type_)
        _, buffer_size, _, _, size, _ = self.table[type_].item()
        return self._arrays[type_][2 * buffer_size :][:size]

    def add_scores(self, types: Ints, scores: Floats) -> None:
        order = np.argsort(types, kind="stable")
        present, starts = np.unique(types[order], return_index=True)
        for type_, new in zip(present.tolist(), np.split(scores[order], starts[1:]), strict=False):
            merged = np.sort(np.concatenate([self.get_type_scores(type_), new]))
            self._allocate_list(type_, merged, len(merged))
        pools = self.table["pool"][types]
        if (is_pooled := pools != ranks.NO_POOL).any():
            self.add_scores(pools[is_pooled], scores[is_pooled])

    def remove_scores(self, types: Ints, scores: Floats) -> None:
        ranks.remove_scores(self.table, np.ascontiguousarray(types), np.ascontiguousarray(scores))

    def _allocate_list(self, type_: int, scores: Floats, required: int) -> None:
        capacity = required * 3 // 2 + 8
        buffer_size = 2 * math.isqrt(capacity)
        # A merge adds before it removes, so the main list needs one buffer of slack.
        array = np.empty(capacity + 3 * buffer_size)
        array[2 * buffer_size :][: len(scores)] = scores
        self._arrays[type_], self._capacities[type_] = array, capacity
        pool_row = self.table["pool"][type_]
        self.table[type_] = (array.ctypes.data, buffer_size, 0, 0, len(scores), pool_row)
