"""Adaptive significance levels: an error budget for each type, which holds on any data.

A type's effective level is its configured level times `compute_level_scale` of the largest of:

- its excess errors, which need labels and give the bound;
- the excess of empty regions, pooled over all types;
- its inclusion deficit: how many fewer regions have contained it than its recent rate predicts.

The last two need no label, so they react while labels are still pending. docs/method.md proves the
bound. The arithmetic is +, −, × and ÷ in a fixed order, so every processor gives the same levels.
"""

from typing import NamedTuple

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.arrays import Bools, Floats, Ints, State
from conformal.storage.array_capacity import ensure_capacity

# The columns of the table by type, in their stored order.
_EXCESS, _DEFICIT, _INCLUSION_RATE, _CANDIDATE_COUNT, _PEAK_EXCESS = range(5)

_TOLERATED_SHARE = 0.1  # of the budget: an excess up to this lowers no level
_SCALE_DEGREE = 3  # Under drift, true labels' p-values are near 0, so a linear fall reacts late.
_MIN_SMOOTHING = 0.0005  # the inclusion rate averages about the last 2,000 objects,
_SMOOTHING_COUNT = 10.0  # and before that the last tenth, since a new model improves quickly
# An inclusion rate q adds no deficit down to q × (1 − _ODDS_TOLERANCE × (1 − q) − _RATE_TOLERANCE).
_ODDS_TOLERANCE, _RATE_TOLERANCE = 0.2, 0.01

EARLIER_CALL = -1  # in `LabelFeedback.rows`


class Candidates(NamedTuple):
    """Objects in the order of their predictions. Each array is indexed by `[object, label]`."""

    types: Ints
    p_values: Floats
    levels: Floats  # the configured threshold, such as δ/k; 0 for a label that isn't a candidate
    has_examples: Bools  # if not, the p-value is uninformative, and no inclusion is counted


class LabelFeedback(NamedTuple):
    """Labels of published predictions, in their order of arrival."""

    positions: Ints  # how many objects of `Candidates` precede the label; never decreasing
    rows: Ints  # its object in `Candidates`, or EARLIER_CALL
    labels: Ints
    types: Ints
    errors: Bools  # read only for EARLIER_CALL
    levels: Floats  # likewise: its entry in `Candidates.levels`
    weights: Floats  # multiplies both the error and its allowance


NO_CANDIDATES = Candidates._make(np.empty((0, 0), dtype) for dtype in ("i8", "f8", "f8", "?"))
NO_FEEDBACK = LabelFeedback._make(
    np.empty(0, dtype) for dtype in ("i8", "i8", "i8", "i8", "?", "f8", "f8")
)


@compiled
def update_excess(excess: float, error: bool, level: float, weight: float) -> float:
    """Return the excess errors after one evaluated prediction whose allowance is `level`."""
    return max(0.0, excess + weight * ((1.0 if error else 0.0) - level))


@compiled
def compute_level_scale(excess: float, budget: float, degree: int) -> float:
    """Return 1 up to a tenth of `budget`, falling to 0 at `budget` as a power of `degree`."""
    remaining = min(1.0, max(0.0, (budget - excess) / ((1 - _TOLERATED_SHARE) * budget)))
    scale = 1.0
    for _ in range(degree):
        scale *= remaining
    return scale


class ErrorBudgets:
    """The rule's state, for types given as indices. The Engine and `AdaptiveLevels` drive it."""

    def __init__(self, budget: float) -> None:
        self.budget = float(budget)
        self._table: Floats = np.zeros((0, 5))
        self._empty_excess: Floats = np.zeros(1)

    def process_events(self, candidates: Candidates, feedback: LabelFeedback) -> Floats:
        """Return the scale of each candidate's level: it is in the region if p > level × scale."""
        last_type = max(candidates.types.max(initial=-1), feedback.types.max(initial=-1))
        self._table = ensure_capacity(self._table, int(last_type) + 1)
        return _process_events(self._table, self._empty_excess, self.budget, candidates, feedback)

    def get_excess_errors(self, type_count: int) -> Floats:
        return ensure_capacity(self._table, type_count)[:type_count, _EXCESS].copy()

    def take_peak_excess_errors(self, type_count: int) -> Floats:
        """Return each type's largest excess after a label since the last call, or 0."""
        peaks = ensure_capacity(self._table, type_count)[:type_count, _PEAK_EXCESS].copy()
        self._table[:, _PEAK_EXCESS] = 0
        return peaks

    def get_level_scales(self, type_count: int) -> Floats:
        """Return the scale that each type's next prediction would get."""
        table = ensure_capacity(self._table, type_count)[:type_count]
        return _compute_type_scales(table, self._empty_excess[0], self.budget)

    def get_state(self) -> State:
        return {"types": self._table.copy(), "empty_excess": self._empty_excess.copy()}

    def load_state(self, state: State) -> None:
        self._table, self._empty_excess = state["types"].copy(), state["empty_excess"].copy()


