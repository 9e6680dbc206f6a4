"""Split conformal prediction: an object's scores are ranked among the calibration examples'."""

from collections.abc import Callable

import numpy as np

from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Floats, Ints, State, Vectors
from conformal.calibration.calibration_set import (
    NEIGHBOUR_IDS_KEY,
    CalibrationSet,
    select_valid_scores,
)
from conformal.calibration.sorted_scores import SortedScores
from conformal.estimators.base import NO_COUNTS, Neighbourhood, OperationBatch
from conformal.kernels.tables import NO_INDEX
from conformal.scorers.base import Scorer
from conformal.storage.column_table import ID_KEY, ColumnTable
from conformal.storage.vector_store import PagedVectorStore, read_rows


def score_own_labels(
    scorer: Scorer, read_vectors: Callable[[slice], Vectors], labels: Ints, label_count: int
) -> tuple[Floats, Ints]:
    """Return each example's score under its label, and the ids that the score depends on."""
    own_scores, size = np.empty(len(labels)), scorer.get_block_size(label_count)
    neighbour_ids = np.empty((len(labels), 2, scorer.k), np.int64)
    for start in range(0, len(labels), size):
        block = slice(start, start + size)
        queries = np.arange(len(labels[block]))
        scores, neighbour_ids[block] = scorer.score_examples(
            read_vectors(block), label_count, queries, labels[block]
        )
        own_scores[block] = scores[queries, labels[block]]
    return own_scores, neighbour_ids


