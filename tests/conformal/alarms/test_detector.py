import numpy as np
import pytest

from conformal.alarms.detector import IDLE_EXPIRY_DAYS, AlarmTransition
from conformal.alarms.drift import _BETS, DriftAlarm

THRESHOLD = 1e6


def observe_type(alarm, p_values, type_=0, day=0):
    p_values = np.asarray(p_values, float)
    return alarm.observe_p_values(
        np.full(len(p_values), type_), p_values, np.full(len(p_values), day)
    )


def test_wealth_is_the_sum_over_every_start_of_the_mixed_martingale():
    rng = np.random.default_rng(0)
    types, p_values = rng.integers(3, size=120), rng.random(120) ** 1.3
    alarm = DriftAlarm(1e30)
    alarm.observe_p_values(types, p_values)

    weights = _BETS[:, 2] / _BETS[:, 2].sum()
    for type_ in range(3):
        type_p_values = p_values[types == type_]
        wealth = sum(
            weight * np.prod(1 - share + share * power * type_p_values[start:] ** (power - 1))
            for (share, power, _), weight in zip(_BETS, weights, strict=True)
            for start in range(len(type_p_values))
        )
        assert alarm.get_evidence(3)[type_] == pytest.approx(np.log(wealth) / np.log(1e30))


@pytest.mark.parametrize("type_count", [1, 10, 1_000])
def test_false_alarms_stay_within_the_bound_for_any_number_of_types(type_count):
    rng, count, threshold = np.random.default_rng(type_count), 200_000, 2_000
    transitions = DriftAlarm(threshold).observe_p_values(
        rng.integers(type_count, size=count), rng.random(count)
    )
    assert 0 < sum(transition.firing for transition in transitions) <= count / threshold


def test_a_long_period_without_drift_does_not_delay_detection():
    rng = np.random.default_rng(1)
    fresh, long_running = DriftAlarm(THRESHOLD), DriftAlarm(THRESHOLD)
    observe_type(long_running, rng.random(100_000))
    drifted = rng.random(200) ** 3
    assert observe_type(long_running, drifted)[0].row <= observe_type(fresh, drifted)[0].row


def test_persistent_drift_raises_one_alarm_that_clears_soon_after_it_ends():
    rng, alarm = np.random.default_rng(2), DriftAlarm(THRESHOLD)
    assert [transition.firing for transition in observe_type(alarm, rng.random(50_000) ** 3)] == [
        True
    ]
    assert 1 <= alarm.get_evidence(1)[0] < 1.4
    assert [transition.firing for transition in observe_type(alarm, rng.random(100))] == [False]
    assert len(alarm.get_firing_types()) == 0


def test_only_the_type_that_changed_fires():
    alarm = DriftAlarm(THRESHOLD)
    observe_type(alarm, np.random.default_rng(3).random(500), type_=2)
    observe_type(alarm, [1e-4] * 5, type_=99_999)
    assert alarm.get_firing_types().tolist() == [99_999]


def test_the_alarm_of_an_idle_type_expires():
    alarm = DriftAlarm(THRESHOLD)
    observe_type(alarm, [1e-4] * 5, type_=1, day=100)
    assert observe_type(alarm, [0.5], day=100 + IDLE_EXPIRY_DAYS) == []
    assert observe_type(alarm, [0.5], day=101 + IDLE_EXPIRY_DAYS) == [AlarmTransition(0, 1, False)]


def test_p_values_of_zero_and_one_keep_the_evidence_finite():
    alarm = DriftAlarm(THRESHOLD)
    observe_type(alarm, [0.0] * 1_000 + [1.0] * 1_000)
    assert np.isfinite(alarm.get_evidence(1)).all()
    assert len(alarm.get_firing_types()) == 0


@pytest.mark.parametrize(
    ("types", "p_values", "message"),
    [
        ([0], [np.nan], "between 0 and 1, got nan"),
        ([0], [1.5], "between 0 and 1, got 1.5"),
        ([-1], [0.5], "types must not be negative, got -1"),
        ([0, 0], [0.5], r"equal lengths, got \[2, 1\]"),
    ],
)
def test_invalid_columns_are_rejected(types, p_values, message):
    with pytest.raises(ValueError, match=message):
        DriftAlarm(THRESHOLD).observe_p_values(np.array(types), np.array(p_values))
