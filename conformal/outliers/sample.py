"""Bounded random samples of rows, from which a retracted row can be removed."""

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.arrays import Floats, Ints, State, Vectors
from conformal.outliers.reference import resize_columns


class RowSample:
    """A reservoir sample (Vitter 1985), whose oldest rows are replaced at a bounded rate."""

    def __init__(self) -> None:
        self.rows: Vectors = np.empty((0, 0), np.float32)
        self.trial_indices: Ints = np.empty(0, np.int64)
        self.offered_count = 0

    def __len__(self) -> int:
        return len(self.trial_indices)

    def offer_rows(
        self,
        objects: Vectors,
        rows: Ints,
        trial_indices: Ints,
        draws: Floats,
        capacity: int,
        horizons: tuple[int, int],
    ) -> None:
        """Sample from `objects[rows]`. `trial_indices` and the uniform `draws` are by object.

        Each half of the sample represents about as many of the latest offers as its horizon.
        """
        if not len(rows):
            return
        size, column_count = len(self), max(self.rows.shape[1], objects.shape[1])
        self.rows = resize_columns(self.rows, column_count)
        if (added := min(len(rows), capacity - size)) > 0:
            self.rows = np.concatenate([self.rows, np.empty((added, column_count), np.float32)])
            self.trial_indices = np.concatenate([self.trial_indices, np.empty(added, np.int64)])
        offers = resize_columns(objects, column_count), rows, trial_indices, draws
        _replace_rows(self.rows, self.trial_indices, size, self.offered_count, horizons, *offers)
        self.offered_count += len(rows)

    def remove_trial(self, trial_index: int) -> bool:
        """Return whether the sample had the trial's row."""
        kept = self.trial_indices != trial_index
        if kept.all():
            return False
        self.rows, self.trial_indices = self.rows[kept], self.trial_indices[kept]
        return True

    def copy(self) -> "RowSample":
        return RowSample.from_state(self.get_state())

    def get_state(self) -> State:
        return {
            "rows": self.rows.copy(),
            "trial_indices": self.trial_indices.copy(),
            "offered_count": np.array(self.offered_count),
        }

    @classmethod
    def from_state(cls, state: State) -> "RowSample":
        sample = cls()
        sample.rows, sample.trial_indices = state["rows"].copy(), state["trial_indices"].copy()
        sample.offered_count = int(state["offered_count"])
        return sample


@compiled
def _replace_rows(
    sample: Vectors,
    sample_trial_indices: Ints,
    size: int,
    offered_count: int,
    horizons: tuple[int, int],
    objects: Vectors,
    rows: Ints,
    trial_indices: Ints,
    draws: Floats,
) -> None:
    half = len(sample) // 2
    for row in rows:
        offered_count += 1
        if size < len(sample):
            index, size = size, size + 1
        else:
            # Each half draws from one end of the unit interval, so a row enters at most one.
            first = int(draws[row] * max(min(offered_count, horizons[0]), len(sample)))
            second = int((1 - draws[row]) * max(min(offered_count, horizons[1]), len(sample)))
            if min(first, second) >= half:
                continue
            index = first if first < half else half + second
        sample_trial_indices[index] = trial_indices[row]
        for column in range(sample.shape[1]):
            sample[index, column] = objects[row, column]
