"""Vectors by example id."""

import numpy as np

from conformal.arrays import Ints, State, Vectors
from conformal.storage.column_table import ID_KEY, ColumnTable
from conformal.storage.vector_store import PagedVectorStore, read_rows


class ObjectTable:
    def __init__(self, width: int) -> None:
        self._vectors, self._table = PagedVectorStore(width), ColumnTable(addresses=np.int64)

    @property
    def ids(self) -> Ints:
        return self._table.ids

    @property
    def nbytes(self) -> int:
        return self._vectors.nbytes + self._table.nbytes

    def append(self, ids: Ints, vectors: Vectors) -> None:
        self._table.append(ids, addresses=self._vectors.add(vectors))

    def read_vectors(self) -> Vectors:
        return read_rows(self._table["addresses"], self._vectors.width)

    def remove_examples(self, ids: Ints) -> None:
        if len(rows := self._table.find_rows(ids)):
            self._vectors.free_rows(self._table["addresses"][rows])
            self._table.remove_rows(rows)

    def replace_id(self, old_id: int, new_id: int) -> None:
        """`new_id` must exceed all other ids."""
        if len(rows := self._table.find_rows(np.array([old_id]))):
            addresses = self._table["addresses"][rows]
            self._table.remove_rows(rows)
            self._table.append(np.array([new_id]), addresses=addresses)

    def get_state(self) -> State:
        return {ID_KEY: self.ids.copy(), "vectors": self.read_vectors()} if len(self.ids) else {}

    def load_state(self, state: State) -> None:
        if state:
            self.append(state[ID_KEY], state["vectors"])
