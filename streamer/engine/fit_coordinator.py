"""Applies the results of deferred fits, and refits the model after a retraction."""

from conformal.archive import unpack_state
from conformal.model import Model
from conformal.training.requests import FitOutcome
from streamer.engine import events as ev
from streamer.engine.operation_buffer import OperationBuffer
from streamer.engine.settings import EngineSettings
from streamer.engine.state.schema import Stage, StreamTime

# Retractions within this time share one refit. A day leaves room for it to fail twice.
REFIT_DELAY_MS = 6 * 3600 * 1000


class FitCoordinator:
    """A refit starts after the first record or tick whose time is `refit_due_ms` or later."""

    def __init__(
        self, model: Model, operations: OperationBuffer, time: StreamTime, refit_due_ms: int | None
    ) -> None:
        self.refit_due_ms = refit_due_ms
        self._fits, self._operations, self._time = model.fits, operations, time
        self._outcomes = self._fits.take_outcomes()

    def apply_settings(self, settings: EngineSettings) -> None:
        self._operations.flush()
        self._fits.configure(settings.deferred_training, allows_refits=settings.semantics >= 2)
        self._collect_outcomes(self._time.now_ms)

    def apply_result(self, event: ev.ModelActivated | ev.TrainingFailed) -> None:
        self._operations.flush()
        if isinstance(event, ev.ModelActivated):
            self._fits.activate_result(event.request_id, unpack_state(event.archive))
        else:
            self._fits.fail_request(event.request_id, event.message)
        self._collect_outcomes(self._time.now_ms)

    def observe_retraction(self, event: ev.RetractionArrived) -> None:
        """A fit may outlive an example's eviction, and even the record of its id."""
        state = self._operations.get_object_state(event.id)
        if state is None or state.stage in (Stage.STORED, Stage.EVICTED):
            # Either time may be far in the future, which must not postpone the refit.
            now_ms = self._time.now_ms
            self.schedule_refit(min(event.time_ms, max(now_ms, 0) + REFIT_DELAY_MS))

    def schedule_refit(self, from_ms: int) -> None:
        due_ms = from_ms + REFIT_DELAY_MS
        if self._fits.allows_refits and (self.refit_due_ms is None or due_ms < self.refit_due_ms):
            self.refit_due_ms = due_ms

    def is_refit_due(self, time_ms: int) -> bool:
        return self.refit_due_ms is not None and self.refit_due_ms <= time_ms

    def start_due_refits(self, event: ev.Event) -> None:
        if isinstance(event, ev.InputEvent | ev.Tick) and self.is_refit_due(event.time_ms):
            self._operations.flush()
            self.refit_due_ms = None
            self._fits.request_refits()
            self._collect_outcomes(event.time_ms)

    def take_outcomes(self) -> list[FitOutcome]:
        """Semantics 1 reports none, since its counters are part of its checkpoints."""
        outcomes, self._outcomes = self._outcomes + self._fits.take_outcomes(), []
        return outcomes if self._fits.allows_refits else []

    def _collect_outcomes(self, now_ms: int) -> None:
        outcomes = self._fits.take_outcomes()
        self._outcomes += outcomes
        if any(each.is_refit and each.error is not None for each in outcomes):
            self.schedule_refit(now_ms)
