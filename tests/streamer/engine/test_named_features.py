"""Categories, missing values and new names, from records to p-values."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from conformal import Predictor
from conformal.encoding.schema import MAX_ADDED_FEATURES
from streamer.engine.events import ExampleArrived, ObjectArrived, Reconfigured
from streamer.formats.values import parse_features
from tests.streamer.engine.test_determinism import run_engine
from tests.support.events import make_engine, make_label

PINNED = {"measure": "nearest-neighbour"}


def make_record(object_id, features, label=None):
    packed, names, categories = parse_features(features)
    if label is None:
        return ObjectArrived(str(object_id), 0, "test", packed, names, categories=categories)
    return ExampleArrived(str(object_id), 0, "test", label, packed, names, categories=categories)


def generate_rows(count, seed=0):
    """The label follows `channel` in 97% of rows. `age` is noise, and often missing."""
    rng = np.random.default_rng(seed)
    channels = rng.integers(6, size=count)
    labels = np.where((channels % 2 == 0) != (rng.random(count) < 0.03), "fine", "fraud").tolist()
    ages = [None if rng.random() < 0.3 else float(np.float32(rng.normal(0, 0.1))) for _ in labels]
    ages[0] = None
    rows = [{"age": age, "channel": f"c{each}"} for age, each in zip(ages, channels, strict=True)]
    return rows, labels


def build_events(rows, labels):
    pairs = enumerate(zip(rows, labels, strict=True))
    return [e for i, (row, label) in pairs for e in (make_record(i, row), make_label(i, label))]


@pytest.mark.parametrize("settings", [{}, {"mode": "inductive"}, {"distance": "cosine"}], ids=str)
def test_a_pinned_model_is_valid_and_uses_categories(settings):
    rows, labels = generate_rows(1_200)

    def measure_regions(rows):
        """Return the error rate, and the false labels per region after warm-up."""
        engine = make_engine(labels=("fine", "fraud"), significance=0.1, **PINNED, **settings)
        predictions = engine.step(build_events(rows, labels)).predictions
        pairs = [(set(p.objects[0].region), y) for p, y in zip(predictions, labels, strict=True)]
        false_counts = [len(region - {label}) for region, label in pairs[600:]]
        return np.mean([label not in region for region, label in pairs]), np.mean(false_counts)

    error_rate, false_labels = measure_regions(rows)
    assert 0.07 < error_rate < 0.125
    assert false_labels < measure_regions([row | {"channel": "c"} for row in rows])[1] / 2


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).astype({"channel": "category"}),
        pa.Table.from_pylist,
    ],
)
def test_tables_get_the_p_values_of_the_same_records(convert):
    rows, labels = generate_rows(120)
    settings = {"labels": ("fine", "fraud"), **PINNED}
    predictions = make_engine(**settings).step(build_events(rows, labels)).predictions
    expected = Predictor(**settings).run_online(convert(rows), labels).tolist()
    assert [list(p.objects[0].p_values.values()) for p in predictions] == expected


@pytest.mark.parametrize("settings", [{}, PINNED | {"batch": {"method": "rankmax", "size": 2}}])
def test_new_features_give_the_same_output_for_any_steps_and_restarts(settings):
    rows, labels = generate_rows(420)
    for index, row in enumerate(rows):
        row |= {f"new{index // 100}": index % 3} if index > 50 and index % 2 else {}
    events = build_events(rows, labels)
    events += events[::14]  # duplicates from before the schema grew
    expected = run_engine(settings, events, 2000)
    assert expected["rejections"] == b"[]"
    assert run_engine(settings, events, 7) == expected
    assert run_engine(settings, events, 31, restart_interval=3) == expected


def test_only_a_record_without_any_known_feature_is_rejected():
    engine = make_engine()
    engine.step([make_record("first", {"a": 1, "b": "x"}, "y")])
    records = [{"a": 1}, {"b": "unseen", "c": 1}, {"d": 1}, {"a": None, "b": None}]
    result = engine.step([make_record(index, each) for index, each in enumerate(records)])
    assert [(each.event.id, each.reason) for each in result.rejections] == [
        ("2", "wrong_dimension"),
        ("3", "wrong_dimension"),
    ]
    features = result.snapshot.features
    assert (features.names, features.missing_counts.tolist()) == (("a", "b", "c"), [1, 1, 2])


def test_the_number_of_new_features_is_bounded():
    events = [make_record(i, {"a": i, f"junk{i}": 1}, "y") for i in range(2 * MAX_ADDED_FEATURES)]
    result = make_engine(**PINNED).step(events)
    assert not result.rejections
    assert len(result.snapshot.features.names) == 2 + MAX_ADDED_FEATURES


@pytest.mark.parametrize("value", [None, "high"])
def test_probabilities_must_be_numbers(value):
    engine = make_engine(measure="lac", labels=("a", "b"))
    (rejection,) = engine.step([make_record(0, {"a": 1, "b": value})]).rejections
    assert "missing value or a category" in rejection.message


def test_an_upgraded_model_keeps_its_p_values_when_text_columns_arrive():
    rng = np.random.default_rng(0)
    rows = [{"x": rng.normal(index % 2), "shop_id": index % 7} for index in range(80)]
    with_text = [row | {"channel": f"c{index % 3}"} for index, row in enumerate(rows)]

    def run_upgrade(later_rows):
        engine = make_engine(semantics=1, **PINNED)
        engine.step([make_record(i, row, str(i % 2)) for i, row in enumerate(rows[:60])])
        assert engine.step([make_record("early", with_text[0])]).rejections
        engine.step([Reconfigured(replace(engine.settings, semantics=2))])
        resent = [make_record(i, row, str(i % 2)) for i, row in enumerate(later_rows[:60])]
        result = engine.step(resent + [make_record(i, later_rows[i]) for i in range(60, 80)])
        assert (result.rejections, result.counts["duplicates"]) == ([], 60)
        return [prediction.objects[0].p_values for prediction in result.predictions]

    assert run_upgrade(with_text) == run_upgrade(rows)


def test_a_frame_may_add_a_column_but_not_lack_one_or_be_infinite(tmp_path):
    rows, labels = generate_rows(40)
    frame, model = pd.DataFrame(rows), Predictor(**PINNED)
    model.learn(frame, labels)
    model.learn(frame.assign(extra="x"), labels)
    model.save(tmp_path / "model")
    expected = model.p_values(frame, first_trial=0)
    assert np.array_equal(
        Predictor.load(tmp_path / "model").p_values(frame, first_trial=0), expected
    )
    with pytest.raises(ValueError, match="'age' is missing"):
        model.p_values(frame[["channel"]])
    with pytest.raises(ValueError, match=r"'age'.* infinite"):
        model.p_values(frame.assign(age=np.inf))
