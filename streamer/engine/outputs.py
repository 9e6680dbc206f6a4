"""The Engine's output. Predictions and outcomes are published, and hashed, by field name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from conformal.arrays import Bools, Floats, Ints
from conformal.training.requests import FitOutcome
from streamer.engine.events import Envelope, FitSupplied, Position, RecordEvent
from streamer.engine.operations import PredictionRequest
from streamer.engine.snapshot import EngineSnapshot
from streamer.engine.state.schema import AlarmChange, RegionOutcome


class ObjectPrediction(Struct, omit_defaults=True, gc=False):
    id: str
    region: list[str]  # by descending p-value
    p_values: dict[str, float]
    best: str | None  # None until a label is known
    confidence: float
    credibility: float
    warming_up: bool
    attributes: dict[str, str]
    source: Position | None = None
    seen: bool = False
    adjusted_levels: dict[str, float] | None = None  # effective levels below the configured ones
    provisional: list[str] = []  # the labels in `p_values` that have no guarantee yet
    outlier_p_value: float | None = None  # absent under semantics 1
    decision: str | UnsetType | None = UNSET  # both are absent under semantics 1
    review: Literal["undecided", "sample"] | UnsetType | None = UNSET
    # A 16th field would change the MessagePack header, and so the digests in stored journals.


class Labelling(Struct, gc=False):
    labels: list[str]
    p_value: float


class Prediction(Struct, omit_defaults=True, gc=False):
    batch: str  # also the record's key
    complete: bool
    method: str
    outcome: RegionOutcome
    examples_seen: int
    config: str
    objects: list[ObjectPrediction]
    labellings: list[Labelling] | None = None
    over_budget: bool = False  # the region is a superset of the exact one
    piece: int = 1  # above 1 for the late members of a batch that timed out
    part: int | None = None  # set when a prediction is split into records
    parts: int | None = None
    model: str | None = None  # what an automatic measure had chosen, for the first object
    fit: int | None = None  # how many fits it had activated


class Rejection(Struct, gc=False):
    event: RecordEvent
    reason: str
    message: str


class Outcome(Struct, omit_defaults=True, gc=False):
    """A label joined with its prediction."""

    id: str
    type: str
    label: str
    region: list[str]
    error: bool


@dataclass(frozen=True)
class Trials:
    """Evaluated regions as columns, in the order in which their labels were joined."""

    types: Ints  # of the true label: an index into EngineSnapshot.type_names
    labels: Ints  # an index into EngineSnapshot.labels
    errors: Bools
    region_sizes: Ints
    levels: Floats  # the guaranteed error probability: δ/k under Bonferroni
    bounded: Bools  # `levels` is only an upper bound, as for a member of an exact batch
    active: Bools  # False for a new or provisional label: it has no guarantee, so alarms ignore it
    p_values: Floats  # of the true label, as published
    smoothed_p_values: Floats  # the same, but smoothed with the alarms' own τ
    type_sizes: Ints  # examples of the type that the object was ranked among
    examples_seen: Ints  # examples of all types learned before the prediction
    examples_at_label: Ints  # and before the label
    times_ms: Ints  # stream time at the label
    delays_ms: Ints  # from the prediction to the label
    weights: Floats  # in an estimate for all objects: 1 unless labels depend on the decision
    calibrates: Bools  # these trials are an unweighted sample of all objects

    def __len__(self) -> int:
        return len(self.types)

    @staticmethod
    def concatenate(parts: "list[Trials]") -> "Trials":
        if len(parts) <= 1:
            return parts[0] if parts else NO_TRIALS
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Trials(*map(np.concatenate, columns))


_DTYPES: dict[object, str] = {Ints: "i8", Floats: "f8", Bools: "?"}
NO_TRIALS = Trials(*(np.empty(0, _DTYPES[column.type]) for column in fields(Trials)))


class ObjectObservations(Struct, gc=False):
    """Predicted objects as columns, for the input drift alarm."""

    outlier_p_values: Floats  # smoothed
    calibration_sizes: Ints
    p_values: Floats  # by `[object, label]`
    type_sizes: Ints  # the same
    level: float
    member_indices: Ints  # into the members of all `requests`
    requests: list[PredictionRequest]


class DecisionTrials(NamedTuple):
    """The decisions of the predictions in `StepResult.prediction_trials`, unless semantics is 1."""

    decisions: Ints  # an index into EngineSnapshot.labels, or NO_INDEX if undecided
    labels: Ints  # the true one
    weights: Floats  # the inverse of the probability of getting a label


NO_DECISION_TRIALS = DecisionTrials(NO_TRIALS.labels, NO_TRIALS.labels, NO_TRIALS.levels)


class BatchTrial(Struct, gc=False):
    """A batch whose labels have all arrived."""

    error: bool
    outcome: RegionOutcome
    level: float | None  # the guaranteed error probability; `independent` has none


@dataclass(frozen=True)
class StepResult:
    """The Engine never changes any part of it after returning it."""

    snapshot: EngineSnapshot
    prediction_trials: Trials
    example_trials: Trials
    predictions: Sequence[Prediction]
    rejections: Sequence[Rejection]
    outcomes: Sequence[Outcome]
    batch_trials: Sequence[BatchTrial]
    alarm_changes: Sequence[AlarmChange]
    fits: Sequence[FitSupplied]  # trained in this step, so never with deferred training
    fit_outcomes: Sequence[FitOutcome]
    counts: Mapping[str, int]  # by the keys of COUNTER_DESCRIPTIONS
    decisions: Ints = field(kw_only=True)  # by predicted object: its label, or NO_INDEX
    decision_trials: DecisionTrials = field(kw_only=True)
    # By index into `predictions`, where any member has an envelope.
    envelopes: Mapping[int, Sequence[Envelope | None]] = field(kw_only=True)


COUNTER_DESCRIPTIONS = {
    "duplicates": "Exact duplicates that were skipped.",
    "skipped_changes": "Change events that brought no object, label or retraction.",
    "corrections": "Stored examples whose label was replaced.",
    "retractions": "Examples that were retracted.",
    "activated_fits": "Fits that were trained and took effect.",
    "failed_fits": "Fits that failed, and left the previous one active.",
    "evicted_examples": "Examples that left the window.",
    "timed_out_batches": "Batches predicted incomplete at their timeout.",
    "crowded_out_batches": "Batches predicted incomplete because too many were open.",
    "over_budget_batches": "Batches given a superset of their exact region.",
    "sampled_decisions": "Decided objects that were marked for review.",
    "expired_predictions": "Predictions whose label didn't arrive in time.",
    "unsampled_predictions": "Predictions left out of the pending sample.",
    "unsampled_labels": "Labels of predictions that were left out of the pending sample.",
    "orphaned_labels": "Labels whose object never arrived.",
    "replayed_examples": "Copies of examples without ids that were removed as a replay.",
    "forgotten_ids": "Ids that are no longer checked for duplicates.",
}

REJECTION_REASONS = (
    # Found by a decoder.
    "malformed",
    "tombstone",
    "too_large",
    "bad_field",
    "bad_features",
    # Found by the Engine.
    "wrong_dimension",
    "undeclared_label",
    "missing_attribute",
    "batch_size_conflict",
    "id_conflict",
    "too_many_labels",
    "too_many_types",
    "orphaned_label",
    "late_label",
    "stale_label",
    "unknown_example",
)
