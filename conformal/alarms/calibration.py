"""Detects a type whose published regions have an error rate above their significance levels.

If a trial's probability of error, given the earlier trials, is at most q, this is a fair bet for
any odds ratio ρ above 1:

    ρ / (1 + (ρ − 1) q) on an error, and 1 / (1 + (ρ − 1) q) otherwise.

With immediate labels errors are independent, and q is the trial's level δ. With delayed labels,
regions share a calibration set. A set of n examples has a true error rate distributed as
Beta(δ(n + 1), (1 − δ)(n + 1)), and each trial evaluated since the prediction is evidence about it.
After a lag of L such trials, the error probability follows a Pólya urn, with mean δ and the
variance of a Beta of size

    (n + 2)(n + 1 + L) / L.

So q is an upper quantile of that urn. It equals δ at L = 0, and approaches δ for large n.
"""

import math

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.alarms.detector import (
    AlarmTransition,
    ChangeDetector,
    get_row_capacity,
    require_same_length,
    resize_rows,
)
from conformal.arrays import Bools, Floats, Ints, State

_ODDS_RATIOS = np.array([1.5, 3.2, 8.0, 50.0])
_WEIGHTS = np.array([0.15, 0.65, 0.15, 0.05])
_LOG_TAIL = 7.0  # a calibration set exceeds the bound q with probability at most about e^−7
_MARK_COUNT = 20  # bounds L up to about a million; above that, the bound is the trial count


class CalibrationAlarm(ChangeDetector):
    """With immediate labels, at most one false alarm in `threshold` trials, over all types."""

    def __init__(self, threshold: float) -> None:
        super().__init__(_WEIGHTS, threshold)
        self._counts = np.zeros(1, np.int64)
        self._marks = np.zeros((1, _MARK_COUNT), np.int64)

    def observe_trials(
        self,
        types: Ints,
        errors: Bools,
        levels: Floats,
        *,
        type_sizes: Ints,
        examples_seen: Ints,
        examples_at_label: Ints,
        days: Ints | None = None,
    ) -> list[AlarmTransition]:
        """Update with trials in label order. `days` lets idle alarms expire.

        `type_sizes` counts the type's examples at prediction time. `examples_seen` and
        `examples_at_label` count all learned examples at prediction time and at label time.
        """
        counts = type_sizes, examples_seen, examples_at_label
        require_same_length(types, errors, levels, *counts, days)
        if (rows := get_row_capacity(types)) > len(self._counts):
            self._counts = resize_rows(self._counts, rows, 0)
            self._marks = resize_rows(self._marks, rows, 0)
        lags = _bound_label_lags(types, examples_seen, examples_at_label, self._counts, self._marks)
        return self._apply_bets(types, _compute_log_bets(errors, levels, type_sizes, lags), days)

    def get_state(self) -> State:
        return super().get_state() | {"trials": self._counts.copy(), "marks": self._marks.copy()}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._counts, self._marks = state["trials"].copy(), state["marks"].copy()


@compiled
def _bound_label_lags(
    types: Ints, examples_seen: Ints, examples_at_label: Ints, trial_counts: Ints, marks: Ints
) -> Ints:
    """Bound each trial's lag L, the trials of its type evaluated since its prediction.

    A type's trials are numbered from 1. Mark j holds `examples_at_label` of the latest odd multiple
    of 2^j. The bound is exact at 0, within a factor of 4 otherwise, and uses constant memory.
    """
    lags = np.empty(len(types), np.int64)
    for trial in range(len(types)):
        row = types[trial]
        count = bound = trial_counts[row]
        for mark in range(_MARK_COUNT):
            step = 1 << mark
            if step <= count and marks[row, mark] < examples_seen[trial]:
                bound = min(bound, (count - step) % (2 * step))
            if (count + 1) & (2 * step - 1) == step:
                marks[row, mark] = examples_at_label[trial]
        lags[trial] = bound
        trial_counts[row] += 1
    return lags


@compiled
def bound_error_rate(level: float, type_size: int, lag: int) -> float:
    """Return q: a Bernstein-type bound, capped at the rate if all L trials were errors."""
    urn_size = type_size + 1.0 + lag
    variance = _LOG_TAIL * lag / ((type_size + 2) * urn_size)
    excess = math.sqrt(2 * level * (1 - level) * variance) + variance + _LOG_TAIL / (3 * urn_size)
    return level + min(excess, (1 - level) * lag / urn_size)


@compiled
def _compute_log_bets(errors: Bools, levels: Floats, type_sizes: Ints, lags: Ints) -> Floats:
    log_bets = np.empty((len(errors), len(_ODDS_RATIOS)))
    for trial in range(len(errors)):
        rate = bound_error_rate(levels[trial], type_sizes[trial], lags[trial])
        for bet, odds in enumerate(_ODDS_RATIOS):
            log_bets[trial, bet] = np.log((odds if errors[trial] else 1) / (1 + (odds - 1) * rate))
    return log_bets
