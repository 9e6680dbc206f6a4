from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from conformal.archive import pack_state, unpack_state
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.engine.settings import LabelSettings
from streamer.report.collector import ResultCollector
from streamer.report.page import render_report
from streamer.report.summary import build_summary
from streamer.report.verdict import build_findings, classify_calibration
from tests.support.events import make_engine, make_example, make_label, make_object
from tests.support.review_loop import make_overlapping_classes, run_loop

PINNED = {"measure": "nearest-neighbour"}
MODELS = [
    PINNED,
    PINNED | {"mode": "inductive"},
    PINNED | {"distance": "learned", "fit_after": 300},
    {"measure": "lac", "labels": ("0", "1")},
    {"measure": "auto"},
    {"measure": "classifier"},
]


def make_selecting_engine(selection="auto", **settings):
    engine = make_engine(**PINNED | settings)
    engine.step([Reconfigured(replace(engine.settings, labels=LabelSettings(selection=selection)))])
    return engine


def collect_results(run):
    collector = ResultCollector(with_charts=True)
    for result in run.results:
        collector.add(result)
    return collector


def list_predictions(results):
    return [prediction for result in results for prediction in result.predictions]


def restart_engine(engine):
    return Engine.from_state(unpack_state(pack_state(engine.get_state())))


def test_thinning_keeps_the_true_error_rate_and_the_interval_covers_it():
    data = make_overlapping_classes(0, 12_000)
    run = run_loop(make_selecting_engine(), *data, history=3000)
    summary = build_summary(collect_results(run))
    lower, upper = summary["selection"]["interval"]
    assert run.errors.mean() < 0.06
    assert lower < run.errors.mean() < upper
    assert upper - lower < 0.06  # about 450 effective trials give 0.04 to 0.05
    assert summary["selection"]["decided_label_rate"] == pytest.approx(0.05, abs=0.01)
    assert {row["status"] for row in summary["types"].values()} == {"within noise"}
    assert not any(summary["alarms"]["raised"].values())
    assert run.results[-1].snapshot.sizes.examples == 3000 + summary["labelled"]


def test_without_decided_labels_calibration_stands_still_and_the_rates_are_unknown():
    run = run_loop(make_selecting_engine(sample_rate=0), *make_overlapping_classes(0, 3000))
    collector = collect_results(run)
    summary, early, last = build_summary(collector), run.results[20], run.results[-1]
    assert early.snapshot.type_sizes.tolist() == last.snapshot.type_sizes.tolist()
    assert early.snapshot.sizes.examples < last.snapshot.sizes.examples
    for row in summary["types"].values():
        assert (row["estimated_error_rate"], row["interval"]) == (None, None)
        assert row["status"] == "unknown"
    assert classify_calibration(summary) == "unknown"
    assert "Decided objects get no labels" in [each.headline for each in build_findings(summary)]
    assert "<td>unknown</td>" in render_report(collector, "title", [])


@pytest.mark.parametrize("policy", ["complete", "chargebacks", "slow class"])
def test_labels_that_ignore_the_decision_give_the_output_of_selection_complete(policy):
    def run_policy(selection):
        rng = np.random.default_rng(0)
        get_delay = {
            "complete": lambda member, label: 0,
            "chargebacks": lambda member, label: 0 if label or rng.random() < 0.01 else None,
            "slow class": lambda member, label: 0 if label else 30,
        }[policy]
        data = make_overlapping_classes(1, 4000, share=0.1)
        return run_loop(make_selecting_engine(selection), *data, get_delay, round_size=50)

    run = run_policy("auto")
    assert build_summary(collect_results(run))["selection"] is None
    assert list_predictions(run.results) == list_predictions(run_policy("complete").results)


def test_selection_review_thins_where_auto_finds_the_rates_too_close():
    def get_ratio(selection):
        engine = make_selecting_engine(selection, sample_rate=0.9)
        run = run_loop(engine, *make_overlapping_classes(0, 2500))
        return run.results[-1].snapshot.label_selection.rate_ratio

    assert (get_ratio("auto"), get_ratio("review")) == (1, pytest.approx(0.9, abs=0.03))


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_thinning_does_not_depend_on_step_size_or_restarts(model):
    points, labels = make_overlapping_classes(2, 1500)
    if model["measure"] == "lac":
        points = softmax(np.column_stack([0 * labels, points.sum(axis=1) - 1.6]), axis=1)
    settings = model | {"window": 400, "sample_rate": 0.2}
    run = run_loop(make_selecting_engine(**settings), points, labels, history=200)
    assert not np.concatenate([each.example_trials.calibrates for each in run.results]).all()
    for step_size in (len(run.events), 171):
        engine, results = make_selecting_engine(**settings), []
        for start in range(0, len(run.events), step_size):
            results.append(engine.step(run.events[start : start + step_size]))
            engine = restart_engine(engine)
        assert list_predictions(results) == list_predictions(run.results)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_an_example_with_calibrate_false_never_calibrates_even_after_a_correction(model):
    points, labels = make_overlapping_classes(3, 30)
    engine = make_selecting_engine(**model)
    points = softmax(points, axis=1)
    events = [make_example(i, points[i], labels[i], calibrate=False) for i in range(30)]
    assert not engine.step(events).rejections
    engine = restart_engine(engine)
    result = engine.step([make_label(0, 1 - labels[0]), make_object("probe", points[0])])
    assert result.counts["corrections"] == 1
    assert (result.snapshot.sizes.examples, result.snapshot.type_sizes.sum()) == (30, 0)


def test_an_example_with_calibrate_false_is_a_neighbour():
    def predict_probe(extra_events):
        points, labels = make_overlapping_classes(4, 200)
        events = [make_example(i, points[i], labels[i]) for i in range(200)]
        events += [*extra_events, make_object("probe", (-9, -9))]
        engine = make_selecting_engine(smoothed=False)
        return engine.step(events).predictions[0].objects[0].p_values["1"]

    assert (
        predict_probe([]) < 0.5 < predict_probe([make_example("x", (-9, -9), 1, calibrate=False)])
    )
