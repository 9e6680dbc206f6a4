"""The nearest-neighbour measure (Vovk et al. 2003) against a frozen reference set."""

import numpy as np

from conformal.arrays import Floats, Ints, Vectors
from conformal.kernels.inductive.neighbour_ids import find_neighbour_ids
from conformal.kernels.scores import score_queries
from conformal.neighbours.base import NeighbourIndex
from conformal.neighbours.scanner import NO_ROWS
from conformal.neighbours.spaces import to_reported_distances
from conformal.scorers.base import Scorer
from conformal.settings import ModelSettings


class NearestNeighbourScorer(Scorer):
    def __init__(self, index: NeighbourIndex, settings: ModelSettings) -> None:
        self.index, self.k, self._settings = index, settings.neighbours, settings

    def compute_scores(self, features: Vectors, label_count: int) -> Floats:
        return self.score_examples(features, label_count, NO_ROWS, NO_ROWS)[0]

    @property
    def nbytes(self) -> int:
        return self.index.nbytes

    def get_block_size(self, label_count: int) -> int:
        query_size = max(label_count * self.k, self.index.space.width // 4)
        return min(self.index.block_size, max(16, 2**20 // query_size))

    def score_examples(
        self, features: Vectors, label_count: int, rows: Ints, labels: Ints
    ) -> tuple[Floats, Ints]:
        k, size = self.k, self.get_block_size(label_count)
        scores, ids = np.empty((len(features), label_count)), np.empty((len(rows), 2, k), np.int64)
        scratch, slots = np.empty(k), np.empty(2 * k, np.int64)
        for start in range(0, len(features), size):
            nearest = self.index.search(features[start : start + size], label_count, k)
            score_queries(*nearest, scratch, slots, scores[start : start + size])
            if len(rows):
                mask = (start <= rows) & (rows < start + size)
                block_ids = ids[mask]
                find_neighbour_ids(*nearest, rows[mask] - start, labels[mask], scratch, block_ids)
                ids[mask] = block_ids
        return scores, ids

    def remove_examples(self, example_ids: Ints) -> None:
        self.index.remove_examples(example_ids)

    def find_neighbours(self, features: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        squared, ids = self.index.search(features, label_count, k)
        return ids[:, 0], to_reported_distances(self._settings, squared[:, 0])
