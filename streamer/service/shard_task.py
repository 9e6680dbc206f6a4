"""Runs one shard on a worker: fence, recover, serve, and restart after a Kafka failure."""

import logging
import threading
import time
from contextlib import suppress
from logging import ERROR, INFO, WARNING

from streamer import failpoints
from streamer.backoff import ExponentialBackoff
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.journal.input_plan import InputPlan, plan_inputs
from streamer.journal.output_ownership import check_output_ownership
from streamer.journal.reader import JournalExpiredError, JournalReader
from streamer.journal.writer import JournalWriter, fence_shard
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.chunks import CorruptDataError
from streamer.kafka.errors import KafkaUnavailableError, OffsetOutOfRangeError
from streamer.kafka.inputs import LiveInputReader
from streamer.kafka.markers import MissingPermissionError
from streamer.kafka.membership import GroupMembership
from streamer.kafka.topics import describe_input_topics
from streamer.kafka.transactions import TransactionalProducer, run_in_background
from streamer.monitoring.metrics import Metrics
from streamer.service.checkpointer import Checkpointer
from streamer.service.recovery import AcceptanceRequiredError, Recovery
from streamer.service.step_runner import StepRunner, StepSizeController
from streamer.service.trainer import build_service_settings

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0  # between checks of the lag, the input topics, or an operator's fix
_CHECKPOINT_WAIT_SECONDS = 5.0


class ShardStoppedError(Exception):
    """Raised after `stop`. Uncommitted records are left to the shard's next owner."""


