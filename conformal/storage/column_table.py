"""A growable table of examples, sorted by example id, with a contiguous array for each column."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conformal.arrays import Ints, State
from conformal.storage.array_capacity import ensure_capacity

ID_KEY = "serials"  # the archive key of example ids


class ColumnTable:
    def __init__(self, **dtypes: DTypeLike) -> None:
        dtypes = {ID_KEY: np.int64, **dtypes}
        self._arrays = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name][: self._count]

    @property
    def ids(self) -> Ints:
        return self[ID_KEY]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def append(self, ids: Ints, **columns: Any) -> None:
        start, self._count, columns[ID_KEY] = self._count, self._count + len(ids), ids
        for name, array in self._arrays.items():
            if len(array) < self._count:
                array = self._arrays[name] = ensure_capacity(array, self._count)
            array[start : self._count] = columns[name]

    def reset_column(self, name: str, *shape: int) -> None:
        """Fill a column with zeros, and give each entry this shape."""
        self._arrays[name] = np.zeros((len(self._arrays[ID_KEY]), *shape), self[name].dtype)

    def find_rows(self, ids: Ints) -> Ints:
        return find_sorted_indices(ids, self.ids)

    def remove_rows(self, rows: Ints) -> None:
        kept = np.ones(self._count, bool)
        kept[rows] = False
        for name, array in self._arrays.items():
            array[: self._count - len(rows)] = self[name][kept]
        self._count -= len(rows)

    def get_state(self) -> State:
        return {name: self[name].copy() for name in self._arrays}

    def load_state(self, state: State) -> None:
        self.append(state[ID_KEY], **state)


def find_sorted_indices(values: Ints, ascending: Ints) -> Ints:
    """Return the indices of `values` in `ascending`, omitting those that are absent."""
    indices = np.searchsorted(ascending, values)
    inside = indices < len(ascending)
    present: Ints = indices[inside][ascending[indices[inside]] == values[inside]]
    return present
