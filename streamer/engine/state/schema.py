"""The checkpoint's stored schema. Never renumber an enum, and give each new field a default.

`array_like` structs are stored by position: append new fields. The others are stored by field name.
"""

from enum import IntEnum
from typing import Literal

import numpy as np
from msgspec import Struct, field

from conformal.kernels.tables import NO_INDEX
from streamer.engine.events import Envelope, LabelArrived, Position
from streamer.engine.settings import EngineSettings

RegionOutcome = Literal["empty", "singleton", "multiple"]

# `pooled_drift` treats all types as one, to detect a change that is too small in each.
AlarmKind = Literal["calibration", "drift", "pooled_drift", "input_drift"]
UNTYPED_ALARM_KINDS = ("pooled_drift", "input_drift")

# One for each label in `PredictionSnapshot.label_records`. An inactive label has level 0.
LABEL_RECORD = np.dtype(
    [("p_value", "<f8"), ("smoothed", "<f8"), ("level", "<f8"), ("size", "<i4")]
)

# Values of `ObjectState.batch_key` that refer to no BatchEvaluation.
SINGLE_OBJECT, NOT_EVALUATED = -1, -2

MIN_TIMESTAMP_MS = -(2**62)


class Stage(IntEnum):
    OPEN = 0  # its batch isn't complete
    PENDING = 1  # it waits for its label
    STORED = 2
    EVICTED = 3
    EXPIRED = 4
    UNSAMPLED = 5
    RETRACTED = 6


class PredictionSnapshot(Struct, array_like=True, gc=False):
    """The part of a published prediction that its evaluation needs."""

    region: list[str]
    label_records: bytes
    examples_seen: int
    bounded: bool  # as in Trials
    budget_weight: float = 1.0  # 1/k in an exact batch of k, whose members err together
    label_indices: bytes | None = None  # of `label_records`, as uint16; None for 0, 1, 2...
    decision: int = NO_INDEX  # the decided label
    decision_record: bytes | None = None  # of `conformal.decisions`; None under semantics 1


class ObjectState(Struct, array_like=True, gc=False):
    """ObjectStateStore writes every field but `timestamp_ms`, which its ExpiryQueue writes."""

    id: str
    stage: Stage
    trial_index: int
    group: int  # NO_INDEX if its group had no example, until its label arrives
    features_hash: int
    fields_hash: int  # of the other fields of its first event
    features: bytes | None  # until the model has them
    arrived_as_object: bool  # and not as a whole example
    timestamp_ms: int = 0
    label: int = NO_INDEX
    example_id: int = NO_INDEX
    early_label: LabelArrived | None = None  # received while the batch was open
    early_retraction: bool = False  # likewise
    prediction: PredictionSnapshot | None = None
    batch_key: int | None = None  # of its BatchEvaluation; None until it is predicted
    outside_deduplication_window: bool = False
    object_fields_hash: int | None = None  # of an object that followed its own example
    attributes: tuple[str, ...] | None = None  # the taxonomy's values, while `group` is NO_INDEX
    label_revision: int = 0  # the highest that its labels have had
    row_id: str | None = None  # of the row that was matched with this example from 0.1.1's file
    feature_names: tuple[str, ...] | None = None  # if not the model's; empty for a list


class BatchMember(Struct, array_like=True, gc=False):
    state: ObjectState
    attributes: dict[str, str]
    source: Position | None
    seen: bool  # the id arrived as an example first, and `state` is not in the store
    envelope: Envelope | None = None


class Batch(Struct, array_like=True, gc=False):
    name: str | None  # None for the running batch
    size: int  # as declared
    timestamp_ms: int
    members: list[BatchMember]
    piece: int = 1
    published_count: int = 0  # members in earlier pieces


class BatchEvaluation(Struct, array_like=True, gc=False):
    """A published batch whose labels are still arriving."""

    unlabelled_members: dict[int, int]  # trial index to index in the batch
    labels: list[int]
    has_joint_level: bool  # False under the method `independent`
    outcome: RegionOutcome = "empty"
    error: bool = False
    level: float = 0.0
    labellings: bytes | None = None  # of an exact region, as rows of uint16


class UnmatchedLabel(Struct, array_like=True, gc=False):
    event: LabelArrived
    timestamp_ms: int
    is_unsampled: bool = False  # its prediction was sampled out, so it is no orphan


class PendingIds(Struct, array_like=True):
    newest: list[str]
    sample: list[str]
    share: float


class StreamTime(Struct, array_like=True):
    now_ms: int = MIN_TIMESTAMP_MS
    unconfirmed_timestamp_ms: int | None = None
    unconfirmed_id: str = ""
    object_time_ms: int = MIN_TIMESTAMP_MS  # of the last object


class SelectionSchedule(Struct, array_like=True):
    """When label rates are next compared."""

    last_trial: int = -1  # the highest index that was predicted
    cohort_objects: int = 0
    cohort_labels: int = 0  # joined while the cohort was the newest
    label_rate: float = 0.0  # labels for each object, over recent cohorts
    cohorts_since_change: int = 0  # since `label_rate` last fell
    cohorts_since_check: int = 0


class AlarmChange(Struct, array_like=True, frozen=True):
    kind: AlarmKind
    type: int | None  # an index into the type names; None for UNTYPED_ALARM_KINDS
    firing: bool  # raised, or else cleared
    time_ms: int
    examples: int  # learned until then


class LifetimeTotals(Struct):
    predictions: int = 0
    objects: int = 0
    batches: list[int] = field(default_factory=lambda: [0] * 4)  # trials, errors, multiple, empty
    rejected: dict[str, int] = {}
    counts: dict[str, int] = {}


class IdHistoryState(Struct):
    retracted: list[int] = []  # sorted hashes
    replaced_labels: list[int] = []
    unsampled_bits: bytes = b""
    min_unsampled_hash: int = 2**64 - 1


class CopyGroup(Struct, array_like=True, gc=False):
    """Examples without ids that have the same features."""

    features_hash: int
    copies: list[tuple[str, int]]  # each one's id, and the hash of its other fields
    object_count: int = 0  # later objects with those features


class CopyDetectorState(Struct):
    groups: list[CopyGroup] = []
    expected_ties: float = 0.0
    observed_ties: float = 0.0


class EngineState(Struct):
    """The part of a checkpoint that isn't arrays."""

    settings: EngineSettings
    stream_time: StreamTime = field(name="clock")
    objects: list[ObjectState] = field(name="entries")
    batches: list[Batch]
    pending: PendingIds
    unmatched_labels: list[UnmatchedLabel] = field(name="waiting")
    batch_evaluations: list[tuple[int, BatchEvaluation]] = field(name="batch_tallies")
    examples_seen: int
    id_history: IdHistoryState = field(default_factory=IdHistoryState)
    copy_detector: CopyDetectorState | None = None  # None under semantics 1
    is_schema_reset: bool = False
    refit_due_ms: int | None = None
