"""The Engine: connects the stages, and saves their state. Serving, replay and audit all use it."""

import math
from collections.abc import Iterable
from typing import Self

from conformal.archive import (
    add_prefix,
    decode_from_array,
    encode_as_array,
    pack_state,
    select_prefix,
    unpack_state,
)
from conformal.arrays import State
from conformal.compatibility import find_incompatible_keys
from conformal.errors import InvalidInputError
from conformal.limits import DEFAULT_LIMITS, Limits
from conformal.model import Model
from conformal.training.requests import TrainingRequest
from streamer.engine import events as ev
from streamer.engine.alarm_monitor import AlarmMonitor
from streamer.engine.counters import LifetimeCounters
from streamer.engine.errors import RecordRejectedError
from streamer.engine.evaluation import Evaluator
from streamer.engine.event_processor import EventProcessor
from streamer.engine.explanation import NeighbourExplanation
from streamer.engine.fit_coordinator import FitCoordinator
from streamer.engine.level_adapter import LevelAdapter
from streamer.engine.operation_buffer import OperationBuffer
from streamer.engine.operation_executor import OperationExecutor
from streamer.engine.outputs import StepResult
from streamer.engine.settings import EngineSettings
from streamer.engine.snapshot import EngineSnapshot, StateSizes
from streamer.engine.state.id_history import IdHistory
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.schema import EngineState, PendingIds, StreamTime
from streamer.engine.step_output import StepOutput
from streamer.errors import NEW_APPLICATION_HINT, StateMismatchError


