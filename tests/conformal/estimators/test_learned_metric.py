"""The learned metric shrinks regions, and its training examples never calibrate."""

import numpy as np
import pytest

from benchmarks.data import load_thyroid, shuffle_examples
from conformal import Predictor
from conformal.archive import select_prefix
from conformal.estimators.learned_metric import LearnedMetricEstimator
from conformal.training.metric import apply_metric
from tests.support import papers
from tests.support.estimators import (
    assert_calibrated,
    compute_mean_false_labels,
    compute_p_values,
    get_estimator_state,
    make_context,
    make_model,
    run_online,
)

for_each_mode = pytest.mark.parametrize("mode", ["transductive", "inductive"])


def make_noisy_examples(seed, size):
    """Two features determine the label, and four of far larger variance are noise."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, size, p=[0.5, 0.4, 0.1])
    signal = 5 * np.eye(3)[labels, :2] + rng.normal(size=(size, 2))
    return np.float32(np.hstack([signal, 1000 * rng.normal(size=(size, 4))])), labels


def make_learned_model(fit_after=300, **settings):
    return make_model(distance="learned", fit_after=fit_after, **settings)


def get_metric(model):
    return select_prefix("metric", get_estimator_state(model))


def get_calibration_ids(model):
    state = select_prefix("inner", get_estimator_state(model))
    return state.get("calibration/serials", state["serials"][state["types"] >= 0])


@for_each_mode
def test_distance_is_euclidean_until_the_fit_and_regions_are_smaller_after_it(mode):
    points, labels = make_noisy_examples(0, 900)
    euclidean = run_online(make_model(mode=mode), points, labels)
    learned = run_online(make_learned_model(mode=mode), points, labels)
    assert np.array_equal(learned[:300], euclidean[:300])
    assert not np.array_equal(learned[300], euclidean[300])
    baseline = compute_mean_false_labels(euclidean[300:], labels[300:])
    assert compute_mean_false_labels(learned[300:], labels[300:]) < 0.1 * baseline


@pytest.mark.parametrize("taxonomy", [["label"], []], ids=str)
def test_training_examples_stay_as_neighbours_but_do_not_calibrate(taxonomy):
    points, labels = make_noisy_examples(1, 460)
    model = make_learned_model(smoothed=False, window=440, neighbours=2, taxonomy=taxonomy)
    run_online(model, points[:450], labels[:450])
    ids, vectors = model.estimators[0].example_ids, apply_metric(get_metric(model), points)
    calibrates = np.isin(ids, get_calibration_ids(model))
    assert (~calibrates).sum() > 20
    for row, p_values in enumerate(compute_p_values(model, points[450:]), 450):
        squared = papers.compute_squared_distances(np.float64(vectors[[*ids, row]]))
        for label in range(3):
            *scores, own_score = papers.compute_scores(squared, [*labels[ids], label], 2)
            type_scores = np.array(scores)[calibrates & ((labels[ids] == label) | (not taxonomy))]
            expected = ((type_scores >= own_score).sum() + 1) / (len(type_scores) + 1)
            assert p_values[label] == expected


@for_each_mode
def test_no_training_example_calibrates_even_after_a_correction(mode):
    (points, labels), training_ids = make_noisy_examples(2, 500), []
    points[:, -1] = np.arange(500)

    def record_training_ids(objects, *_):
        training_ids.extend(np.int64(objects[:, -1]))
        return {}

    model = make_learned_model(mode=mode)
    context = make_context(model, points.shape[1])
    model.estimators[0] = LearnedMetricEstimator(context, train=record_training_ids)
    run_online(model, points[:300], labels[:300])
    sizes = np.bincount(labels[:300])
    expected_sizes = np.minimum(sizes // 2, 300 if mode == "inductive" else 40)
    assert np.array_equal(np.bincount(labels[training_ids]), expected_sizes)
    assert (2 * model.get_type_sizes() >= sizes).all()
    assert not set(training_ids) & set(get_calibration_ids(model))
    corrected_id = model.relabel_example(0, 0, (labels[0] + 1) % 3)
    assert corrected_id not in get_calibration_ids(model)
    run_online(model, points[300:], labels[300:])
    assert not {*training_ids, corrected_id} & set(get_calibration_ids(model))


@for_each_mode
@pytest.mark.parametrize("taxonomy", [["label"], []], ids=str)
def test_the_fit_is_postponed_while_its_examples_have_only_one_label(mode, taxonomy):
    points, labels = make_noisy_examples(3, 1300)
    order = np.argsort(np.where(np.arange(1300) < 400, labels > 0, 2), kind="stable")
    model = make_learned_model(mode=mode, fit_after=150, taxonomy=taxonomy)
    run_online(model, points[order[:200]], labels[order[:200]])
    assert not get_metric(model)
    assert mode == "inductive" or len(get_calibration_ids(model)) == (200 if taxonomy else 160)
    p_values = run_online(model, points[order[200:]], labels[order[200:]])
    assert compute_mean_false_labels(p_values[-500:], labels[-500:]) < 0.2


def test_a_window_smaller_than_fit_after_triggers_the_fit_earlier():
    model = make_learned_model(fit_after=2000, window=250)
    run_online(model, *make_noisy_examples(4, 250))
    assert get_metric(model)


def test_equally_informative_features_are_not_weighted_by_chance():
    rng = np.random.default_rng(5)
    labels, model = rng.integers(0, 2, 900), make_learned_model(fit_after=900)
    points = rng.choice([-0.11, 0.11], (2, 400))[labels] + rng.normal(size=(900, 400))
    run_online(model, points, labels)
    assert not {"knots", "weights"} & set(get_metric(model))


@for_each_mode
def test_at_most_two_percent_of_thyroid_regions_are_multiple(mode, data_directory):
    points, labels = shuffle_examples(load_thyroid(data_directory))
    predictor = Predictor(labels=[0, 1, 2], distance="learned", mode=mode, fit_after=2000)
    p_values = predictor.run_online(points, labels)
    assert np.mean((p_values[3600:] > 0.05).sum(axis=1) > 1) <= 0.02
    assert_calibrated(p_values, labels, labels)
