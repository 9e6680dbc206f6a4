"""A reference set in one flat FAISS index for each label, searched exhaustively."""

import numpy as np

from conformal.arrays import Ints, State, Vectors
from conformal.kernels.distances import Space
from conformal.kernels.inductive.probing import IndexMembers, NearestNeighbours
from conformal.kernels.tables import NO_HITS, NO_INDEX, ExampleStore, Queries
from conformal.neighbours.cell_indexes import CellIndexes
from conformal.neighbours.scanner import Scanner, allocate_results, get_max_block_size
from conformal.storage.column_table import find_sorted_indices
from conformal.storage.vector_store import read_rows

_NO_NEIGHBOURS = np.empty((0, 2, 1)), np.empty((0, 2, 1), np.int64)


class ExactIndex:
    def __init__(self, space: Space, members: IndexMembers, scanner: Scanner) -> None:
        self.space, self.block_size = space, get_max_block_size(space)
        self._cells, self._scanner = CellIndexes(space), scanner
        self._ids = np.append(members.example_ids, NO_INDEX)  # by slot, NO_INDEX included
        vectors, labels = read_rows(members.addresses, space.width), members.labels
        rows = np.arange(len(labels))
        self._examples = self._cells.add_examples(vectors, rows, labels, labels, 0)
        self._cells.update_counts()

    @property
    def nbytes(self) -> int:
        return 4 * self.space.width * len(self._examples) + self._examples.nbytes

    def search(self, vectors: Vectors, label_count: int, k: int) -> NearestNeighbours:
        results = allocate_results(np.full((label_count, len(vectors)), NO_HITS, np.int8), k)
        store = ExampleStore(self.space, self._cells.table, self._examples, *_NO_NEIGHBOURS)
        queries = Queries(vectors, np.full(len(vectors), NO_INDEX))
        self._scanner.scan_store(store, queries, results, self._cells.has_exact_products(vectors))
        return NearestNeighbours(results.distances, self._ids[results.neighbours])

    def remove_examples(self, example_ids: Ints) -> None:
        if len(slots := find_sorted_indices(example_ids, self._ids[:-1])):
            kept = np.ones(len(self._examples), bool)
            kept[slots] = False
            removed, self._examples = self._examples[slots], self._examples[kept]
            self._cells.remove_examples(removed, self._examples, np.cumsum(kept) - 1)
            self._ids = np.delete(self._ids, slots)

    def get_state(self) -> State:
        return {}
