from dataclasses import replace

import numpy as np
import pytest

from conformal import Predictor
from conformal.compatibility import find_incompatible_keys
from conformal.estimators.automatic import estimator, schedule
from conformal.limits import DEFAULT_LIMITS
from conformal.settings import EXACT_METHODS, ModelSettings
from conformal.training.requests import train_model
from conformal.training.selection import comparison
from conformal.training.selection.schema import CLASSIFIER, Candidate
from tests.support.estimators import (
    assert_calibrated,
    compute_mean_false_labels,
    compute_p_values,
    make_model,
    reload_model,
    run_online,
)

CANDIDATES = [
    CLASSIFIER,
    Candidate("nearest-neighbour", "learned", 3),
    Candidate("nearest-neighbour", "cosine", 3),
]


def generate_table(size, seed=0):
    """Feature 0 gives the label, and the larger scale of the others hides it from a distance."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, size, p=[0.5, 0.3, 0.2])
    points = rng.normal(size=(size, 4)) * [1, 300, 300, 300]
    points[:, 0] += 3 * labels
    return points.astype(np.float32), labels


def force_candidate(monkeypatch, candidate):
    monkeypatch.setattr(comparison, "choose_candidate", lambda *_: (candidate, "clear_gain"))


def finish_fit(model):
    (request_id,) = model.fits.list_request_ids()
    model.fits.activate_result(request_id, train_model(model.fits.build_request(request_id)))


def get_selection(model):
    return model.get_selections()[0]


def test_auto_is_the_papers_machine_until_its_first_comparison():
    points, labels = generate_table(300)
    model, expected = make_model(measure="auto"), run_online(make_model(), points, labels)
    assert np.array_equal(run_online(model, points, labels), expected)
    assert get_selection(model).fit == 1


@pytest.mark.parametrize("taxonomy", [["label"], [], ["label", "delay:2"]])
def test_levels_hold_across_fits_and_evictions_and_regions_shrink(taxonomy):
    points, labels = generate_table(1800)
    model = make_model(measure="auto", taxonomy=taxonomy, window=1000)
    p_values = run_online(model, points, labels)
    assert_calibrated(p_values, labels, labels if taxonomy else 0 * labels)
    assert compute_mean_false_labels(p_values[-500:], labels[-500:]) < 0.5
    assert get_selection(model).fit >= 3
    assert next(iter(get_selection(model).importances)) == "0"


def test_levels_hold_where_a_classifier_can_only_memorise():
    rng = np.random.default_rng(0)
    points, labels = rng.normal(size=(1000, 8)), rng.integers(3, size=1000)
    p_values = run_online(make_model(measure="classifier"), points, labels)
    assert_calibrated(p_values, labels, labels, level=0.2)


def test_the_papers_machine_stays_where_nothing_is_better_and_stores_one_copy():
    labels = np.arange(700) % 3
    points = np.random.default_rng(0).normal(size=(700, 8)) + 8 * np.eye(8)[labels]
    model = make_model(measure="auto")
    run_online(model, points, labels)
    assert (get_selection(model).model, get_selection(model).fit) == ("nearest-neighbour", 2)
    assert 350 <= model.get_type_sizes().sum() <= 700 - get_selection(model).example_count
    assert "examples/rows" not in model.estimators[0].get_state()


@pytest.mark.parametrize("candidate", CANDIDATES, ids=lambda each: each.name)
def test_chunks_and_reloads_do_not_change_p_values(monkeypatch, candidate):
    force_candidate(monkeypatch, candidate)
    points, labels = generate_table(440)
    expected = run_online(make_model(measure="auto", window=350), points, labels)
    model, parts = make_model(measure="auto", window=350), []
    for rows in np.split(np.arange(440), [100, 299, 300, 302, 400]):
        parts.append(run_online(model, points[rows], labels[rows]))
        model = reload_model(model, DEFAULT_LIMITS)
    assert np.array_equal(np.vstack(parts), expected)
    assert get_selection(model).model == candidate.name


@pytest.mark.parametrize("candidate", CANDIDATES, ids=lambda each: each.name)
def test_a_deferred_fit_follows_corrections_and_retractions(monkeypatch, candidate):
    force_candidate(monkeypatch, candidate)
    points, labels = generate_table(360)
    model = make_model(measure="auto")
    model.fits.configure(is_deferred=True, allows_refits=True)
    run_online(model, points[:320], labels[:320])
    if candidate.is_fitted:  # Its fit follows the screening.
        finish_fit(model)
    (request_id,) = model.fits.list_request_ids()
    request = model.fits.build_request(request_id)
    seen_rows = request.arguments["training/rows"]
    is_seen = (points[:, None] == seen_rows).all(axis=2).any(axis=1)
    seen, unseen = np.flatnonzero(is_seen), np.flatnonzero(~is_seen)

    result = train_model(request)
    run_online(model, points[320:], labels[320:])
    for index in (seen[0], unseen[0]):
        labels[index] = (labels[index] + 1) % 3
        model.relabel_example(index, 0, labels[index])
    removed = [seen[1], unseen[1]]
    model.remove_examples(removed, [0, 0])
    model = reload_model(model, DEFAULT_LIMITS)
    model.fits.configure(is_deferred=True, allows_refits=True)
    model.fits.activate_result(request_id, result)
    for index in (seen[2], unseen[2]):
        labels[index] = (labels[index] + 1) % 3
        model.relabel_example(index, 0, labels[index])

    assert get_selection(model).model == candidate.name
    calibration = np.setdiff1d(unseen, removed)
    assert model.get_type_sizes().tolist() == np.bincount(labels[calibration]).tolist()
    # The scores equal those that are computed from scratch, for the examples that remain.
    transform = model.estimators[0]._member.transform
    if candidate == CLASSIFIER:
        scorer = model.estimators[0]._member.estimator.scorer
        expected = scorer.compute_scores(transform(points), 3)[np.arange(360), labels]
    else:
        vectors = transform(points).astype(float)
        if candidate.distance == "cosine":
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        distances = np.linalg.norm(vectors[:, None] - vectors, axis=2)
        distances[:, removed] = distances[np.diag_indices(360)] = np.inf
        same, other = (
            np.sort(np.where(mask, distances, np.inf))[:, :3].sum(axis=1)
            for mask in (labels[:, None] == labels, labels[:, None] != labels)
        )
        expected = same / other
    for label in range(3):
        label_scores = np.sort(expected[calibration[labels[calibration] == label]])
        np.testing.assert_allclose(model.score_lists.get_type_scores(label), label_scores, 1e-6)


def test_a_backlog_is_scored_in_another_round_and_then_trained_on():
    points, labels = generate_table(700)
    model = make_model(measure="classifier")
    model.fits.configure(is_deferred=True, allows_refits=True)
    run_online(model, points[:60], labels[:60])
    (request_id,) = model.fits.list_request_ids()
    result = train_model(model.fits.build_request(request_id))
    run_online(model, points[60:], labels[60:])
    model.fits.activate_result(request_id, result)
    assert get_selection(model).fit == 0
    finish_fit(model)
    assert get_selection(model).model == "classifier"
    assert model.get_type_sizes().sum() == 700 - get_selection(model).example_count
    finish_fit(model)
    assert get_selection(model).example_count > 500


def test_a_refit_drops_the_fitted_values_even_if_no_examples_remain():
    points, labels = generate_table(50)
    model = make_model(measure="classifier")
    run_online(model, points, labels)
    model.remove_examples(range(50), [0] * 50)
    model.fits.request_refits()
    assert get_selection(model).reason == "too_few_labels"
    assert not any(key.startswith("fit/") for key in model.estimators[0].get_state())
    run_online(model, points, labels)


def test_a_failed_fit_keeps_the_model_and_all_its_calibration_examples(monkeypatch, caplog):
    def fail_training(_):
        raise MemoryError

    monkeypatch.setattr(estimator, "train_automatic_model", fail_training)
    points, labels = generate_table(400)
    expected = run_online(make_model(), points, labels)
    assert np.array_equal(run_online(make_model(measure="auto"), points, labels), expected)
    assert len(caplog.records) == 1


def test_a_new_label_is_trained_before_the_next_regular_fit(monkeypatch):
    monkeypatch.setattr(schedule, "get_fit_interval", lambda *_: 10**6)
    points, labels = generate_table(500)
    is_kept = (labels < 2) | (np.arange(500) >= 200)
    model = make_model(measure="classifier")
    run_online(model, points[is_kept], labels[is_kept])
    assert model.estimators[0].get_state()["fit/labels"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"distance": "cosine", "neighbours": 2},
        {"distance": "learned", "fit_after": 200},
        {"mode": "inductive"},
        {"mode": "inductive", "distance": "cosine"},
    ],
    ids=str,
)
def test_a_pinned_model_moves_to_auto_with_all_its_examples(settings):
    points, labels = generate_table(900)
    model = make_model(**settings)
    run_online(model, points[:400], labels[:400])
    expected = compute_p_values(model, points[400:])
    automatic = ModelSettings(labels=model.settings.labels)
    assert find_incompatible_keys(model.settings, automatic, model.schema, []) == []
    model.apply_settings(automatic)
    model = reload_model(model, DEFAULT_LIMITS)
    assert np.array_equal(compute_p_values(model, points[400:]), expected)
    model.relabel_example(0, 0, labels[0])
    p_values = run_online(model, points[400:], labels[400:])
    assert len(model.estimators[0].example_ids) == 900
    assert_calibrated(p_values, labels[400:], labels[400:])
    assert compute_mean_false_labels(p_values, labels[400:]) < 0.8
    pinned = replace(automatic, measure="nearest-neighbour")
    assert find_incompatible_keys(model.settings, pinned, model.schema, []) == ["measure"]


def test_every_batch_method_works_with_the_classifier():
    points, labels = generate_table(302)
    model = Predictor(labels=range(3), measure="classifier", smoothed=False, adaptive=False)
    model.learn(points[:300], labels[:300])
    for method in ("bonferroni", "independent", *EXACT_METHODS):
        region = model.predict_batch([[0, 0, 0, 0], [6, 0, 0, 0]], method, significance=0.2)
        assert region.members[[0, 1], [0, 2]].all(), method
        assert not region.members[[0, 1], [2, 0]].all(), method


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "auto"),
        ({"distance": "euclidean"}, "nearest-neighbour"),
        ({"neighbours": 1}, "nearest-neighbour"),
        ({"mode": "inductive"}, "nearest-neighbour"),
    ],
)
def test_any_nearest_neighbour_key_pins_that_measure(settings, expected):
    assert Predictor(**settings).settings.measure == expected


def test_an_automatic_measure_rejects_nearest_neighbour_keys():
    with pytest.raises(ValueError, match="remove distance: measure 'auto'"):
        Predictor(measure="auto", distance="cosine")
