"""Provisional labels, the best label, and the limits on labels and types."""

import logging
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from conformal import taxonomy
from conformal.archive import pack_state, unpack_state
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.monitoring.provisional_series import ProvisionalSeries
from tests.support.events import make_engine, make_example, make_label, make_object

SITES = {"taxonomy": ("attribute:site", "label")}


def make_examples(count, **fields):
    noise = np.random.default_rng(0).normal(size=(count, 2))
    return [make_example(f"e{i}", noise[i] + 6 * (i % 2), i % 2, **fields) for i in range(count)]


def predict_points(engine, count):
    noise = np.random.default_rng(1).normal(size=(count, 2))
    result = engine.step([make_object(i, noise[i] + 6 * (i % 2)) for i in range(count)])
    return [prediction.objects[0] for prediction in result.predictions]


def make_site_objects(indices):
    return [make_object(i, [0, 0], attributes={"site": f"s{i}"}) for i in indices]


def restart_engine(engine):
    return Engine.from_state(unpack_state(pack_state(engine.get_state())))


def upgrade_engine(engine):
    engine = restart_engine(engine)
    engine.step([Reconfigured(replace(engine.settings, semantics=2))])
    return restart_engine(engine)


def test_a_mistyped_label_is_named_and_leaves_the_regions_small():
    engine = make_engine()
    result = engine.step([*make_examples(300), make_example("typo", [0.5, 1], "O")])
    members = predict_points(engine, 200)
    assert result.snapshot.provisional_labels == {"O": 1}
    assert all(each.provisional == ["O"] and not each.warming_up for each in members)
    assert sum(len(each.region) == 1 for each in members) >= 180


def test_trials_of_a_provisional_label_are_excluded_from_alarms_and_budgets():
    engine = make_engine(error_budget=1)
    engine.step([*make_examples(100), make_example("first", [20, 20], "new")])
    pairs = [(make_object(i, [20 * (-2) ** i, 20]), make_label(i, "new")) for i in range(19)]
    result = engine.step([event for pair in pairs[:18] for event in pair])
    assert result.prediction_trials.errors.any()
    assert not result.prediction_trials.active.any()
    assert result.snapshot.excess_errors[-1] == 0
    assert engine.step(pairs[18]).prediction_trials.active.tolist() == [True]


@pytest.mark.parametrize("labels", [None, ("0", "1", "rare", "unused")], ids=str)
def test_a_label_with_few_examples_is_best_only_near_them(labels):
    engine = make_engine(labels=labels)
    engine.step([make_example("rare", [-20, 20], "rare"), *make_examples(200)])
    assert {each.best for each in predict_points(engine, 200)} == {"0", "1"}
    (prediction,) = engine.step([make_object("near", [-20, 19])]).predictions
    assert prediction.objects[0].best == "rare"


@pytest.mark.parametrize("labels", [None, ("a",), ("a", "b")], ids=str)
def test_an_empty_model_has_no_best_label_and_no_confidence(labels):
    (member,) = predict_points(make_engine(labels=labels), 1)
    assert (member.best, member.confidence) == (None, 0)


def test_confidence_in_the_only_known_label_grows_with_its_examples():
    engine = make_engine()
    engine.step([make_example(f"e{i}", [i, 0], "a") for i in range(3)])
    (member,) = predict_points(engine, 1)
    assert (member.best, member.confidence) == ("a", 0.75)


@pytest.mark.parametrize(("example_count", "label_count"), [(100, 2), (0, 256)])
def test_junk_labels_keep_predictions_and_checkpoints_small(example_count, label_count):
    engine, points = make_engine(), np.random.default_rng(2).normal(size=(600, 2))
    junk = [make_example(f"j{i}", point, f"junk{i}") for i, point in enumerate(points)]
    # The first prediction allocates the counters by label, which later ones share.
    engine.step([*make_examples(example_count), *junk, make_object("first", [0, 0])])
    size_bytes = len(pack_state(engine.get_state()))
    members = predict_points(engine, 20)
    assert {len(each.p_values) for each in members} == {label_count + 10}
    assert len(pack_state(engine.get_state())) - size_bytes < 20 * (400 + 40 * label_count)


