"""What all fitted and split estimators guarantee: valid p-values, and deterministic output."""

from dataclasses import replace

import numpy as np
import pytest

from conformal.limits import Limits
from tests.support.estimators import (
    assert_calibrated,
    get_estimator_state,
    make_model,
    reload_model,
    run_online,
    to_label_indices,
)
from tests.support.samples import KINDS, make_blobs, make_edge_cases

LIMITS = Limits(max_exact_search_size=60, landmark_count=6, tree_count=10)
LEARNED = {"distance": "learned", "fit_after": 200}
ESTIMATORS = {
    "exact": {"mode": "inductive", "index": "Flat", "neighbours": 2},
    "clustered": {"mode": "inductive", "probes": 1},
    "clustered cosine": {"mode": "inductive", "probes": 2, "distance": "cosine", "neighbours": 3},
    "low recall": {"mode": "inductive", "index": "IVF4,SQ4", "probes": 1},
    "graph": {"mode": "inductive", "index": "HNSW4", "probes": 1},
    "learned": LEARNED,
    "learned clustered": {"mode": "inductive", "probes": 2, **LEARNED},
    "lac": {"measure": "lac"},
    "aps": {"measure": "aps"},
}
WITH_ARTIFACTS = ["learned clustered", "low recall", "graph", "learned"]
FEATURE_COUNT = 19
for_each_estimator = pytest.mark.parametrize("settings", ESTIMATORS.values(), ids=ESTIMATORS)


def make_examples(settings, seed, size):
    points, labels = make_blobs(seed, size, FEATURE_COUNT, spread=2)
    if "measure" in settings:
        odds = np.exp(points[:, :3] / 2 + np.eye(3)[labels])
        return odds / odds.sum(axis=1, keepdims=True), labels
    points[:, 0] *= 100 if "fit_after" in settings else 1
    return points, labels


@pytest.mark.parametrize("window", [100_000, 700])
@for_each_estimator
def test_each_label_has_the_nominal_error_rate(settings, window):
    points, labels = make_examples(settings, 0, 5000)
    model = make_model(LIMITS, window=window, **settings)
    assert_calibrated(run_online(model, points, labels), labels, labels)


@pytest.mark.parametrize("taxonomy", [[], ["attribute:site", "label"], ["delay:2"]], ids=str)
@pytest.mark.parametrize("name", ["learned clustered", "learned", "aps"])
def test_other_taxonomies_have_the_nominal_error_rate(name, taxonomy):
    points, labels = make_examples(ESTIMATORS[name], 1, 4000)
    sites = np.random.default_rng(1).integers(0, 2, 4000)
    model = make_model(LIMITS, taxonomy=taxonomy, **ESTIMATORS[name])
    attributes = [(str(site),) for site in sites] if model.settings.attributes else ()
    types = [np.zeros(4000), np.arange(4000) % 2, 3 * sites + labels][len(taxonomy)]
    assert_calibrated(run_online(model, points, labels, attributes), labels, types)


def run_with_corrections(settings, step_size, thread_count=1, reload=False):
    """Run online, and retract and relabel both old and new examples."""
    points, labels = make_examples(settings, 2, 1050)
    limits = replace(LIMITS, thread_count=thread_count)
    model, p_values = make_model(limits, window=600, **settings), []
    for start in range(0, 1050, step_size):
        step = slice(start, start + step_size)
        p_values.append(run_online(model, points[step], labels[step]))
        if step.stop % 350 == 0:
            ids = model.estimators[0].example_ids.tolist()
            for example_id in ids[:20:2] + ids[-2:]:
                model.remove_example(example_id, 0)
            for example_id in ids[1:20:2] + ids[-4:-2]:
                model.relabel_example(example_id, 0, example_id % 3)
        if reload:
            model = reload_model(model, limits)
    return np.concatenate(p_values), model


@for_each_estimator
def test_step_size_thread_count_and_reloading_do_not_change_p_values(settings):
    expected, _ = run_with_corrections(settings, 350, thread_count=3)
    assert np.array_equal(run_with_corrections(settings, 2)[0], expected)
    assert np.array_equal(run_with_corrections(settings, 35, reload=True)[0], expected)


@pytest.mark.parametrize("name", list(ESTIMATORS)[:5])
def test_repaired_scores_equal_those_of_new_examples(name):
    _, model = run_with_corrections(ESTIMATORS[name], 350)
    state = get_estimator_state(model)
    rows = np.searchsorted(state["serials"], state["calibration/serials"])
    scores = model.estimators[0].scorer.compute_scores(state["vectors"][rows], 3)
    expected = scores[np.arange(len(rows)), state["labels"][rows]]
    assert np.array_equal(state["calibration/scores"], expected)
    assert np.isin(state["calibration/witnesses"], state["serials"]).mean() > 0.99


@pytest.mark.parametrize("name", WITH_ARTIFACTS)
def test_supplied_artifacts_are_used_and_never_fitted_again(name):
    points, labels = make_examples(ESTIMATORS[name], 3, 1400)

    def run_with_artifacts(supplied):
        model = make_model(LIMITS, taxonomy=["label", "delay:2"], **ESTIMATORS[name])
        artifacts = model.fits.artifacts
        artifacts.supplied, artifacts.fitted = dict(supplied), {}
        return run_online(model, points, labels), artifacts

    expected, first = run_with_artifacts({})
    assert len(first.fitted) >= 2
    p_values, second = run_with_artifacts(first.fitted)
    assert np.array_equal(p_values, expected)
    assert not second.fitted
    assert not second.supplied


DEGENERATE = {
    "one label": lambda points, labels: (points, ["a"] * len(labels)),
    "constant": lambda points, labels: (np.ones_like(points), labels),
    "extremes": lambda points, labels: (np.sign(points) * np.float32(3.4e38), labels),
}


@pytest.mark.parametrize("kind", [*KINDS, *DEGENERATE])
@pytest.mark.parametrize("name", WITH_ARTIFACTS)
def test_degenerate_data_is_fitted_without_warnings(name, kind, capfd, caplog):
    points, label_names = make_edge_cases(kind if kind in KINDS else "smooth", 4, 450)
    if kind in DEGENERATE:
        points, label_names = DEGENERATE[kind](points, label_names)
    labels = to_label_indices(label_names)
    with np.errstate(all="raise", under="ignore"):
        p_values = run_online(make_model(LIMITS, 4, **ESTIMATORS[name]), points, labels)
    assert_calibrated(p_values, labels, np.zeros(450))
    assert capfd.readouterr() == ("", "")
    assert not caplog.records
