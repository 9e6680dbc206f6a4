"""Estimates false labels per region from out-of-sample scores.

With m calibration examples, a label's threshold is the r-th highest of their scores, where r is
about δ(m + 1). The fraction of true scores above it has a Beta(r, m + 1 - r) distribution. So the
expected number of false labels is a weighted sum over the sorted true scores, of the false scores
below each.
"""

import numpy as np
from scipy.special import betainc

from conformal.arrays import Floats, Ints

RESAMPLE_COUNT = 60
MAX_RANK = 6  # a larger calibration set would only concentrate the weights on fewer examples


class RegionSizeEstimator:
    """Gives every candidate the same bootstrap resamples, so that their differences are paired."""

    def __init__(
        self, labels: Ints, by_label: bool, significance: float, rng: np.random.Generator
    ) -> None:
        self._labels, self._by_label, self._significance = labels, by_label, significance
        self._groups = [np.arange(len(labels))]
        if by_label:
            self._groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self._resamples = []
        for rows in self._groups:
            self._resamples.append(rng.integers(len(rows), size=(1 + RESAMPLE_COUNT, len(rows))))
            self._resamples[-1][0] = np.arange(len(rows))

    def estimate_false_labels(self, scores: Floats, calibration_sizes: Ints) -> Floats:
        """Return the estimate, followed by one for each resample.

        `calibration_sizes` has, for each example, the size that its type would have.
        """
        is_true = self._labels[:, None] == np.arange(scores.shape[1])
        true_scores, estimates = scores[is_true], np.zeros(1 + RESAMPLE_COUNT)
        for rows, resamples in zip(self._groups, self._resamples, strict=True):
            columns = self._labels[rows[:1]] if self._by_label else slice(None)
            false_scores = np.sort(scores[:, columns][~is_true[:, columns]])
            below = np.searchsorted(false_scores, true_scores[rows], "left")
            at_most = np.searchsorted(false_scores, true_scores[rows], "right")
            counts = np.sort(((below + at_most) / 2)[resamples], axis=1)
            rank = min(self._significance * (calibration_sizes[rows].mean() + 1), MAX_RANK)
            size = rank / self._significance - 1
            quantiles = np.linspace(0, 1, len(rows) + 1)
            weights = np.diff(betainc(max(size + 1 - rank, 1), max(rank, 1), quantiles))
            # Below rank 1, smoothing excludes the label with probability `rank` at most.
            estimates += min(rank, 1) * counts @ weights + max(1 - rank, 0) * len(false_scores)
        return estimates / len(scores)
