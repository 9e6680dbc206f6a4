"""Invalid training settings are rejected, and metrics equal their reference formulas."""

import numpy as np
import pytest

from conformal import Predictor
from conformal.training.metric import apply_metric
from conformal.training.metric_selection import fit_candidate_metrics
from tests.support.samples import make_blobs

LAC = {"measure": "lac", "labels": ["a", "b"]}


def make_index_settings(index, **settings):
    return {"mode": "inductive", "index": index, **settings}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"measure": "aps"}, "set labels"),
        (LAC | {"features": 3}, "2 labels, 3 features"),
        (LAC | {"features": ["b", "a"]}, "in the order of labels"),
        (LAC | {"distance": "learned"}, "remove distance"),
        (LAC | {"neighbours": 3}, "remove neighbours"),
        ({"index": "HNSW32"}, "only mode 'inductive'"),
        ({"probes": 3}, "only mode 'inductive'"),
        ({"fit_after": 500}, "only distance 'learned'"),
        ({"distance": "learned", "fit_after": 10}, "fit_after must be"),
        (make_index_settings("auto", probes=0), "probes must be"),
        (make_index_settings("HNSW32", distance="tangent", image_shape=[2, 2]), "searched exactly"),
        (make_index_settings(7), "index: Expected `str`"),
        (make_index_settings("IVF64,Flta"), "could not parse"),
        (make_index_settings("IVF64,PQ8"), "set features"),
        (make_index_settings("IVF64,PQ8", features=20), "multiple of"),
        (make_index_settings("OPQ8,Flat", features=20), "8 doesn't divide 20"),
        (make_index_settings("PCA32,Flat", features=20), "32 components of 20 features"),
        (make_index_settings("IVF0,Flat"), "zero"),
        (make_index_settings("HNSW1"), "two links"),
        (make_index_settings("IDMap,Flat"), "assign their ids"),
    ],
)
def test_invalid_settings_are_rejected_by_the_constructor(settings, message):
    with pytest.raises(ValueError, match=message):
        Predictor(**settings)


def test_an_index_that_faiss_cannot_train_falls_back_to_exact_search(caplog):
    points, labels = np.ones((4000, 3)), np.arange(4000) % 2
    p_values = Predictor(**make_index_settings("IVF8,FlatDedup")).run_online(points, labels)
    assert "Searching exactly" in caplog.text
    assert np.array_equal(
        p_values, Predictor(**make_index_settings("Flat")).run_online(points, labels)
    )


def test_the_candidate_metrics_equal_their_formulas():
    points, labels = make_blobs(0, 400)
    points[:, 1], points[:, 2] = points[:, 1].round(), 7
    training_points, new_points = points[:200], points * np.float32([2, 2, 1, 2])
    metrics = fit_candidate_metrics(training_points, labels[:200], seed=0, tree_count=100)
    ranks = metrics["ranks, power 0"]
    interpolated = map(np.interp, new_points.T, ranks["knots"], ranks["levels"])
    expected = {
        "cosine": new_points / np.linalg.norm(new_points, axis=1, keepdims=True),
        "standard, power 0": (new_points - training_points.mean(axis=0))
        / training_points.std(axis=0).clip(1e-9),
        "ranks, power 0": np.column_stack(list(interpolated)),
    }
    for name, vectors in expected.items():
        np.testing.assert_allclose(apply_metric(metrics[name], new_points), vectors, atol=1e-5)
    below = np.mean(training_points[:, 0] < points[:, :1], axis=1)
    np.testing.assert_allclose(apply_metric(ranks, points)[:, 0], below, atol=0.03)
