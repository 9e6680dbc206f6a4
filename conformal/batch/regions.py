"""Computes a batch's prediction region, by any of the batch methods."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from conformal.arrays import Bools, Floats, Ints, Vectors
from conformal.batch.ranksum import compute_ranksum_region
from conformal.estimators.base import Neighbourhood
from conformal.kernels.labellings import allocate_workspace
from conformal.kernels.search import OVER_BUDGET, SearchProblem, SearchState, search_labellings
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.p_values import Ranks
from conformal.provisional import ESTABLISHED, select_candidate_labels
from conformal.settings import EXACT_METHODS, Method

# Budgets count elementary steps, not time, so that every CPU gives the same region.
SEARCH_BUDGET = 50_000_000
RANKSUM_BUDGET = 2_000_000_000
MAX_LISTED_LABELS = 100_000  # labellings times objects

Outcome = Literal["empty", "singleton", "multiple"]


@dataclass(frozen=True)
class BatchRegion:
    labels: tuple[str, ...]
    p_values: Floats  # [object, label]: each object's own, before any adjustment for the batch
    members: Bools  # [object, label]: whether some labelling in the region has it
    ranks: Ranks
    levels: Floats  # [object, label]: upper bound on the probability of error
    candidates: Bools  # [object, label]: whether the label was considered; otherwise p is 0
    listed: tuple[Ints, Floats] | None = None  # an exact region: labellings by descending p-value
    over_budget: bool = False  # an exact method gave the product of `sets`, a superset
    level_scales: Floats | None = None  # [object, label]: effective over configured level, if any

    def scale_levels(self, scales: Floats) -> "BatchRegion":
        """Return a product region at its effective levels. `levels` stays as configured."""
        return replace(self, members=self.p_values > self.levels * scales, level_scales=scales)

    @cached_property
    def guaranteed(self) -> Bools:
        """By `[object, label]`: the candidates that are not provisional."""
        return np.asarray(self.candidates & (self.ranks.statuses == ESTABLISHED))

    @cached_property
    def provisional(self) -> list[list[str]]:
        """Each object's candidates that are provisional, and so have no guarantee yet."""
        names: list[list[str]] = [[] for _ in range(len(self.members))]
        for row, label in np.argwhere(self.candidates & ~self.guaranteed).tolist():
            names[row].append(self.labels[label])
        return names

    @cached_property
    def sets(self) -> list[list[str]]:
        """Each object's labels, by descending p-value."""
        rows, labels = np.nonzero(self.members)
        order = np.lexsort((-self.p_values[rows, labels], rows))
        names = [self.labels[label] for label in labels[order].tolist()]
        edges = np.searchsorted(rows, np.arange(len(self.members) + 1)).tolist()
        return [names[start:stop] for start, stop in pairwise(edges)]

    @cached_property
    def labellings(self) -> dict[tuple[str, ...], float] | None:
        """The region's labellings and their p-values, or None if it is the product of `sets`."""
        if self.listed is None:
            return None
        rows, p_values = self.listed
        names = (tuple(self.labels[label] for label in row) for row in rows.tolist())
        return dict(zip(names, p_values.tolist(), strict=True))

    @property
    def outcome(self) -> Outcome:
        return classify_outcome(self.members.sum(axis=1).tolist())


def classify_outcome(region_sizes: list[int]) -> Outcome:
    if 0 in region_sizes:
        return "empty"
    return "singleton" if region_sizes.count(1) == len(region_sizes) else "multiple"


def get_level_divisor(method: Method, declared_size: int) -> int:
    return 1 if method == "independent" else declared_size


