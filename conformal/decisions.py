"""Decides as many objects as a limit on the error rate among decisions allows.

An object's *proposal* is its label of lowest score. Its *bin* is the rank of its confidence in that
label among earlier objects of the same model, so bins keep their meaning when a fit rescales the
scores. Each limit has a histogram of labelled proposals by bin, from which it takes its threshold,
and an error budget, which lowers the limit while decisions err too often. docs/decisions.md proves
the bound.

The arithmetic is +, −, ×, ÷ and √ in a fixed order, so every processor gives the same decisions.
Numba's cache doesn't watch `conformal.significance`: touch this file after changing that one.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.arrays import Bools, Floats, Ints, State
from conformal.kernels.tables import NO_INDEX
from conformal.significance import EARLIER_CALL, compute_level_scale, update_excess
from conformal.storage.array_capacity import ensure_capacity

REVIEW_STREAM = 32  # of τ, for the sample of decisions
MAX_OUTLIER_P_VALUE = 0.01

BIN_COUNT = 201  # Bin 0 holds the objects that no threshold may accept.
NO_THRESHOLD = BIN_COUNT
OVERALL = 0  # the index of the overall limit; label i's is i + 1

# The columns of a histogram: the sums of w, of w for errors, and of w(w − 1), for weights w.
WEIGHT, ERROR_WEIGHT, VARIANCE = range(3)
# The columns of a decision record, in their stored order.
DECISION, PROPOSAL, BIN, STATUS, LIMIT_INDEX = range(5)
RECORD_WIDTH = 5
_EXCESS, _LABEL_COUNT = range(2)  # the columns of the table by limit
_VERSION, _OFFER_COUNT, _INSERTION_COUNT = range(3)  # the reference's counters

_REFERENCE_SIZE, _MIN_REFERENCE_SIZE = 1024, 20
_REFERENCE_STRIDE = 16  # A full reference changes slowly, so that less confidence means fewer bins.
_DECAY_INTERVAL = 32  # labels
_MEMORY_ERRORS, _MIN_MEMORY = 100.0, 2000.0  # A histogram spans max(100 / limit, 2000) labels,
_DEFAULT_MEMORY = 10_000.0  # or this many without a limit.
_REFIT_DECAY = 0.25  # the weight that the previous model's labels keep
_MARGIN = 0.5  # standard errors of sampling; complete labels have none
_RECOVERY_SCALE = 0.5  # of the limit: would-be decisions must err below it to repay the budget
_SCALE_DEGREE = 2  # A limit falls quadratically as its budget is spent.


class Status(IntEnum):
    """Why an object was or wasn't decided. The values are stored."""

    SINGLETON = 1  # decided, under no limit
    CONFIDENT = 2  # decided
    NOT_SINGLETON = 3
    NO_PROPOSAL = 4
    OUTLIER = 5
    NO_EVIDENCE = 6  # no threshold meets the limit
    LOW_CONFIDENCE = 7
    WITHHELD = 8  # a would-be decision: the error budget prevented it


class Proposals(NamedTuple):
    """Objects in the order of their scoring."""

    labels: Ints  # NO_INDEX if the model has no basis for one
    confidences: Floats  # higher is more confident
    score_versions: Ints  # changes wherever the confidences' scale may have changed
    singletons: Ints  # the region's only label, or NO_INDEX
    is_outlier: Bools
    is_published: Bools  # False for a whole example, which calibrates but spends no budget


class DecisionFeedback(NamedTuple):
    """Labels in their order of arrival."""

    positions: Ints  # how many objects of `Proposals` precede the label; never decreasing
    rows: Ints  # its object in `Proposals`, or EARLIER_CALL
    records: Ints  # [label, column]: the object's record, which is filled in unless EARLIER_CALL
    labels: Ints
    weights: Floats  # the inverse of the probability that the object got a label


class _Arrays(NamedTuple):
    histograms: Floats  # [limit, bin, column]
    table: Floats  # [limit, column]
    reference: Floats  # recent confidences: sorted in row 0, and as a ring buffer in row 1
    counters: Ints


class LimitState(NamedTuple):
    limit: float
    effective_limit: float
    excess_errors: float
    threshold: int  # the lowest bin that is accepted, or NO_THRESHOLD


