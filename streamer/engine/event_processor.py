"""Takes each event through the first stages: validate, advance time, then batch or join.

Validation comes first, so a rejected or duplicate record changes nothing, not even stream time.
"""

import math
from collections.abc import Iterable

from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from streamer.engine.batcher import Batcher
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import (
    ExampleArrived,
    LabelArrived,
    ObjectArrived,
    Position,
    RetractionArrived,
)
from streamer.engine.feature_counters import FeatureCounters, stack_features
from streamer.engine.groups import has_attributes
from streamer.engine.label_joiner import LabelJoiner
from streamer.engine.operation_buffer import OperationBuffer
from streamer.engine.resend_filter import ResendFilter
from streamer.engine.schema_resetter import SchemaResetter, rebuild_object
from streamer.engine.settings import EngineSettings
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.schema import Batch, BatchMember, EngineState, ObjectState, Stage
from streamer.engine.step_output import StepOutput
from streamer.engine.timers import TimerService
from streamer.engine.validation import RecordValidator

_encode_fields = msgpack.Encoder(order="sorted").encode
_ID_CONFLICT = "id_conflict", "its id was used before, with other content"


class EventProcessor:
    def __init__(
        self,
        model: Model,
        store: ObjectStateStore,
        operations: OperationBuffer,
        output: StepOutput,
        state: EngineState,
    ) -> None:
        self._model, self._store, self._operations, self._output = model, store, operations, output
        self.feature_counters = FeatureCounters(model.schema)
        self.batcher = batcher = Batcher(output)
        self.joiner = joiner = LabelJoiner(model, store, operations, output, self._align_features)
        queues = joiner.pending.newest, joiner.pending.sample, joiner.unmatched
        self.timers = TimerService(state.stream_time, batcher.open, batcher.unfinished, queues)
        self.resends = ResendFilter(model, store, operations, output, state.copy_detector)
        self.schema_resetter = SchemaResetter(
            model, store, operations, batcher, joiner.pending, self._prepare_reset
        )
        self.schema_resetter.is_reset = state.is_schema_reset

    def apply_settings(self, settings: EngineSettings) -> None:
        self._batch_size, self._id_limit = settings.batch.size, settings.limits.remembered_ids
        self._ignore_ids = settings.semantics >= 2
        self._validator = RecordValidator(self._model, settings)
        self.timers.apply_settings(settings)
        self.batcher.apply_settings(settings)
        self.joiner.apply_settings(settings, self._validator, self.timers)
        self.resends.apply_settings(settings)
        self._can_reset_schema = settings.semantics >= 2

    def process_object(self, event: ObjectArrived) -> None:
        features, attributes = self._validate_object(event)
        features_hash, fields_hash = xxh3_64_intdigest(features), 0
        if event.attributes or event.batch is not None:
            fields = event.attributes or None, event.batch, event.batch_size
            fields_hash = xxh3_64_intdigest(_encode_fields(fields))
        known = self._operations.get_object_state(event.id)
        if known is None:
            resolved = self.resends.resolve_object(event, features, features_hash, attributes)
            if resolved is None:
                return self._output.increment_counter("duplicates")
            event, known = resolved
        if known is not None and _is_duplicate_object(
            known, self._compute_comparable_hash(known, features), fields_hash
        ):
            return self._output.increment_counter("duplicates")
        batch_size = self._batch_size
        if event.batch is not None and event.batch_size is not None:
            batch_size, open_size = event.batch_size, self.batcher.get_declared_size(event.batch)
            self._validator.validate_batch_size(batch_size, open_size)
        trial_index, group = self._register_object(event, features, attributes, None)

        timestamp_ms = self.advance_time(event.time_ms, event.id)
        self.timers.set_object_time(event.time_ms)

        state = ObjectState(
            event.id, Stage.OPEN, trial_index, group, features_hash, fields_hash, features, True
        )
        if group == NO_INDEX:
            state.attributes = attributes
        if known is None:
            self.resends.observe_object(features_hash)
            self._store.add(state, self._id_limit)
            if event.id in self.joiner.unmatched:
                self.joiner.match_early_label(state)
        else:
            self._store.set_object_fields_hash(known, fields_hash)
        if not event.learn_only:
            source = event.source if isinstance(event.source, Position) else None
            member = BatchMember(
                state, event.attributes or {}, source, known is not None, event.envelope
            )
            closed = self.batcher.add_member(event.batch, batch_size, member, timestamp_ms)
            self._submit_batches(closed, timestamp_ms)
        elif known is None:
            self.joiner.buffer_prediction(state, timestamp_ms)

    def process_example(self, event: ExampleArrived) -> None:
        features, attributes = self._validate_object(event)
        event = self._validator.validate_label(event)
        features_hash = xxh3_64_intdigest(features)
        fields_hash = xxh3_64_intdigest(_encode_fields((event.attributes or None, event.label)))
        known = self._operations.get_object_state(event.id)
        if known is not None:
            features_match = known.features_hash == self._compute_comparable_hash(known, features)
            if not (features_match and has_attributes(self._model, known, attributes)):
                raise RecordRejectedError(*_ID_CONFLICT)
            if self.joiner.has_label(known, event.label):
                return self._output.increment_counter("duplicates")
            self.joiner.check_revision(known, event)
            # The first event is a duplicate even if 0.1.1 has corrected its label since.
            if known.fields_hash == fields_hash and not event.label_revision:
                return self._output.increment_counter("duplicates")
        elif self.resends.is_resent_example(
            event, features, (features_hash, fields_hash), attributes
        ):
            return self._output.increment_counter("duplicates")
        elif event.id not in self.joiner.unmatched:
            self.joiner.check_revision(None, event)

        timestamp_ms = self.advance_time(event.time_ms, event.id)

        if known is not None:
            self.joiner.expire_prediction(known, self.timers.get_late_until_ms(event.time_ms))
        if known is not None and known.stage not in (Stage.EXPIRED, Stage.UNSAMPLED):
            return self.joiner.join_label(known, event, timestamp_ms)
        self._operations.ensure_label_capacity(event.label)
        active_labels = self._model.taxonomy.active_label_mask
        trial_index, group = self._register_object(event, features, attributes, event.label)
        state = ObjectState(
            event.id, Stage.PENDING, trial_index, group, features_hash, fields_hash, features, False
        )
        if known is None or known.outside_deduplication_window:  # then it expired just now
            self._store.add(state, self._id_limit)
        else:  # too late to evaluate its prediction, but it can still be learned
            self._operations.remove_outlier_sample(known)
            state = self._store.restart_trial(known, state)
        label = self._model.register_label(event.label)
        self._operations.enqueue_example(state, label, active_labels, timestamp_ms, event.calibrate)
        self._store.raise_label_revision(state, event.label_revision)
        self.resends.observe_example(event, features_hash, fields_hash)
        self.joiner.join_unmatched_label(state, timestamp_ms)

    def process_label(self, event: LabelArrived) -> None:
        event = self._validator.validate_label(event)
        known = self._operations.get_object_state(event.id)
        if known is not None:
            is_duplicate = self.joiner.has_label(known, event.label)
        else:
            unmatched = self.joiner.unmatched.get(event.id)
            is_duplicate = unmatched is not None and unmatched.event.label == event.label
        if is_duplicate or (known is None and self.resends.is_resent_label(event)):
            return self._output.increment_counter("duplicates")
        self.joiner.check_revision(known, event)

        timestamp_ms = self.advance_time(event.time_ms, event.id)

        if known is not None:
            self.joiner.expire_prediction(known, self.timers.get_late_until_ms(event.time_ms))
            self.joiner.join_label(known, event, timestamp_ms)
        else:
            self.joiner.buffer_label(event, timestamp_ms)

    def process_retraction(self, event: RetractionArrived) -> None:
        """It takes effect before time advances, so that no timeout can learn the object first."""
        known = self._operations.get_object_state(event.id)
        if known is not None and (known.stage == Stage.RETRACTED or known.early_retraction):
            return self._output.increment_counter("duplicates")
        self.joiner.retract_example(event.id, known)
        self.advance_time(event.time_ms, event.id)

    def advance_time(self, time_ms: int, id_: str | None) -> int:
        """Expire what is due, and return the timestamp for the event. A tick has no `id_`."""
        timers = self.timers
        is_trusted = timers.trusts_records or id_ is None
        if (id_ is not None or timers.trusts_records) and timers.advance_within_deadlines(time_ms):
            return timers.time.now_ms
        timers.advance_stream_time(time_ms, id_)
        self._close_batches(timers.time.now_ms - timers.batch_timeout_ms)
        until_ms = timers.time.now_ms - timers.label_timeout_ms
        self.batcher.expire_unfinished(until_ms)
        if is_trusted:
            if not timers.trusts_records:
                until_ms = time_ms - timers.label_timeout_ms
            self.joiner.expire_predictions(until_ms)
            self.joiner.expire_labels(until_ms)
        timers.finish_advance(time_ms, id_)
        return timers.timestamp_ms

    def end_input(self) -> None:
        self._close_batches(math.inf)
        self.joiner.expire_predictions(self.timers.get_late_until_ms())
        self.joiner.expire_labels(math.inf)

    def _validate_object(
        self, event: ObjectArrived | ExampleArrived
    ) -> tuple[bytes, tuple[str, ...]]:
        if not self._store.examples and self._can_reset_schema:
            self.schema_resetter.reset_if_different(event)
        return self._validator.validate_object(event)

    def _align_features(self, state: ObjectState) -> None:
        event = rebuild_object(state, self._validator.attribute_names)
        features, _ = self._validate_object(event)
        self._register_features(event, features, False)
        self._store.set_features(state, features, None)

    def _register_object(
        self,
        event: ObjectArrived | ExampleArrived,
        features: bytes,
        attributes: tuple[str, ...],
        label: str | None,
    ) -> tuple[int, int]:
        trial_index, group = self._model.register_object(attributes, label)
        self._register_features(event, features, trial_index == 0)
        self.feature_counters.add_row(features)
        return trial_index, group

    def _register_features(
        self, event: ObjectArrived | ExampleArrived, features: bytes, is_first: bool
    ) -> None:
        has_new_columns = len(features) > 4 * (self._model.schema.count or 0)
        if is_first or has_new_columns or self.schema_resetter.is_reset:
            self._operations.flush()  # Earlier operations must not see the new columns.
            names = self._validator.get_aligned_names(event)
            self._model.register_features(stack_features([features]), names, self._ignore_ids)
            self.schema_resetter.is_reset = False

    def _compute_comparable_hash(self, known: ObjectState, features: bytes) -> int:
        """A record that only adds newer features to `known`'s is the same object."""
        base_hash = xxh3_64_intdigest(features[: 4 * self._model.schema.base_count])
        return base_hash if base_hash == known.features_hash else xxh3_64_intdigest(features)

    def _prepare_reset(self) -> None:
        self._close_batches(math.inf)
        self.feature_counters.reset()

    def _close_batches(self, opened_until_ms: float) -> None:
        timestamp_ms = self.timers.timestamp_ms
        closed = self.batcher.close_expired(opened_until_ms, timestamp_ms)
        self._submit_batches(closed, timestamp_ms)

    def _submit_batches(self, batches: Iterable[Batch], timestamp_ms: int) -> None:
        for batch in batches:
            self._operations.enqueue_prediction(batch)
            for member in batch.members:
                if not member.seen:
                    self.joiner.buffer_prediction(member.state, timestamp_ms)


def _is_duplicate_object(known: ObjectState, features_hash: int, fields_hash: int) -> bool:
    """False for the first object with the id of a whole example."""
    earlier_hash = known.fields_hash if known.arrived_as_object else known.object_fields_hash
    if known.features_hash != features_hash or earlier_hash not in (None, fields_hash):
        raise RecordRejectedError(*_ID_CONFLICT)
    return earlier_hash is not None
