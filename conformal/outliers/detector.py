"""Split conformal outlier p-values (Bates et al. 2023) on a stream.

A trial's random draw lets it enter either the reference sample, once it is an example, or the
calibration sample. An object's score is its distance to the reference, and is ranked among the
calibration sample's scores. That sample holds objects whether they get labels or not, so selective
labels don't bias it. Examples replace objects in it only while no objects arrive.

Both samples are renewed at positions that depend on counts alone. New objects don't replace the
calibration sample if they are farther from the examples than it is, and than the examples are from
each other. A shift that no example resembles therefore keeps its small p-values.
"""

from typing import NamedTuple

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Bools, Floats, Ints, State, Vectors
from conformal.kernels.random import fill_uniform
from conformal.outliers.reference import (
    REFERENCE_CAPACITY,
    Reference,
    compute_scores,
    fit_reference,
)
from conformal.outliers.sample import RowSample

_SAMPLING_STREAM, _TAU_STREAM = 16, 17  # independent of the model's streams

_REFERENCE_SHARE = 0.25  # of trials
_RECENT_HORIZON = 512  # offers that half of the reference represents; the rest spans the window
_MIN_REFERENCE_SIZE = 4
_MIN_TRUSTED_CALIBRATION_SIZE = 32  # a smaller sample is replaced without a comparison
_MIN_CALIBRATION_CAPACITY, _MAX_CALIBRATION_CAPACITY = 128, 1024
_NEWEST_COUNT = 15  # candidates that are tested for a recent shift
_MAX_CALIBRATION_FLOATS = 2**20
_MIN_RENEWAL_INTERVAL, _MAX_RENEWAL_INTERVAL = 32, 4096  # objects plus examples
_MAX_EXAMPLES_BETWEEN_OBJECTS = 256  # after more, unpredicted examples calibrate

# Indices into `OutlierDetector._counters`.
_EVENT_COUNT, _NEXT_RENEWAL, _EXAMPLES_SINCE_OBJECT, _OBJECT_CANDIDATES = range(4)

_SAMPLE_NAMES = ("reference", "calibration", "reference_candidates", "calibration_candidates")


class OutlierRanks(NamedTuple):
    """By object."""

    smoothed_p_values: Floats
    unsmoothed_p_values: Floats
    calibration_sizes: Ints

    def get_p_values(self, smoothed: bool) -> Floats:
        return self.smoothed_p_values if smoothed else self.unsmoothed_p_values


class OutlierOperations(NamedTuple):
    """An operation ranks its row if it is `predicted`, and then learns it if it is `learned`."""

    rows: Ints
    predicted: Bools
    learned: Bools
    repeated: Bools  # its row was predicted or learned by an earlier operation


