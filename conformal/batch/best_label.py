"""Selects each object's best label, and the confidence in it."""

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.batch.regions import BatchRegion
from conformal.kernels.tables import NO_INDEX


def select_best_labels(region: BatchRegion, min_size: int) -> tuple[Ints, Floats]:
    """Return the label with the highest p-value, or NO_INDEX, and the confidence, by object.

    A type of fewer than `min_size` examples has high p-values whatever the object. Its label, like
    a provisional one, is best only if it has the lowest score, which no type's size affects.
    """
    candidates, sizes, rows = region.candidates, region.ranks.sizes, np.arange(len(region.members))
    if not candidates.shape[1]:
        return np.full(len(rows), NO_INDEX), np.zeros(len(rows))
    is_calibrated = region.guaranteed & (sizes >= min_size)
    best = np.where(is_calibrated, region.p_values, -1).argmax(axis=1)
    if (candidates & ~is_calibrated).any():
        scores = np.where(candidates, region.ranks.scores, np.inf)
        is_lowest = candidates & (scores == scores.min(axis=1, keepdims=True))
        by_score = np.where(is_lowest, sizes * region.guaranteed, -1).argmax(axis=1)
        best = np.where((is_lowest & is_calibrated).any(axis=1), best, by_score)
        # Without examples, only a measure that reads probabilities tells labels apart.
        is_uninformed = ~(sizes * candidates).any(axis=1) & (is_lowest == candidates).all(axis=1)
        best[is_uninformed] = NO_INDEX
    best[~candidates.any(axis=1)] = NO_INDEX

    others = region.p_values.copy()
    others[rows, best] = 0
    # With one known label, n examples make the probability of another about 1/(n + 1).
    is_only_label = candidates.sum(axis=1) == 1
    runner_up = np.where(is_only_label, 1 / (sizes[rows, best] + 1), others.max(axis=1))
    return best, np.where(best == NO_INDEX, 0.0, 1 - runner_up)
