"""The state of each id, and all its transitions.

    object ──> OPEN ──> PENDING ──> STORED ──> EVICTED
                           │   example ┘ └───> RETRACTED
                           └──> EXPIRED, UNSAMPLED or RETRACTED

An id is kept while it is open, pending or stored, and otherwise while it is in the deduplication
window: the newest `limits.remembered_ids`.
"""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from conformal.kernels.tables import NO_INDEX
from streamer.engine.events import LabelArrived
from streamer.engine.state.file_rows import FileRowIndex
from streamer.engine.state.id_history import IdHistory
from streamer.engine.state.schema import ObjectState, PredictionSnapshot, Stage
from streamer.engine.step_output import StepOutput


class ObjectStateStore:
    def __init__(
        self, output: StepOutput, states: Iterable[ObjectState], history: IdHistory
    ) -> None:
        self.by_id = {state.id: state for state in states}
        self.examples = {s.example_id: s for s in self.by_id.values() if s.stage == Stage.STORED}
        self._window = deque(
            id_ for id_, state in self.by_id.items() if not state.outside_deduplication_window
        )
        self._output, self.history, self.file_rows = output, history, FileRowIndex()
        for state in self.by_id.values():
            self.file_rows.add(state)

    def add(self, state: ObjectState, window_size: int) -> None:
        self.by_id[state.id] = state
        self._window.append(state.id)
        while len(self._window) > window_size:
            oldest = self.by_id[self._window.popleft()]
            oldest.outside_deduplication_window = True
            if oldest.stage > Stage.STORED:
                self._delete_state(oldest)

    def restart_trial(self, old: ObjectState, new: ObjectState) -> ObjectState:
        """Give an expired or unsampled id the trial and features of its whole example."""
        state = self.by_id[old.id] = replace(
            old,
            trial_index=new.trial_index,
            group=new.group,
            features=new.features,
            batch_key=None,
            feature_names=None,
        )
        return state

    def set_group(self, state: ObjectState, group: int) -> None:
        state.group, state.attributes = group, None

    def set_object_fields_hash(self, state: ObjectState, fields_hash: int) -> None:
        state.object_fields_hash = fields_hash

    def set_features(
        self, state: ObjectState, features: bytes, names: tuple[str, ...] | None
    ) -> None:
        state.features, state.feature_names = features, names
        state.features_hash = xxh3_64_intdigest(features)

    def set_row_id(self, state: ObjectState, row_id: str) -> None:
        self.file_rows.remove(state)
        state.row_id = row_id
        self.file_rows.add(state)

    def raise_label_revision(self, state: ObjectState, revision: int) -> None:
        state.label_revision = max(state.label_revision, revision)

    def set_early_label(self, state: ObjectState, event: LabelArrived | None) -> None:
        state.early_label = event

    def set_early_retraction(self, state: ObjectState) -> None:
        state.early_retraction, state.early_label = True, None

    def mark_pending(self, state: ObjectState) -> None:
        state.stage = Stage.PENDING

    def mark_stored(self, state: ObjectState, label: int, example_id: int) -> None:
        self.examples.pop(state.example_id, None)
        is_first_label = state.label == NO_INDEX
        state.stage, state.features = Stage.STORED, None
        state.label, state.example_id = label, example_id
        if is_first_label:
            self.file_rows.add(state)
        self.examples[example_id] = state

    def mark_final(self, state: ObjectState, stage: Stage) -> None:
        self.examples.pop(state.example_id, None)
        state.stage, state.features, state.prediction = stage, None, None
        if state.outside_deduplication_window:
            self._delete_state(state)

    def mark_evicted(self, example_ids: list[int]) -> None:
        for example_id in example_ids:
            self.mark_final(self.examples[example_id], Stage.EVICTED)
        if example_ids:
            self._output.increment_counter("evicted_examples", len(example_ids))

    def attach_predictions(
        self, predictions: Iterable[tuple[ObjectState, PredictionSnapshot, int]]
    ) -> None:
        """Keep each state's prediction and batch key for its evaluation."""
        for state, prediction, batch_key in predictions:
            state.batch_key = batch_key
            if state.stage <= Stage.STORED:
                state.prediction = prediction

    def detach_predictions(self, states: Iterable[ObjectState]) -> None:
        for state in states:
            state.prediction = None

    def has_example(self, label: int) -> bool:
        return any(state.label == label for state in self.examples.values())

    def _delete_state(self, state: ObjectState) -> None:
        del self.by_id[state.id]
        self.file_rows.remove(state)
        self.history.record_forgotten_id(state)
        self._output.increment_counter("forgotten_ids")