@compiled
def _compute_type_scale(table: Floats, type_: int, empty_excess: float, budget: float) -> float:
    excess = max(table[type_, _EXCESS], table[type_, _DEFICIT], empty_excess)
    return compute_level_scale(excess, budget, _SCALE_DEGREE)


@compiled
def _compute_type_scales(table: Floats, empty_excess: float, budget: float) -> Floats:
    scales = np.empty(len(table))
    for type_ in range(len(table)):
        scales[type_] = _compute_type_scale(table, type_, empty_excess, budget)
    return scales


@compiled
def _process_events(
    table: Floats, empty_excess: Floats, budget: float, objects: Candidates, labels: LabelFeedback
) -> Floats:
    """The ordered pass: before each object, apply the labels that precede it."""
    scales, index = np.ones(objects.levels.shape), 0
    for row in range(len(scales) + 1):
        while index < len(labels.positions) and labels.positions[index] <= row:
            source, label, type_ = labels.rows[index], labels.labels[index], labels.types[index]
            error, level = labels.errors[index], labels.levels[index]
            if source != EARLIER_CALL:
                level = objects.levels[source, label]
                error = objects.p_values[source, label] <= level * scales[source, label]
            if level > 0:  # No level could have included a label that wasn't a candidate.
                excess = update_excess(table[type_, _EXCESS], error, level, labels.weights[index])
                table[type_, _EXCESS] = excess
                table[type_, _PEAK_EXCESS] = max(excess, table[type_, _PEAK_EXCESS])
            index += 1
        if row < len(scales):
            empty_excess[0] = _predict_object(table, empty_excess[0], budget, objects, row, scales)
    return scales


@compiled
def _predict_object(
    table: Floats, empty_excess: float, budget: float, objects: Candidates, row: int, scales: Floats
) -> float:
    """Fill `scales[row]`, update the inclusion deficits, and return the new `empty_excess`."""
    types, p_values, levels, has_examples = objects
    for label in range(scales.shape[1]):
        if levels[row, label] > 0:
            scales[row, label] = _compute_type_scale(table, types[row, label], empty_excess, budget)
    is_empty, max_level = True, 0.0
    for label in range(scales.shape[1]):
        type_, p_value, level = types[row, label], p_values[row, label], levels[row, label]
        included = level > 0 and p_value > level * scales[row, label]
        is_empty, max_level = is_empty and not included, max(max_level, level)
        if level > 0 and has_examples[row, label]:
            rate, count = table[type_, _INCLUSION_RATE], table[type_, _CANDIDATE_COUNT]
            expected = rate * (1 - _ODDS_TOLERANCE * (1 - rate) - _RATE_TOLERANCE)
            deficit = table[type_, _DEFICIT] + expected - (1.0 if included else 0.0)
            table[type_, _DEFICIT] = min(budget, max(0.0, deficit))
            # The rate is that of the configured level, or a lowered level would sustain itself.
            smoothing = max(_MIN_SMOOTHING, _SMOOTHING_COUNT / (count + _SMOOTHING_COUNT))
            table[type_, _INCLUSION_RATE] += smoothing * ((1.0 if p_value > level else 0.0) - rate)
            table[type_, _CANDIDATE_COUNT] = count + 1
    return update_excess(empty_excess, is_empty, max_level, 1.0) if max_level else empty_excess
