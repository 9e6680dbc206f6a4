"""`SplitConformalEstimator` calibrates any scorer, and its scorer can be replaced."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from conformal.estimators.split import SplitConformalEstimator
from conformal.kernels.inductive.probing import IndexMembers
from conformal.neighbours.exact_index import ExactIndex
from conformal.neighbours.scanner import Scanner
from conformal.neighbours.spaces import get_space
from conformal.scorers.base import Scorer
from conformal.scorers.neighbours import NearestNeighbourScorer
from conformal.storage.vector_store import get_addresses
from tests.support.estimators import compute_p_values, make_model, run_online
from tests.support.papers import compute_distance_ratios
from tests.support.samples import make_blobs

POINTS, LABELS = make_blobs(0, 700)
QUERIES, POINTS, LABELS = POINTS[680:], POINTS[:680], LABELS[:680]


class CentroidScorer(Scorer):
    """The distance to the label's centroid."""

    def __init__(self, centroids):
        self.centroids = centroids

    def compute_scores(self, features, label_count):
        return cdist(features, self.centroids)


def train_scorer(size):
    return CentroidScorer([POINTS[:size][LABELS[:size] == label].mean(0) for label in range(3)])


def make_split_model(scorer):
    model = make_model(smoothed=False)
    model.estimators[0] = SplitConformalEstimator(scorer, model.score_lists, POINTS.shape[1])
    return model


def assert_ranked_among(model, compute_scores, points, labels):
    own_scores = compute_scores(points, 3)[np.arange(len(labels)), labels]
    at_least = own_scores >= compute_scores(QUERIES, 3)[:, :, None]
    same_label = labels == np.arange(3)[:, None]
    expected = ((at_least & same_label).sum(axis=2) + 1) / (same_label.sum(axis=1) + 1)
    assert np.array_equal(compute_p_values(model, QUERIES), expected)


@pytest.fixture
def model():
    model = make_split_model(CentroidScorer(np.eye(3, 4)))
    run_online(model, POINTS, LABELS)
    return model


def test_a_scorer_needs_only_compute_scores(model):
    assert_ranked_among(model, CentroidScorer(np.eye(3, 4)).compute_scores, POINTS, LABELS)


def test_replacing_the_scorer_rescores_and_excludes_its_training_examples(model):
    scorer = train_scorer(100)
    model.estimators[0].replace_scorer(scorer, np.arange(100))
    assert_ranked_among(model, scorer.compute_scores, POINTS[100:], LABELS[100:])
    assert len(model.estimators[0].example_ids) == len(POINTS)


def test_a_training_example_never_calibrates_after_a_correction_or_a_reload(model):
    scorer, labels = train_scorer(100), LABELS.copy()
    model.estimators[0].replace_scorer(scorer, np.arange(100))
    for example_id in (0, 100):
        labels[example_id] = (labels[example_id] + 1) % 3
        model.relabel_example(example_id, 0, labels[example_id])
    reloaded = make_split_model(scorer)
    reloaded.score_lists.ensure_type_count(3)
    reloaded.estimators[0].load_state(model.estimators[0].get_state())
    assert_ranked_among(model, scorer.compute_scores, POINTS[100:], labels[100:])
    assert_ranked_among(reloaded, scorer.compute_scores, POINTS[100:], labels[100:])


def test_scores_that_depend_on_a_removed_training_example_are_recomputed(model):
    members = IndexMembers(np.arange(100), LABELS[:100], get_addresses(POINTS[:100]))
    index = ExactIndex(get_space(model.settings, 4), members, Scanner())
    scorer = NearestNeighbourScorer(index, model.settings)
    model.estimators[0].replace_scorer(scorer, members.example_ids)
    model.estimators[0].remove_examples(np.arange(50))

    def compute_scores(points, label_count):
        squared = cdist(np.float64(points), np.float64(POINTS[50:100]), "sqeuclidean")
        masks = LABELS[50:100] == np.arange(label_count)[:, None]
        return np.transpose([compute_distance_ratios(squared, mask, 1) for mask in masks])

    assert_ranked_among(model, compute_scores, POINTS[100:], LABELS[100:])
