"""One FAISS index for each cell, a (type, label) pair. It holds the only copy of its vectors."""

import math

import faiss
import numpy as np

from conformal.arrays import Ints, Vectors
from conformal.kernels.distances import EUCLIDEAN, Space
from conformal.kernels.groups import enumerate_within_groups
from conformal.kernels.tables import CELL, EXAMPLE, MEMBER, Records
from conformal.settings import MAX_LABEL_INDICES
from conformal.storage.array_capacity import ensure_capacity


class CellIndexes:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.indexes: list[faiss.IndexFlatL2] = []
        self._all_small_integers = space.metric == EUCLIDEAN
        self._cell_by_key: dict[int, int] = {}
        self._members: list[Records] = []
        self._table = np.zeros(0, CELL)
        self._sizes = np.zeros(0, np.int64)

    @property
    def table(self) -> Records:
        return self._table[: len(self.indexes)]

    def has_exact_products(self, vectors: Vectors) -> bool:
        """Whether these and the stored vectors are integers whose float32 distances are exact."""
        if not self._all_small_integers or not np.array_equal(vectors[:1], np.rint(vectors[:1])):
            return False
        limit = math.sqrt(2**20 / self.space.feature_count)
        return np.array_equal(vectors, np.rint(vectors.clip(-limit, limit)))

    def add_examples(
        self, objects: Vectors, rows: Ints, types: Ints, labels: Ints, first_slot: int
    ) -> Records:
        """Store `objects[rows]` and return their records. Scans see them once they are counted."""
        keys = (types * MAX_LABEL_INDICES + labels).tolist()
        for key in dict.fromkeys(keys):
            if key not in self._cell_by_key:
                self._create_cell(key)
        cells = np.array([self._cell_by_key[key] for key in keys], np.int64)
        positions = np.empty_like(cells)
        enumerate_within_groups(cells, self._sizes, positions)
        order = np.argsort(cells, kind="stable")
        edges = [0, *(np.flatnonzero(np.diff(cells[order])) + 1).tolist(), len(order)]
        for start, stop in zip(edges, edges[1:] if keys else (), strict=False):
            group = order[start:stop]
            self._extend_cell(int(cells[group[0]]), objects[rows[group]], group + first_slot)
        examples = np.zeros(len(rows), EXAMPLE)
        examples["cell"], examples["position"] = cells, positions
        examples["label"], examples["type"] = labels, types
        return examples

    def update_counts(self) -> None:
        """Make every added example visible to scans."""
        self._table["count"] = self._sizes

    def remove_examples(self, removed: Records, remaining: Records, new_slots: Ints) -> None:
        """Also updates the positions in the `remaining` records."""
        for cell in np.unique(removed["cell"]).tolist():
            index, positions = self.indexes[cell], removed["position"][removed["cell"] == cell]
            kept = np.delete(self._members[cell][: index.ntotal], positions)
            index.remove_ids(positions.astype(np.int64))
            self._members[cell][: len(kept)], self._sizes[cell] = kept, len(kept)
        self.update_counts()
        for members, size in zip(self._members, self._sizes.tolist(), strict=False):
            members["slot"][:size] = new_slots[members["slot"][:size]]
        cells, positions = remaining["cell"].astype(np.int64), np.empty(len(remaining), np.int64)
        enumerate_within_groups(cells, np.zeros_like(self._sizes), positions)
        remaining["position"] = positions

    def read_vectors(self, examples: Records) -> Vectors:
        vectors = np.empty((len(examples), self.space.width), np.float32)
        order = np.argsort(examples["cell"], kind="stable")
        cells, starts = np.unique(examples["cell"][order], return_index=True)
        for cell, group in zip(cells.tolist(), np.split(order, starts[1:]), strict=False):
            index = self.indexes[cell]
            view = faiss.rev_swig_ptr(index.get_xb(), index.ntotal * index.d).reshape(-1, index.d)
            vectors[group] = view[examples["position"][group]]
        return vectors

    def _create_cell(self, key: int) -> None:
        cell = self._cell_by_key[key] = len(self.indexes)
        self.indexes.append(faiss.IndexFlatL2(self.space.width))
        self._members.append(np.zeros(0, MEMBER))
        self._table = ensure_capacity(self._table, cell + 1)
        self._sizes = ensure_capacity(self._sizes, cell + 1)
        self._table[cell] = (0, 0, 0, key % MAX_LABEL_INDICES)

    def _extend_cell(self, cell: int, vectors: Vectors, slots: Ints) -> None:
        index, stop = self.indexes[cell], int(self._sizes[cell])
        index.add(vectors)
        members = self._members[cell] = ensure_capacity(self._members[cell], stop)
        members["slot"][stop - len(slots) : stop] = slots
        entry = self._table[cell]
        entry["vectors"], entry["members"] = int(index.get_xb()), members.ctypes.data
        self._all_small_integers = self.has_exact_products(vectors)
