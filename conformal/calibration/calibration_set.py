"""The calibration examples of a split estimator, kept consistent with the sorted scores."""

import numpy as np

from conformal.arrays import Floats, Ints, State
from conformal.calibration.sorted_scores import SortedScores
from conformal.kernels.ranks import rank_fixed_scores
from conformal.kernels.tables import NO_INDEX
from conformal.storage.column_table import ID_KEY, ColumnTable

NEIGHBOUR_IDS_KEY = "witnesses"  # the archive key of the training examples that a score depends on


class CalibrationSet:
    def __init__(self, sorted_scores: SortedScores, k: int) -> None:
        self.table = ColumnTable(types=np.int64, scores=np.float64, **{NEIGHBOUR_IDS_KEY: np.int64})
        self.table.reset_column(NEIGHBOUR_IDS_KEY, 2, k)
        self._sorted = sorted_scores

    def reserve_examples(self, ids: Ints, types: Ints, scores: Floats, neighbour_ids: Ints) -> None:
        """Store the examples that the next `run` learns."""
        self._sorted.reserve_capacity(types)
        self.table.append(ids, types=types, scores=scores, **{NEIGHBOUR_IDS_KEY: neighbour_ids})

    def run(self, scores: Floats, types: Ints, rows: Ints, labels: Ints, counts: Ints) -> None:
        """Rank each `scores[row]` in order, and then insert its label's score, if it has one."""
        rank_fixed_scores(self._sorted.table, scores, types, rows, labels, counts)

    def remove_rows(self, rows: Ints) -> None:
        self._sorted.remove_scores(self.table["types"][rows], self.table["scores"][rows])
        self.table.remove_rows(rows)

    def replace_scores(self, rows: Ints, scores: Floats) -> None:
        types = self.table["types"][rows]
        self._sorted.remove_scores(types, self.table["scores"][rows])
        self._sorted.add_scores(types, scores)
        self.table["scores"][rows] = scores

    def load_state(self, state: State) -> None:
        self.table.load_state(state)
        self._sorted.add_scores(self.table["types"], self.table["scores"])


def select_valid_scores(scores: State, calibration_ids: Ints, stored_ids: Ints) -> State:
    """Of scores computed earlier, keep those of `calibration_ids` whose neighbours are stored."""
    if not scores:
        return {ID_KEY: np.empty(0, np.int64)}
    mask = np.isin(scores[ID_KEY], calibration_ids)
    if NEIGHBOUR_IDS_KEY in scores:
        mask &= np.isin(scores[NEIGHBOUR_IDS_KEY], np.append(stored_ids, NO_INDEX)).all(axis=(1, 2))
    return {key: column[mask] for key, column in scores.items()}
