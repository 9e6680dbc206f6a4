"""Workers are killed at every step of the commit, in a checkpoint, in recovery and at random."""

import pytest

from streamer.engine.events import ModelActivated
from tests.support.application import wait_until
from tests.support.crashes import (
    TrafficGenerator,
    TrafficMix,
    drain_and_assert_exactly_once,
    kill_workers_repeatedly,
)
from tests.support.service_helpers import read_journal_entries

OTHER_MODELS = {
    "inductive": (
        {"model.mode": "inductive", "model.index": "IVF4,Flat", "model.window": 4_000},
        TrafficMix(),
    ),
    "learned": ({"model.distance": "learned", "model.fit_after": 60}, TrafficMix()),
    "rankmax": ({"batch.method": "rankmax"}, TrafficMix(batched=0.8)),
    "lac": (
        {"model.measure": "lac", "model.labels": ["0", "1", "2"]},
        TrafficMix(probabilities=True),
    ),
}


def list_activations(app):
    events = (event for entry in read_journal_entries(app) for event in entry.events)
    return [event for event in events if isinstance(event, ModelActivated)]


def check_kills(app, kill_count, mix=None, seed=0):
    traffic = TrafficGenerator(app, mix, seed)
    kill_counts = kill_workers_repeatedly(traffic, kill_count, seed)
    drain_and_assert_exactly_once(traffic)
    print(f"{traffic.sent_count} records, killed at {dict(kill_counts)}")
    return kill_counts


def test_a_kill_at_each_failpoint_loses_and_repeats_nothing(app):
    assert check_kills(app, kill_count=10).keys() >= {
        "committing",
        "committed",
        "writing_manifest",
        "replaying",
    }


@pytest.mark.parametrize("name", OTHER_MODELS)
@pytest.mark.chaos
def test_other_models_survive_kills(app, name):
    settings, mix = OTHER_MODELS[name]
    app.settings |= settings
    app.settings["kafka.step_records"] = 300
    traffic = TrafficGenerator(app, mix, seed=1)
    traffic.send_records(7_000 if name == "inductive" else 300)  # enough for a fit
    kill_workers_repeatedly(traffic, kill_count=2, seed=1, kill_points=["idle", "committing"])
    if name in ("inductive", "learned"):
        app.fork_worker()
        wait_until(lambda: list_activations(app), "a fit")
    drain_and_assert_exactly_once(traffic)
    fits = list_activations(app)
    assert bool(fits) == (name in ("inductive", "learned"))
    assert len({fit.request_id for fit in fits}) == len(fits)  # Recovery repeated no fit.


@pytest.mark.chaos
@pytest.mark.timeout(3_600)
def test_two_hundred_kills_lose_and_repeat_nothing(app):
    kill_counts = check_kills(app, kill_count=200, seed=2)
    assert min(kill_counts["writing_manifest"], kill_counts["replaying"]) >= 10


@pytest.mark.chaos
@pytest.mark.timeout(1_800)
@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models_survive_many_kills(app, name):
    settings, mix = OTHER_MODELS[name]
    app.settings |= settings
    check_kills(app, kill_count=27, mix=mix, seed=3)