class OutlierDetector:
    def __init__(self, seed: int, shard: int) -> None:
        self._seed, self._shard = seed, shard
        self._reference, self._calibration = RowSample(), RowSample()
        self._reference_candidates, self._calibration_candidates = RowSample(), RowSample()
        self._counters = np.array([0, _MIN_RENEWAL_INTERVAL, _MAX_EXAMPLES_BETWEEN_OBJECTS, 0])
        self._fit: tuple[Reference, Floats] | None = None  # a cache, with the sorted scores

    @property
    def is_empty(self) -> bool:
        """Whether no operation has reached the detector."""
        return not self._counters[_EVENT_COUNT]

    def rank_objects(self, objects: Vectors, trial_indices: Ints) -> OutlierRanks:
        """Change no sample. Until there is a reference, a smoothed p-value is its τ."""
        if len(self._reference) < _MIN_REFERENCE_SIZE:
            scores, calibration_scores = np.zeros(len(objects)), np.zeros(0)
        else:
            reference, calibration_scores = self._get_fit()
            scores = compute_scores(reference, objects)
        tau = self._draw_uniform(_TAU_STREAM, trial_indices)
        return OutlierRanks(*_rank_scores(scores, calibration_scores, tau))

    def learn_examples(self, objects: Vectors, trial_indices: Ints, window: int) -> None:
        learned = np.ones(len(objects), bool)
        operations = OutlierOperations(np.arange(len(objects)), ~learned, learned, ~learned)
        self.run_operations(objects, trial_indices, operations, window)

    def run_operations(
        self, objects: Vectors, trial_indices: Ints, operations: OutlierOperations, window: int
    ) -> OutlierRanks:
        """Return the ranks of the predicted operations. `trial_indices` is by row."""
        draws = self._draw_uniform(_SAMPLING_STREAM, trial_indices)
        is_reference, draws = draws < _REFERENCE_SHARE, draws * 2**16 % 1  # independent bits
        capacity = _MAX_CALIBRATION_FLOATS // objects.shape[1] // 2 * 2
        capacity = min(max(capacity, _MIN_CALIBRATION_CAPACITY), _MAX_CALIBRATION_CAPACITY)
        horizons = int(window * _REFERENCE_SHARE), _RECENT_HORIZON
        parts, position = [], 0
        while position < 2 * len(operations.rows):
            position, ranked, reference_rows, calibration_rows = _route_operations(
                *operations, is_reference, position, self._counters
            )
            if len(ranked):
                parts.append(self.rank_objects(objects[ranked], trial_indices[ranked]))
            self._reference_candidates.offer_rows(
                objects, reference_rows, trial_indices, draws, REFERENCE_CAPACITY, horizons
            )
            self._calibration_candidates.offer_rows(
                objects, calibration_rows, trial_indices, draws, capacity, (window, window)
            )
            if self._counters[_EVENT_COUNT] == self._counters[_NEXT_RENEWAL]:
                self._renew_samples(capacity)
        if len(parts) == 1:
            return parts[0]
        parts.append(OutlierRanks(np.zeros(0), np.zeros(0), np.zeros(0, np.int64)))
        return OutlierRanks(*map(np.concatenate, zip(*parts, strict=True)))

    def remove_trial(self, trial_index: int) -> None:
        """Remove the trial's features from every sample."""
        removed = [getattr(self, f"_{name}").remove_trial(trial_index) for name in _SAMPLE_NAMES]
        if any(removed):
            self._fit = None

    def get_state(self) -> State:
        state = {"counters": self._counters.copy()}
        for name in _SAMPLE_NAMES:
            state |= add_prefix(name, getattr(self, f"_{name}").get_state())
        return state

    def load_state(self, state: State) -> None:
        if state:  # Format 1 has no outlier state.
            self._counters, self._fit = state["counters"].copy(), None
            for name in _SAMPLE_NAMES:
                setattr(self, f"_{name}", RowSample.from_state(select_prefix(name, state)))

    def _draw_uniform(self, stream: int, trial_indices: Ints) -> Floats:
        draws = np.empty(len(trial_indices))
        fill_uniform(self._seed, self._shard, stream, trial_indices, draws)
        return draws

    def _get_fit(self) -> tuple[Reference, Floats]:
        if self._fit is None:
            reference = fit_reference(self._reference.rows)
            self._fit = reference, np.sort(compute_scores(reference, self._calibration.rows))
        return self._fit

    def _renew_samples(self, capacity: int) -> None:
        counters, candidates = self._counters, self._calibration_candidates
        has_new_examples = self._reference_candidates.offered_count > self._reference.offered_count
        if has_new_examples:
            self._reference, self._fit = self._reference_candidates.copy(), None
        # A small reference is renewed sooner: its first examples may follow many objects.
        interval = min(counters[_EVENT_COUNT] // 2, 16 * self._reference.offered_count)
        counters[_NEXT_RENEWAL] += min(max(interval, _MIN_RENEWAL_INTERVAL), _MAX_RENEWAL_INTERVAL)
        if len(candidates) < min(len(self._calibration), capacity):
            return
        accepted = True
        if not counters[_OBJECT_CANDIDATES] or not self._can_compare_candidates():
            self._calibration, self._fit = candidates.copy(), None
        elif has_new_examples or len(self._calibration) < capacity:
            accepted = self._accept_similar_candidates()
        if counters[_OBJECT_CANDIDATES] and (len(candidates) >= capacity or not accepted):
            self._calibration_candidates, counters[_OBJECT_CANDIDATES] = RowSample(), 0

    def _can_compare_candidates(self) -> bool:
        return (
            len(self._reference) >= _MIN_REFERENCE_SIZE
            and len(self._calibration) >= _MIN_TRUSTED_CALIBRATION_SIZE
        )

    def _accept_similar_candidates(self) -> bool:
        """Calibrate on the candidates if they resemble the examples, and return whether they do."""
        reference, candidates = fit_reference(self._reference.rows), self._calibration_candidates
        scores = compute_scores(reference, candidates.rows)
        newest_scores = scores[np.argsort(candidates.trial_indices)[-_NEWEST_COUNT:]]
        example_scores = np.sort(compute_scores(reference, self._reference.rows, True))
        baselines = example_scores, self._get_fit()[1]
        if all(_is_farther(scores, baseline) for baseline in baselines):
            return False
        # A shift that has just begun is too small a share of the candidates for the test above.
        if all(np.median(newest_scores) > each[len(each) * 19 // 20] for each in baselines):
            return False
        self._calibration, self._fit = candidates.copy(), (reference, np.sort(scores))
        return True


def _is_farther(scores: Floats, sorted_baseline: Floats) -> bool:
    """Whether `scores` exceed the median or the 95th percentile of the baseline too often."""
    p_values = _rank_scores(scores, sorted_baseline, np.full(len(scores), 0.5))[0]
    lower_count, tail_count = np.count_nonzero(p_values < 0.5), np.count_nonzero(p_values < 0.05)
    upper_count = np.count_nonzero(p_values > 0.5)
    return bool(lower_count - upper_count > 0.16 * len(scores) or tail_count > 0.085 * len(scores))


@compiled
def _route_operations(
    rows: Ints,
    predicted: Bools,
    learned: Bools,
    repeated: Bools,
    is_reference: Bools,
    position: int,
    counters: Ints,
) -> tuple[int, Ints, Ints, Ints]:
    """Advance to the next renewal. An operation has two positions: ranking, then learning.

    Returns the new position, and the rows to rank, to offer as reference and to calibrate on.
    """
    routed = np.empty((3, min(len(rows), _MAX_RENEWAL_INTERVAL)), np.int64)
    ranked_count = reference_count = calibration_count = 0
    while position < 2 * len(rows) and counters[_EVENT_COUNT] < counters[_NEXT_RENEWAL]:
        operation, is_learning = position // 2, position % 2 == 1
        row, position = rows[operation], position + 1
        if not (learned[operation] if is_learning else predicted[operation]):
            continue
        counters[_EVENT_COUNT] += 1
        calibrates = not (is_reference[row] or repeated[operation])
        if is_learning:
            calibrates &= counters[_EXAMPLES_SINCE_OBJECT] >= _MAX_EXAMPLES_BETWEEN_OBJECTS
            counters[_EXAMPLES_SINCE_OBJECT] += 1
            if is_reference[row]:
                routed[1, reference_count] = row
                reference_count += 1
        else:
            counters[_EXAMPLES_SINCE_OBJECT] = 0
            counters[_OBJECT_CANDIDATES] += calibrates
            routed[0, ranked_count] = row
            ranked_count += 1
        if calibrates:
            routed[2, calibration_count] = row
            calibration_count += 1
    ranked_rows, reference_rows = routed[0][:ranked_count], routed[1][:reference_count]
    return position, ranked_rows, reference_rows, routed[2][:calibration_count]


@compiled
def _rank_scores(scores: Floats, sorted_scores: Floats, tau: Floats) -> tuple[Floats, Floats, Ints]:
    size = len(sorted_scores)
    smoothed, unsmoothed = np.empty(len(scores)), np.empty(len(scores))
    for row, score in enumerate(scores):
        lower_count = not_greater_count = np.searchsorted(sorted_scores, score)
        if lower_count < size and sorted_scores[lower_count] == score:
            not_greater_count = np.searchsorted(sorted_scores, score, side="right")
        tie_count = not_greater_count - lower_count + 1
        smoothed[row] = (size - not_greater_count + tau[row] * tie_count) / (size + 1)
        unsmoothed[row] = (size - lower_count + 1) / (size + 1)
    return smoothed, unsmoothed, np.full(len(scores), size)
