"""What the operation buffer hands to the executor."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from conformal.arrays import Bools
from conformal.kernels.tables import NO_INDEX
from conformal.settings import Method
from streamer.engine.state.schema import Batch, ObjectState


class PredictionRequest(Struct, gc=False):
    """A closed batch, with the method, active labels and example count at its closing."""

    batch: Batch
    method: Method
    active_labels: bytes
    examples_seen: int

    @property
    def declared_size(self) -> int:
        """A running batch that times out has no later pieces to share its level with."""
        return len(self.batch.members) if self.batch.name is None else self.batch.size


class ExampleWeights(Struct, frozen=True, gc=False):
    """How much a label counts. Every label trains the model."""

    calibrates: bool
    trial: float  # in reported rates
    budget: float  # in its type's excess errors
    decision: float  # in the decision thresholds


REPRESENTATIVE = ExampleWeights(True, 1.0, 1.0, 1.0)
TRAINING_ONLY = ExampleWeights(False, 0.0, 0.0, 0.0)


class PendingExample(Struct, gc=False):
    """An example to learn, with the active labels and example count just before its label."""

    state: ObjectState
    operation: int
    active_labels: bytes
    examples_seen: int
    time_ms: int
    weights: ExampleWeights
    delay: int  # trials predicted since its own


@dataclass
class OperationList:
    """An operation ranks one row's object, and then learns it if it has a label."""

    features: list[bytes] = field(default_factory=list)  # by row
    states: list[ObjectState] = field(default_factory=list)  # by row
    row_by_trial: dict[int, int] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # by operation
    labels: list[int] = field(default_factory=list)  # by operation
    requests: list[PredictionRequest] = field(default_factory=list)
    prediction_operations: list[int] = field(default_factory=list)  # by member of each request
    examples: list[PendingExample] = field(default_factory=list)
    discarded: list[ObjectState] = field(default_factory=list)

    def get_training_only_mask(self) -> Bools | None:
        """By operation, or None if every example calibrates."""
        indices = [each.operation for each in self.examples if not each.weights.calibrates]
        return np.isin(np.arange(len(self.rows)), indices) if indices else None

    def add(self, state: ObjectState, label: int) -> int:
        """Return the operation's index."""
        rows, row_count = self.rows, len(self.features)
        row = self.row_by_trial.setdefault(state.trial_index, row_count)
        if row == row_count:
            assert state.features is not None
            self.features.append(state.features)
            self.states.append(state)
        elif rows[-1] == row and label != NO_INDEX:
            self.labels[-1] = label  # The last operation ranks it among the same examples.
            return len(rows) - 1
        rows.append(row)
        self.labels.append(label)
        return len(rows) - 1
