"""Buffers model operations, so that a whole step shares one scan of the stored examples.

Operations run in order, so deferring them changes no result. Each method whose result depends on
earlier operations flushes them itself; others call `flush` only at the end of a step, and before
the feature schema grows.
"""

from collections.abc import Iterable
from dataclasses import replace

from conformal.errors import InvalidInputError
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.settings import EXACT_METHODS, MAX_EXACT_BATCH, ModelSettings
from conformal.type_levels import WILDCARD, split_parts
from streamer.engine.explanation import NeighbourExplanation, explain_object
from streamer.engine.operation_executor import OperationExecutor
from streamer.engine.operations import (
    REPRESENTATIVE,
    TRAINING_ONLY,
    OperationList,
    PendingExample,
    PredictionRequest,
)
from streamer.engine.outlier_ranking import initialise_outliers
from streamer.engine.settings import EngineSettings
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.schema import Batch, ObjectState, Stage
from streamer.engine.top_labels import TopLabelCounter


class OperationBuffer:
    def __init__(
        self, model: Model, store: ObjectStateStore, executor: OperationExecutor, examples_seen: int
    ) -> None:
        self.examples_seen = examples_seen
        self._model, self._store, self._executor = model, store, executor
        self._selector = executor.selector
        self.top_labels = TopLabelCounter(model.settings)
        self._operations = OperationList()
        self._established_labels: set[int] | None = None  # None if it may have changed
        self._watch: tuple[str, int, list[NeighbourExplanation]] | None = None

    def apply_settings(self, settings: EngineSettings) -> None:
        self.flush()
        if self._model.semantics < 2 <= settings.semantics:
            initialise_outliers(self._model, self._store.examples.values())
        self._model.set_semantics(settings.semantics)
        self._store.mark_evicted(self._model.apply_settings(_get_model_settings(settings)))
        self._executor.apply_settings(settings)
        self._method, self._established_labels = settings.batch.method, None
        self._tracks_labels = settings.semantics >= 2 and settings.model.labels is None

    def enqueue_prediction(self, batch: Batch) -> None:
        if self._watch is not None:
            self._explain_watched_object(batch, *self._watch)
        self._selector.count_batch(batch, self.flush)
        method, active_labels = self._method, self._model.taxonomy.active_label_mask
        if method in EXACT_METHODS:
            if batch.size <= MAX_EXACT_BATCH:
                self.flush()
                request = PredictionRequest(batch, method, active_labels, self.examples_seen)
                return self._executor.predict_exact_batch(request)
            method = "bonferroni"  # the batch was opened before the method was changed
        operations = self._operations
        request = PredictionRequest(batch, method, active_labels, self.examples_seen)
        operations.requests.append(request)
        for member in batch.members:
            operations.prediction_operations.append(operations.add(member.state, NO_INDEX))

    def count_guaranteed_labels(self) -> int:
        """Return the number of labels for which a pending prediction keeps a record."""
        if not (self._tracks_labels and self._store.examples):
            return len(self._model.taxonomy.labels)
        if self._established_labels is None:
            self.flush()
            self._established_labels = self._model.label_trackers.collect_established_labels()
        return len(self._established_labels)

    def ensure_label_capacity(self, label: str) -> None:
        """If a new `label` would exceed a limit, release the labels that have no example left."""
        taxonomy = self._model.taxonomy
        if label not in taxonomy.label_indices and self._tracks_labels:
            try:
                taxonomy.check_capacity([label], new_group_count=1)
            except InvalidInputError:
                self.flush()
                trackers = self._model.label_trackers
                taxonomy.release_labels(trackers.count_unused_labels(len(taxonomy.labels)))

    def register_label(self, state: ObjectState, label: str) -> int:
        """Index `label`, and the group of its object if that has no index yet."""
        self.ensure_label_capacity(label)
        if state.group == NO_INDEX:
            group = self._model.register_group(state.attributes or (), state.trial_index, label)
            self._store.set_group(state, group)
        return self._model.register_label(label)

    def enqueue_example(
        self, state: ObjectState, label: int, active_labels: bytes, time_ms: int, calibrate: bool
    ) -> None:
        """`active_labels` is the taxonomy's mask from before `label` was registered."""
        if not self._store.examples or label not in (self._established_labels or ()):
            self._established_labels = None
        weights = REPRESENTATIVE if calibrate else TRAINING_ONLY
        if calibrate and self._selector.selection.is_selective:
            if state.trial_index in self._operations.row_by_trial:
                self.flush()  # Its weights depend on its decision.
            weights = self._selector.select_weights(state)
        delay = self._selector.count_label(state)
        self.top_labels.add_example(state.features, label)
        examples, index = self._operations.examples, self._operations.add(state, label)
        self._store.mark_stored(state, label, self._model.learned_count + len(examples))
        examples.append(
            PendingExample(state, index, active_labels, self.examples_seen, time_ms, weights, delay)
        )
        self.examples_seen += 1

    def enqueue_discard(self, state: ObjectState) -> None:
        """The object will get no label, so its batch can't be evaluated."""
        self._operations.discarded.append(state)

    def get_object_state(self, id_: str) -> ObjectState | None:
        state = self._store.by_id.get(id_)
        if state is not None and state.outside_deduplication_window:
            self.get_stage(state)  # An eviction deletes such a state.
            return self._store.by_id.get(id_)
        return state

    def get_stage(self, state: ObjectState) -> Stage:
        """Return the stage after the buffered operations, which may evict a stored example."""
        if state.stage == Stage.STORED:
            self.flush()
        return state.stage

    def list_examples(self) -> Iterable[ObjectState]:
        self.flush()
        return self._store.examples.values()

    def correct_example(self, state: ObjectState, label_name: str) -> None:
        self.flush()
        old_label, label = state.label, self.register_label(state, label_name)
        example_id = self._model.relabel_example(state.example_id, state.group, label)
        self._store.mark_stored(state, label, example_id)
        self._deactivate_unused_label(old_label)

    def remove_example(self, state: ObjectState) -> None:
        self.flush()
        self._model.remove_example(state.example_id, state.group)
        self.remove_outlier_sample(state)
        self._store.mark_final(state, Stage.RETRACTED)
        self._deactivate_unused_label(state.label)

    def remove_copies(self, ids: list[str]) -> int:
        """Remove those of `ids` that are stored, and return their number."""
        self.flush()
        known = filter(None, map(self._store.by_id.get, ids))
        states = [state for state in known if state.stage == Stage.STORED]
        self._model.remove_examples([s.example_id for s in states], [s.group for s in states])
        for state in states:
            self.remove_outlier_sample(state)
            self._store.mark_final(state, Stage.EVICTED)
        return len(states)

    def remove_outlier_sample(self, state: ObjectState) -> None:
        """Remove the object's features from the samples behind outlier p-values."""
        self.flush()
        self._model.outliers.remove_trial(state.trial_index)

    def watch_object(self, id_: str, neighbour_count: int) -> list[NeighbourExplanation]:
        self._watch = id_, neighbour_count, []
        return self._watch[2]

    def flush(self) -> None:
        if self._operations.rows or self._operations.discarded:
            operations, self._operations = self._operations, OperationList()
            self._executor.execute_operations(operations)

    def _deactivate_unused_label(self, label: int) -> None:
        """A mistaken label must leave with its last example, or it would be in every region."""
        self._established_labels = None
        if self._model.settings.labels is None and not self._store.has_example(label):
            self._model.deactivate_label(label)

    def _explain_watched_object(
        self, batch: Batch, id_: str, count: int, explanations: list[NeighbourExplanation]
    ) -> None:
        for member in batch.members:
            if member.state.id == id_:
                self.flush()
                excess = self._executor.get_excess_errors()
                explanations.append(
                    explain_object(self._model, self._store, member.state, count, excess)
                )
                self._executor.decisions.watch_trial(member.state.trial_index, explanations[-1])


def _get_model_settings(settings: EngineSettings) -> ModelSettings:
    """Semantics 1 has no wildcards in `significance_by_type`: such a key matched no type."""
    model = settings.model
    if settings.semantics >= 2:
        return model
    levels, part_count = model.significance_by_type, len(model.taxonomy)
    keys = [key for key in levels if WILDCARD not in split_parts(key, part_count)]
    return replace(model, significance_by_type={key: levels[key] for key in keys})
