"""Deferred fits as events, and refits after a retraction."""

import io
from dataclasses import replace

import numpy as np
import pytest

from conformal.archive import pack_state, select_prefix, unpack_state
from conformal.limits import Limits
from conformal.training import metric_selection
from conformal.training.artifact_cache import FittedArtifactCache
from streamer.config.load import load_config
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured, TrainingFailed
from streamer.files.export import ExportWriter, read_export
from streamer.replay.driver import ReplayDriver
from streamer.report.collector import ResultCollector
from streamer.report.summary import build_summary
from streamer.report.verdict import build_findings
from tests.support.events import (
    generate_mixed_events,
    make_engine,
    make_example,
    make_retraction,
    make_tick,
)
from tests.support.fits import force_rank_metric, train_pending_fits

LIMITS = Limits(max_exact_search_size=40, landmark_count=4, tree_count=5)
LEARNED = {"distance": "learned", "fit_after": 120}
CLUSTERED = {"mode": "inductive", "probes": 1}
HOUR_SECONDS = 3600
SECRET = np.float32(987.654)


@pytest.fixture(autouse=True)
def rank_metric(monkeypatch):
    force_rank_metric(monkeypatch)


def make_deferred_engine(**settings):
    settings = make_engine(**settings).settings
    return Engine(replace(settings, deferred_training=True), limits=LIMITS)


def restart_engine(engine):
    return Engine.from_state(unpack_state(pack_state(engine.get_state())), LIMITS)


def serve_events(engine, events):
    """Activate each fit a step after its start. Return the journal and the predictions."""
    journal, predictions = [Reconfigured(engine.settings)], []
    for start in range(0, len(events), 150):
        step = [*events[start : start + 150], *train_pending_fits(engine)]
        journal += step
        predictions += engine.step(step).predictions
    return journal, predictions


def forbid_training(monkeypatch):
    monkeypatch.setattr(FittedArtifactCache, "get_or_fit", lambda *_: pytest.fail("trained"))


@pytest.mark.parametrize("settings", [LEARNED, CLUSTERED, LEARNED | CLUSTERED], ids=str)
def test_a_replay_with_other_steps_and_restarts_is_equal_and_does_not_train(settings, monkeypatch):
    served = make_deferred_engine(window=300, **settings)
    journal, expected = serve_events(served, generate_mixed_events(0, 800))
    assert served.counters.build_summary()["counts"]["activated_fits"] >= 2
    forbid_training(monkeypatch)
    engine, predictions = make_deferred_engine(window=300, **settings), []
    for start in range(0, len(journal), 61):
        predictions += engine.step(journal[start : start + 61]).predictions
        engine = restart_engine(engine)
    assert predictions == expected


def test_an_export_replays_its_fits_and_trains_only_under_other_settings(monkeypatch):
    engine, stream = make_deferred_engine(**LEARNED), io.BytesIO()
    journal, expected = serve_events(engine, generate_mixed_events(0, 400))
    ExportWriter(stream).write(0, [*journal, TrainingFailed("0/metric#9", "no memory")])
    steps = list(read_export("export", enumerate(stream.getvalue().splitlines()[1:])))
    assert steps[-1][1][-1] == TrainingFailed("0/metric#9", "no memory")
    overridden = ReplayDriver(load_config(None, ["model.neighbours=2"])).run(steps)
    assert any(result.fits for result in overridden)
    forbid_training(monkeypatch)
    results = ReplayDriver(load_config(None, [])).run(steps)
    assert [prediction for result in results for prediction in result.predictions] == expected


def make_examples(count=600):
    """The first example holds SECRET, the largest value of the only informative feature."""
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 2
    points = np.column_stack([rng.normal(5 * labels), 1000 * rng.normal(size=(count, 2))])
    points[0, 0] = SECRET
    return [make_example(index, points[index], labels[index]) for index in range(count)]


def holds_secret(engine):
    arrays = select_prefix("model", engine.get_state()).values()
    encodings = SECRET.tobytes(), np.float64(SECRET).tobytes()
    return any(each in array.tobytes() for array in arrays for each in encodings)


