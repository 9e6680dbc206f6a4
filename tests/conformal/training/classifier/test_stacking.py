import numpy as np
import pytest
from scipy.special import softmax
from sklearn.ensemble import ExtraTreesClassifier

from conformal.archive import pack_state, unpack_state
from conformal.training.classifier import boosting, ensemble
from conformal.training.classifier.stacking import export_forest, fit_classifier
from conformal.training.classifier.trees import LEAF


def generate_examples(size, class_count, seed=0):
    """The first two of five features determine the label, through a product."""
    objects = np.random.default_rng(seed).normal(size=(size, 5)).astype(np.float32)
    products = objects[:, 0] * objects[:, 1]
    return objects, np.digitize(products, {2: [0], 3: [-0.2, 0.2]}[class_count])


def sum_leaves(trees, row):
    total = np.zeros(trees.values.shape[1])
    for node in trees.roots:
        while trees.features[node] != LEAF:
            node = trees.children[node, int(row[trees.features[node]] > trees.thresholds[node])]
        total += trees.values[trees.children[node, 0]]
    return total


def test_an_exported_forest_gives_the_probabilities_of_scikit_learn():
    objects, labels = generate_examples(600, 3)
    forest = ExtraTreesClassifier(5, random_state=0).fit(objects[:300], labels[:300])
    actual = export_forest(forest).sum_values(objects)
    np.testing.assert_allclose(actual, forest.predict_proba(objects), atol=1e-6)


def test_boosted_trees_reproduce_their_validation_logits_from_raw_values():
    objects, labels = generate_examples(900, 3)
    binned, rng = boosting.bin_features(objects), np.random.default_rng(0)
    fit = boosting.fit_boosted_trees(binned, labels, np.arange(700), np.arange(700, 900), 60, rng)
    logits = fit.trees.sum_values(objects[700:])
    np.testing.assert_allclose(logits, fit.validation_logits, atol=1e-4)
    assert np.mean(logits.argmax(axis=1) == labels[700:]) > 0.85


def test_the_portable_functions_match_the_c_library():
    for value in np.geomspace(1e-9, 50, 200):
        assert ensemble.compute_log(value) == pytest.approx(np.log(value), abs=1e-10)
        assert ensemble.compute_exp(-10 * value) == pytest.approx(np.exp(-10 * value), rel=1e-11)


@pytest.mark.parametrize("class_count", [2, 3])
def test_scores_are_the_odds_of_the_plain_formula_whatever_the_batch(class_count):
    objects, labels = generate_examples(900, class_count)
    fit = fit_classifier(objects[:600], labels[:600], np.random.default_rng(0))
    model = ensemble.Ensemble.from_state(unpack_state(pack_state(fit.ensemble.get_state())))
    objects, labels = objects[600:], labels[600:]
    scores = model.compute_scores(objects)
    for row, row_scores in zip(objects[::30], scores[::30], strict=True):
        forest = np.log(sum_leaves(model.forest, row) + ensemble.PROBABILITY_FLOOR)
        linear = row[: len(model.coefficients)] @ model.coefficients + model.intercepts
        logits = sum_leaves(model.boosted, row) + model.forest_weight * forest + linear
        np.testing.assert_allclose(1 / (1 + row_scores), softmax(logits), rtol=1e-9)
        assert np.array_equal(model.compute_scores(row[None])[0], row_scores)
    assert np.mean(scores.argmin(axis=1) == labels) > 0.85
    assert fit.importances[:2].sum() > 0.7
