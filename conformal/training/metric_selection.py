"""Fits candidate metrics, and chooses one by how well it separates true labels from false ones."""

from collections import defaultdict
from functools import partial

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from threadpoolctl import threadpool_limits

from conformal.arrays import Floats, Ints, State, Vectors
from conformal.training.metric import apply_metric
from conformal.training.selection.neighbour_scores import score_leave_one_out

MAX_EXAMPLES = 2000
KNOT_COUNT = 65
# To replace Euclidean distance, a metric must cut the loss by this fraction, and by this many
# standard errors, since the best of several estimates is biased upwards.
MIN_GAIN, MIN_STANDARD_ERRORS = 0.2, 2.0


def choose_metric(
    objects: Vectors, labels: Ints, k: int, by_label: bool, seed: int, tree_count: int
) -> State:
    """Return the candidate with the least loss, if it clearly beats Euclidean distance."""
    rows = _subsample_rows(labels, np.random.default_rng(seed))
    objects, labels = objects[rows], np.unique(labels[rows], return_inverse=True)[1]
    fit = partial(fit_candidate_metrics, seed=seed, tree_count=tree_count)
    with threadpool_limits(1):
        baseline = _compute_losses(_score_examples(objects, labels, k), labels, by_label)
        # Two-fold cross-validation: among hundreds of features, a forest finds spurious ones that
        # would seem to help on its own examples.
        folds = np.argsort(np.argsort(labels, kind="stable")) % 2
        scores: dict[str, Floats] = defaultdict(lambda: np.empty((len(labels), labels.max() + 1)))
        for held_out in (folds == 0, folds == 1):
            for name, metric in fit(objects[~held_out], labels[~held_out]).items():
                vectors = apply_metric(metric, objects)
                scores[name][held_out] = _score_examples(vectors, labels, k)[held_out]
        gains = {key: baseline - _compute_losses(scores[key], labels, by_label) for key in scores}
        for name, gain in sorted(gains.items(), key=lambda item: -item[1].mean()):
            standard_error = gain.std() / np.sqrt(len(gain))
            if gain.mean() > max(MIN_GAIN * baseline.mean(), MIN_STANDARD_ERRORS * standard_error):
                return fit(objects, labels)[name]
    return {}


def fit_candidate_metrics(
    objects: Vectors, labels: Ints, seed: int, tree_count: int
) -> dict[str, State]:
    values = objects.astype(np.float64)
    ranks, centre, deviation = _fit_rank_transform(values), values.mean(axis=0), values.std(axis=0)
    scales = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
    # A forest uses only the order of values, and ranks avoid overflow and underflow.
    forest = RandomForestClassifier(tree_count, class_weight="balanced", random_state=seed % 2**32)
    importances = forest.fit(apply_metric(ranks, objects), labels).feature_importances_
    metrics = {"cosine": {"unit": np.array(True)}}
    for power in (0, 0.5, 1):
        weights = importances**power
        metrics[f"standard, power {power}"] = {"centre": centre, "weights": scales * weights}
        metrics[f"ranks, power {power}"] = ranks | {"levels": ranks["levels"] * weights[:, None]}
    return metrics


def _compute_losses(scores: Floats, labels: Ints, by_label: bool) -> Floats:
    """For each example, the fraction of false labels in a region just large enough to cover it."""
    true = labels[:, None] == np.arange(scores.shape[1])
    own, losses = scores[true], np.empty(len(labels))
    if not by_label:
        return _compute_midranks(scores[~true], own)
    for label, mask in enumerate(true.T):
        # Each label has its own threshold, so a rare one weighs as much as a common one.
        losses[mask] = _compute_midranks(scores[~mask, label], own[mask]) / mask.mean()
    return losses


def _compute_midranks(sample: Floats, values: Floats) -> Floats:
    """Return the fraction of `sample` below each value, with ties counted as half."""
    sample = np.sort(sample)
    below, at_most = np.searchsorted(sample, values), np.searchsorted(sample, values, "right")
    return (below + at_most) / (2 * len(sample))


def _score_examples(vectors: Vectors, labels: Ints, k: int) -> Floats:
    # With fewer than k neighbours, a score would not depend on the metric.
    k = max(1, min(k, np.sort(np.bincount(labels))[-2] - 1))
    scores: Floats = score_leave_one_out(vectors, labels, np.arange(len(labels)), (k,))[0]
    return scores


def _fit_rank_transform(values: Floats) -> State:
    """Return each feature's empirical distribution function, as knots and levels."""
    columns = np.sort(values.T, axis=1)
    knots = columns[:, np.linspace(0, len(values) - 1, KNOT_COUNT).astype(int)]
    levels = list(map(_compute_midranks, columns, knots))
    return {"knots": np.ascontiguousarray(knots), "levels": np.array(levels)}


def _subsample_rows(labels: Ints, rng: np.random.Generator) -> Ints:
    """Select at most MAX_EXAMPLES rows, dropping those of the most common labels first."""
    order, priorities = rng.permutation(len(labels)), np.empty(len(labels))
    for label in np.unique(labels):
        rows = order[labels[order] == label]
        # In fours, so that an example has same-label neighbours even among thousands of labels.
        priorities[rows] = np.arange(len(rows)) // 4 + rng.random()
    return np.argsort(priorities, kind="stable")[:MAX_EXAMPLES]