class DecisionThresholds:
    """The rule's state, for labels given as indices. The Engine and `DecisionRule` drive it.

    `limits` is always indexed as OVERALL and then by label, with 0 for no limit.
    """

    def __init__(self, budget: float) -> None:
        self.budget = float(budget)
        self._arrays = _Arrays(
            np.zeros((1, BIN_COUNT, 3)),
            np.zeros((1, 2)),
            np.zeros((2, _REFERENCE_SIZE)),
            np.zeros(3, np.int64),
        )

    def process_events(
        self, proposals: Proposals, feedback: DecisionFeedback, limits: Floats
    ) -> Ints:
        """Return a record for each proposal, and complete `feedback.records`."""
        labels = np.concatenate([proposals.labels, feedback.records[:, PROPOSAL]])
        self._ensure_limit_count(int(labels.max(initial=NO_INDEX)) + 2)
        return _process_events(self._arrays, limits, self.budget, proposals, feedback)

    def get_histogram(self, index: int = OVERALL) -> Floats:
        histograms = self._arrays.histograms
        return histograms[index].copy() if index < len(histograms) else np.zeros((BIN_COUNT, 3))

    def get_limit_state(self, index: int, limit: float) -> LimitState:
        table = self._arrays.table
        excess = float(table[index, _EXCESS]) if index < len(table) else 0.0
        effective = limit * compute_level_scale(excess, self.budget, _SCALE_DEGREE)
        threshold = find_threshold(self.get_histogram(index), effective)
        return LimitState(limit, effective, excess, threshold)

    def reset_budget(self, index: int) -> None:
        self._arrays.table[index : index + 1, _EXCESS] = 0

    def get_state(self) -> State:
        return {name: array.copy() for name, array in self._arrays._asdict().items()}

    def load_state(self, state: State) -> None:
        self._arrays = _Arrays._make(state[name].copy() for name in _Arrays._fields)

    def _ensure_limit_count(self, count: int) -> None:
        histograms, table = (ensure_capacity(each, count) for each in self._arrays[:2])
        self._arrays = self._arrays._replace(histograms=histograms, table=table)


def select_proposals(scores: Floats, candidates: Bools, eligible: Bools) -> tuple[Ints, Floats]:
    """Return each object's label of lowest score, and the confidence: that score, negated.

    The label is NO_INDEX unless it is `eligible`, has no tie, and another label is a candidate.
    """
    if scores.shape[1] < 2:
        return np.full(len(scores), NO_INDEX), np.zeros(len(scores))
    scores, rows = np.where(candidates, scores, np.inf), np.arange(len(scores))
    labels = scores.argmin(axis=1)
    lowest = scores[rows, labels]
    is_unique = np.count_nonzero(scores == lowest[:, None], axis=1) == 1
    is_valid = is_unique & eligible[rows, labels] & (np.count_nonzero(candidates, axis=1) > 1)
    return np.where(is_valid, labels, NO_INDEX), -lowest


def select_singletons(members: Bools) -> Ints:
    """Return each region's only label, or NO_INDEX."""
    is_singleton = np.count_nonzero(members, axis=1) == 1
    return np.where(is_singleton, members @ np.arange(members.shape[1]), NO_INDEX)


def has_valid_records(records: Ints, label_count: int) -> bool:
    """Whether the compiled pass, which checks no bounds, can index with `records`."""
    lowest, ends = (NO_INDEX, NO_INDEX, 0), (label_count, label_count, BIN_COUNT)
    if records.shape[1:] != (RECORD_WIDTH,):
        return False
    return bool(((records[:, :STATUS] >= lowest) & (records[:, :STATUS] < ends)).all())


def compute_curve(histogram: Floats) -> tuple[Floats, Floats]:
    """Return the automated share and its error rate at each threshold, highest first."""
    bins = histogram[:0:-1]
    sums = bins[bins[:, WEIGHT] > 0].cumsum(axis=0)
    accepted = sums[:, WEIGHT]
    return accepted / histogram[:, WEIGHT].sum(), sums[:, ERROR_WEIGHT] / accepted


def estimate_automated_share(histogram: Floats, limit: float) -> float:
    """Return the share of the histogram's objects that the threshold for `limit` accepts."""
    accepted = histogram[find_threshold(histogram, limit) :, WEIGHT].sum()
    return float(accepted / histogram[:, WEIGHT].sum()) if accepted else 0.0


def convert_bin_to_rank(bin_: int) -> float | None:
    """Return the share of objects below `bin_`, or None for bin 0 and NO_THRESHOLD."""
    return (bin_ - 1) / (BIN_COUNT - 1) if 0 < bin_ < BIN_COUNT else None


