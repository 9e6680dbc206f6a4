"""Counts which of an example's class probabilities is largest, to reveal a wrong column order."""

import numpy as np

from conformal.arrays import Ints, State
from conformal.settings import ModelSettings

_MAX_LABELS = 100


class TopLabelCounter:
    """It counts nothing unless the features are class probabilities."""

    def __init__(self, settings: ModelSettings) -> None:
        size = len(settings.labels or ()) if settings.measure in ("lac", "aps") else 0
        self._size = size if size <= _MAX_LABELS else 0
        self._counts: Ints = np.zeros((self._size, self._size), np.int64)

    def add_example(self, features: bytes | None, label: int) -> None:
        if self._size and features:
            self._counts[label, np.frombuffer(features, "<f4").argmax()] += 1

    def get_counts(self) -> Ints:
        """Return counts by `[true label, column of the largest probability]`."""
        return self._counts.copy()

    def get_state(self) -> State:
        return {"counts": self.get_counts()}

    def load_state(self, state: State) -> None:
        self._counts = state.get("counts", self._counts).copy()
