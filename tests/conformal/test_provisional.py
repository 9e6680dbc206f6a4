"""Undeclared labels that first appear after warm-up, in the library."""

import pickle
from typing import get_args

import numpy as np
import pytest

from conformal.settings import Method
from tests.support.estimators import make_predictor

NEAREST = {"measure": "nearest-neighbour"}
ESTIMATORS = [
    {},
    NEAREST,
    NEAREST | {"mode": "inductive"},
    NEAREST | {"distance": "learned", "fit_after": 320},
    NEAREST | {"taxonomy": ["label", "delay:2"]},
]


def make_stream(seed, count, new_rows=()):
    """Return three separate clusters, with the label "new" in `new_rows`."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(3, size=count)
    labels = np.array(["ham", "spam", "promo"])[indices]
    labels[list(new_rows)] = "new"
    return (rng.normal(size=(count, 3)) + 5 * np.eye(3)[indices]).astype(np.float32), labels


@pytest.mark.parametrize("settings", ESTIMATORS, ids=str)
def test_one_mistyped_label_is_in_few_regions(settings):
    points, labels = make_stream(0, 700, [300])
    model = make_predictor(**settings)
    model.learn(points[:400], labels[:400])
    assert model.provisional_labels == {"new": 1}
    assert np.mean(model.p_values(points[400:])[:, model.labels.index("new")] > 0.05) < 0.05


@pytest.mark.parametrize("method", get_args(Method))
def test_every_batch_method_excludes_and_names_a_mistyped_label(method):
    points, labels = make_stream(1, 440, [300])
    model = make_predictor()
    model.learn(points[:400], labels[:400])
    regions = [model.predict_batch(batch, method) for batch in np.split(points[400:], 20)]
    assert all(region.provisional == [["new"], ["new"]] for region in regions)
    # A low rank offsets a high one under ranksum, whatever the label.
    limit = 30 if method == "ranksum" else 4
    assert sum("new" in each for region in regions for each in region.sets) <= limit


def test_a_provisional_p_value_is_the_rank_among_the_established_labels_scores():
    points, labels = make_stream(2, 260, [150, 170, 171, 210])
    model = make_predictor(smoothed=False, **NEAREST)
    p_values = model.run_online(points, labels)[:, model.labels.index("new")]
    distances = np.linalg.norm(points[:, None].astype(float) - points, axis=2)
    np.fill_diagonal(distances, np.inf)
    for row in range(151, 260):
        is_same, stored = labels[:row, None] == labels[:row], distances[:row, :row]
        pool = np.where(is_same, stored, np.inf).min(1) / np.where(is_same, np.inf, stored).min(1)
        is_new = labels[:row] == "new"
        score = distances[row, :row][is_new].min() / distances[row, :row][~is_new].min()
        assert p_values[row] == (np.sum(pool[~is_new] >= score) + 1) / (np.sum(~is_new) + 1)
    assert not p_values[100:151].any()


@pytest.mark.parametrize(("first_row", "provisional_stop"), [(5, 0), (200, 219)])
def test_established_labels_have_the_p_values_of_declared_ones(first_row, provisional_stop):
    points, labels = make_stream(3, 300, range(first_row, first_row + 19))
    model = make_predictor(**NEAREST)
    p_values = model.run_online(points, labels)
    expected = make_predictor(labels=model.labels, **NEAREST).run_online(points, labels)
    differences = p_values != expected
    assert not np.delete(differences, model.labels.index("new"), axis=1).any()
    assert np.max(np.nonzero(differences)[0] + 1, initial=0) == provisional_stop
    assert model.provisional_labels == {}


def test_a_label_with_a_lower_level_needs_more_examples():
    points, labels = make_stream(3, 300, range(200, 249))
    model = make_predictor(significance_by_type={"new": 0.02})
    model.learn(points[:248], labels[:248])
    assert model.provisional_labels == {"new": 48}
    model.learn(points[248:], labels[248:])
    assert model.provisional_labels == {}


def test_a_typing_error_in_warm_up_does_not_prolong_it():
    points, labels = make_stream(4, 200, [150])
    labels[3] = "hma"
    model = make_predictor()
    model.learn(points, labels)
    assert model.provisional_labels == {"new": 1}


def test_a_provisional_label_leaves_with_the_window():
    points, labels = make_stream(5, 400, [120])
    model = make_predictor(window=150)
    model.learn(points[:260], labels[:260])
    assert model.provisional_labels == {"new": 1}
    model.learn(points[260:], labels[260:])
    assert (model.provisional_labels, model.type_sizes["new"]) == ({}, 0)
    assert not model.p_values(points)[:, model.labels.index("new")].any()


@pytest.mark.parametrize("settings", ESTIMATORS, ids=str)
def test_p_values_do_not_depend_on_call_sizes_or_saving(settings):
    points, labels = make_stream(6, 420, [200, *range(260, 400, 3)])
    expected = make_predictor(window=330, **settings).run_online(points, labels)
    model = make_predictor(window=330, **settings)
    model.learn(points[:201], labels[:201])
    for start in range(201, 420, 23):
        model, rows = pickle.loads(pickle.dumps(model)), slice(start, start + 23)
        assert np.array_equal(model.run_online(points[rows], labels[rows]), expected[rows])
