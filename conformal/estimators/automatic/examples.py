"""The automatic model's examples as raw rows, from which any member can be built."""

from collections.abc import Callable

import numpy as np

from conformal.arrays import Bools, Ints, State, Vectors
from conformal.calibration.sorted_scores import UNRANKED
from conformal.encoding.cells import resize_rows
from conformal.encoding.schema import FeatureSchema
from conformal.estimators.automatic.members import Examples
from conformal.storage.column_table import ColumnTable
from conformal.storage.vector_store import PagedVectorStore, read_rows


class RawExampleStore:
    """While the member stores the rows unchanged, as it does for embeddings, they aren't copied.

    `read_member_rows` then returns them by id.
    """

    def __init__(self, schema: FeatureSchema, read_member_rows: Callable[[Ints], Vectors]) -> None:
        self.table = ColumnTable(types=np.int64, labels=np.int64, is_seen=bool, addresses=np.int64)
        self._schema, self._read_member_rows = schema, read_member_rows
        self._vectors: PagedVectorStore | None = None

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + (self._vectors.nbytes if self._vectors else 0)

    def append(self, ids: Ints, rows: Vectors, labels: Ints, types: Ints, is_seen: Bools) -> None:
        addresses = np.zeros(len(ids), np.int64)
        if self._vectors:
            self.own_rows()
            addresses = self._vectors.add(resize_rows(rows, self._vectors.width))
        self.table.append(ids, types=types, labels=labels, is_seen=is_seen, addresses=addresses)

    def own_rows(self) -> None:
        """Keep a copy of the rows from now on, as wide as the schema."""
        width = self._schema.count or 0
        if self._vectors is None or self._vectors.width < width:
            rows, self._vectors = self.read_rows(slice(None)), PagedVectorStore(width)
            self.table["addresses"][:] = self._vectors.add(rows)

    def remove_examples(self, example_ids: Ints) -> None:
        indices = self.table.find_rows(example_ids)
        if self._vectors:
            self._vectors.free_rows(self.table["addresses"][indices])
        self.table.remove_rows(indices)

    def read_rows(self, indices: Ints | slice) -> Vectors:
        if self._vectors:
            rows = read_rows(self.table["addresses"][indices], self._vectors.width)
        else:
            rows = self._read_member_rows(self.table.ids[indices])
        return resize_rows(rows, self._schema.count or 0)

    def read_examples(self, indices: Ints) -> Examples:
        table = self.table
        types = np.where(table["is_seen"][indices], UNRANKED, table["types"][indices])
        rows = self.read_rows(indices)
        return Examples(table.ids[indices], rows, table["labels"][indices], types)

    def get_state(self) -> State:
        state = self.table.get_state()
        del state["addresses"]
        return state | ({"rows": self.read_rows(slice(None))} if self._vectors else {})

    def load_state(self, state: State) -> None:
        addresses = np.array(0)
        if "rows" in state:
            self._vectors = PagedVectorStore(self._schema.count or 0)
            addresses = self._vectors.add(resize_rows(state["rows"], self._vectors.width))
        self.table.load_state(state | {"addresses": addresses})
