"""Trains the classifier's three members, and weights them by their out-of-fold log loss."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from conformal.arrays import Floats, Ints, Vectors
from conformal.training.classifier import boosting
from conformal.training.classifier.ensemble import (
    PROBABILITY_FLOOR,
    Ensemble,
    convert_logits_to_odds,
)
from conformal.training.classifier.trees import LEAF, Trees, concatenate_trees

VALIDATION_SIZE = 1200  # folds are run until they have validated about this many examples
FOREST_SIZE = 25  # trees for each fold
MAX_FOREST_ROWS = 8000  # for one tree
MAX_FOREST_VALUES = 2**19  # leaves × classes, for each fold
MAX_BOOSTING_WORK = 3 * 10**7  # rounds × examples × classes, for each fold
MAX_LINEAR_WORK = 10**7  # examples × features × classes, for each fold
MIN_WEIGHT = 0.03  # a member with less isn't worth its scoring time


class FittedClassifier(NamedTuple):
    ensemble: Ensemble
    validation_rows: Ints
    validation_scores: Floats  # each from members that were trained without its example
    importances: Floats  # by feature; they sum to 1, or are all 0


class _Fold(NamedTuple):
    boosted: Trees
    forest: Trees
    coefficients: Floats
    intercepts: Floats
    logits: Floats  # [member, validation example, class]
    importances: Floats  # [member, feature]


def fit_classifier(objects: Vectors, labels: Ints, rng: np.random.Generator) -> FittedClassifier:
    """`labels` are numbered from 0, and there are at least two, with two examples each."""
    class_count, binned = int(labels.max()) + 1, boosting.bin_features(objects)
    order = rng.permutation(len(labels))
    fold_count = 4 if len(labels) <= VALIDATION_SIZE else 6
    assignments, order = np.empty_like(order), order[np.argsort(labels[order], kind="stable")]
    assignments[order] = np.arange(len(labels)) % fold_count
    run_count = min(4, max(1, round(VALIDATION_SIZE * fold_count / len(labels))))
    validations = [np.flatnonzero(assignments == fold) for fold in range(run_count)]
    folds = [_fit_fold(objects, binned, labels, rows, rng) for rows in validations]

    rows, logits = np.concatenate(validations), np.hstack([fold.logits for fold in folds])
    log_priors = np.log(np.bincount(labels) / len(labels))
    weights = _fit_weights(logits, log_priors, labels[rows])
    boosted_weight, forest_weight, linear_weight = weights
    coefficients = linear_weight * np.mean([fold.coefficients for fold in folds], axis=0)
    intercepts = linear_weight * np.mean([fold.intercepts for fold in folds], axis=0)
    boosted = [fold.boosted for fold in folds if boosted_weight]
    forest = [fold.forest for fold in folds if forest_weight]
    ensemble = Ensemble(
        np.ascontiguousarray(coefficients if linear_weight else coefficients[:0]),
        intercepts + (1 - forest_weight - linear_weight) * log_priors,
        np.array(forest_weight),
        concatenate_trees(boosted, class_count, boosted_weight / run_count),
        concatenate_trees(forest, class_count, 1 / run_count),
    )
    scores = np.tensordot(weights, logits, 1) + log_priors
    convert_logits_to_odds(scores)
    importances = weights @ _normalise(np.sum([fold.importances for fold in folds], axis=0))
    return FittedClassifier(ensemble, rows, scores, _normalise(importances))


def export_forest(forest: Any) -> Trees:
    """Convert a fitted scikit-learn forest. Its trees' values sum to its probabilities."""
    parts = []
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        is_leaf = tree.children_left < 0
        children = np.column_stack([tree.children_left, tree.children_right]).astype(np.int32)
        children[is_leaf] = np.arange(np.count_nonzero(is_leaf))[:, None]
        # Rounded down, a threshold divides single-precision values as it did before.
        thresholds = tree.threshold.astype(np.float32)
        rounded_up = thresholds > tree.threshold
        thresholds[rounded_up] = np.nextafter(thresholds[rounded_up], np.float32(-np.inf))
        features = np.where(is_leaf, LEAF, tree.feature).astype(np.int32)
        values = tree.value[is_leaf, 0].astype(np.float32)
        parts.append(Trees(np.zeros(1, np.int32), features, thresholds, children, values))
    return concatenate_trees(parts, forest.n_classes_, 1 / len(parts))


