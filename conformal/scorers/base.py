from typing import Protocol

import numpy as np

from conformal.arrays import Floats, Ints, Vectors
from conformal.kernels.tables import NO_INDEX


class Scorer(Protocol):
    """A fixed nonconformity measure. A subclass must implement only `compute_scores`.

    The other members serve a scorer that keeps training examples, which can be removed.
    """

    k: int = 0  # a score depends on k training examples with its label, and k without

    def compute_scores(self, features: Vectors, label_count: int) -> Floats:
        """Return scores by `[object, label]`. A row must depend on its own object alone."""

    @property
    def nbytes(self) -> int:
        return 0

    def get_block_size(self, label_count: int) -> int:
        """Return how many objects to score in one call, in bounded memory."""
        return 512

    def score_examples(
        self, features: Vectors, label_count: int, rows: Ints, labels: Ints
    ) -> tuple[Floats, Ints]:
        """Return all scores, and the ids `[row, 2, k]` that `scores[rows, labels]` depend on."""
        return self.compute_scores(features, label_count), np.empty((len(rows), 2, 0), np.int64)

    def remove_examples(self, example_ids: Ints) -> None:
        """Only the scores that depend on these examples may change."""
        return

    def find_neighbours(self, features: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        """Return ids and distances by `[label, k]`, for one row of `features`."""
        return np.full((label_count, k), NO_INDEX), np.full((label_count, k), np.inf)