class Engine:
    """Its output depends on the order of events alone, not on how they are split into steps."""

    def __init__(
        self, settings: EngineSettings, shard: int = 0, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        empty = EngineState(settings, StreamTime(), [], [], PendingIds([], [], 1.0), [], [], 0)
        self._connect_stages(Model(settings.model, shard, limits), empty)

    def _connect_stages(self, model: Model, state: EngineState) -> None:
        self._model, self.shard, self.labels = model, model.shard, model.taxonomy.labels
        self._output = output = StepOutput()
        self._store = store = ObjectStateStore(output, state.objects, IdHistory(state.id_history))
        self._evaluator = Evaluator(model, store, output, state.batch_evaluations)
        self._levels = LevelAdapter(model)
        executor = OperationExecutor(model, store, self._evaluator, self._levels, output)
        self._decisions, self._selector = executor.decisions, executor.selector
        self._operations = OperationBuffer(model, store, executor, state.examples_seen)
        self._processor = EventProcessor(model, store, self._operations, output, state)
        self._processor.batcher.load_state(state.batches, store.by_id)
        self._processor.joiner.pending.load_state(state.pending, store.by_id)
        for label in state.unmatched_labels:
            self._processor.joiner.unmatched.add(label)
        self.counters, self._alarms = LifetimeCounters(model.taxonomy), AlarmMonitor()
        self._fits = FitCoordinator(model, self._operations, state.stream_time, state.refit_due_ms)
        self._configure_stages(state.settings)
        model.take_fits()

    def _configure_stages(self, settings: EngineSettings) -> None:
        self.settings = settings
        self._operations.apply_settings(settings)
        self._processor.apply_settings(settings)
        self._fits.apply_settings(settings)

    def step(self, events: Iterable[ev.Event]) -> StepResult:
        processor, output, coordinator = self._processor, self._output, self._fits
        for event in events:
            try:
                if isinstance(event, ev.ObjectArrived):
                    processor.process_object(event)
                elif isinstance(event, ev.LabelArrived):
                    processor.process_label(event)
                else:
                    self._dispatch_event(event)
            except (RecordRejectedError, InvalidInputError) as error:
                assert isinstance(event, ev.RecordEvent)
                output.reject_record(event, error.reason, error.message)
            if coordinator.refit_due_ms is not None:
                coordinator.start_due_refits(event)
        self._operations.flush()
        output.alarm_changes += self._alarms.observe_objects(output.object_observations)
        output.alarm_changes += self._alarms.observe_trials(*output.concatenate_trials())
        output.add_fit_outcomes(coordinator.take_outcomes())
        fits = [ev.FitSupplied(n, pack_state(fit)) for n, fit in self._model.take_fits().items()]
        result = output.take_result(self.take_snapshot(), fits)
        self.counters.add(result)
        return result

    def _dispatch_event(self, event: ev.Event) -> None:
        match event:
            case ev.ExampleArrived():
                self._processor.process_example(event)
            case ev.RetractionArrived():
                self._fits.observe_retraction(event)
                self._processor.process_retraction(event)
            case ev.UnreadableArrived():
                raise RecordRejectedError(event.reason, event.message)
            case ev.SkippedArrived():
                self._output.increment_counter("skipped_changes")
            case ev.Tick():
                self._processor.advance_time(event.time_ms, None)
            case ev.EndOfInput():
                self._processor.end_input()
            case ev.FitSupplied():
                self._model.supply_fit(event.name, unpack_state(event.archive))
            case ev.ModelActivated() | ev.TrainingFailed():
                self._fits.apply_result(event)
            case ev.Reconfigured():
                is_upgrade = self.settings.semantics < 2 <= event.settings.semantics
                self.check_settings(event.settings)
                if self._can_reset_features(event.settings):
                    self._processor.schema_resetter.detach_objects()
                    self._model.reset_features(event.settings.model)
                self._configure_stages(event.settings)
                if is_upgrade and self.counters.build_summary()["counts"].get("retractions"):
                    self._fits.schedule_refit(self._processor.timers.time.now_ms)

    def list_pending_fits(self) -> tuple[str, ...]:
        """Return the ids of the training requests that wait for a ModelActivated."""
        return self._model.fits.list_request_ids()

    def build_training_request(self, request_id: str) -> TrainingRequest:
        """Copies examples, so only the caller that trains builds it. A replay never does."""
        return self._model.fits.build_request(request_id)

    def take_snapshot(self) -> EngineSnapshot:
        taxonomy = self._model.taxonomy
        return EngineSnapshot(
            self.shard,
            self.settings,
            self.get_sizes(),
            *taxonomy.get_names(),
            self._model.get_type_sizes().copy(),
            taxonomy.levels.copy(),
            self._alarms.take_snapshot(len(taxonomy.type_names), len(taxonomy.labels)),
            self._processor.feature_counters.take_snapshot(),
            self._operations.top_labels.get_counts(),
            self._levels.get_effective_levels(),
            self._levels.get_excess_errors(),
            self._levels.take_peak_excess_errors(),
            decisions=self._decisions.take_snapshot(),
            label_selection=self._selector.selection,
            selections=self._model.get_selections(),
            provisional_labels=self._model.get_provisional_labels(),
        )

    def get_sizes(self) -> StateSizes:
        batcher, joiner = self._processor.batcher, self._processor.joiner
        return StateSizes(
            examples=len(self._store.examples),
            example_bytes=sum(each.nbytes for each in self._model.estimators.values()),
            open_batches=len(batcher.open),
            open_objects=batcher.object_count,
            pending_predictions=len(joiner.pending),
            pending_share=joiner.pending.share,
            waiting_labels=len(joiner.unmatched),
            remembered_ids=len(self._store.by_id),
            pending_fits=len(self.list_pending_fits()),
        )

    def needs_tick(self, now_ms: int) -> bool:
        """Whether a Tick would expire an item, start a refit or correct an unconfirmed time."""
        if self._fits.is_refit_due(now_ms):
            return True
        timers = self._processor.timers
        deadline_ms, unconfirmed_ms = timers.next_deadline_ms, timers.time.unconfirmed_timestamp_ms
        return deadline_ms <= now_ms or (deadline_ms < math.inf and unconfirmed_ms is not None)

    def check_settings(self, new: EngineSettings) -> None:
        """Raise StateMismatchError unless the stored state is compatible with `new`."""
        model = self._model
        try:
            model.taxonomy.check_capacity(new.model.labels or ())
        except InvalidInputError as error:
            raise StateMismatchError(f"model.labels: {error}") from None
        stored_labels = (self.labels[each.label] for each in self._operations.list_examples())
        inferred = {"labels": self.labels, "features": model.feature_names or model.feature_count}
        for key in find_incompatible_keys(model.settings, new.model, model.schema, stored_labels):
            if key == "features" and self._can_reset_features(new):
                continue
            old = getattr(self.settings.model, key)
            raise StateMismatchError(
                f"model.{key} is {_format_value(getattr(new.model, key))} but the stored state has "
                f"{_format_value(inferred.get(key) if old is None else old)}: restore the setting, "
                f"or {NEW_APPLICATION_HINT}. `streamer run --from-checkpoint` keeps the examples"
            )

    def _can_reset_features(self, new: EngineSettings) -> bool:
        """Whether `new` changes `model.features` of a model that has no example."""
        is_changed = new.model.features != self.settings.model.features
        return is_changed and new.semantics >= 2 and self._processor.schema_resetter.can_reset()

    def watch_object(self, id_: str, neighbour_count: int) -> list[NeighbourExplanation]:
        """Return a list that gains an explanation whenever `id_` is predicted.

        A query between steps wouldn't do: one event can close several batches, and add examples.
        """
        return self._operations.watch_object(id_, neighbour_count)

    def is_in_open_batch(self, id_: str) -> bool:
        batches = self._processor.batcher.open.values()
        return any(member.state.id == id_ for batch in batches for member in batch.members)

    def get_state(self) -> State:
        processor = self._processor
        state = EngineState(
            self.settings,
            processor.timers.time,
            list(self._store.by_id.values()),
            processor.batcher.get_state(),
            processor.joiner.pending.get_state(),
            list(processor.joiner.unmatched.values()),
            list(self._evaluator.batches.items()),
            self._operations.examples_seen,
            id_history=self._store.history.get_state(),
            copy_detector=processor.resends.get_state(),
            refit_due_ms=self._fits.refit_due_ms,
            is_schema_reset=processor.schema_resetter.is_reset,
        )
        return {
            "engine": encode_as_array(state),
            **add_prefix("model", self._model.get_state()),
            **add_prefix("tallies", self.counters.get_state()),
            **add_prefix("error_budgets", self._levels.get_state()),
            **add_prefix("top_labels", self._operations.top_labels.get_state()),
            **add_prefix("decisions", self._decisions.get_state()),
            **add_prefix("label_rates", self._selector.get_state()),
            **add_prefix("features", processor.feature_counters.get_state()),
            **add_prefix("monitors", self._alarms.get_state()),
        }

    @classmethod
    def from_state(cls, state: State, limits: Limits = DEFAULT_LIMITS) -> Self:
        engine, model = cls.__new__(cls), Model.from_state(select_prefix("model", state), limits)
        engine._connect_stages(model, decode_from_array(state["engine"], EngineState))
        engine.counters.load_state(select_prefix("tallies", state))
        engine._operations.top_labels.load_state(select_prefix("top_labels", state))
        engine._processor.feature_counters.load_state(select_prefix("features", state))
        engine._alarms.load_state(select_prefix("monitors", state))
        engine._decisions.load_state(select_prefix("decisions", state))
        engine._selector.load_state(select_prefix("label_rates", state))
        engine._levels.load_state(select_prefix("error_budgets", state))
        return engine


def _format_value(value: object) -> str:
    return f"{list(value) if isinstance(value, tuple) else value!r:.200}"
