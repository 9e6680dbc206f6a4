"""The fitted classifier's odds against each label."""

import numpy as np

from conformal.archive import select_prefix
from conformal.arrays import Floats, State, Vectors
from conformal.encoding.encoder import FeatureEncoder
from conformal.scorers.base import Scorer
from conformal.training.classifier.ensemble import Ensemble

UNTRAINED_LABEL_SCORE = 1e300  # above all odds


class ClassifierScorer(Scorer):
    """Scores raw rows. It reads only their first `width` columns."""

    def __init__(self, fit: State) -> None:
        self._encoder = FeatureEncoder.from_state(select_prefix("encoder", fit))
        self._ensemble = Ensemble.from_state(select_prefix("ensemble", fit))
        self._labels = fit["labels"]  # by class
        self._nbytes = sum(array.nbytes for array in fit.values())
        self.width = int(self._encoder.source_columns.max()) + 1

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def compute_scores(self, features: Vectors, label_count: int) -> Floats:
        scores = np.full((len(features), label_count), UNTRAINED_LABEL_SCORE)
        labels = self._labels[self._labels < label_count]
        for start in range(0, len(features), 2048):
            block = slice(start, start + 2048)
            odds = self._ensemble.compute_scores(self._encoder.transform(features[block]))
            scores[block, labels] = odds[:, : len(labels)]
        return scores