def test_a_label_established_after_junk_is_evaluated_with_its_own_p_value():
    engine = make_engine()
    later = [make_example(f"n{i}", [20, i], "new") for i in range(19)]
    engine.step([*make_examples(100), make_example("typo", [0, 0], "junk"), *later])
    (prediction,) = engine.step([make_object("x", [20, 3.4])]).predictions
    trials = restart_engine(engine).step([make_label("x", "new")]).prediction_trials
    assert trials.p_values.tolist() == [prediction.objects[0].p_values["new"]]
    assert trials.type_sizes.tolist() == [19]


@pytest.mark.parametrize("method", ["bonferroni", "rankmax"])
def test_unlabelled_objects_take_no_types(monkeypatch, method):
    monkeypatch.setattr(taxonomy, "MAX_TYPES", 4)
    engine = make_engine(batch={"method": method}, **SITES)
    engine.step(make_examples(40, attributes={"site": "north"}))
    result = engine.step(make_site_objects(range(50)))
    assert (len(result.predictions), result.rejections) == (50, [])
    assert result.snapshot.type_names == ("north/0", "north/1")
    result = restart_engine(engine).step([make_label(7, 1), make_label(8, 1)])
    assert [outcome.type for outcome in result.outcomes] == ["s7/1"]
    assert [(each.event.id, each.reason) for each in result.rejections] == [("8", "too_many_types")]


def test_types_without_an_index_give_the_same_regions_at_any_step_size():
    events = [
        *make_examples(40, attributes={"site": "north"}),
        *make_site_objects(range(30)),
        *(make_label(i, 0) for i in range(0, 30, 3)),
    ]
    settings = SITES | {"significance_by_type": {"s3/0": 0.999}, "adaptive": False}
    expected = make_engine(semantics=1, **settings).step(events).predictions
    for size in (1, len(events)):
        engine = make_engine(**settings)
        results = [engine.step(events[i : i + size]) for i in range(0, len(events), size)]
        regions = [each.objects[0].region for result in results for each in result.predictions]
        assert regions == [each.objects[0].region for each in expected]
        assert "0" not in regions[3]


def test_an_example_must_have_the_attributes_of_its_object():
    engine = make_engine(**SITES)
    examples = [make_example(1, [0, 0], "a", attributes={"site": site}) for site in ("s2", "s1")]
    result = engine.step([*make_site_objects([1]), *examples])
    assert [each.reason for each in result.rejections] == ["id_conflict"]
    assert [outcome.type for outcome in result.outcomes] == ["s1/a"]


def test_the_upgrade_releases_the_types_that_unlabelled_objects_took(monkeypatch):
    monkeypatch.setattr(taxonomy, "MAX_TYPES", 10)
    engine = make_engine(semantics=1, **SITES)
    engine.step([*make_examples(4, attributes={"site": "north"}), *make_site_objects(range(4))])
    example = make_example("x", [0, 0], 0, attributes={"site": "south"})
    assert [each.reason for each in engine.step([example]).rejections] == ["too_many_types"]
    engine = upgrade_engine(engine)
    assert not engine.step([example]).rejections
    assert restart_engine(engine).get_sizes().examples == 5


def test_labels_from_before_the_upgrade_keep_their_guarantee():
    engine = make_engine(semantics=1)
    engine.step([*make_examples(100), make_example("old", [0, 0], "old")])
    assert b"provisional" not in msgspec.json.encode(predict_points(engine, 1))
    result = upgrade_engine(engine).step([make_example("new", [1, 1], "new")])
    assert result.snapshot.provisional_labels == {"new": 1}


def test_declaring_a_provisional_label_establishes_it():
    engine = make_engine(measure="nearest-neighbour")
    engine.step([*make_examples(100), make_example("new", [1, 1], "new")])
    model = replace(engine.settings.model, labels=("0", "1", "new"))
    result = engine.step([Reconfigured(replace(engine.settings, model=model))])
    assert result.snapshot.provisional_labels == {}
    assert predict_points(engine, 1)[0].warming_up


def test_junk_labels_give_one_log_line_and_few_series(caplog):
    engine, series = make_engine(), ProvisionalSeries({"shard": "0"})
    engine.step(make_examples(100))
    with caplog.at_level(logging.WARNING):
        for index in range(30):
            snapshot = engine.step([make_example(index, [index, 0], f"junk{index}")]).snapshot
            series.record_step(snapshot)
    assert [record.labels for record in caplog.records] == [["junk0"]]
    assert [value for _, _, value in series.collect_samples(snapshot)] == [30] + [1] * 20
