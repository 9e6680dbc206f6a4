import numpy as np
import pytest

from conformal.training.selection.comparison import choose_candidate
from conformal.training.selection.neighbour_scores import score_leave_one_out
from conformal.training.selection.region_size import RegionSizeEstimator
from conformal.training.selection.schema import CLASSIFIER, Candidate


@pytest.mark.parametrize("calibration_size", [9, 39, 99])
def test_estimated_false_labels_match_simulated_calibration_sets(calibration_size):
    rng = np.random.default_rng(0)
    labels = np.arange(20_000) % 2
    scores = rng.normal(size=(len(labels), 2)) + 2.5 * (labels[:, None] != [0, 1])
    estimator = RegionSizeEstimator(labels, True, 0.05, rng)
    estimate = estimator.estimate_false_labels(scores, np.full(len(labels), calibration_size))[0]
    calibration = rng.normal(size=(20_000, calibration_size))
    greater = (calibration > rng.normal(2.5, size=(20_000, 1))).sum(axis=1)
    p_values = (greater + rng.random(len(greater))) / (calibration_size + 1)
    assert estimate == pytest.approx(np.mean(p_values > 0.05), abs=0.02)


def test_leave_one_out_scores_match_the_definition():
    vectors, labels = np.random.default_rng(0).random((60, 4), np.float32), np.arange(60) % 3
    queries = np.array([7, 3, 50])
    actual = score_leave_one_out(vectors, labels, queries, (1, 3))
    for index, row, label in np.ndindex(actual.shape):
        distances = np.linalg.norm(vectors - vectors[queries[row]], axis=1)
        distances[queries[row]], k = np.inf, (1, 3)[index]
        same, other = np.sort(distances[labels == label]), np.sort(distances[labels != label])
        assert actual[index, row, label] == pytest.approx(same[:k].sum() / other[:k].sum(), 1e-4)


@pytest.mark.parametrize(
    ("estimate", "noise", "expected"),
    [(0.5, 0.05, CLASSIFIER), (0.5, 0.4, Candidate()), (0.9, 0.001, Candidate())],
)
def test_only_a_large_and_significant_gain_replaces_an_unfitted_model(estimate, noise, expected):
    resamples = np.random.default_rng(0).normal(estimate, noise, 60)
    estimates = {CLASSIFIER: np.append(estimate, resamples), Candidate(): np.ones(61)}
    assert choose_candidate(estimates, Candidate())[0] == expected
