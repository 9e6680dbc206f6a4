"""The transductive estimator gives exactly the p-values of the paper's formula."""

import numpy as np
import pytest

from conformal.limits import Limits
from tests.support.estimators import make_model, make_predictor, run_online
from tests.support.papers import (
    ReferencePredictor,
    compute_squared_chords,
    compute_squared_distances,
)
from tests.support.samples import KINDS, LABELS, make_blobs, make_edge_cases

TAXONOMIES = [["label"], [], ["attribute:site"], ["attribute:site", "label"], ["label", "delay:3"]]


def assert_equal_to_reference(
    points, labels, stride=1, metric=compute_squared_distances, **settings
):
    """Compare the p-values of every `stride`-th trial of an online run."""
    sites = np.random.default_rng(0).choice(["north", "south"], len(points))
    model = make_predictor(labels=LABELS, smoothed=False, **settings)
    p_values = model.run_online(points, labels, attributes={"site": sites})
    settings.pop("distance", None)
    reference = ReferencePredictor(LABELS, metric=metric, **settings)
    for trial_index, (point, label) in enumerate(zip(points, labels, strict=True)):
        attributes = (sites[trial_index],) if model.settings.attributes else ()
        if trial_index % stride == 0:
            expected = reference.compute_p_values(point, attributes, trial_index)
            assert p_values[trial_index].tolist() == expected, trial_index
        reference.learn(point, label, attributes, trial_index)


@pytest.mark.parametrize("taxonomy", TAXONOMIES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_online_p_values_equal_the_formula(kind, taxonomy):
    assert_equal_to_reference(*make_edge_cases(kind, 0, 60), taxonomy=taxonomy)


@pytest.mark.parametrize("taxonomy", [["label"], []], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_p_values_equal_the_formula_across_blocks(kind, taxonomy):
    assert_equal_to_reference(
        *make_edge_cases(kind, 1, 560, features=17), stride=35, taxonomy=taxonomy
    )


@pytest.mark.parametrize(
    ("window", "taxonomy"),
    [(1, []), (9, ["label"]), (70, []), (70, ["label"]), (30, TAXONOMIES[4])],
)
@pytest.mark.parametrize("kind", ["smooth", "ties", "duplicates", "offset", "apart"])
def test_scores_are_repaired_after_eviction(kind, window, taxonomy):
    assert_equal_to_reference(
        *make_edge_cases(kind, 2, 130), stride=3, window=window, taxonomy=taxonomy
    )


@pytest.mark.parametrize("taxonomy", [["label"], []], ids=str)
@pytest.mark.parametrize("kind", ["smooth", "ties", "duplicates", "apart"])
def test_several_neighbours_equal_the_formula(kind, taxonomy):
    assert_equal_to_reference(
        *make_edge_cases(kind, 3, 330), stride=11, neighbours=3, window=280, taxonomy=taxonomy
    )


@pytest.mark.parametrize("kind", ["smooth", "ties", "duplicates", "huge", "tiny"])
def test_cosine_equals_the_formula(kind):
    points, labels = make_edge_cases(kind, 4, 50)
    points[~points.any(axis=1)] = 1
    assert_equal_to_reference(
        points, labels, 2, compute_squared_chords, distance="cosine", window=40
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"taxonomy": []}, {"distance": "cosine"}, {"window": 900}, {"neighbours": 2}],
    ids=str,
)
@pytest.mark.parametrize("offset", [0, 1000])
def test_block_size_and_thread_count_do_not_change_p_values(settings, offset):
    points, labels = make_blobs(5, 1500, features=33, spread=2)
    points += offset
    direct = make_model(Limits(thread_count=1), **settings)
    expected = [run_online(direct, points[i : i + 4], labels[i : i + 4]) for i in range(0, 1500, 4)]
    parallel = make_model(Limits(thread_count=3, min_parallel_bytes=0), **settings)
    screened = run_online(parallel, points, labels)
    assert np.array_equal(screened, np.concatenate(expected))


def test_predicting_and_then_learning_equals_the_online_run():
    points, labels = make_edge_cases("smooth", 6, 80)
    model, rows = make_predictor(labels=LABELS, seed=3), []
    for point, label in zip(points, labels, strict=True):
        rows.append(model.p_values([point])[0])
        model.learn([point], [label])
    assert np.array_equal(rows, make_predictor(labels=LABELS, seed=3).run_online(points, labels))


def test_the_order_of_the_examples_does_not_matter():
    points, labels = make_blobs(7, 700)
    order, models = np.random.default_rng(7).permutation(600), []
    for rows in (np.arange(600), order):
        models.append(make_predictor(labels=[0, 1, 2]))
        models[-1].learn(points[rows], labels[rows])
    assert np.array_equal(models[0].p_values(points[600:]), models[1].p_values(points[600:]))


@pytest.mark.parametrize("features", [32, 41, 300])
@pytest.mark.parametrize("kind", ["duplicates", "offset", "outlier", "huge", "tiny", "apart"])
def test_rounding_the_screen_to_16_bits_loses_no_neighbour(kind, features):
    points, labels = make_edge_cases(kind, 8, 400, features)
    # Near-ties, which only the refinement can order, and one feature far larger than the others.
    points[200:] = points[:200] * np.random.default_rng(8).normal(1, 1e-6, (200, features))
    points[::2, 0] *= 30 if kind == "apart" else 1
    direct = make_predictor(labels=LABELS, taxonomy=[])
    expected = [direct.run_online(points[i : i + 4], labels[i : i + 4]) for i in range(0, 400, 4)]
    screened = make_predictor(labels=LABELS, taxonomy=[]).run_online(points, labels)
    assert np.array_equal(screened, np.concatenate(expected))
