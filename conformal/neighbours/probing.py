"""The base of the approximate indexes: each selects lists of members, which are searched exactly.

The lists near a query may hold no example of some label, whose score would then be ∞. So every
query is also compared with a few landmarks of each label: for a rare label, all its examples.
"""

from functools import partial
from itertools import pairwise

import numpy as np

from conformal.arrays import Bools, Ints, Vectors
from conformal.calibration.splits import count_later_in_group
from conformal.kernels.distances import Space
from conformal.kernels.inductive import probing as kernels
from conformal.kernels.inductive.probing import IndexMembers, InvertedLists, NearestNeighbours
from conformal.kernels.tables import NO_INDEX
from conformal.limits import Limits
from conformal.neighbours.threads import run_in_parallel
from conformal.storage.column_table import find_sorted_indices

MIN_QUERIES_PER_THREAD = 16


def select_landmarks(labels: Ints, k: int, landmark_count: int) -> Bools:
    """Select the newest examples of each label, which the window evicts last."""
    per_label = max(2 * k, landmark_count // int(np.count_nonzero(np.bincount(labels))))
    return count_later_in_group(labels) < per_label


def build_lists(keys: Ints, list_count: int) -> InvertedLists:
    """List i holds the indices where `keys` is i, ascending."""
    starts = np.append(0, np.cumsum(np.bincount(keys, minlength=list_count)))
    keys = keys.astype(np.min_scalar_type(list_count))  # short keys are sorted in linear time
    return InvertedLists(starts, np.argsort(keys, kind="stable"))


class ListSearcher:
    """Members in the positions of `ids`. A removed one leaves a gap, labelled NO_INDEX."""

    def __init__(self, space: Space, members: IndexMembers, ids: Ints, limits: Limits) -> None:
        labels, addresses = np.full(len(ids), NO_INDEX), np.zeros(len(ids), np.int64)
        indices = np.searchsorted(ids, members.example_ids)
        labels[indices], addresses[indices] = members.labels, members.addresses
        self.space, self._limits = space, limits
        self._members = IndexMembers(ids, labels, addresses)

    def remove_examples(self, example_ids: Ints) -> None:
        self._members.labels[find_sorted_indices(example_ids, self._members.example_ids)] = NO_INDEX

    def search_lists(
        self, lists: InvertedLists, probes: Ints, vectors: Vectors, label_count: int, k: int
    ) -> NearestNeighbours:
        """Find each vector's nearest members of every label, in the lists `probes[vector]`."""
        size, shape = len(vectors), (label_count, len(vectors), k)
        nearest = NearestNeighbours(np.full(shape, np.inf), np.full(shape, NO_INDEX))

        def scan_range(start: int, stop: int) -> None:
            starts, indices = build_lists(probes[start:stop].ravel(), len(lists.starts) - 1)
            queries = InvertedLists(starts, start + indices // probes.shape[1])
            group = np.empty(kernels.GROUP_SIZE, np.int64)
            kernels.scan_lists(self.space, self._members, lists, queries, vectors, group, nearest)

        thread_count = max(1, min(self._limits.thread_count, size // MIN_QUERIES_PER_THREAD))
        edges = [size * thread // thread_count for thread in range(thread_count + 1)]
        run_in_parallel([partial(scan_range, start, stop) for start, stop in pairwise(edges)])
        return nearest