def complete_fits(engine):
    while events := train_pending_fits(engine):
        engine.step(events)


@pytest.mark.parametrize("make", [make_engine, make_deferred_engine])
@pytest.mark.parametrize("settings", [LEARNED, LEARNED | CLUSTERED, LEARNED | {"window": 200}])
def test_a_retracted_value_leaves_the_metric_of_an_idle_shard(make, settings):
    engine, examples = make(**settings), make_examples()
    for part in (examples[:120], examples[120:]):
        engine.step(part)
        complete_fits(engine)
    engine.step([make_retraction(0)])
    engine = restart_engine(engine)
    assert holds_secret(engine)
    assert not engine.needs_tick(5 * HOUR_SECONDS * 1000)
    assert engine.needs_tick(6 * HOUR_SECONDS * 1000)
    engine.step([make_tick(6 * HOUR_SECONDS)])
    complete_fits(engine)
    assert not holds_secret(engine)
    assert any(key.endswith("metric/knots") for key in engine.get_state())
    assert engine.take_snapshot().type_sizes.min() >= 25
    assert not engine.needs_tick(48 * HOUR_SECONDS * 1000)


def test_a_retracted_example_leaves_the_centroids():
    engine, outlier = make_engine(model_limits=LIMITS, **CLUSTERED), [1e6, 1e6, 1e6]
    engine.step([make_example("outlier", outlier, 0), *make_examples()[1:]])
    engine.step([make_retraction("outlier")])
    assert engine.get_state()["model/machine0/reference/centroids"].max() > 1e4
    engine.step([make_tick(6 * HOUR_SECONDS)])
    assert engine.get_state()["model/machine0/reference/centroids"].max() < 1e4


def test_a_refit_supersedes_a_fit_that_started_before_the_retraction():
    engine = make_deferred_engine(**LEARNED)
    engine.step(make_examples(200))
    superseded = train_pending_fits(engine)
    engine.step([make_retraction(0), make_tick(6 * HOUR_SECONDS), *superseded])
    assert not holds_secret(engine)
    assert engine.list_pending_fits() == ("0/metric#2",)


def test_a_failed_refit_is_repeated():
    engine = make_deferred_engine(**LEARNED)
    engine.step(make_examples(200))
    complete_fits(engine)
    engine.step([make_retraction(0), make_tick(6 * HOUR_SECONDS)])
    (request_id,) = engine.list_pending_fits()
    result = engine.step([TrainingFailed(request_id, "no memory")])
    assert (result.counts["failed_fits"], result.snapshot.sizes.pending_fits) == (1, 0)
    assert engine.step([make_tick(12 * HOUR_SECONDS)]).snapshot.sizes.pending_fits == 1


def test_a_metric_of_semantics_1_is_refitted_only_after_the_upgrade():
    engine = make_engine(semantics=1, **LEARNED)
    engine.step([*make_examples(), make_retraction(0), make_tick(24 * HOUR_SECONDS)])
    assert holds_secret(engine)
    engine.step([Reconfigured(replace(engine.settings, semantics=2))])
    later = [make_example(f"later{index}", [index, 0, 0], index % 2) for index in range(20)]
    engine.step([*later, make_tick(30 * HOUR_SECONDS)])
    assert not holds_secret(engine)
    # The earlier examples' objects are estimates, so only the later ones calibrate.
    assert engine.take_snapshot().type_sizes.tolist() == [10, 10]


def test_a_synchronous_fit_that_fails_is_counted_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(metric_selection, "choose_metric", lambda *_: 1 / 0)
    result = make_engine(**LEARNED).step(make_examples(130))
    assert result.counts["failed_fits"] == 1
    assert result.fit_outcomes[0].error == "ZeroDivisionError: division by zero"
    assert result.snapshot.type_sizes.tolist() == [65, 65]
    assert "0/metric failed" in caplog.text


def test_the_verdict_reports_a_failed_fit():
    engine, collector = make_deferred_engine(**LEARNED), ResultCollector()
    collector.add(engine.step([*make_examples(130), TrainingFailed("0/metric#1", "no memory")]))
    assert "1 fit failed" in [each.headline for each in build_findings(build_summary(collector))]
