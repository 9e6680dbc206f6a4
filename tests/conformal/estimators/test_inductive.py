"""Inductive p-values equal the paper's, and reference examples never calibrate."""

import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from conformal import Predictor
from tests.support.estimators import (
    compute_p_values,
    get_estimator_state,
    make_model,
    run_online,
    to_label_indices,
)
from tests.support.papers import compute_batch_p_value, compute_distance_ratios
from tests.support.samples import KINDS, make_blobs, make_edge_cases


def score_against_reference(points, labels, reference, reference_labels, neighbours=1):
    squared = cdist(np.float64(points), np.float64(reference), "sqeuclidean")
    same_label = np.asarray(labels)[:, None] == reference_labels
    return compute_distance_ratios(squared, same_label, neighbours)


def get_split(model):
    """Return the stored vectors and labels, and a mask of the calibration examples."""
    state = get_estimator_state(model)
    calibrates = np.isin(state["serials"], state["calibration/serials"])
    return state["vectors"], state["labels"], calibrates


def assert_p_values_equal_the_formula(model, point):
    vectors, labels, calibrates = get_split(model)
    reference = vectors[~calibrates], labels[~calibrates], model.settings.neighbours
    scores = score_against_reference(vectors[calibrates], labels[calibrates], *reference)
    expected = []
    for label in range(len(model.settings.labels)):
        type_scores = scores[labels[calibrates] == label] if model.settings.taxonomy else scores
        own_score = score_against_reference([point], [label], *reference)[0]
        expected.append(((type_scores >= own_score).sum() + 1) / (len(type_scores) + 1))
    assert compute_p_values(model, [point])[0].tolist() == expected


