"""Decides when a shard writes a checkpoint, and writes it in the background."""

import logging
import time
from concurrent.futures import Future, wait

from conformal.archive import pack_state
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.journal.checkpoints import delete_expired_records, write_checkpoint
from streamer.journal.reader import Checkpoint
from streamer.journal.schema import Progress
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.inputs import get_current_time_ms
from streamer.kafka.transactions import run_in_background
from streamer.monitoring.metrics import Metrics
from streamer.service.recovery import Recovery

log = logging.getLogger(__name__)

# The minimum interval between checkpoints, as multiples of the last one's pause and duration.
_PAUSE_FACTOR = 10
_DURATION_FACTOR = 3

_MIN_RETAINED_AGE_MS = 600_000  # of the last retained checkpoint, before the next
_DAY_MS = 86_400_000
_RETRY_SECONDS = 5.0

# The approximate cost of reading the journal, per step and per byte.
_STEP_SECONDS = 100e-6
_BYTE_SECONDS = 1e-8


class Checkpointer:
    """A checkpoint is due once replaying the journal's tail would take `checkpoint_seconds`."""

    def __init__(self, config: Config, metrics: Metrics, recovery: Recovery) -> None:
        self._config = config
        self._metrics = metrics
        self._shard = recovery.replayer.progress.shard
        self._checkpoints = recovery.journal.list_checkpoints(self._shard)
        self._retained = [each for each in self._checkpoints if each.manifest.retained][-2:]
        self._saved = recovery.checkpoint.progress if recovery.checkpoint else Progress(self._shard)
        self._replace_corrupt = recovery.skipped_checkpoint
        self._engine_seconds = recovery.replayer.engine_seconds
        self._min_tail_seconds = config.kafka.checkpoint_seconds
        self._not_before = 0.0
        self._period_ms = min(_DAY_MS, config.audit.retention_ms // 4)
        self._cleanup_ms = 0
        self._job: Future[None] | None = None

    def add_engine_seconds(self, engine_seconds: float) -> None:
        self._engine_seconds += engine_seconds

    def maybe_checkpoint(self, engine: Engine, progress: Progress) -> None:
        """Call between steps, when `engine` holds exactly the state of `progress`."""
        if self._job is not None:
            if not self._job.done():
                return
            self._job.result()
            self._job = None
        if time.monotonic() < self._not_before:
            return
        retained = self._is_retained_due(progress)
        if retained or self._is_tail_long(progress):
            self._start_write(engine, progress, retained)
        elif get_current_time_ms() - self._cleanup_ms > self._period_ms / 24:
            self._job = run_in_background("retention", self._apply_retention)

    def write_final_checkpoint(self, engine: Engine, progress: Progress) -> None:
        """Cover the whole journal, so that the next owner, of any release, replays nothing."""
        self.wait_for_job()
        if progress.sequence > self._saved.sequence:
            self._start_write(engine, progress, self._is_retained_due(progress))
            self.wait_for_job()

    def wait_for_job(self, timeout_seconds: float | None = None) -> None:
        if self._job is not None:
            wait([self._job], timeout_seconds)

    def _is_tail_long(self, progress: Progress) -> bool:
        step_count = progress.sequence - self._saved.sequence
        size_bytes = progress.size_bytes - self._saved.size_bytes
        seconds = self._engine_seconds + step_count * _STEP_SECONDS + size_bytes * _BYTE_SECONDS
        return step_count > 0 and seconds >= self._min_tail_seconds

    def _is_retained_due(self, progress: Progress) -> bool:
        """Retained checkpoints use no more space than the journal, or else are written daily."""
        assert progress.origin is not None
        recent = self._retained
        last = recent[-1].manifest if recent else None
        saved = last.progress if last else Progress(self._shard)
        if self._replace_corrupt or progress.rebased_at > saved.sequence:
            return True
        age_ms = get_current_time_ms() - (last.written_ms if last else progress.origin.time_ms)
        if age_ms >= self._period_ms:
            # An idle shard's journal can expire only once two checkpoints cover it.
            return len(recent) < 2 or recent[0].progress.sequence < progress.sequence
        grown_bytes = progress.size_bytes - saved.size_bytes
        return age_ms >= _MIN_RETAINED_AGE_MS and grown_bytes >= (last.size_bytes if last else 0)

    def _start_write(self, engine: Engine, progress: Progress, retained: bool) -> None:
        started_at = time.monotonic()
        archive = pack_state(engine.get_state())
        pause_seconds = time.monotonic() - started_at
        covered_seconds, self._engine_seconds = self._engine_seconds, 0.0
        fields = {"shard": self._shard, "step": progress.sequence, "bytes": len(archive)}

        def write_archive() -> None:
            log.info("writing a checkpoint", extra=fields)
            try:
                with ClusterAdmin(self._config.kafka) as cluster:
                    checkpoint = write_checkpoint(cluster, progress, archive, retained)
            except StreamerError as error:
                self._engine_seconds += covered_seconds
                self._handle_failure("a checkpoint failed", error)
                return
            self._finish_write(checkpoint, pause_seconds, time.monotonic() - started_at)
            log.info("wrote a checkpoint", extra=fields)
            self._apply_retention()

        self._job = run_in_background("checkpoint", write_archive)

    def _finish_write(self, checkpoint: Checkpoint, pause_seconds: float, seconds: float) -> None:
        self._checkpoints.append(checkpoint)
        if checkpoint.manifest.retained:
            self._retained = [*self._retained[-1:], checkpoint]
            self._replace_corrupt = False
        self._saved = checkpoint.progress
        gap_seconds = max(_PAUSE_FACTOR * pause_seconds, _DURATION_FACTOR * seconds)
        self._min_tail_seconds = max(self._config.kafka.checkpoint_seconds, gap_seconds)
        self._not_before = time.monotonic() - seconds + gap_seconds
        self._metrics.record_checkpoint(self._shard, checkpoint.manifest.size_bytes, seconds)

    def _apply_retention(self) -> None:
        self._cleanup_ms = get_current_time_ms()
        cutoff_ms = self._cleanup_ms - self._config.audit.retention_ms
        if len(checkpoints := self._checkpoints) > 1:
            try:
                with ClusterAdmin(self._config.kafka) as cluster:
                    self._checkpoints = delete_expired_records(cluster, checkpoints, cutoff_ms)
            except StreamerError as error:
                self._handle_failure("failed to delete expired records", error)

    def _handle_failure(self, message: str, error: StreamerError) -> None:
        """The guarantees need only the journal, so the shard continues."""
        self._not_before = time.monotonic() + _RETRY_SECONDS
        self._metrics.record_failure("checkpoint")
        log.warning(message, extra={"shard": self._shard, "cause": str(error)})