class ShardTask:
    """Runs on its own thread until `stop`. An error in `future` terminates the worker."""

    def __init__(
        self, config: Config, shard: int, membership: GroupMembership, metrics: Metrics
    ) -> None:
        self.shard = shard
        self._config = config
        self._membership = membership
        self._metrics = metrics
        self._step_size = StepSizeController(config.kafka.step_records)
        self._stop_event = threading.Event()
        self._checkpoint_on_stop = False
        self._phase = "recovery"  # the `kind` label of a failure
        self._backoff = ExponentialBackoff(0.05, 5.0)
        metrics.start_recovery(shard)
        self.future = run_in_background(f"shard-{shard}", self._run_with_retries)

    def stop(self, write_checkpoint: bool) -> None:
        """Stop after the current step."""
        self._checkpoint_on_stop = write_checkpoint
        self._stop_event.set()

    def _run_with_retries(self) -> None:
        with suppress(ShardStoppedError):
            self._check_stop()
            while True:
                try:
                    with ClusterAdmin(self._config.kafka) as cluster:
                        self._run_as_owner(cluster)
                except KafkaUnavailableError as error:
                    self._handle_failure(error)
                self._check_stop(self._backoff.get_next_delay())

    def _handle_failure(self, error: KafkaUnavailableError) -> None:
        self._metrics.record_failure(self._phase)
        self._metrics.start_recovery(self.shard)
        self._log_message(WARNING, "restarting from the journal", cause=str(error))
        if self._phase == "commit":
            self._step_size.halve_limit()  # The step may have exceeded the transaction timeout.
        self._phase = "recovery"

    def _run_as_owner(self, cluster: ClusterAdmin) -> None:
        # A new producer fences all earlier ones, even if it is a stale owner's.
        while not self._membership.owns_shard(self.shard, cluster):
            self._check_stop(0.1)
        self._metrics.start_recovery(self.shard)
        self._log_message(INFO, "recovering")
        started_at = time.monotonic()
        with fence_shard(cluster, self.shard) as producer:
            try:
                recovery = self._recover_state(cluster, producer)
                writer = JournalWriter(cluster.settings, producer, recovery.replayer.progress)
                self._serve_shard(cluster, recovery, writer, started_at)
            except (AcceptanceRequiredError, CorruptDataError, JournalExpiredError) as error:
                if cluster.settings.shards == 1:
                    raise
                self._wait_for_operator(cluster, error)

    def _recover_state(self, cluster: ClusterAdmin, producer: TransactionalProducer) -> Recovery:
        with self._metrics.health.extend_timeout():
            recovery = Recovery(cluster, self.shard)
            self._replay_when_permitted(recovery, producer)
        if recovery.replayer.divergence:
            raise AcceptanceRequiredError(self.shard, "divergence", recovery.replayer.divergence)
        if recovery.checkpoint:
            manifest = recovery.checkpoint.manifest
            self._metrics.record_checkpoint(
                self.shard, manifest.size_bytes, timestamp_ms=manifest.written_ms
            )
        return recovery

    def _replay_when_permitted(self, recovery: Recovery, producer: TransactionalProducer) -> None:
        """Retry without fencing again: a producer id has a limited number of epochs."""
        last_message = None
        while True:
            try:
                return recovery.resolve_and_replay(producer, self._check_stop)
            except MissingPermissionError as error:
                self._metrics.mark_stopped(self.shard)
                if str(error) != last_message:
                    self._log_message(ERROR, last_message := str(error))
                self._check_stop(_REFRESH_SECONDS)

    def _serve_shard(
        self, cluster: ClusterAdmin, recovery: Recovery, writer: JournalWriter, started_at: float
    ) -> None:
        config, metrics = self._config, self._metrics
        engine = recovery.replayer.engine or Engine(build_service_settings(config), self.shard)
        config = config.keep_stored_measure(engine.settings)
        engine.check_settings(config.engine)
        check_output_ownership(cluster, self.shard)
        checkpointer = Checkpointer(config, metrics, recovery)
        runner = StepRunner(config, metrics, engine, writer, self._step_size, self._check_stop)
        plan = self._plan_inputs(cluster, writer)
        seconds, event_count = time.monotonic() - started_at, recovery.replayer.event_count
        failpoints.trigger("recovered")
        metrics.finish_recovery(engine.take_snapshot(), seconds, event_count)
        try:
            runner.commit_metadata(cluster, plan)
            if writer.progress.sequence == 1:
                # Of two applications that start together, at least one now sees the other.
                check_output_ownership(cluster, self.shard)
            fields = {"step": writer.progress.sequence, "replayed": event_count}
            self._log_message(INFO, "recovered", **fields, seconds=round(seconds, 3))
            while True:
                self._consume_inputs(cluster, plan, runner, checkpointer)
                plan = self._plan_inputs(cluster, writer)
                runner.commit_metadata(cluster, plan)
        except ShardStoppedError:
            runner.trainer.close()
            if self._checkpoint_on_stop:
                checkpointer.write_final_checkpoint(engine, writer.progress)
            raise
        finally:
            runner.trainer.close()
            checkpointer.wait_for_job(_CHECKPOINT_WAIT_SECONDS)

    def _plan_inputs(self, cluster: ClusterAdmin, writer: JournalWriter) -> InputPlan:
        plan = plan_inputs(cluster, writer.progress)
        if plan.data_loss:
            raise AcceptanceRequiredError(self.shard, "expired-input", plan.data_loss)
        return plan

    def _consume_inputs(
        self, cluster: ClusterAdmin, plan: InputPlan, runner: StepRunner, checkpointer: Checkpointer
    ) -> None:
        """Run steps until the input topics no longer match `plan`."""
        with LiveInputReader(
            cluster.settings, plan.start_offsets, lambda: self._metrics.record_failure("poll")
        ) as inputs:
            if not runner.engine.labels:
                inputs.expect_first_example()
            while describe_input_topics(cluster) == plan.topics:
                self._phase, first_step = "commit", runner.writer.progress.sequence
                refresh_at = time.monotonic() + _REFRESH_SECONDS
                while time.monotonic() < refresh_at:
                    self._check_stop()
                    checkpointer.maybe_checkpoint(runner.engine, runner.writer.progress)
                    try:
                        checkpointer.add_engine_seconds(runner.run_step(inputs))
                    except OffsetOutOfRangeError as error:
                        self._log_message(WARNING, "rechecking the inputs", cause=str(error))
                        return self._check_stop(0.2)
                runner.report_lag(inputs)
                self._phase = "poll"
                if runner.writer.progress.sequence > first_step:
                    self._backoff.reset()

    def _wait_for_operator(self, cluster: ClusterAdmin, error: StreamerError) -> None:
        """Keep the shard: if reassigned, it would stop each worker and its other shards."""
        self._log_message(ERROR, str(error))
        self._metrics.mark_stopped(self.shard)
        journal = JournalReader(cluster)
        end_offset = journal.get_end_offset(self.shard)
        while journal.get_end_offset(self.shard) == end_offset:
            self._check_stop(_REFRESH_SECONDS)

    def _check_stop(self, wait_seconds: float = 0) -> None:
        self._metrics.health.record_heartbeat()
        if self._stop_event.wait(wait_seconds):
            raise ShardStoppedError

    def _log_message(self, level: int, message: str, **fields: object) -> None:
        log.log(level, message, extra={"shard": self.shard, **fields})
