"""`lac` and `aps` calibrate a user's own class probabilities."""

import numpy as np
import pandas as pd
import pytest
from crepes import ConformalClassifier

from conformal import Predictor
from conformal.scorers.probabilities import ApsScorer, hash_to_uniform
from tests.support.estimators import compute_p_values, make_model, run_online

LABELS = [0, 1, 2, 3]


def make_calibrated_probabilities(seed, size, decimals=2):
    """Probabilities, rounded so that they tie, and labels that follow them."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet([0.4] * 4, size)
    labels = (rng.random((size, 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return probabilities.round(decimals).astype(np.float32), labels


def test_online_lac_p_values_equal_those_of_crepes_in_each_type():
    (probabilities, labels), sites = (
        make_calibrated_probabilities(0, 600),
        np.random.default_rng(0).integers(0, 3, 600),
    )
    model = Predictor(labels=LABELS, measure="lac", taxonomy=["attribute:site"], smoothed=False)
    p_values = model.run_online(probabilities, labels, {"site": sites})
    scores = 1 - np.float64(probabilities)
    for rows in (sites == site for site in range(3)):
        expected = ConformalClassifier().predict_p_online(
            scores[rows], np.array(LABELS), labels[rows], smoothing=False, warm_start=False
        )
        assert np.array_equal(p_values[rows], expected)


def test_label_conditional_lac_p_values_equal_those_of_crepes():
    probabilities, labels = make_calibrated_probabilities(1, 500)
    scores = 1 - np.float64(probabilities)
    model = Predictor(labels=LABELS, measure="lac", smoothed=False)
    model.learn(probabilities[:400], labels[:400])
    crepes_model = ConformalClassifier().fit(
        scores[np.arange(400), labels[:400]], bins=labels[:400]
    )
    for label, column in enumerate(model.p_values(probabilities[400:]).T):
        expected = crepes_model.predict_p(scores[400:], np.full(100, label), smoothing=False)
        assert np.array_equal(column, expected[:, label])


def test_an_aps_score_is_the_likelier_mass_and_a_fraction_of_its_own():
    probabilities, _ = make_calibrated_probabilities(2, 200, decimals=1)
    expected = [
        [row[row > own].sum() + fraction * own for own in row]
        for row, fraction in zip(
            np.float64(probabilities), hash_to_uniform(probabilities), strict=True
        )
    ]
    assert ApsScorer().compute_scores(probabilities, 4) == pytest.approx(
        np.array(expected), abs=1e-15
    )


def test_aps_has_equal_coverage_for_confident_and_uncertain_objects():
    probabilities, labels = make_calibrated_probabilities(3, 8000, decimals=6)
    model = Predictor(labels=LABELS, measure="aps", taxonomy=[])
    errors = model.run_online(probabilities, labels)[np.arange(8000), labels] <= 0.1
    confident = probabilities.max(axis=1) > 0.65
    assert [errors[confident].mean(), errors[~confident].mean()] == pytest.approx(
        [0.1, 0.1], abs=0.02
    )


def test_probabilities_are_matched_to_labels_by_name():
    probabilities, labels = make_calibrated_probabilities(4, 50)
    names = ["a", "b", "c", "d"]
    frame, label_names = pd.DataFrame(probabilities, columns=names), np.array(names)[labels]
    by_name, by_index = (
        Predictor(labels=names, measure="lac").run_online(table, label_names)
        for table in (frame[["c", "a", "d", "b"]], probabilities)
    )
    assert np.array_equal(by_name, by_index)


def test_a_corrected_example_calibrates_as_if_learned_with_the_right_label():
    probabilities, labels = make_calibrated_probabilities(5, 60)
    corrected, fresh = (make_model(label_count=4, measure="aps", smoothed=False) for _ in range(2))
    run_online(corrected, probabilities[:40], [(labels[0] + 1) % 4, *labels[1:40]])
    corrected.relabel_example(0, 0, labels[0])
    corrected.remove_example(39, 0)
    run_online(fresh, probabilities[:39], labels[:39])
    expected = compute_p_values(fresh, probabilities)
    assert np.array_equal(compute_p_values(corrected, probabilities), expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([2.1, -1.1], "outside 0 to 1"),
        ([70, 30], "outside 0 to 1"),
        ([0.9, 0.9], "doesn't sum to 1"),
        ([0, 0], "doesn't sum to 1"),
        ([1.0], "1 features.* 2"),
    ],
)
def test_features_that_are_not_class_probabilities_are_rejected(row, message):
    with pytest.raises(ValueError, match=message):
        Predictor(labels=["ham", "spam"], measure="lac").p_values([row])
