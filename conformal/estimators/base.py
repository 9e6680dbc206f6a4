"""The interface of every estimator. Labels and types are integer indices here."""

from typing import NamedTuple, Protocol

import numpy as np

from conformal.arrays import Bools, Floats, Ints, State, Vectors
from conformal.calibration.sorted_scores import SortedScores
from conformal.encoding.schema import FeatureSchema
from conformal.kernels.tables import NO_INDEX
from conformal.limits import Limits
from conformal.neighbours.scanner import Scanner
from conformal.settings import ModelSettings
from conformal.training.scheduler import FitScheduler

NO_COUNTS = np.empty((3, 0, 0), np.int64)


class EstimatorContext(NamedTuple):
    settings: ModelSettings
    feature_count: int  # the width of the base encoding
    sorted_scores: SortedScores
    scanner: Scanner
    fits: FitScheduler
    name: str  # prefixes the names of this estimator's fit slots
    limits: Limits
    schema: FeatureSchema  # read only


class OperationBatch(NamedTuple):
    """Operations in order. Each ranks one object and then, if it has a label, learns it.

    An object that one operation ranks and a later one learns is scanned only once.
    """

    objects: Vectors
    types: Ints  # [object, label]: its type under that label
    rows: Ints  # by operation: its object
    labels: Ints  # by operation: its label, or NO_INDEX
    example_ids: Ints  # by operation: how many examples were learned before it
    training_only: Bools | None = None  # by operation: its example trains, but never calibrates

    @classmethod
    def from_example(cls, vectors: Vectors, types: Ints, label: int, id_: int) -> "OperationBatch":
        return cls(vectors, types[None], np.array([0]), np.array([label]), np.array([id_]))

    def select_operations(self, indices: slice | Ints) -> "OperationBatch":
        rows, labels, ids = self.rows[indices], self.labels[indices], self.example_ids[indices]
        training_only = None if self.training_only is None else self.training_only[indices]
        return OperationBatch(self.objects, self.types, rows, labels, ids, training_only)

    def get_calibration_labels(self) -> Ints:
        """Return `labels`, with NO_INDEX for the examples that only train."""
        if self.training_only is None:
            return self.labels
        return np.where(self.training_only, NO_INDEX, self.labels)

    def drop_unused_objects(self) -> "OperationBatch":
        used, rows = np.unique(self.rows, return_inverse=True)
        kept = slice(used[0], used[-1] + 1) if used[-1] - used[0] == len(used) - 1 else used
        return self._replace(objects=self.objects[kept], types=self.types[kept], rows=rows)


class Neighbourhood(NamedTuple):
    """All that the scores depend on when a whole batch joins the examples, under any labels.

    Distances are squared. The examples are those whose scores the batch might change.
    """

    same_label_distances: Floats  # [object, label, k]
    other_label_distances: Floats  # [object, label, k]
    batch_distances: Floats  # [object, object]; ∞ on the diagonal
    example_labels: Ints
    example_types: Ints
    example_distances: Floats  # [example, SAME or OTHER, k]
    distances_to_examples: Floats  # [example, object]; ∞ where too far to matter

    @classmethod
    def from_fixed_scores(cls, scores: Floats) -> "Neighbourhood":
        """For `scores[object, label]` that don't depend on the rest of the batch."""
        size, empty = len(scores), np.empty(0, np.int64)
        same, infinite = np.ascontiguousarray(scores)[:, :, None], np.full((size, size), np.inf)
        no_examples = empty, empty, np.empty((0, 2, 1)), np.empty((0, size))
        return cls(same, np.ones_like(same), infinite, *no_examples)


def merge_neighbourhoods(parts: list[tuple[Ints, Neighbourhood]], size: int) -> Neighbourhood:
    """Objects and examples of different estimators are infinitely far apart."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    batch_distances, to_examples = np.full((size, size), np.inf), []
    for rows, part in parts:
        batch_distances[np.ix_(rows, rows)] = part.batch_distances
        to_examples.append(np.full((len(part.distances_to_examples), size), np.inf))
        to_examples[-1][:, rows] = part.distances_to_examples
    same, other, _, labels, types, distances, _ = zip(*(part for _, part in parts), strict=True)
    return Neighbourhood(
        np.concatenate(same)[order],
        np.concatenate(other)[order],
        batch_distances,
        *map(np.concatenate, (labels, types, distances, to_examples)),
    )


class ConformalEstimator(Protocol):
    """Keeps its examples' scores in a `SortedScores`. Example ids are always ascending."""

    @property
    def example_ids(self) -> Ints: ...

    @property
    def types(self) -> Ints: ...

    @property
    def nbytes(self) -> int: ...

    def run(self, batch: OperationBatch, counts: Ints) -> None:
        """Fill `counts[GREATER, EQUAL or SIZE, operation, label]`, unless it is empty."""

    def compute_neighbourhood(self, objects: Vectors, types: Ints, counts: Ints) -> Neighbourhood:
        """Also fills `counts` for each object separately, as `run` would."""

    def remove_examples(self, example_ids: Ints) -> None: ...

    def relabel_example(self, example_id: int, types: Ints, label: int, new_id: int) -> None:
        """Remove an example and learn its object again. `types` is its type under each label."""

    def find_neighbours(self, vector: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        """Return ids and distances by `[label, k]`, padded with NO_INDEX."""

    def get_state(self) -> State: ...

    def load_state(self, state: State) -> None:
        """The estimator must be empty."""
