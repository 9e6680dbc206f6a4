from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from conformal.alarms.calibration import (
    _LOG_TAIL,
    _MARK_COUNT,
    CalibrationAlarm,
    _bound_label_lags,
    _compute_log_bets,
    bound_error_rate,
)
from tests.support.simulated_trials import make_trials, simulate_trials


def get_raised_alarms(trials, threshold=2e6):
    transitions = CalibrationAlarm(threshold).observe_trials(
        trials.types,
        trials.errors,
        trials.levels,
        type_sizes=trials.type_sizes,
        examples_seen=trials.examples_seen,
        examples_at_label=trials.examples_at_label,
    )
    return [transition for transition in transitions if transition.firing]


@pytest.mark.parametrize("level", [1e-5, 0.05, 0.9])
def test_each_bet_is_fair_at_the_level(level):
    zeros = np.zeros(2, np.int64)
    on_error, on_success = np.exp(
        _compute_log_bets(np.array([True, False]), np.full(2, level), zeros, zeros)
    )
    assert level * on_error + (1 - level) * on_success == pytest.approx(1)
    assert (on_error > 1).all()


@pytest.mark.parametrize("level", [0.001, 0.05, 0.5])
@pytest.mark.parametrize("size", [20, 1_000, 100_000])
@pytest.mark.parametrize("lag", [10, 1_000, 10**5])
def test_error_rate_bound_covers_the_polya_urn(level, size, lag):
    errors, successes = level * (size + 1), (1 - level) * (size + 1)
    max_errors = bound_error_rate(level, size, lag) * (size + 1 + lag) - errors
    assert stats.betabinom.cdf(max_errors + 1e-6, lag, errors, successes) > 1 - np.exp(-_LOG_TAIL)


def test_label_lag_bound_is_within_a_factor_of_4():
    rng = np.random.default_rng(0)
    types, at_label = rng.integers(3, size=5_000), np.arange(5_000)
    seen = np.maximum(at_label - (2 ** rng.uniform(-1, 12, 5_000)).astype(int), 0)
    bound = _bound_label_lags(
        types, seen, at_label, np.zeros(3, np.int64), np.zeros((3, _MARK_COUNT), np.int64)
    )
    exact = np.array([np.sum(types[seen[row] : row] == types[row]) for row in at_label])
    assert ((exact <= bound) & (bound <= 4 * exact)).all()


def test_delayed_labels_raise_false_alarms_only_if_the_lag_is_ignored():
    rng = np.random.default_rng(1)
    trials, _ = simulate_trials(rng, rng.integers(10, size=300_000), delay=10_000, window=500)
    assert get_raised_alarms(trials) == []
    assert len(get_raised_alarms(replace(trials, examples_at_label=np.full(len(trials), -1)))) >= 3


def test_a_tripled_error_rate_is_detected_within_a_median_of_200_trials():
    rng, delays = np.random.default_rng(2), []
    for _ in range(100):
        errors = rng.random(2_000) < np.repeat([0.05, 0.15], 1_000)
        trials = make_trials(np.zeros(2_000), np.ones(2_000), errors=errors)
        delays.append(get_raised_alarms(trials)[0].row - 999)
    assert min(delays) > 0
    assert np.median(delays) <= 200


def test_errors_are_evaluated_against_each_trials_own_level():
    uniforms = np.random.default_rng(3).random(20_000)
    levels = np.tile([0.2, 0.001], 10_000)
    calibrated = make_trials(np.zeros(20_000), uniforms, errors=uniforms <= levels, levels=levels)
    assert get_raised_alarms(calibrated) == []
    # Bonferroni batches of ten whose error rate is the undivided level.
    assert get_raised_alarms(make_trials(np.zeros(20_000), uniforms, levels=np.full(20_000, 0.005)))


def test_drift_of_a_rare_type_with_delayed_labels_is_detected():
    rng = np.random.default_rng(4)
    types = (rng.random(200_000) < 0.002).astype(np.int64)
    scores = rng.random(200_000) + (types == 1) * (np.arange(200_000) > 150_000)
    trials, _ = simulate_trials(rng, types, delay=10_000, scores=scores)
    assert [transition.type for transition in get_raised_alarms(trials)] == [1]
