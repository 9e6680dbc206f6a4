"""Trains a shard's pending fits in another process, and turns their results into events.

It keeps nothing that a crash could lose: a fit stays pending in the Engine until its result is
committed, so the shard's next owner trains it again.
"""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from conformal.training.requests import FitOutcome
from conformal.training.scheduler import MAX_ROUNDS, format_error
from streamer import failpoints
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.engine.events import Event, ModelActivated, TrainingFailed
from streamer.engine.settings import EngineSettings
from streamer.kafka.transactions import run_in_background
from streamer.service.training_process import TrainingError, TrainingProcess

log = logging.getLogger(__name__)

# A worker runs one training process at a time, which bounds its memory.
_PROCESS_LOCK = threading.Lock()
_HANDOVER_SECONDS = 0.5  # after a shard releases the lock, for the others to take it


def build_service_settings(config: Config) -> EngineSettings:
    """Return what the service journals. Unlike a file replay, it trains outside the Engine."""
    return replace(config.engine, deferred_training=True)


@dataclass(frozen=True)
class _Job:
    request_id: str
    started_at: float
    future: Future[bytes]


class Trainer:
    """Use it from the shard's thread. Its process exists only while a fit is pending."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._process: TrainingProcess | None = None
        self._job: _Job | None = None
        self._request_count = 0  # sent to this process
        self._next_start_at = 0.0
        self._last_request_id = ""

    def poll_events(self) -> list[Event]:
        """Start the next request, or return a result, which the next step must apply."""
        pending_ids, job = self._engine.list_pending_fits(), self._job
        if job is None:
            if not pending_ids or self._request_count >= MAX_ROUNDS:
                self.close()
            return self._start_job(pending_ids) if pending_ids else []
        if job.request_id not in pending_ids:
            self._log_message("cancelled a superseded fit", job)
            self.close()
        elif job.future.done():
            self._job = None
            return [failpoints.transform("trained", self._build_event(job))]
        return []

    def log_outcomes(self, outcomes: Sequence[FitOutcome]) -> None:
        """Call after the step's commit."""
        for outcome in outcomes:
            fields = {"shard": self._engine.shard, "fit": outcome.name, "refit": outcome.is_refit}
            if outcome.error is None:
                log.info("activated a fit", extra=fields | {"examples": outcome.example_count})
            else:
                message = "a fit failed, and the previous one stays active"
                log.error(message, extra=fields | {"cause": outcome.error})

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process, self._job, self._request_count = None, None, 0
            self._next_start_at = time.monotonic() + _HANDOVER_SECONDS
            _PROCESS_LOCK.release()

    def _start_job(self, pending_ids: Sequence[str]) -> list[Event]:
        # In rotation, so that no estimator starves the others.
        later_ids = (each for each in sorted(pending_ids) if each > self._last_request_id)
        request_id = next(later_ids, min(pending_ids))
        if self._process is None:
            if time.monotonic() < self._next_start_at or not _PROCESS_LOCK.acquire(blocking=False):
                return []
            try:
                self._process = TrainingProcess()
            except OSError as error:
                _PROCESS_LOCK.release()
                return [TrainingFailed(request_id, format_error(error))]
        process, request = self._process, self._engine.build_training_request(request_id)
        future = run_in_background("training", lambda: process.train_model(request))
        self._job, self._last_request_id = _Job(request_id, time.monotonic(), future), request_id
        self._request_count += 1
        self._log_message("training", self._job, pid=process.pid)
        return []

    def _build_event(self, job: _Job) -> Event:
        try:
            archive = job.future.result()
        except TrainingError as error:
            self.close()
            return TrainingFailed(job.request_id, str(error))
        seconds = round(time.monotonic() - job.started_at, 3)
        self._log_message("trained", job, seconds=seconds, size_bytes=len(archive))
        return ModelActivated(job.request_id, archive)

    def _log_message(self, message: str, job: _Job, **fields: object) -> None:
        log.info(message, extra={"shard": self._engine.shard, "request": job.request_id, **fields})
