"""Detects a change in the objects, without labels.

Seven events are counted in each block of objects: three tails of small outlier p-values, two of
large ones, empty regions, and regions above the recent median size. Each has an upper bound q on
its probability, and is bet on as the calibration alarm bets on errors.

For a tail of p-values, q allows for the finite calibration sample that all the objects share.
Regions change as the model learns, so their q is the recent rate plus a tolerance: they can only
report a surge, and the surge becomes the baseline after a few thousand objects.
"""

import functools

import numpy as np

from conformal.alarms.calibration import bound_error_rate
from conformal.alarms.compiled import compiled
from conformal.alarms.detector import AlarmTransition, ChangeDetector, require_same_length
from conformal.arrays import Floats, Ints, State

BLOCK_SIZE = 16

_TAILS = np.array([0.02, 0.1, 0.5, 0.5, 0.1])  # probabilities
_LOWER_TAIL_COUNT = 3
_EMPTY, _LARGE, _EVENT_COUNT = range(len(_TAILS), len(_TAILS) + 3)
_ODDS_RATIOS = np.array([1.6, 5.0, 40.0])

_MIN_TYPE_SIZE = 100  # one example can move a smaller type's label into most regions
_BASELINE_DECAY = 1 - BLOCK_SIZE / 2000
_MIN_BASELINE_WEIGHT = 64

# The columns of an object's summary.
_P_VALUE, _CALIBRATION_SIZE, _IS_EMPTY, _REGION_SIZE, _LABEL_COUNT, _LEVEL = range(6)
# A baseline is a decayed count of empty regions, what its sizes depend on, and counts by size.
_BASELINE_EMPTY, _BASELINE_LABEL_COUNT, _BASELINE_LEVEL, _BASELINE_SIZES = range(4)
_SIZE_BIN_COUNT = 1024


class InputDriftAlarm(ChangeDetector):
    """Raises at most one false alarm in `threshold` objects on average, while the bounds hold."""

    def __init__(self, threshold: float) -> None:
        super().__init__(np.ones(_EVENT_COUNT * len(_ODDS_RATIOS)), threshold / BLOCK_SIZE)
        self._arrays["open_block"] = np.zeros((0, _LEVEL + 1))
        self._arrays["baseline"] = np.zeros(_BASELINE_SIZES + _SIZE_BIN_COUNT)

    def observe_objects(
        self,
        outlier_p_values: Floats,
        calibration_sizes: Ints,
        p_values: Floats,
        type_sizes: Ints,
        level: float,
    ) -> list[AlarmTransition]:
        """Update with objects in order. `outlier_p_values` must be smoothed.

        `p_values` and `type_sizes` are by `[object, label]`, and regions are taken at `level`.
        """
        require_same_length(outlier_p_values, calibration_sizes, p_values, type_sizes)
        require_same_length(p_values.T, type_sizes.T)
        open_block = self._arrays["open_block"]
        summaries = _summarise_objects(
            outlier_p_values, calibration_sizes, p_values, type_sizes, level
        )
        summaries = np.concatenate([open_block, summaries])
        stop = len(summaries) // BLOCK_SIZE * BLOCK_SIZE
        self._arrays["open_block"] = summaries[stop:].copy()
        if not stop:
            return []
        blocks = summaries[:stop].reshape(-1, BLOCK_SIZE, summaries.shape[1])
        sizes = blocks[:, :, _CALIBRATION_SIZE].min(axis=1).tolist()
        tail_bounds = np.array([_bound_tail_rates(int(size)) for size in sizes])
        log_bets = _compute_log_bets(blocks, tail_bounds, self._arrays["baseline"])
        transitions = self._apply_bets(np.zeros(len(blocks), np.int64), log_bets, None)
        last_row = BLOCK_SIZE - 1 - len(open_block)
        return [each._replace(row=each.row * BLOCK_SIZE + last_row) for each in transitions]

    def load_state(self, state: State) -> None:
        if state:  # Format 1 has no such alarm.
            super().load_state(state)


