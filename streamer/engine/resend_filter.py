"""Recognises records that were sent before, where the object store alone can't. Semantics 2."""

from msgspec.structs import replace

from conformal.model import Model
from streamer.engine.copy_detector import CopyDetector
from streamer.engine.events import ExampleArrived, LabelArrived, ObjectArrived
from streamer.engine.generated_ids import (
    ROW_ID_PREFIX,
    has_position_id,
    is_file_id,
    resembles_position_id,
)
from streamer.engine.groups import has_attributes
from streamer.engine.operation_buffer import OperationBuffer
from streamer.engine.settings import EngineSettings
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.schema import CopyDetectorState, ObjectState, Stage
from streamer.engine.step_output import StepOutput


class ResendFilter:
    """Its methods take events whose ids aren't in the store."""

    def __init__(
        self,
        model: Model,
        store: ObjectStateStore,
        operations: OperationBuffer,
        output: StepOutput,
        state: CopyDetectorState | None,
    ) -> None:
        self._model, self._store, self._operations, self._output = model, store, operations, output
        self._detector = None if state is None else CopyDetector(state)

    def apply_settings(self, settings: EngineSettings) -> None:
        self._id_limit = settings.limits.remembered_ids
        self._store.history.is_recording = settings.semantics >= 2
        if settings.semantics < 2:
            return
        stored = [] if self._detector else list(self._operations.list_examples())
        self._detector = self._detector or CopyDetector(CopyDetectorState())
        self._detector.capacity = 2 * settings.model.window
        for state in sorted(stored, key=lambda state: state.example_id):
            has_generated_id = is_file_id(state.id) or resembles_position_id(state.id)
            if has_generated_id and not state.arrived_as_object:
                self._detector.add_example(state.id, state.features_hash, state.fields_hash)

    def resolve_object(
        self, event: ObjectArrived, features: bytes, features_hash: int, attributes: tuple[str, ...]
    ) -> tuple[ObjectArrived, ObjectState | None] | None:
        """Return None for a duplicate, and otherwise the event and its example's state, if any."""
        if self._detector is None:
            return event, None
        if self._store.file_rows and (state := self._match_row(event, features, attributes, None)):
            if state.arrived_as_object or state.object_fields_hash is not None:
                return None
            return replace(event, id=state.id), state
        if self._restore_retraction(event.id, features_hash):
            return None
        return event, None

    def is_resent_example(
        self,
        event: ExampleArrived,
        features: bytes,
        hashes: tuple[int, int],
        attributes: tuple[str, ...],
    ) -> bool:
        """`hashes` are of the features and of the other fields."""
        if self._detector is None:
            return False
        if self._store.file_rows and self._match_row(event, features, attributes, hashes[1]):
            return True
        if not has_position_id(event):
            return self._restore_retraction(event.id, hashes[0])
        if (original_id := self._detector.find_original(*hashes)) is None:
            return False
        history, original = self._store.history, self._store.by_id.get(original_id)
        return (
            (original is not None and original.stage == Stage.RETRACTED)
            or history.was_retracted(original_id, hashes[0])
            or history.was_replaced(original_id, event.label)
        )

    def is_resent_label(self, event: LabelArrived) -> bool:
        return self._get_matched_state(event.id) is not None

    def observe_example(self, event: ExampleArrived, features_hash: int, fields_hash: int) -> None:
        if self._detector is not None and has_position_id(event):
            self._detector.add_example(event.id, features_hash, fields_hash)

    def observe_object(self, features_hash: int) -> None:
        """Remove replayed examples, if this object completes the evidence for them."""
        detector = self._detector
        if detector and detector.tied_count and (ids := detector.observe_object(features_hash)):
            self._output.increment_counter("replayed_examples", self._operations.remove_copies(ids))

    def get_state(self) -> CopyDetectorState | None:
        return None if self._detector is None else self._detector.get_state()

    def _get_matched_state(self, row_id: str) -> ObjectState | None:
        file_id = self._store.file_rows.matched.get(row_id)
        return None if file_id is None else self._operations.get_object_state(file_id)

    def _match_row(
        self,
        event: ObjectArrived | ExampleArrived,
        features: bytes,
        attributes: tuple[str, ...],
        fields_hash: int | None,
    ) -> ObjectState | None:
        if not event.id.startswith(ROW_ID_PREFIX):
            return None
        if matched := self._get_matched_state(event.id):
            return matched
        model, history = self._model, self._store.history

        def is_match(state: ObjectState) -> bool:
            has_label = (
                isinstance(event, ObjectArrived)
                or state.fields_hash == fields_hash
                or model.taxonomy.labels[state.label] == event.label
                or history.was_replaced(state.id, event.label)
            )
            return (
                has_label
                and has_attributes(model, state, attributes)
                and self._operations.get_object_state(state.id) is state
            )

        if state := self._store.file_rows.find_unmatched(features, is_match):
            self._store.set_row_id(state, event.id)
        return state

    def _restore_retraction(self, id_: str, features_hash: int) -> bool:
        """Remember a retracted id again, so that the label that follows it is rejected too."""
        if not self._store.history.was_retracted(id_, features_hash):
            return False
        state = ObjectState(id_, Stage.RETRACTED, 0, 0, features_hash, 0, None, False)
        self._store.add(state, self._id_limit)
        return True
