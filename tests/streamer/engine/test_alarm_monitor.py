import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.alarms import MonitorsDetector, generate_swap_streams, measure_median_delay
from conformal.archive import pack_state, unpack_state
from streamer.engine.alarm_monitor import ALARM_KINDS, HISTORY_LENGTH, AlarmMonitor
from tests.support.simulated_trials import NO_TRIALS, make_trials, select_trials, simulate_trials

NONE_RAISED = dict.fromkeys(ALARM_KINDS, 0)


def run_monitor(predictions=NO_TRIALS, examples=NO_TRIALS):
    monitor = AlarmMonitor()
    monitor.observe_trials(predictions, examples)
    return monitor


def build_summary(monitor, type_names, labels):
    return monitor.take_snapshot(len(type_names), len(labels)).build_summary(type_names, labels)


@pytest.fixture(scope="module")
def drifting_trials():
    """Type 2's scores jump for a while, and a new type comes late."""
    random, indices = np.random.default_rng(0), np.arange(6_000)
    types = random.integers(np.where(indices < 4_000, 3, 6))
    scores = random.random(6_000) + ((types == 2) & (indices // 300 == 7))
    return simulate_trials(random, types, delay=20, scores=scores)


def test_alarms_rise_with_a_failure_and_clear_after_it(drifting_trials):
    summary = json.loads(
        json.dumps(build_summary(run_monitor(*drifting_trials), "abcdef", "abcdef"))
    )
    assert summary["raised"] == dict.fromkeys(ALARM_KINDS, 1) | {"input_drift": 0}
    assert summary["firing"] == []
    raised = [change for change in summary["history"] if change["firing"]]
    assert {(change["kind"], change["type"]) for change in raised} == {
        ("calibration", "c"),
        ("drift", "c"),
        ("pooled_drift", None),
    }
    assert all(2_100 < change["examples"] == change["time_ms"] < 2_400 for change in raised)
    assert summary["history"][:3] == raised


@pytest.mark.parametrize("step_size", [7, 2_000])
def test_state_depends_on_neither_steps_nor_restarts(drifting_trials, step_size):
    monitor = AlarmMonitor()
    for index, start in enumerate(range(0, 6_000, step_size)):
        predictions, examples = (
            select_trials(trials, slice(start, start + step_size)) for trials in drifting_trials
        )
        monitor.observe_trials(NO_TRIALS, examples)
        monitor.observe_trials(predictions, NO_TRIALS)
        if index % 50 == 1:
            state, monitor = pack_state(monitor.get_state()), AlarmMonitor()
            monitor.load_state(unpack_state(state))
    np.testing.assert_equal(monitor.get_state(), run_monitor(*drifting_trials).get_state())


@pytest.mark.parametrize(
    "options",
    [{}, {"delay": 10_000}, {"batch_size": 100}, {"smoothed": False}, {"window": 100}],
    ids=str,
)
def test_exchangeable_events_raise_no_alarm(options):
    random = np.random.default_rng(1)
    trials = simulate_trials(random, random.integers(10, size=100_000), **options)
    assert run_monitor(*trials).raised_counts == NONE_RAISED


def test_exact_batches_that_err_as_a_whole_raise_no_alarm():
    random = np.random.default_rng(2)
    empty = np.repeat(random.random(200) < 0.05, 50)
    trials = make_trials(np.zeros(10_000), random.random(10_000), errors=empty)
    assert run_monitor(trials).raised_counts["calibration"] > 0
    assert run_monitor(replace(trials, bounded=np.ones(10_000, bool))).raised_counts == NONE_RAISED


def test_exact_batches_that_really_fail_raise_the_alarm():
    p_values = np.random.default_rng(3).random(500) ** 3
    trials = make_trials(np.zeros(500), p_values, bounded=np.ones(500, bool))
    assert run_monitor(trials).raised_counts["calibration"] == 1


def test_inactive_labels_do_not_count():
    trials = make_trials(np.zeros(100), np.full(100, 1e-4), active=np.zeros(100, bool))
    assert run_monitor(trials, trials).raised_counts == NONE_RAISED


def test_drift_spread_over_many_types_shows_in_the_pool():
    trials = make_trials(np.arange(1_000), np.random.default_rng(4).random(1_000) ** 2)
    summary = build_summary(run_monitor(examples=trials), [""] * 1_000, [])
    assert summary["firing"] == [{"kind": "pooled_drift", "type": None}]


def test_a_change_of_label_frequencies_shows_in_the_shares_and_raises_no_alarm():
    trials = simulate_trials(np.random.default_rng(5), np.repeat([0, 1], [6_000, 2_000]))
    summary = build_summary(run_monitor(*trials), "abc", "abc")
    assert summary["raised"] == NONE_RAISED
    assert summary["label_shares"] == {
        "a": {"recent": 0, "lifetime": 0.75},
        "b": {"recent": 1, "lifetime": 0.25},
        "c": {"recent": 0, "lifetime": 0},
    }


def test_the_history_keeps_the_newest_changes():
    monitor = run_monitor(examples=make_trials(np.arange(2_000), np.full(2_000, 1e-12)))
    kept = [change.type for change in monitor.get_history() if change.kind == "drift"]
    assert kept == list(range(2_000 - HISTORY_LENGTH, 2_000))
    assert monitor.raised_counts["drift"] == 2_000


def test_swapped_usps_digits_are_detected_within_a_median_of_75_events(data_directory):
    assert (
        measure_median_delay(
            MonitorsDetector(), generate_swap_streams(data_directory, shuffles=1, pairs=7)
        )
        <= 75
    )
