"""Deferred fits, with examples that arrive, leave and are corrected during training."""

import numpy as np
import pytest

from conformal.archive import select_prefix
from conformal.estimators import inductive, learned_metric
from conformal.limits import Limits
from conformal.training.metric import apply_metric
from conformal.training.requests import train_model
from conformal.training.scheduler import get_slot_name
from tests.support import papers
from tests.support.estimators import (
    assert_calibrated,
    get_estimator_state,
    make_model,
    reload_model,
    run_online,
)
from tests.support.fits import force_rank_metric
from tests.support.samples import make_blobs

LIMITS = Limits(max_exact_search_size=60, landmark_count=6, tree_count=5)
LEARNED = {"distance": "learned", "fit_after": 200}
ESTIMATORS = {
    "clustered": {"mode": "inductive", "probes": 1, "neighbours": 2},
    "factory": {"mode": "inductive", "index": "IVF4,SQ4", "probes": 1},
    "learned": LEARNED,
    "learned clustered": {"mode": "inductive", "probes": 2, **LEARNED},
}
for_each_estimator = pytest.mark.parametrize("settings", ESTIMATORS.values(), ids=ESTIMATORS)


@pytest.fixture(autouse=True)
def rank_metric(monkeypatch):
    force_rank_metric(monkeypatch)


def make_examples(size):
    points, labels = make_blobs(0, size, 6, spread=2)
    points[:, 0] *= 100
    return np.float32(points), labels


def make_deferred_model(**settings):
    model = make_model(LIMITS, **settings)
    model.fits.configure(is_deferred=True, allows_refits=True)
    return model


def train_requests(model):
    return {i: train_model(model.fits.build_request(i)) for i in model.fits.list_request_ids()}


def get_inner_state(model):
    state = get_estimator_state(model)
    return select_prefix("inner", state) or state


def get_calibration_ids(model):
    state = get_inner_state(model)
    return state.get("calibration/serials", state["serials"][state["types"] >= 0])


def assert_scores_are_current(model, objects):
    """`objects` are by example id. Scores from the trainer must equal those computed afresh."""
    state, estimator = get_inner_state(model), model.estimators[0]
    vectors = apply_metric(
        select_prefix("metric", estimator.get_state()), objects[state["serials"]]
    )
    assert np.array_equal(state["vectors"], vectors)
    if "distances" in state:
        squared = papers.compute_squared_distances(np.float64(vectors))
        np.fill_diagonal(squared, np.inf)
        same = state["labels"][:, None] == state["labels"]
        expected = [np.where(mask, squared, np.inf).min(axis=1) for mask in (same, ~same)]
        assert np.allclose(state["distances"][:, :, 0].T, expected, rtol=1e-9, atol=0)
    else:
        rows = np.searchsorted(state["serials"], state["calibration/serials"])
        scores = getattr(estimator, "_inner", estimator).scorer.compute_scores(vectors[rows], 3)
        expected = scores[np.arange(len(rows)), state["labels"][rows]]
        assert np.array_equal(state["calibration/scores"], expected)


@for_each_estimator
def test_a_fit_that_is_activated_at_once_gives_the_synchronous_p_values(settings):
    points, labels = make_examples(520)
    expected = run_online(make_model(LIMITS, **settings), points, labels)
    model = make_deferred_model(**settings)
    model.fits.take_outcomes()
    for row in range(len(points)):
        assert np.array_equal(run_online(model, points[[row]], labels[[row]])[0], expected[row])
        for request_id, result in train_requests(model).items():
            model.fits.activate_result(request_id, result)
    assert model.fits.take_outcomes()


@for_each_estimator
@pytest.mark.parametrize("max_rows", [512, 5], ids=["one round", "several rounds"])
def test_changes_during_a_fit_leave_only_unseen_examples_with_current_scores(
    settings, max_rows, monkeypatch
):
    for module in (inductive, learned_metric):
        monkeypatch.setattr(module, "MAX_ACTIVATION_ROWS", max_rows)
    (points, labels), rng = make_examples(1000), np.random.default_rng(0)
    model, objects = make_deferred_model(window=500, **settings), []
    seen_ids, excluded_ids, activation_count = {}, set(), 0  # seen_ids by slot
    for start in range(0, len(points), 50):
        if start == 650:
            model.fits.request_refits()
        results = train_requests(model)
        for request_id in results:
            arguments = model.fits.build_request(request_id).arguments
            mask = arguments.get("member_mask", False) | arguments.get("metric_mask", False)
            if not select_prefix("partial", arguments):  # A later round trains nothing.
                seen_ids[get_slot_name(request_id)] = set(arguments["serials"][mask].tolist())

        run_online(model, points[start : start + 50], labels[start : start + 50])
        objects.extend(points[start : start + 50])
        ids = rng.choice(model.estimators[0].example_ids, 16, replace=False).tolist()
        for example_id in ids[:6]:
            model.remove_example(example_id, 0)
        for example_id in ids[6:]:
            new_id = model.relabel_example(example_id, 0, example_id % 3)
            objects.append(objects[example_id])
            for known_ids in (*seen_ids.values(), excluded_ids):
                known_ids |= {new_id} if example_id in known_ids else set()

        model = reload_model(model, LIMITS)
        model.fits.configure(is_deferred=True, allows_refits=True)
        model.fits.take_outcomes()
        for request_id, result in results.items():
            model.fits.activate_result(request_id, result)
        for outcome in model.fits.take_outcomes():
            excluded_ids |= seen_ids[outcome.name]
            activation_count += 1
        assert not excluded_ids & set(get_calibration_ids(model).tolist())
        assert_scores_are_current(model, np.array(objects))
    assert activation_count >= 2
    assert excluded_ids & set(model.estimators[0].example_ids.tolist())


@for_each_estimator
def test_each_label_has_the_nominal_error_rate_with_late_fits(settings):
    points, labels = make_examples(4000)
    model, p_values = make_deferred_model(window=1500, **settings), []
    for start in range(0, len(points), 250):
        results = train_requests(model)
        p_values.append(run_online(model, points[start : start + 250], labels[start : start + 250]))
        for request_id, result in results.items():
            model.fits.activate_result(request_id, result)
    assert_calibrated(np.concatenate(p_values), labels, labels)


def test_a_failed_fit_changes_nothing_and_is_tried_again():
    points, labels = make_examples(400)
    model = make_deferred_model(**LEARNED)
    model.fits.take_outcomes()
    first = run_online(model, points[:300], labels[:300])
    model.fits.fail_request("0/metric#1", "no memory")
    assert [outcome.error for outcome in model.fits.take_outcomes()] == ["no memory"]
    second = run_online(model, points[300:], labels[300:])
    expected = run_online(make_model(distance="euclidean"), points, labels)
    assert np.array_equal(np.concatenate([first, second]), expected)
    assert model.fits.list_request_ids() == ("0/metric#2",)