def compute_product_region(
    model: Model, ranks: Ranks, groups: Ints, tau: Floats, divisors: Ints, active: Bools
) -> BatchRegion:
    """Threshold each object's p-values at its type's level over its divisor: formula (14).

    The objects may come from many batches. A label that is not `active` has p-value and level 0.
    """
    taxonomy, p_values = model.taxonomy, ranks.compute_p_values(tau)
    if ranks.statuses.any():
        active = select_candidate_labels(active, ranks.statuses, p_values)
    p_values *= active
    levels = taxonomy.levels[taxonomy.type_table[groups]] / divisors[:, None] * active
    return BatchRegion(tuple(taxonomy.labels), p_values, p_values > levels, ranks, levels, active)


def predict_batch(
    model: Model,
    objects: Vectors,
    groups: Ints,
    trial_indices: Ints,
    method: Method,
    declared_size: int,
    budget: int | None = None,
    compute_scale: Callable[[BatchRegion, Ints], float] | None = None,
) -> BatchRegion:
    """Scale levels by `len(objects) / declared_size`. `budget` overrides the method's default.

    `compute_scale(bonferroni_region, groups)` lowers the effective level of an exact method.
    """
    size, tau, exact = len(objects), model.draw_tau(trial_indices), method in EXACT_METHODS
    active = model.taxonomy.stack_label_masks([model.taxonomy.active_label_mask] * size)
    if exact and active.any():
        ranks, near = model.compute_neighbourhood(objects, groups)
    else:
        ranks, _ = model.run(objects, groups, np.arange(size), np.full(size, NO_INDEX))
    divisors = np.full(size, get_level_divisor(method, declared_size))
    region = compute_product_region(model, ranks, groups, tau, divisors, active)
    if not exact:
        return region
    if not (active := region.candidates).any():
        return replace(region, listed=(np.empty((0, size), np.int64), np.empty(0)))

    types = np.ascontiguousarray(model.taxonomy.type_table[groups])
    levels = model.taxonomy.levels[types] * (size / declared_size)
    scale = compute_scale(region, groups) if compute_scale else 1.0
    region = replace(region, levels=levels * active, level_scales=np.where(active, scale, 1.0))
    levels = levels * scale
    types = model.get_ranking_types(groups)
    if method == "ranksum":
        members, labels = active, np.flatnonzero(active.any(axis=0)).tolist()
        listed = compute_ranksum_region(
            near, model.score_lists, types, labels, levels[0, 0], tau[0], budget or RANKSUM_BUDGET
        )
        if listed is not None:
            is_candidate = active[np.arange(size), listed[0]].all(axis=1)
            listed = listed[0][is_candidate], listed[1][is_candidate]
    else:
        table, rankmax = model.score_lists.table, method == "rankmax"
        problem = SearchProblem(table, types, levels, tau[0], rankmax, budget or SEARCH_BUDGET)
        members, listed = _search_region(near, problem, active)
    if listed is None or listed[0].size > MAX_LISTED_LABELS:
        return replace(region, members=members, over_budget=True)
    order = np.lexsort((*listed[0].T[::-1], -listed[1]))
    members = np.zeros(types.shape, bool)
    members[np.arange(size), listed[0]] = True
    listed = listed[0][order], listed[1][order]
    return replace(region, members=members, listed=listed)


def _search_region(
    near: Neighbourhood, problem: SearchProblem, active: Bools
) -> tuple[Bools, tuple[Ints, Floats] | None]:
    """Return the labels that were not pruned, and the exact region unless it is over budget."""
    size, label_count = problem.types.shape
    capacity = min(MAX_LISTED_LABELS // size, label_count**size)
    state = SearchState(
        np.empty((size + 2, size, label_count), bool),
        np.empty(size + 2, np.int64),
        np.empty(size, np.int64),
        np.empty(size, np.int64),
        np.empty(size),
        np.empty((capacity, size), np.int64),
        np.empty(capacity),
    )
    state.allowed[:2] = active
    work = allocate_workspace(near, size, label_count)
    count = search_labellings(near, problem, work, state)
    listed = None if count == OVER_BUDGET else (state.labellings[:count], state.p_values[:count])
    return state.allowed[0].copy(), listed
