"""Joins labels with their objects, whichever arrives first, and enqueues the examples."""

from collections.abc import Callable

from msgspec.structs import replace

from conformal.errors import InvalidInputError
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import ExampleArrived, LabelArrived
from streamer.engine.operation_buffer import OperationBuffer
from streamer.engine.settings import EngineSettings
from streamer.engine.state.label_buffer import UnmatchedLabelBuffer
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.prediction_buffer import PredictionBuffer
from streamer.engine.state.schema import LABEL_RECORD, ObjectState, Stage, UnmatchedLabel
from streamer.engine.step_output import StepOutput
from streamer.engine.timers import TimerService
from streamer.engine.validation import RecordValidator

_MAX_EARLY_RECORD_BYTES = 4096
_REJECTION_BY_STAGE = {
    Stage.EVICTED: ("unknown_example", "its example has left the window"),
    Stage.RETRACTED: ("unknown_example", "its example was retracted"),
    Stage.EXPIRED: ("late_label", "its prediction expired after labels.max_delay_seconds"),
}


class LabelJoiner:
    def __init__(
        self,
        model: Model,
        store: ObjectStateStore,
        operations: OperationBuffer,
        output: StepOutput,
        align_features: Callable[[ObjectState], None],
    ) -> None:
        """`align_features` converts features of an earlier form to the model's, or raises."""
        self._align_features = align_features
        self.pending = PredictionBuffer()
        self.unmatched = UnmatchedLabelBuffer()
        self._model, self._store, self._operations, self._output = model, store, operations, output
        self._labels = model.taxonomy.labels

    def apply_settings(
        self, settings: EngineSettings, validator: RecordValidator, timers: TimerService
    ) -> None:
        self._get_late_until_ms = timers.get_late_until_ms
        self._limits, self._validator = settings.limits, validator

    def buffer_prediction(self, state: ObjectState, timestamp_ms: int) -> None:
        if state.early_retraction:
            return self._discard_prediction(state, Stage.RETRACTED)
        self._store.mark_pending(state)
        label_count = self._operations.count_guaranteed_labels()
        size_bytes = len(state.features or b"") + LABEL_RECORD.itemsize * label_count
        limits = self._limits
        capacity = min(limits.pending_predictions, limits.buffer_bytes // size_bytes + 1)
        if 4 * len(self.pending) >= 3 * capacity:  # An overdue one makes room before sampling.
            self.expire_prediction(self.pending.get_oldest(), self._get_late_until_ms())
        for dropped in self.pending.add(state, timestamp_ms, capacity):
            self._discard_prediction(dropped, Stage.UNSAMPLED)
            self._output.increment_counter("unsampled_predictions")
        if (event := state.early_label) is not None:
            self._store.set_early_label(state, None)
            self._join_buffered_label(state, event, timestamp_ms)

    def buffer_label(self, event: LabelArrived, timestamp_ms: int) -> None:
        unmatched, limits = self.unmatched, self._limits
        if (earlier := unmatched.pop_label(event.id)) is not None:
            self._record_correction(event.id, earlier.label)
            event = replace(event, label_revision=max(event.label_revision, earlier.label_revision))
        # It waits all the same, since the filter has false positives.
        if is_unsampled := event.id in self._store.history.unsampled_ids:
            self._output.increment_counter("unsampled_labels")
        unmatched.add(UnmatchedLabel(event, timestamp_ms, is_unsampled))
        while len(unmatched) > limits.waiting_labels or unmatched.size_bytes > limits.buffer_bytes:
            self._reject_orphan(unmatched.pop_oldest(), "limits.waiting_labels or buffer_bytes")

    def has_label(self, state: ObjectState, label: str) -> bool:
        if state.early_label is not None:
            return state.early_label.label == label
        return state.label != NO_INDEX and self._labels[state.label] == label

    def check_revision(
        self, state: ObjectState | None, event: LabelArrived | ExampleArrived
    ) -> None:
        """Reject a label that isn't the current one, if it may be an old record sent again."""
        revision = 0 if state is None else state.label_revision
        if state is None and (unmatched := self.unmatched.get(event.id)):
            revision = unmatched.event.label_revision
        if event.label_revision > revision:
            return
        if event.label_revision or self._store.history.was_replaced(event.id, event.label):
            message = (
                f"the label {event.label!r:.60} was replaced by a correction: to return to it, "
                f"send it with the field label_revision set to {revision + 1} or more"
            )
            raise RecordRejectedError("stale_label", message)

    def match_early_label(self, state: ObjectState) -> None:
        """Attach a new object's unmatched label, to be joined once the object is predicted."""
        if (event := self.unmatched.pop_label(state.id)) is not None:
            self._store.set_early_label(state, _shrink_label(event))
            self._store.raise_label_revision(state, event.label_revision)

    def join_unmatched_label(self, state: ObjectState, timestamp_ms: int) -> None:
        if (event := self.unmatched.pop_label(state.id)) is not None:
            self._join_buffered_label(state, event, timestamp_ms)

    def join_label(
        self, state: ObjectState, event: LabelArrived | ExampleArrived, timestamp_ms: int
    ) -> None:
        if state.stage == Stage.PENDING and state.feature_names is not None:
            self._align_features(state)
        if event.label_revision:
            self._store.raise_label_revision(state, event.label_revision)
        if state.stage == Stage.PENDING:
            active_labels = self._model.taxonomy.active_label_mask
            label = self._operations.register_label(state, event.label)
            self.pending.remove_prediction(state.id)
            return self._operations.enqueue_example(
                state, label, active_labels, timestamp_ms, event.calibrate
            )
        stage = Stage.RETRACTED if state.early_retraction else self._operations.get_stage(state)
        if stage in _REJECTION_BY_STAGE:
            raise RecordRejectedError(*_REJECTION_BY_STAGE[stage])
        if stage == Stage.UNSAMPLED:
            self._output.increment_counter("unsampled_labels")
        elif stage == Stage.OPEN:
            # Not even the label's name may reach the model before the batch is predicted.
            if state.early_label is not None:
                self._record_correction(state.id, state.early_label.label)
            self._store.set_early_label(state, _shrink_label(event))
        elif self.has_label(state, event.label):  # a timeout has just joined an earlier copy
            self._output.increment_counter("duplicates")
        else:
            old_label = self._labels[state.label]
            self._operations.correct_example(state, event.label)
            self._record_correction(state.id, old_label)

    def retract_example(self, id_: str, state: ObjectState | None) -> None:
        if state is None:
            if (event := self.unmatched.pop_label(id_)) is None:
                raise RecordRejectedError("unknown_example", "no example with its id is known")
            self._store.history.record_replaced_label(id_, event.label)
        elif (stage := self._operations.get_stage(state)) == Stage.OPEN:
            self._store.set_early_retraction(state)
        elif stage == Stage.STORED:
            self._operations.remove_example(state)
        else:
            if stage == Stage.PENDING:
                self.pending.remove_prediction(id_)
            self._discard_prediction(state, Stage.RETRACTED)
        self._output.increment_counter("retractions")

    def expire_predictions(self, until_ms: float) -> None:
        for state in self.pending.pop_until(until_ms):
            self._discard_prediction(state, Stage.EXPIRED)
            self._output.increment_counter("expired_predictions")

    def expire_prediction(self, state: ObjectState, until_ms: float) -> None:
        """Expire one prediction, if it is pending and no newer than `until_ms`."""
        if state.stage == Stage.PENDING and state.timestamp_ms <= until_ms:
            self.pending.remove_prediction(state.id)
            self._discard_prediction(state, Stage.EXPIRED)
            self._output.increment_counter("expired_predictions")

    def expire_labels(self, until_ms: float) -> None:
        for label in self.unmatched.pop_until(until_ms):
            self._reject_orphan(label, "labels.max_delay_seconds or the end of input")

    def _join_buffered_label(
        self, state: ObjectState, event: LabelArrived, timestamp_ms: int
    ) -> None:
        """A failure here rejects the buffered `event`, not the record that is being processed."""
        try:
            if self.has_label(state, event.label):
                return self._output.increment_counter("duplicates")
            self.join_label(state, self._validator.validate_label(event), timestamp_ms)
        except (RecordRejectedError, InvalidInputError) as error:
            self._output.reject_record(event, error.reason, error.message)

    def _discard_prediction(self, state: ObjectState, stage: Stage) -> None:
        if stage == Stage.RETRACTED:
            self._operations.remove_outlier_sample(state)
        if state.label == NO_INDEX:
            self._operations.enqueue_discard(state)
        self._store.mark_final(state, stage)

    def _record_correction(self, id_: str, old_label: str) -> None:
        self._store.history.record_replaced_label(id_, old_label)
        self._output.increment_counter("corrections")

    def _reject_orphan(self, label: UnmatchedLabel, limit: str) -> None:
        if label.is_unsampled:
            return
        message = f"no object with its id arrived before {limit} was reached"
        self._output.reject_record(label.event, "orphaned_label", message)
        self._output.increment_counter("orphaned_labels")


def _shrink_label(event: LabelArrived | ExampleArrived) -> LabelArrived:
    """The label of an object in an open batch is seldom rejected, so a large record isn't kept."""
    if isinstance(event, LabelArrived) and event.size_bytes <= _MAX_EARLY_RECORD_BYTES:
        return event
    return LabelArrived(
        event.id, event.time_ms, event.source, event.label, calibrate=event.calibrate
    )