@pytest.mark.parametrize(
    "settings",
    [{}, {"taxonomy": [], "neighbours": 3}, {"window": 40}, {"window": 1}, {"window": 7}],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
def test_p_values_equal_the_formula_across_renewals_and_evictions(kind, settings):
    points, label_names = make_edge_cases(kind, 0, 120)
    labels = to_label_indices(label_names)
    model = make_model(label_count=4, mode="inductive", smoothed=False, **settings)
    for start in range(0, 110, 11):
        run_online(model, points[start : start + 11], labels[start : start + 11])
        assert_p_values_equal_the_formula(model, points[start + 11])


def test_cosine_distance_ignores_lengths():
    points, labels = make_blobs(1, 400)
    lengths = 2.0 ** np.random.default_rng(1).integers(-20, 20, (400, 1))
    units = points / np.linalg.norm(np.float64(points), axis=1, keepdims=True)
    cosine = Predictor(mode="inductive", distance="cosine").run_online(points * lengths, labels)
    assert np.array_equal(cosine, Predictor(mode="inductive").run_online(units, labels))


def test_tangent_distances_equal_those_of_transductive_mode():
    images, labels = make_blobs(1, 61, features=30)
    distances_by_id = {}
    for mode in ("inductive", "transductive"):
        model = make_model(mode=mode, distance="tangent", image_shape=(5, 6))
        run_online(model, images[:60], labels[:60])
        ids, distances = model.find_nearest(images[60], 0, 60)
        distances_by_id[mode] = dict(zip(ids.ravel(), distances.ravel(), strict=True))
    assert len(distances_by_id["inductive"]) > 20
    assert distances_by_id["inductive"].items() <= distances_by_id["transductive"].items()


def test_only_types_decide_which_examples_calibrate():
    def get_calibration_ids(points, labels, taxonomy):
        model = make_model(mode="inductive", taxonomy=taxonomy, window=600)
        run_online(model, points, labels)
        return get_estimator_state(model)["calibration/serials"].tolist()

    (points, labels), (other_points, other_labels) = make_blobs(2, 900), make_blobs(3, 900)
    expected = get_calibration_ids(points, labels, ["label"])
    assert get_calibration_ids(other_points, labels, ["label"]) == expected
    expected = get_calibration_ids(points, labels, [])
    assert get_calibration_ids(other_points, other_labels, []) == expected


def test_renewals_continue_in_a_full_window_and_keep_half_of_each_type_for_calibration():
    points, labels = make_blobs(4, 3000, shares=(0.9, 0.09, 0.01))
    model, training_ids = make_model(mode="inductive", window=400), set()
    for start in range(0, 3000, 30):
        run_online(model, points[start : start + 30], labels[start : start + 30])
        state = get_estimator_state(model)
        calibration_ids = set(state["calibration/serials"].tolist())
        assert not calibration_ids & training_ids
        training_ids |= set(state["serials"].tolist()) - calibration_ids
        assert (2 * model.get_type_sizes() >= np.bincount(state["types"], minlength=3)).all()
        assert start < 400 or len(state["serials"]) - len(calibration_ids) > 80


def test_a_new_label_gets_reference_examples_before_the_next_regular_renewal():
    points, labels = make_blobs(5, 9000, shares=(0.5, 0.5))
    model = make_model(mode="inductive")
    run_online(model, points[:5000], labels[:5000])
    renew_at = int(get_estimator_state(model)["clock"][3])
    run_online(model, points[5000:renew_at], labels[5000:renew_at])
    run_online(model, points[-300:] + 20, [2] * 300)
    assert (compute_p_values(model, points[:200])[:, 2] < 0.05).all()


def test_a_retracted_reference_example_is_removed_immediately():
    points, labels = make_blobs(6, 300)
    model = make_model(mode="inductive", smoothed=False, neighbours=2)
    run_online(model, points, labels)
    for example_id in [*range(0, 40, 4), 299]:
        model.remove_example(example_id, 0)
        assert example_id not in model.find_nearest(points[example_id], 0, 3)[0]
        assert_p_values_equal_the_formula(model, points[example_id])


def test_a_corrected_example_calibrates_only_if_nothing_was_fitted_on_it():
    points, labels = make_blobs(7, 600)
    model = make_model(mode="inductive")
    run_online(model, points[:300], labels[:300])
    oldest, newest = (model.relabel_example(id_, 0, (labels[id_] + 1) % 3) for id_ in (0, 299))
    calibration_ids = get_estimator_state(model)["calibration/serials"]
    assert newest in calibration_ids
    assert oldest not in calibration_ids
    assert not {0, oldest} & set(model.find_nearest(points[0], 0, 1)[0].ravel())
    run_online(model, points[300:], labels[300:])
    assert model.find_nearest(points[0], 0, 1)[0][(labels[0] + 1) % 3] == oldest


@pytest.mark.parametrize("taxonomy", [["label"], []], ids=str)
@pytest.mark.parametrize("method", ["rankmax", "semi-bonferroni", "ranksum"])
def test_exact_batches_equal_the_formula(method, taxonomy):
    points, labels = make_blobs(8, 42, shares=(0.4, 0.3, 0.3))
    settings = {"mode": "inductive", "taxonomy": taxonomy, "smoothed": False}
    model, predictor = make_model(**settings), Predictor(labels=[0, 1, 2], **settings)
    run_online(model, points[:40], labels[:40])
    predictor.learn(points[:40], labels[:40])
    vectors, stored_labels, calibrates = get_split(model)
    reference = vectors[~calibrates], stored_labels[~calibrates]
    objects, expected = np.vstack([vectors[calibrates], points[40:]]), {}
    for labelling in itertools.product(range(3), repeat=2):
        all_labels = [*stored_labels[calibrates], *labelling]
        scores = score_against_reference(objects, all_labels, *reference)
        types = all_labels if taxonomy else [0] * len(all_labels)
        if (p_value := compute_batch_p_value(scores, types, 2, method, 1.0)) > 0.31:
            expected[tuple(map(str, labelling))] = p_value
    assert 0 < len(expected) < 9
    region = predictor.predict_batch(points[40:], method, significance=0.31)
    assert region.labellings == pytest.approx(expected)
