"""The ranksum predictor (Vovk 2013, formula 8), with the exact permutation distribution.

Ranks are taken within each type, and a tie gets the smallest rank that it spans. A high sum from
one object can be offset by low ones, so no label can be pruned and every labelling is visited.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.calibration.sorted_scores import SortedScores
from conformal.estimators.base import Neighbourhood
from conformal.kernels.labellings import allocate_workspace, score_labelling
from conformal.kernels.rank_sums import convolve_counts, count_subset_sums, merge_ranks

_MAX_CACHED_FLOATS = 2**22


class _BudgetExceededError(Exception):
    pass


class _Stratum(NamedTuple):
    member_count: int  # the batch's members of one type
    sizes: Ints  # by rank: how many of the type's scores have it

    def get_cache_key(self) -> tuple[int, int, bytes, bytes]:
        tied = np.flatnonzero(self.sizes > 1)
        return self.member_count, len(self.sizes), tied.tobytes(), self.sizes[tied].tobytes()


class _DistributionCache:
    """Rank-sum distributions. Most labellings have the same ties, and so share one."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._cache: dict[object, Floats] = {}

    def charge_budget(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise _BudgetExceededError

    def get_tail_counts(self, strata: list[_Stratum]) -> Floats:
        """Return, at index s, how many batches of these types have a rank sum of at least s."""
        key = tuple(stratum.get_cache_key() for stratum in strata)
        if key not in self._cache:
            counts = self._count_sums(*strata[0])
            for stratum in strata[1:]:
                factor = self._count_sums(*stratum)
                self.charge_budget(len(counts) * len(factor) // 8)
                counts, previous = np.zeros(len(counts) + len(factor) - 1), counts
                convolve_counts(previous, factor, counts)
            if len(self._cache) * len(counts) > _MAX_CACHED_FLOATS:
                self._cache.clear()
            self._cache[key] = np.append(np.cumsum(counts[::-1])[::-1], 0)
        return self._cache[key]

    def _count_sums(self, member_count: int, sizes: Ints) -> Floats:
        exceptions = [np.count_nonzero(sizes != base_size) for base_size in (0, 1)]
        self.charge_budget(member_count**3 * len(sizes) * (16 + int(min(exceptions))) // 8)
        counts = np.zeros((member_count + 2, member_count * len(sizes) + 1))
        count_subset_sums(sizes, int(np.argmin(exceptions)), counts)
        row: Floats = counts[member_count]
        return row


def compute_ranksum_region(
    near: Neighbourhood,
    lists: SortedScores,
    types: Ints,
    active_labels: list[int],
    level: float,
    tau: float,
    budget: int,
) -> tuple[Ints, Floats] | None:
    """Return the labellings that pass and their p-values, or None if `budget` is exceeded."""
    size, label_count = types.shape
    work = allocate_workspace(near, size, label_count)
    allowed, scores = np.empty(types.shape, bool), np.empty(size)
    stored = {type_: lists.get_type_scores(type_) for type_ in set(types.ravel().tolist())}
    distributions, passed = _DistributionCache(budget), {}
    try:
        distributions.charge_budget(
            max(len(active_labels), 2) ** size * (50_000 + 4 * max(map(len, stored.values())))
        )
        for labelling in itertools.product(active_labels, repeat=size):
            labels = np.array(labelling)
            changed = work.changed[: score_labelling(near, labels, allowed, work, scores)]
            own_types, strata, observed = types[np.arange(size), labels], [], 0
            for type_ in sorted(set(own_types.tolist())):
                examples = changed[near.example_types[changed] == type_]
                own = np.sort(scores[own_types == type_])
                removed = np.sort(work.old_scores[examples])
                added = np.sort(np.append(work.new_scores[examples], own))
                sizes = np.zeros(len(stored[type_]) + len(own), np.int64)
                observed += merge_ranks(stored[type_], removed, added, own, sizes)
                strata.append(_Stratum(len(own), sizes))
            tail = distributions.get_tail_counts(strata)
            total = math.prod(math.comb(len(sizes), count) for count, sizes in strata)
            greater, equal = tail[observed + 1], tail[observed] - tail[observed + 1]
            if (p_value := min((greater + tau * equal) / total, 1.0)) > level:
                passed[labelling] = p_value
    except _BudgetExceededError:
        return None
    return np.array(list(passed), np.int64).reshape(-1, size), np.array(list(passed.values()))
