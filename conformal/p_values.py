"""P-values from an object's ranks, and the reproducible τ that breaks their ties."""

from typing import NamedTuple

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.kernels.random import fill_uniform
from conformal.kernels.ranks import EQUAL, GREATER, SCORE, SIZE
from conformal.provisional import ABSENT, LABEL_STATUS

# Independent streams of τ.
PREDICTION_STREAM, EXAMPLE_MONITOR_STREAM, PREDICTION_MONITOR_STREAM = range(3)


def draw_tau(seed: int, shard: int, trial_indices: Ints, stream: int = PREDICTION_STREAM) -> Floats:
    tau = np.empty(len(trial_indices))
    fill_uniform(seed, shard, stream, trial_indices, tau)
    return tau


class Ranks(NamedTuple):
    """By `[operation, label]`: the type's count of greater scores, of equal ones, and of all."""

    greater: Ints
    equal: Ints
    sizes: Ints
    scores: Floats  # the object's own
    statuses: Ints  # of the label: see `conformal.provisional`

    @classmethod
    def from_counts(cls, counts: Ints) -> "Ranks":
        scores = counts[SCORE].view(np.float64)
        return cls(counts[GREATER], counts[EQUAL], counts[SIZE], scores, counts[LABEL_STATUS])

    def select_rows(self, rows: Ints) -> "Ranks":
        return Ranks._make(each[rows] for each in self)

    def compute_p_values(self, tau: Floats) -> Floats:
        """Formula (9) of Vovk et al. (2003). The object itself is one more tie."""
        p_values: Floats = (self.greater + tau[:, None] * (self.equal + 1)) / (self.sizes + 1)
        p_values[self.statuses == ABSENT] = 0
        return p_values
