"""Scores for objects whose features are the class probabilities from a user's own model."""

import numpy as np

from conformal.arrays import Bools, Floats, Vectors
from conformal.kernels.random import fill_uniform
from conformal.scorers.base import Scorer

# Wide enough for probabilities rounded to two decimals; logits and percentages still fail.
SUM_TOLERANCE = 0.05


def has_invalid_entry(features: Vectors) -> Bools:
    return np.asarray(((features < 0) | (features > 1 + 1e-5)).any(axis=1))


def has_invalid_sum(features: Vectors) -> Bools:
    return np.asarray(np.abs(features.sum(axis=1, dtype=np.float64) - 1) > SUM_TOLERANCE)


class LacScorer(Scorer):
    """One minus the label's probability (Sadinle, Lei and Wasserman 2019)."""

    def compute_scores(self, features: Vectors, label_count: int) -> Floats:
        return np.subtract(1, features, dtype=np.float64)


class ApsScorer(Scorer):
    """The likelier labels' probability, plus a random fraction of its own (Romano et al. 2020).

    Without the fraction, the most confident predictions would score worst. It is a hash of the
    object, so a score depends on its example alone.
    """

    def compute_scores(self, features: Vectors, label_count: int) -> Floats:
        order = np.argsort(-features, axis=1, kind="stable")
        ranked = np.take_along_axis(features, order, axis=1).astype(np.float64)
        above = np.zeros_like(ranked)
        # Tied labels all get the mass above the first of them.
        above[:, 1:] = np.cumsum(ranked[:, :-1], axis=1) * (ranked[:, 1:] < ranked[:, :-1])
        ordered = np.maximum.accumulate(above, axis=1) + hash_to_uniform(features)[:, None] * ranked
        scores = np.empty_like(ordered)
        np.put_along_axis(scores, order, ordered, axis=1)
        return scores


def hash_to_uniform(features: Vectors) -> Floats:
    """Return a pseudorandom value between 0 and 1 for each row."""
    bits = (features + np.float32(0)).view(np.uint32)  # adding zero turns -0 into 0
    powers = np.cumprod(np.full(features.shape[1], 0x100000001B3, np.uint64))
    uniform = np.empty(len(features))
    fill_uniform(0, 0, 0, (bits * powers).sum(axis=1).view(np.int64), uniform)
    return uniform