class SplitConformalEstimator:
    """Calibrates any `Scorer`. An example calibrates until a scorer is trained on it.

    `embed` converts objects to the vectors, of length `width`, that are stored and scored.
    """

    def __init__(
        self,
        scorer: Scorer,
        sorted_scores: SortedScores,
        width: int,
        embed: Callable[[Vectors], Vectors] = np.asarray,
    ) -> None:
        self.scorer, self._embed, self._vectors = scorer, embed, PagedVectorStore(width)
        self._examples = ColumnTable(types=np.int64, labels=np.int32, addresses=np.int64)
        self._calibration = CalibrationSet(sorted_scores, scorer.k)

    @property
    def example_ids(self) -> Ints:
        return self._examples.ids

    @property
    def types(self) -> Ints:
        return self._examples["types"]

    @property
    def nbytes(self) -> int:
        parts = (self._vectors, self._examples, self._calibration.table, self.scorer)
        return sum(part.nbytes for part in parts)

    def run(self, batch: OperationBatch, counts: Ints) -> None:
        self._run_embedded(batch._replace(objects=self._embed(batch.objects)), counts)

    def replace_scorer(
        self, scorer: Scorer, training_ids: Ints, precomputed: State | None = None
    ) -> None:
        """Rescore with `scorer`. The examples that it was trained on never calibrate again.

        `precomputed` holds some examples' ids and `scores`, and their neighbour ids if `scorer.k`.
        """
        self.scorer, table = scorer, self._calibration.table
        self._calibration.remove_rows(table.find_rows(training_ids))
        table.reset_column(NEIGHBOUR_IDS_KEY, 2, scorer.k)
        known = select_valid_scores(precomputed or {}, table.ids, self.example_ids)
        if len(rows := table.find_rows(known[ID_KEY])):
            self._calibration.replace_scores(rows, known["scores"])
            table[NEIGHBOUR_IDS_KEY][rows] = known.get(NEIGHBOUR_IDS_KEY, NO_INDEX)
        self._rescore_rows(np.delete(np.arange(len(table)), rows))

    def count_unscored_examples(self, training_ids: Ints, precomputed: State) -> int:
        """Count the examples that `replace_scorer` would score itself."""
        ids = self._calibration.table.ids
        ids = ids[~np.isin(ids, training_ids)]
        return len(ids) - len(select_valid_scores(precomputed, ids, self.example_ids)[ID_KEY])

    def exclude_from_calibration(self, example_ids: Ints) -> None:
        self._calibration.remove_rows(self._calibration.table.find_rows(example_ids))

    def compute_neighbourhood(self, objects: Vectors, types: Ints, counts: Ints) -> Neighbourhood:
        scores, size = self.scorer.compute_scores(self._embed(objects), types.shape[1]), len(types)
        self._calibration.run(scores, types, np.arange(size), np.full(size, NO_INDEX), counts)
        return Neighbourhood.from_fixed_scores(scores)

    def remove_examples(self, example_ids: Ints) -> None:
        rows, table = self._examples.find_rows(example_ids), self._calibration.table
        self._vectors.free_rows(self._examples["addresses"][rows])
        self._examples.remove_rows(rows)
        self._calibration.remove_rows(table.find_rows(example_ids))
        self.scorer.remove_examples(example_ids)
        stale = np.isin(table[NEIGHBOUR_IDS_KEY], example_ids).any(axis=(1, 2))
        self._rescore_rows(np.flatnonzero(stale))

    def relabel_example(self, example_id: int, types: Ints, label: int, new_id: int) -> None:
        ids = np.array([example_id])
        vectors = self._read_vectors(self._examples.find_rows(ids))
        calibrates = len(self._calibration.table.find_rows(ids)) > 0
        self.remove_examples(ids)
        if calibrates:
            batch = OperationBatch.from_example(vectors, types, label, new_id)
            self._run_embedded(batch, NO_COUNTS)
        else:  # A scorer was trained on it, so it can only train the next.
            addresses, ids = self._vectors.add(vectors), np.array([new_id])
            self._examples.append(ids, types=types[label], labels=label, addresses=addresses)

    def find_neighbours(self, vector: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        return self.scorer.find_neighbours(self._embed(vector[None]), label_count, k)

    def get_state(self) -> State:
        """Excludes the scorer, which the caller stores."""
        state = {"vectors": self._read_vectors(slice(None)), **self._examples.get_state()}
        del state["addresses"]
        return state | add_prefix("calibration", self._calibration.table.get_state())

    def load_state(self, state: State) -> None:
        self._examples.load_state(state | {"addresses": self._vectors.add(state["vectors"])})
        self._calibration.load_state(select_prefix("calibration", state))

    def _run_embedded(self, batch: OperationBatch, counts: Ints) -> None:
        learning, label_count = batch.labels != NO_INDEX, batch.types.shape[1]
        rows, labels = batch.rows[learning], batch.labels[learning]
        scores, neighbour_ids = self.scorer.score_examples(batch.objects, label_count, rows, labels)
        if len(rows):
            ids, types = batch.example_ids[learning], batch.types[rows, labels]
            addresses = self._vectors.add(batch.objects.take(rows, axis=0))
            self._examples.append(ids, types=types, labels=labels, addresses=addresses)
            kept = slice(None) if batch.training_only is None else ~batch.training_only[learning]
            own_scores = scores[rows, labels][kept]
            self._calibration.reserve_examples(
                ids[kept], types[kept], own_scores, neighbour_ids[kept]
            )
        labels = batch.get_calibration_labels()
        self._calibration.run(scores, batch.types, batch.rows, labels, counts)

    def _read_vectors(self, rows: Ints | slice) -> Vectors:
        return read_rows(self._examples["addresses"][rows], self._vectors.width)

    def _rescore_rows(self, rows: Ints) -> None:
        """Score these rows of the calibration set with the current scorer."""
        if not len(rows):
            return
        table, label_count = self._calibration.table, int(self._examples["labels"].max()) + 1
        examples = self._examples.find_rows(table.ids[rows])
        labels = self._examples["labels"][examples].astype(np.int64)
        assert NO_INDEX not in labels, "examples loaded without labels can't be rescored"
        scores, table[NEIGHBOUR_IDS_KEY][rows] = score_own_labels(
            self.scorer, lambda block: self._read_vectors(examples[block]), labels, label_count
        )
        self._calibration.replace_scores(rows, scores)


class ProbabilityEstimator(SplitConformalEstimator):
    """The archive layout of `lac` and `aps`. It has no labels: their scorer is never replaced."""

    def get_state(self) -> State:
        state = self._calibration.table.get_state() | {"objects": self._read_vectors(slice(None))}
        del state[NEIGHBOUR_IDS_KEY]
        if len(self._examples) > len(self._calibration.table):  # Some examples don't calibrate.
            state |= add_prefix("examples", {ID_KEY: self.example_ids, "types": self.types})
            return {key: array.copy() for key, array in state.items()}
        return state

    def load_state(self, state: State) -> None:
        state = state | dict.fromkeys(("labels", NEIGHBOUR_IDS_KEY), np.array(NO_INDEX))
        examples = state | select_prefix("examples", state) | {"vectors": state["objects"]}
        super().load_state(examples | add_prefix("calibration", state))