@functools.cache
def _bound_tail_rates(calibration_size: int) -> Floats:
    return np.array([bound_error_rate(tail, calibration_size, 10**9) for tail in _TAILS])


@compiled
def _summarise_objects(
    outlier_p_values: Floats,
    calibration_sizes: Ints,
    p_values: Floats,
    type_sizes: Ints,
    level: float,
) -> Floats:
    summaries = np.empty((len(p_values), _LEVEL + 1))
    for row in range(len(p_values)):
        member_count = region_size = label_count = 0
        for label in range(p_values.shape[1]):
            is_member = p_values[row, label] > level
            is_counted = type_sizes[row, label] >= _MIN_TYPE_SIZE
            member_count += is_member
            region_size += is_member & is_counted
            label_count += is_counted
        summaries[row, _P_VALUE] = outlier_p_values[row]
        summaries[row, _CALIBRATION_SIZE] = calibration_sizes[row]
        summaries[row, _IS_EMPTY] = member_count == 0 and label_count > 0
        summaries[row, _REGION_SIZE] = min(region_size, _SIZE_BIN_COUNT - 1)
        summaries[row, _LABEL_COUNT], summaries[row, _LEVEL] = label_count, level
    return summaries


@compiled
def _compute_log_bets(blocks: Floats, tail_bounds: Floats, baseline: Floats) -> Floats:
    log_bets = np.empty((len(blocks), _EVENT_COUNT * len(_ODDS_RATIOS)))
    counts, bounds = np.empty(_EVENT_COUNT), np.empty(_EVENT_COUNT)
    for index, block in enumerate(blocks):
        counts[:], bounds[:_EMPTY] = 0, tail_bounds[index]
        for row in range(BLOCK_SIZE):
            p_value = block[row, _P_VALUE]
            for tail in range(len(_TAILS)):
                is_lower = tail < _LOWER_TAIL_COUNT
                counts[tail] += (p_value if is_lower else 1 - p_value) <= _TAILS[tail]
        _count_region_events(block, baseline, counts, bounds)
        for event in range(_EVENT_COUNT):
            for bet, odds in enumerate(_ODDS_RATIOS):
                cost = BLOCK_SIZE * np.log(1 + (odds - 1) * min(bounds[event], 1))
                log_bets[index, event * len(_ODDS_RATIOS) + bet] = (
                    counts[event] * np.log(odds) - cost
                )
    return log_bets


@compiled
def _count_region_events(block: Floats, baseline: Floats, counts: Floats, bounds: Floats) -> None:
    """Write the counts and bounds of empty and large regions, and add `block` to `baseline`."""
    label_count, level = block[:, _LABEL_COUNT].max(), block[:, _LEVEL].max()
    if label_count > baseline[_BASELINE_LABEL_COUNT] or level != baseline[_BASELINE_LEVEL]:
        baseline[:] = 0
        baseline[_BASELINE_LABEL_COUNT], baseline[_BASELINE_LEVEL] = label_count, level
    size_weights = baseline[_BASELINE_SIZES:][: int(baseline[_BASELINE_LABEL_COUNT]) + 1]
    weight, median = size_weights.sum(), 0
    weight_above = weight - size_weights[0]
    while weight_above > weight / 2:
        median += 1
        weight_above -= size_weights[median]
    tolerance = 0.1 + 3 / np.sqrt(weight + 50)
    bounds[_EMPTY] = max(level, baseline[_BASELINE_EMPTY] / max(weight, 1)) + tolerance
    bounds[_LARGE] = weight_above / weight + tolerance if weight >= _MIN_BASELINE_WEIGHT else 1
    size_weights *= _BASELINE_DECAY
    for row in range(BLOCK_SIZE):
        counts[_EMPTY] += block[row, _IS_EMPTY]
        counts[_LARGE] += block[row, _REGION_SIZE] > median
        size_weights[int(block[row, _REGION_SIZE])] += 1
    baseline[_BASELINE_EMPTY] = baseline[_BASELINE_EMPTY] * _BASELINE_DECAY + counts[_EMPTY]
