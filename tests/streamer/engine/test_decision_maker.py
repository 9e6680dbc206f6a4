"""Decisions in the Engine's output, and in all that reads it."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from scipy.stats import binomtest

from conformal import DecisionRule
from conformal.archive import pack_state, unpack_state
from conformal.decision_settings import DecisionSettings
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.monitoring.decision_series import DecisionSeries
from streamer.report.collector import ResultCollector
from streamer.report.decision_text import describe_decision, describe_decisions
from streamer.report.summary import build_summary
from streamer.report.verdict import build_findings
from tests.support.events import make_engine, make_example, make_label, make_object

LIMIT = {"max_error_rate": 0.05}
NEIGHBOURS = {"measure": "nearest-neighbour"}


def make_stream(count, as_probabilities=False):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=count)
    objects = rng.normal(size=(count, 2)) + np.outer(2 * labels - 1, [1.2, 0])
    risks = 1 / (1 + np.exp(-2.4 * objects[:, 0]))
    return np.float32(np.column_stack([1 - risks, risks]) if as_probabilities else objects), labels


def make_events(objects, labels, delay=0):
    events = []
    for index in range(len(labels) + delay):
        events += [make_object(index, objects[index])] if index < len(labels) else []
        events += [make_label(index - delay, labels[index - delay])] if index >= delay else []
    return events


def list_objects(*results):
    return [member for r in results for each in r.predictions for member in each.objects]


def summarise_result(result):
    collector = ResultCollector()
    collector.add(result)
    return build_summary(collector)


def test_without_a_limit_the_decision_is_the_singleton_and_5_percent_are_sampled():
    members = list_objects(make_engine(**NEIGHBOURS).step(make_events(*make_stream(2000))))
    for member in members:
        assert member.decision == (member.region[0] if len(member.region) == 1 else None)
        assert (member.review == "undecided") == (member.decision is None)
    reviews = [member.review for member in members if member.decision]
    assert binomtest(reviews.count("sample"), len(reviews), 0.05).pvalue > 0.001


def test_null_fields_are_published_but_not_under_semantics_1():
    for semantics, expected in ((2, {"decision": None, "review": "undecided"}), (1, {})):
        (member,) = list_objects(make_engine(semantics=semantics).step([make_object("a")]))
        fields = msgspec.to_builtins(member)
        assert {key: fields[key] for key in ("decision", "review") if key in fields} == expected


@pytest.mark.parametrize("measure", ["nearest-neighbour", "lac", "aps"])
def test_each_measure_keeps_the_limit_and_automates_many_objects(measure):
    objects, labels = make_stream(5000, as_probabilities=measure in ("lac", "aps"))
    limit = 0.08 if measure == "nearest-neighbour" else 0.03
    engine = make_engine(measure=measure, labels=("0", "1"), decision={"max_error_rate": limit})
    summary = summarise_result(engine.step(make_events(objects, labels, delay=20)))["decisions"]
    assert summary["automated_share"] > 0.4
    assert binomtest(summary["errors"], summary["trials"], limit, "greater").pvalue > 0.001


def test_the_library_gives_the_engines_decisions():
    probabilities, labels = make_stream(2000, as_probabilities=True)
    engine = make_engine(measure="lac", labels=("0", "1"), decision=LIMIT)
    members = list_objects(engine.step(make_events(probabilities, labels, delay=7)))
    outlier_p_values = [member.outlier_p_value for member in members]
    expected = DecisionRule("01", 0.05).run_online(probabilities, labels, 7, None, outlier_p_values)
    assert [member.decision for member in members] == expected.labels
    assert [member.review for member in members] == expected.review


@pytest.mark.parametrize("batch", [{}, {"method": "rankmax", "size": 2}])
def test_steps_and_restarts_change_no_decision_while_budgets_are_spent(batch):
    objects, labels = make_stream(500)
    labels[300:340] ^= 1
    events, outputs = make_events(objects, labels, delay=3), []
    decision = {"max_error_rate": 0.15, "max_error_rate_by_label": {"1": 0.1}}
    for step_size in (5000, 11):
        engine, results = make_engine(batch, decision=decision, error_budget=4, **NEIGHBOURS), []
        for start in range(0, len(events), step_size):
            results.append(engine.step(events[start : start + step_size]))
            if start % 10 == 0:
                engine = Engine.from_state(unpack_state(pack_state(engine.get_state())))
        outputs.append((list_objects(*results), results[-1].snapshot.decisions.limits))
    assert outputs[0] == outputs[1]
    assert any(r.snapshot.decisions.limits[None].effective_limit < 0.1 for r in results)


def test_examples_are_evidence_for_a_limit_that_is_set_later_and_outliers_are_undecided():
    engine, (objects, labels) = make_engine(**NEIGHBOURS), make_stream(1000)
    objects[:, 0] += 4 * (2 * labels - 1)
    engine.step([make_example(i, *row) for i, row in enumerate(zip(objects, labels, strict=True))])
    engine.step([Reconfigured(replace(engine.settings, decision=DecisionSettings(**LIMIT)))])
    for point, decision, expected in (
        ((5, 0), "1", "decided as '1': the model was more confident of '1' than for"),
        ((500, 0), None, "not decided: it is an outlier"),
    ):
        captured = engine.watch_object(str(point), 1)
        (member,) = list_objects(engine.step([make_object(point, point)]))
        assert member.decision == decision
        assert expected in next(describe_decision(member, captured[0].decision))


def test_a_type_with_few_examples_does_not_stop_other_labels_decisions():
    engine = make_engine(labels=("0", "1", "rare"), smoothed=False, decision=LIMIT, **NEIGHBOURS)
    objects, labels = make_stream(1000)
    objects[:, 0] += 2 * labels - 1
    members = list_objects(
        engine.step([make_example("r", (0, 9), "rare"), *make_events(objects, labels)])
    )
    assert all("rare" in member.region for member in members)
    assert np.mean([member.decision is not None for member in members]) > 0.8


def test_metrics_and_the_summary_count_decisions_and_errors_by_decided_label():
    probabilities, labels = make_stream(1500, as_probabilities=True)
    engine = make_engine(measure="lac", labels=("0", "1"), decision=LIMIT)
    result, series = engine.step(make_events(probabilities, labels)), DecisionSeries({}, 1)
    series.record_step(result)
    samples = {(n, *tags.values()): v for n, tags, v in series.collect_samples(result.snapshot)}
    decisions = np.array([member.decision for member in list_objects(result)])
    summary = summarise_result(result)["decisions"]
    for label, tags in (("0", ["0"]), ("1", ["other", "true"])):
        count, errors = (
            (decisions == label).sum(),
            ((decisions == label) & (labels != int(label))).sum(),
        )
        assert samples["conformal_decisions_total", *tags] == count > 100
        assert samples["conformal_decision_errors_total", *tags] == errors > 0
        assert summary["labels"][label]["error_rate"] == errors / count
    assert samples["conformal_undecided_total",] == 1500 - summary["decided"]
    share = samples["conformal_decision_attainable_share", "0.050"]
    assert share == pytest.approx(np.not_equal(decisions[-500:], None).mean(), abs=0.08)
    assert "with a limit of 5.00%" in next(describe_decisions(summary))


def test_the_verdict_reports_an_exceeded_limit_and_a_misspelt_label():
    probabilities, labels = make_stream(1500, as_probabilities=True)
    labels[1000:] ^= 1
    decision = LIMIT | {"max_error_rate_by_label": {"aprove": 0.01}}
    engine = make_engine(measure="lac", labels=("0", "1"), decision=decision)
    summary = summarise_result(engine.step(make_events(probabilities, labels, delay=200)))
    assert {finding.headline for finding in build_findings(summary)} >= {
        "Decisions exceed their limit",
        "1 decision limit lowered",
        "A key of decision.max_error_rate_by_label has no effect",
    }


def test_a_fit_that_rescales_the_scores_restarts_the_ranking_whatever_the_step_size():
    objects, labels = make_stream(400)
    events, decision, outputs = make_events(objects, labels), {"max_error_rate": 0.2}, []
    for step_size in (800, 37):
        engine = make_engine(measure="classifier", decision=decision)
        steps = [events[start : start + step_size] for start in range(0, 800, step_size)]
        predictions = [each for step in steps for each in engine.step(step).predictions]
        outputs.append([(each.fit, each.objects[0].decision) for each in predictions])
    assert outputs[0] == outputs[1]
    last_fit = [decision for fit, decision in outputs[0] if fit == outputs[0][-1][0]]
    assert last_fit[:20] == [None] * 20 and np.mean(np.not_equal(last_fit[20:], None)) > 0.5