@compiled
def find_threshold(histogram: Floats, limit: float) -> int:
    """Return the lowest bin from which (errors + 1 + margin) / (accepted + 1) ≤ `limit`."""
    threshold, accepted, errors, variance = NO_THRESHOLD, 1.0, 1.0, 0.0
    for index in range(BIN_COUNT - 1, 0, -1):
        accepted += histogram[index, WEIGHT]
        errors += histogram[index, ERROR_WEIGHT]
        variance += histogram[index, VARIANCE]
        slack = limit * accepted - errors
        is_within_limit = slack >= 0 and slack * slack >= _MARGIN * _MARGIN * limit * variance
        if is_within_limit and histogram[index, WEIGHT] > 0:
            threshold = index
    return threshold


@compiled
def _process_events(
    arrays: _Arrays, limits: Floats, budget: float, objects: Proposals, labels: DecisionFeedback
) -> Ints:
    """The ordered pass: before each object, apply the labels that precede it."""
    records, index = np.empty((len(objects.labels), RECORD_WIDTH), np.int64), 0
    thresholds = np.full((len(limits), 2), NO_INDEX)  # cached until the limit's next label
    for row in range(len(records) + 1):
        while index < len(labels.positions) and labels.positions[index] <= row:
            record = labels.records[index]
            if labels.rows[index] != EARLIER_CALL:
                for column in range(RECORD_WIDTH):
                    record[column] = records[labels.rows[index], column]
            _apply_label(
                arrays, limits, budget, record, labels.labels[index], labels.weights[index]
            )
            thresholds[OVERALL, 0] = thresholds[record[PROPOSAL] + 1, 0] = NO_INDEX
            index += 1
        if row == len(records):
            break
        if objects.score_versions[row] != arrays.counters[_VERSION]:
            _start_version(arrays, objects.score_versions[row])
            thresholds.fill(NO_INDEX)
        _decide_object(arrays, limits, budget, thresholds, objects, row, records[row])
    return records


@compiled
def _start_version(arrays: _Arrays, version: int) -> None:
    histograms, _, _, counters = arrays
    counters[_VERSION], counters[_OFFER_COUNT], counters[_INSERTION_COUNT] = version, 0, 0
    for index in range(len(histograms)):
        _decay_histogram(histograms[index], _REFIT_DECAY)


@compiled
def _decay_histogram(histogram: Floats, factor: float) -> None:
    for index in range(BIN_COUNT):
        histogram[index, WEIGHT] *= factor
        histogram[index, ERROR_WEIGHT] *= factor
        histogram[index, VARIANCE] *= factor * factor


@compiled
def _rank_confidence(reference: Floats, counters: Ints, confidence: float) -> int:
    """Return the bin of `confidence`, and offer it to the reference."""
    values, size = reference[0], min(counters[_INSERTION_COUNT], _REFERENCE_SIZE)
    rank = int(np.searchsorted(values[:size], confidence))
    bin_ = 1 + (BIN_COUNT - 1) * rank // (size + 1) if size >= _MIN_REFERENCE_SIZE else 0
    counters[_OFFER_COUNT] += 1
    if size < _REFERENCE_SIZE or counters[_OFFER_COUNT] % _REFERENCE_STRIDE == 0:
        slot, index = counters[_INSERTION_COUNT] % _REFERENCE_SIZE, size
        if size == _REFERENCE_SIZE:
            index = int(np.searchsorted(values, reference[1, slot]))
        for source in range(index, rank, -1):
            values[source] = values[source - 1]
        for source in range(index, rank - 1):
            values[source] = values[source + 1]
        values[rank - 1 if index < rank else rank] = reference[1, slot] = confidence
        counters[_INSERTION_COUNT] += 1
    return int(bin_)


