"""The Mondrian Confidence Machine with the nearest-neighbour measure (Vovk et al. 2003)."""

import numpy as np
from numpy.typing import NDArray

from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Floats, Ints, State, Vectors
from conformal.calibration.sorted_scores import UNRANKED
from conformal.estimators.base import NO_COUNTS, EstimatorContext, Neighbourhood, OperationBatch
from conformal.kernels import tables, transduction
from conformal.kernels.tables import ALL_HITS, NO_HITS, NO_INDEX, OTHER, SAME, SAME_HITS, Queries
from conformal.kernels.transduction import Block, BlockWorkspace
from conformal.neighbours.cell_indexes import CellIndexes
from conformal.neighbours.scanner import NO_BOUNDS, NO_ROWS, allocate_results, get_max_block_size
from conformal.neighbours.spaces import embed_objects, get_space, to_reported_distances
from conformal.storage.array_capacity import ensure_capacity
from conformal.storage.column_table import ID_KEY, ColumnTable, find_sorted_indices


class TransductiveEstimator:
    """Keeps every example's nearest neighbours, and so its score, up to date."""

    def __init__(self, context: EstimatorContext) -> None:
        self._settings, feature_count, self._scores, self._scanner, *_ = context
        self.cells = CellIndexes(get_space(self._settings, feature_count))
        self._k, self._by_label = self._settings.neighbours, "label" in self._settings.taxonomy
        self._count = 0
        self._examples = np.zeros(0, tables.EXAMPLE)
        self._ids = np.zeros(0, np.int64)
        self._distances = np.zeros((0, 2, self._k))
        self._neighbours = np.zeros((0, 2, self._k), np.int64)
        self._hits = np.zeros(0, tables.HIT)
        self._training_only = ColumnTable(types=np.int64)  # the window needs their true types

    @property
    def example_ids(self) -> Ints:
        return self._ids[: self._count]

    @property
    def types(self) -> Ints:
        types, table = self._examples["type"][: self._count].astype(np.int64), self._training_only
        types[find_sorted_indices(table.ids, self.example_ids)] = table["types"]
        return types

    @property
    def nbytes(self) -> int:
        arrays = (self._examples, self._ids, self._distances, self._neighbours)
        return 4 * self.cells.space.width * self._count + sum(array.nbytes for array in arrays)

    def run(self, batch: OperationBatch, counts: Ints) -> None:
        vectors = embed_objects(self._settings, batch.objects)
        self._run_embedded(batch._replace(objects=vectors), counts)

    def relabel_example(self, example_id: int, types: Ints, label: int, new_id: int) -> None:
        ids = np.array([example_id])
        vectors = self.read_vectors(ids)
        training_only = np.isin(ids, self._training_only.ids)
        self.remove_examples(ids)
        batch = OperationBatch.from_example(vectors, types, label, new_id)
        self._run_embedded(batch._replace(training_only=training_only), NO_COUNTS)

    def compute_neighbourhood(self, objects: Vectors, types: Ints, counts: Ints) -> Neighbourhood:
        vectors, (size, label_count) = embed_objects(self._settings, objects), types.shape
        queries, none = np.arange(size), np.full(size, NO_INDEX)
        results = allocate_results(np.full((label_count, size), ALL_HITS, np.int8), self._k)
        self._scan_store(Queries(vectors, none), results)
        block = Block(vectors, types, queries, none, NO_BOUNDS, self._count, self._by_label)
        store, workspace = self._get_store(), self._allocate_workspace(block)
        transduction.run_block(store, self._scores.table, block, results, workspace, counts, 0)

        other, between = np.empty((size, label_count, self._k)), np.empty((size, size))
        transduction.compute_batch_distances(store, block, results, workspace, other, between)
        query_hits = []
        for query in range(size):
            hit_count = transduction.collect_all_hits(store, block, results, workspace, query)
            query_hits.append(self._hits[:hit_count].copy())
        hits = np.concatenate(query_hits, dtype=tables.HIT)
        slots, indices = np.unique(hits["slot"], return_inverse=True)
        to_examples = np.full((len(slots), size), np.inf)
        to_examples[indices, np.repeat(queries, list(map(len, query_hits)))] = hits["distance"]
        same = np.ascontiguousarray(results.distances.transpose(1, 0, 2))
        labels, types = (self._examples[key][slots].astype(np.int64) for key in ("label", "type"))
        distances = self._distances[slots]
        return Neighbourhood(same, other, between, labels, types, distances, to_examples)

    def remove_examples(self, example_ids: Ints) -> None:
        count, slots = self._count, np.searchsorted(self.example_ids, example_ids)
        removed, kept = self._examples[slots], np.delete(np.arange(count), slots)
        self._scores.remove_scores(removed["type"].astype(np.int64), removed["score"])
        self._training_only.remove_rows(self._training_only.find_rows(example_ids))
        tombstone = NO_INDEX - 1
        new_slots = np.full(count + 1, tombstone)
        new_slots[kept], new_slots[NO_INDEX] = np.arange(len(kept)), NO_INDEX
        self._count = len(kept)
        for array in (self._examples, self._ids, self._distances, self._neighbours):
            array[: self._count] = array.take(kept, axis=0)
        self.cells.remove_examples(removed, self._examples[: self._count], new_slots)
        neighbours = self._neighbours[: self._count]
        neighbours[:] = new_slots[neighbours]
        for side in (SAME, OTHER):
            stale = (neighbours[:, side] == tombstone).any(axis=1)
            self._repair_neighbours(np.flatnonzero(stale), side)

    def exclude_from_calibration(self, example_ids: Ints) -> None:
        """Keep these examples only as neighbours. Their type becomes UNRANKED."""
        slots = np.searchsorted(self.example_ids, example_ids)
        examples = self._examples[slots]
        self._scores.remove_scores(examples["type"].astype(np.int64), examples["score"])
        self._scores.add_scores(np.full(len(slots), UNRANKED), examples["score"])
        self._examples["type"][slots] = UNRANKED

    def read_vectors(self, example_ids: Ints) -> Vectors:
        slots = np.searchsorted(self.example_ids, example_ids)
        return self.cells.read_vectors(self._examples[slots])

    def find_neighbours(self, vector: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        results = allocate_results(np.full((label_count, 1), NO_HITS, np.int8), k)
        vectors = embed_objects(self._settings, vector[None])
        self._scan_store(Queries(vectors, np.array([NO_INDEX])), results)
        distances = to_reported_distances(self._settings, results.distances[:, 0])
        return np.append(self.example_ids, NO_INDEX)[results.neighbours[:, 0]], distances

    def get_state(self) -> State:
        examples, table = self._examples[: self._count], self._training_only
        return {
            "vectors": self.cells.read_vectors(examples),
            "labels": examples["label"].copy(),
            "types": examples["type"].copy(),
            ID_KEY: self.example_ids.copy(),
            "distances": self._distances[: self._count].copy(),
            "neighbours": self._neighbours[: self._count].copy(),
            **add_prefix("training_only", table.get_state() if len(table) else {}),
        }

    def load_state(self, state: State) -> None:
        types, labels = state["types"].astype(np.int64), state["labels"].astype(np.int64)
        self._store_examples(state["vectors"], np.arange(len(types)), types, labels, state[ID_KEY])
        self._distances[: self._count] = state["distances"]
        self._neighbours[: self._count] = state["neighbours"]
        if training_only := select_prefix("training_only", state):
            self._training_only.load_state(training_only)
        self.cells.update_counts()
        transduction.refresh_scores(self._get_store(), self._count)
        self._scores.add_scores(types, self._examples["score"][: self._count])

    def _run_embedded(self, batch: OperationBatch, counts: Ints) -> None:
        vectors, slot = batch.objects, self._count
        learning = np.flatnonzero(batch.labels != NO_INDEX)
        if len(learning):
            rows, labels = batch.rows[learning], batch.labels[learning]
            types, ids = batch.types[rows, labels], batch.example_ids[learning]
            if batch.training_only is not None:
                mask = batch.training_only[learning]
                self._training_only.append(ids[mask], types=types[mask])
                types[mask] = UNRANKED
            self._store_examples(vectors, rows, types, labels, ids)
            self._scores.reserve_capacity(types)
        query_of_row, start = np.zeros(len(vectors), np.int64), 0
        while start < len(batch.rows):
            # Larger blocks read the store less often, but compare their own examples one by one.
            limit = 256 if len(learning) and slot < 16_384 else 512
            rows, learned = np.empty((2, get_max_block_size(self.cells.space, limit)), np.int64)
            operation_count, size, learned_count = transduction.select_block(
                batch.rows[start:], batch.labels[start:], query_of_row, rows, learned
            )
            stop, rows = start + operation_count, rows[:size]
            queries, labels = query_of_row[batch.rows[start:stop]], batch.labels[start:stop]
            types = batch.types[rows]
            block = Block(vectors[rows], types, queries, labels, NO_BOUNDS, slot, self._by_label)
            self._run_block(block, learned[:learned_count], counts, start)
            start, slot = stop, slot + learned_count

    def _run_block(self, block: Block, learned: Ints, counts: Ints, start: int) -> None:
        results = allocate_results(self._get_hit_scope(block, learned, counts.size > 0), self._k)
        queries = Queries(block.vectors, np.full(len(block.vectors), NO_INDEX))
        block = block._replace(bounds=self._scan_store(queries, results, learned))
        store, workspace = self._get_store(), self._allocate_workspace(block)
        transduction.run_block(store, self._scores.table, block, results, workspace, counts, start)

    def _get_hit_scope(self, block: Block, learned: Ints, ranked: bool) -> NDArray[np.int8]:
        """Request only the hits that the block's operations can need."""
        mixed_types = ranked and not self._by_label
        scope = np.full(block.types.T.shape, ALL_HITS if mixed_types else SAME_HITS, np.int8)
        if len(learned) and not mixed_types:
            scope[:, learned] = ALL_HITS
            scope[block.labels[block.labels != NO_INDEX], learned] = SAME_HITS
        return scope

    def _repair_neighbours(self, slots: Ints, side: int) -> None:
        """Find new neighbours for the examples whose neighbour was removed."""
        # In label order, most panels need the same few labels and skip the rest.
        slots = slots[np.argsort(self._examples["label"][slots], kind="stable")]
        size = get_max_block_size(self.cells.space)
        for start in range(0, len(slots), size):
            part = slots[start : start + size]
            examples = self._examples[part]
            same = np.arange(self.cells.table["label"].max() + 1)[:, None] == examples["label"]
            results = allocate_results(np.full(same.shape, NO_HITS, np.int8), self._k)
            results.distances[same != (side == SAME)] = 0
            self._scan_store(Queries(self.cells.read_vectors(examples), part), results)
            store = self._get_store()
            transduction.repair_neighbours(store, self._scores.table, results, part, side)

    def _store_examples(
        self, vectors: Vectors, rows: Ints, types: Ints, labels: Ints, ids: Ints
    ) -> None:
        start, stop = self._count, self._count + len(rows)
        self._examples = ensure_capacity(self._examples, stop)
        self._ids = ensure_capacity(self._ids, stop)
        self._distances = ensure_capacity(self._distances, stop)
        self._neighbours = ensure_capacity(self._neighbours, stop)
        self._hits = ensure_capacity(self._hits, stop)
        self._examples[start:stop] = self.cells.add_examples(vectors, rows, types, labels, start)
        self._ids[start:stop], self._count = ids, stop

    def _scan_store(
        self, queries: Queries, results: tables.SearchResults, own_rows: Ints = NO_ROWS
    ) -> Vectors:
        exact = self.cells.has_exact_products(queries.vectors)
        return self._scanner.scan_store(self._get_store(), queries, results, exact, own_rows)

    def _get_store(self) -> tables.ExampleStore:
        space, cells, examples = self.cells.space, self.cells.table, self._examples[: self._count]
        return tables.ExampleStore(space, cells, examples, self._distances, self._neighbours)

    def _allocate_workspace(self, block: Block) -> BlockWorkspace:
        size, label_count = block.types.shape
        return BlockWorkspace(
            np.full(size, block.first_slot),
            np.empty(size, tables.MEMBER),
            np.empty(size, np.int64),
            np.empty(label_count),
            np.empty(label_count, np.int64),
            np.empty(self._k),
            np.empty(2 * self._k, np.int64),
            self._hits,
        )
