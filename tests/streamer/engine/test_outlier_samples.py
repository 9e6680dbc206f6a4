"""The samples behind outlier p-values follow the model's examples and its feature schema."""

from dataclasses import replace

import numpy as np
import pytest

from conformal import Predictor
from conformal.archive import pack_state, unpack_state
from conformal.encoding.cells import encode_category
from conformal.outliers.detector import OutlierDetector, OutlierOperations
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.engine.state_conversion import convert_state
from tests.support.events import make_engine, make_example, make_label, make_object, make_retraction


def draw_points(seed, count):
    return np.random.default_rng(seed).normal(size=(count, 3)).astype("<f4")


def learn_points(engine, points, **fields):
    engine.step([make_example(f"e{i}", x, x[0] > 0, **fields) for i, x in enumerate(points)])
    return engine


def rank_points(engine, points, prefix="o", **fields):
    result = engine.step([make_object(f"{prefix}{i}", x, **fields) for i, x in enumerate(points)])
    return np.array([each.objects[0].outlier_p_value for each in result.predictions])


def assert_informative(engine):
    assert rank_points(engine, draw_points(1, 10) + 20, "shifted").max() < 0.01
    assert rank_points(engine, draw_points(2, 200)).mean() == pytest.approx(0.5, abs=0.08)


def upgrade_engine(engine):
    engine = Engine.from_state(unpack_state(pack_state(engine.get_state())))
    engine.step([Reconfigured(replace(engine.settings, semantics=2))])
    return engine


def test_an_upgrade_samples_the_stored_examples():
    assert_informative(upgrade_engine(learn_points(make_engine(semantics=1), draw_points(0, 800))))


def test_a_retraction_removes_an_example_that_the_upgrade_sampled():
    engine, points = make_engine(semantics=1), draw_points(0, 100)
    rank_points(engine, draw_points(1, 7))  # Trial indices then differ from example ids.
    engine = upgrade_engine(learn_points(engine, points))
    engine.step([make_retraction(f"e{index}") for index in range(50)])
    data = b"".join(v.tobytes() for key, v in engine.get_state().items() if "outliers" in key)
    assert [point.tobytes() in data for point in points] == [False] * 50 + [True] * 50


@pytest.mark.parametrize("semantics", [1, 2])
def test_a_checkpoint_under_new_settings_has_informative_p_values(semantics):
    engine = learn_points(make_engine(semantics=semantics), draw_points(0, 800))
    state, _ = convert_state(engine.get_state(), make_engine(seed=7).settings)
    assert_informative(Engine.from_state(state))


def test_the_library_samples_the_examples_of_a_model_without_outlier_state(tmp_path):
    engine = learn_points(make_engine(semantics=1), draw_points(0, 800))
    (path := tmp_path / "model").write_bytes(pack_state(engine.get_state()))
    assert Predictor.load(path).outlier_p_values(draw_points(1, 10) + 20).max() < 0.01


def test_a_history_of_learn_only_objects_and_labels_calibrates():
    engine, events = make_engine(), []
    for index, point in enumerate(draw_points(0, 800)):
        events += [make_object(index, point, learn_only=True), make_label(index, point[0] > 0)]
    engine.step(events)
    assert_informative(engine)


def test_a_reset_of_the_features_clears_the_samples():
    engine = make_engine()
    rank_points(engine, np.full((100, 5), 77), "old")
    learn_points(engine, draw_points(0, 800))
    samples = [v for key, v in engine.get_state().items() if "outliers" in key and "rows" in key]
    assert {sample.shape[1] for sample in samples} == {3}
    assert_informative(engine)


def draw_mixed_rows(seed, count, categories=("web", "shop", "phone"), missing_share=0.2):
    rng, rows = np.random.default_rng(seed), draw_points(seed, count)
    rows[:, 1] = [encode_category(str(each)) for each in rng.choice(categories, count)]
    rows[rng.random(count) < missing_share, 2] = np.nan
    return rows


@pytest.mark.parametrize(
    ("missing_share", "change", "is_firing"),
    [(0.2, {}, False), (0.2, {"categories": ["app"]}, True), (0, {"missing_share": 1}, True)],
)
def test_only_new_categories_and_new_missing_values_raise_the_alarm(
    missing_share, change, is_firing
):
    names, rows = ("a", "b", "c"), draw_mixed_rows(0, 1500, missing_share=missing_share)
    engine = learn_points(make_engine(), rows, names=names)
    p_values = rank_points(engine, draw_mixed_rows(1, 400, **change), names=names)
    assert p_values.mean() < 0.1 if is_firing else abs(p_values.mean() - 0.5) < 0.05
    assert engine.take_snapshot().alarms.raised_counts["input_drift"] == is_firing


def test_an_increasing_id_column_is_no_drift():
    points, names = draw_points(0, 1500), ("a", "b", "customer_id")
    points[:, 2] = np.arange(1500) ** 2
    engine = learn_points(make_engine(), points[:1000], names=names)
    assert rank_points(engine, points[1000:], names=names).mean() == pytest.approx(0.5, abs=0.06)


def test_a_shift_in_an_appended_feature_gets_small_p_values():
    engine, points = make_engine(window=500), draw_points(0, 4000)
    names, events = ("a", "b", "c"), []
    for index, point in enumerate(points):
        width = 2 if index < 300 else 3
        events.append(make_object(index, point[:width], names=names[:width]))
        events.append(make_label(index, point[0] > 0))
    engine.step(events)
    assert rank_points(engine, np.add(points[:10], [0, 0, 20]), "shifted", names=names).max() < 0.01
    assert rank_points(engine, draw_points(1, 300), names=names).mean() > 0.42


def test_trailing_missing_cells_make_no_p_value_depend_on_the_step_size():
    points, names = draw_points(0, 300), ("a", "b", "c")
    points[1:150, 2] = np.nan
    events = [make_object(i, x, names=names) for i, x in enumerate(points)]
    events = [e for i, o in enumerate(events) for e in (o, make_label(i, i % 2))]
    engine = make_engine()
    actual = [each for event in events for each in engine.step([event]).predictions]
    assert actual == make_engine().step(events).predictions


def test_a_shift_just_before_a_renewal_does_not_enter_the_calibration_sample():
    points = draw_points(0, 9000)
    points[8000:] += 20
    detector, is_predicted = OutlierDetector(0, 0), np.arange(9000) >= 7000
    rows, repeated = np.arange(9000), np.zeros(9000, bool)
    operations = OutlierOperations(rows, is_predicted, ~is_predicted, repeated)
    ranks = detector.run_operations(points, rows, operations, window=100_000)
    assert ranks.smoothed_p_values[-1000:].max() < 0.002
