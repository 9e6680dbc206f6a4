"""Outlier p-values and the input drift alarm, which need no labels."""

import numpy as np
import pytest

from conformal.alarms.input_drift import InputDriftAlarm
from conformal.archive import pack_state, unpack_state
from streamer.engine.engine import Engine
from tests.support.estimators import make_predictor
from tests.support.events import make_engine, make_example, make_label, make_object, make_retraction


def draw_points(seed, count):
    return np.random.default_rng(seed).normal(size=(count, 4)) * [1, 1e-3, 1e3, 1]


def make_trained_engine():
    engine = make_engine()
    engine.step([make_example(f"e{i}", x, x[0] > 0) for i, x in enumerate(draw_points(0, 800))])
    return engine


def get_outlier_p_values(result):
    return np.array([each.objects[0].outlier_p_value for each in result.predictions])


def test_a_lasting_shift_in_a_small_feature_raises_the_alarm_and_keeps_small_p_values():
    points = draw_points(1, 6000)
    points[:, 1] += 0.01
    result = make_trained_engine().step([make_object(i, x) for i, x in enumerate(points)])
    assert [(c.kind, c.firing) for c in result.alarm_changes] == [("input_drift", True)]
    assert get_outlier_p_values(result)[-1000:].max() < 0.01


def test_p_values_are_uniform_when_only_objects_near_the_boundary_get_labels():
    events = []
    for index, point in enumerate(draw_points(2, 8000)):
        events.append(make_object(index, point))
        events += [make_label(index, point[0] > 0)] * int(abs(point[0]) < 0.3)
    p_values = get_outlier_p_values(make_trained_engine().step(events))
    assert np.mean(p_values <= 0.05) == pytest.approx(0.05, abs=0.015)
    assert np.mean(p_values <= 0.5) == pytest.approx(0.5, abs=0.04)


def test_retracted_features_leave_the_state():
    engine, points = make_engine(), draw_points(3, 200).astype("<f4")
    engine.step([make_example(i, x, 0) for i, x in enumerate(points[:100])])
    engine.step([make_object(i, points[i]) for i in range(100, 200)])

    def count_stored_points():
        state = engine.get_state()
        data = b"".join(array.tobytes() for name, array in state.items() if "outliers" in name)
        return sum(point.tobytes() in data for point in points)

    assert count_stored_points() > 150
    engine.step([make_retraction(i) for i in range(200)])
    assert count_stored_points() == 0


def test_restarts_and_step_sizes_change_no_p_value_or_alarm():
    events = [make_object(i, x + 9 * (i > 200)) for i, x in enumerate(draw_points(4, 400))]
    expected, engine, results = make_trained_engine().step(events), make_trained_engine(), []
    for start in range(0, 400, 37):
        results.append(engine.step(events[start : start + 37]))
        engine = Engine.from_state(unpack_state(pack_state(engine.get_state())))
    assert [p for each in results for p in each.predictions] == expected.predictions
    assert [c for each in results for c in each.alarm_changes] == expected.alarm_changes != []


@pytest.mark.parametrize(("surge", "alarm_count"), [([0.5, 0], 0), ([0, 0], 1), ([0.5, 0.5], 1)])
def test_a_surge_of_empty_or_large_regions_raises_the_alarm(surge, alarm_count):
    p_values = np.array([[0.5, 0]] * 2000 + [surge] * 100, float)
    uniform, sizes = np.random.default_rng(0).random(2100), np.full((2100, 2), 1000)
    transitions = InputDriftAlarm(2e6).observe_objects(uniform, sizes[:, 0], p_values, sizes, 0.05)
    assert len(transitions) == alarm_count


def test_the_library_gives_distant_rows_small_p_values():
    model, points = make_predictor(), draw_points(5, 1000)
    model.learn(points, points[:, 0] > 0)
    assert model.outlier_p_values(points[:50] + 20).max() < 0.01
    assert model.outlier_p_values(draw_points(6, 500)).mean() == pytest.approx(0.5, abs=0.06)