@compiled
def _decide_object(
    arrays: _Arrays,
    limits: Floats,
    budget: float,
    thresholds: Ints,
    objects: Proposals,
    row: int,
    record: Ints,
) -> None:
    proposal, singleton, bin_ = objects.labels[row], objects.singletons[row], 0
    if proposal != NO_INDEX:
        bin_ = _rank_confidence(arrays.reference, arrays.counters, objects.confidences[row])
    decision, status, limit_index = NO_INDEX, Status.CONFIDENT, OVERALL
    if limits[OVERALL] == limits[proposal + 1] == limits[singleton + 1] == 0:
        decision = singleton
        status = Status.NOT_SINGLETON if singleton == NO_INDEX else Status.SINGLETON
    elif proposal == NO_INDEX:
        status = Status.NO_PROPOSAL
    elif objects.is_outlier[row]:
        status = Status.OUTLIER
    elif limits[OVERALL] == limits[proposal + 1] == 0:
        status = Status.LOW_CONFIDENCE  # The model prefers another label to the limited singleton.
    else:
        for index in (proposal + 1, OVERALL):
            if limits[index] > 0 and status == Status.CONFIDENT:
                if thresholds[index, 0] == NO_INDEX:
                    _update_thresholds(arrays, index, limits[index], budget, thresholds[index])
                status, limit_index = _compare_bin(bin_, thresholds[index]), index
        decision = proposal if status == Status.CONFIDENT else NO_INDEX
    if not objects.is_published[row]:
        decision = NO_INDEX
        status = Status.LOW_CONFIDENCE if status == Status.WITHHELD else status
    record[DECISION], record[PROPOSAL] = decision, proposal
    record[BIN] = 0 if objects.is_outlier[row] else bin_
    record[STATUS], record[LIMIT_INDEX] = status.value, limit_index


@compiled
def _update_thresholds(arrays: _Arrays, index: int, limit: float, budget: float, out: Ints) -> None:
    """Write the threshold of decisions, and that of would-be decisions."""
    histogram = arrays.histograms[index]
    scale = compute_level_scale(arrays.table[index, _EXCESS], budget, _SCALE_DEGREE)
    out[0] = out[1] = find_threshold(histogram, limit * scale)
    if scale < _RECOVERY_SCALE:
        out[1] = find_threshold(histogram, limit * _RECOVERY_SCALE)
    if scale < 1 and out[1] == NO_THRESHOLD:
        out[1] = find_threshold(histogram, limit)


@compiled
def _compare_bin(bin_: int, thresholds: Ints) -> Status:
    if bin_ >= thresholds[0]:
        return Status.CONFIDENT
    if bin_ >= thresholds[1]:
        return Status.WITHHELD
    is_unknown = thresholds[1] == NO_THRESHOLD or bin_ == 0
    return Status.NO_EVIDENCE if is_unknown else Status.LOW_CONFIDENCE


@compiled
def _apply_label(
    arrays: _Arrays, limits: Floats, budget: float, record: Ints, label: int, weight: float
) -> None:
    if weight == 0:
        return
    proposal, status, limit_index = record[PROPOSAL], record[STATUS], record[LIMIT_INDEX]
    error, is_accepted = proposal != label, status == Status.CONFIDENT.value
    # The overall threshold applies only to what the labels' own thresholds accept.
    overall_bin = record[BIN] if is_accepted or limit_index == OVERALL else 0
    _add_to_histogram(arrays, OVERALL, limits[OVERALL], overall_bin, error, weight)
    if proposal == NO_INDEX:
        return
    _add_to_histogram(arrays, proposal + 1, limits[proposal + 1], record[BIN], error, weight)
    for index in (OVERALL, proposal + 1):
        is_withheld = status == Status.WITHHELD.value and limit_index == index
        if limits[index] > 0 and (record[DECISION] == proposal or is_withheld):
            # A sample's excess varies √weight times as much as that of complete labels, so the
            # weighted excess gets a budget that is √weight times as wide.
            old = arrays.table[index, _EXCESS]
            new = update_excess(old, error, limits[index], math.sqrt(weight))
            arrays.table[index, _EXCESS] = min(new, max(old, budget)) if is_withheld else new


@compiled
def _add_to_histogram(
    arrays: _Arrays, index: int, limit: float, bin_: int, error: bool, weight: float
) -> None:
    histogram = arrays.histograms[index]
    histogram[bin_, WEIGHT] += weight
    histogram[bin_, ERROR_WEIGHT] += weight if error else 0.0
    histogram[bin_, VARIANCE] += weight * max(weight - 1, 0.0)
    arrays.table[index, _LABEL_COUNT] += 1
    if arrays.table[index, _LABEL_COUNT] % _DECAY_INTERVAL == 0:
        memory = max(_MEMORY_ERRORS / limit, _MIN_MEMORY) if limit > 0 else _DEFAULT_MEMORY
        _decay_histogram(histogram, 1 - _DECAY_INTERVAL / memory)