def _fit_fold(
    objects: Vectors,
    binned: boosting.BinnedFeatures,
    labels: Ints,
    validation: Ints,
    rng: np.random.Generator,
) -> _Fold:
    """Each member's logits are relative to the classes' priors."""
    training, class_count = np.delete(np.arange(len(labels)), validation), int(labels.max()) + 1
    log_priors = np.log(np.bincount(labels) / len(labels))
    max_rounds = min(boosting.MAX_ROUNDS, MAX_BOOSTING_WORK // (len(labels) * class_count))
    boosted = boosting.fit_boosted_trees(binned, labels, training, validation, max_rounds, rng)

    rows = sample_by_label(labels, training, MAX_FOREST_ROWS, rng)
    forest = ExtraTreesClassifier(
        FOREST_SIZE,
        max_features=min(max(objects.shape[1] // 3, 1), 16),
        min_samples_leaf=2,
        max_leaf_nodes=max(2, MAX_FOREST_VALUES // (FOREST_SIZE * class_count)),
        random_state=rng.integers(2**32),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # `max_iter` bounds the cost
        warnings.filterwarnings("ignore", "The number of unique classes")
        forest.fit(objects[rows], labels[rows])
        row_limit = MAX_LINEAR_WORK // (objects.shape[1] * class_count)
        rows = sample_by_label(labels, training, row_limit, rng)
        linear = LogisticRegression(C=min(1.0, 20 / objects.shape[1]), max_iter=40, tol=1e-3)
        linear.fit(objects[rows], labels[rows])
    coefficients, intercepts = linear.coef_.T.astype(np.float64), np.float64(linear.intercept_)
    if class_count == 2:
        coefficients, intercepts = coefficients * [-0.5, 0.5], intercepts * np.array([-0.5, 0.5])

    trees, held_out = export_forest(forest), objects[validation]
    logits = [
        boosted.validation_logits,
        np.log(trees.sum_values(held_out) + PROBABILITY_FLOOR) - log_priors,
        held_out @ coefficients + intercepts - log_priors,
    ]
    linear_importances = (coefficients**2).sum(axis=1) * objects[rows].var(axis=0, dtype=float)
    importances = np.array([boosted.gains, forest.feature_importances_, linear_importances])
    return _Fold(
        boosted.trees, trees, coefficients, np.asarray(intercepts), np.array(logits), importances
    )


def sample_by_label(labels: Ints, rows: Ints, size: int, rng: np.random.Generator) -> Ints:
    """Select about `size` of `rows` at random, and at least two of each label."""
    if len(rows) <= size:
        return rows
    rows = rng.permutation(rows)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    ranks = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    limits = (np.bincount(labels[rows]) * size // len(rows)).clip(2)
    return np.sort(rows[ranks < limits[labels[rows]]])


def _fit_weights(logits: Floats, log_priors: Floats, labels: Ints) -> Floats:
    """Return the members' non-negative weights, which few examples leave near equal."""
    indices, equal = np.arange(len(labels)), np.full(len(logits), 1 / len(logits))

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        log_probabilities = log_softmax(np.tensordot(weights, logits, 1) + log_priors, axis=1)
        residuals = np.exp(log_probabilities)
        residuals[indices, labels] -= 1
        loss = 3 * ((weights - equal) ** 2).sum() - log_probabilities[indices, labels].sum()
        return float(loss), np.tensordot(logits, residuals, 2) + 6 * (weights - equal)

    bounds = [(0, 3)] * len(logits)
    weights = minimize(compute_loss, equal, jac=True, method="L-BFGS-B", bounds=bounds).x
    return np.where(weights < MIN_WEIGHT, 0, weights)


def _normalise(values: Floats) -> Floats:
    return np.asarray(values / values.sum(axis=-1, keepdims=True).clip(1e-300))
