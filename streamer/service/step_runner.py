"""Runs a shard's steps. Numbered comments match "The commit" in docs/guarantees.md."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from streamer import __version__, failpoints
from streamer.backoff import ExponentialBackoff
from streamer.config.load import Config
from streamer.engine import SEMANTICS
from streamer.engine.engine import Engine
from streamer.engine.events import (
    LabelArrived,
    ObjectArrived,
    Position,
    RawRecord,
    Reconfigured,
    RecordEvent,
    Tick,
)
from streamer.engine.outputs import Rejection
from streamer.formats.decode import DecoderUnavailable, RecordDecoder
from streamer.journal.input_plan import InputPlan
from streamer.journal.partitions import to_offsets
from streamer.journal.writer import JournalWriter, PendingCommit
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.dead_letters import DeadLetter, build_dead_letter
from streamer.kafka.inputs import LiveInputReader, compute_decoding_hash, decode_record
from streamer.kafka.records import Record
from streamer.monitoring.metrics import Metrics
from streamer.monitoring.rejection_log import RejectionLog
from streamer.service.recovery import resolve_start_position
from streamer.service.selection_log import SelectionLog
from streamer.service.trainer import Trainer, build_service_settings

log = logging.getLogger(__name__)

POLL_TIMEOUT_SECONDS = 0.1
TARGET_STEP_SECONDS = 1.0  # bounds the work that a stop or a failure discards

_MIN_STEP_RECORDS = 32


class StepSizeController:
    """Adapts `record_limit` so that a step takes at most TARGET_STEP_SECONDS."""

    def __init__(self, max_records: int) -> None:
        self._max_records = max_records
        self.record_limit = min(max_records, 1_000)

    def update(self, record_count: int, seconds: float) -> None:
        if seconds > TARGET_STEP_SECONDS and 2 * record_count >= self.record_limit:
            self.halve_limit()
        elif seconds < TARGET_STEP_SECONDS / 2 and record_count == self.record_limit:
            self.record_limit = min(2 * self.record_limit, self._max_records)

    def halve_limit(self) -> None:
        self.record_limit = max(self.record_limit // 2, min(_MIN_STEP_RECORDS, self._max_records))


class StepRunner:
    def __init__(
        self,
        config: Config,
        metrics: Metrics,
        engine: Engine,
        writer: JournalWriter,
        step_size: StepSizeController,
        check_stop: Callable[[float], None],
    ) -> None:
        self.engine = engine
        self.writer = writer
        self._config = config
        self._decoder = RecordDecoder(config)
        self._decoding_hash = compute_decoding_hash(config)
        self._metrics = metrics
        self._step_size = step_size
        self._check_stop = check_stop
        self._committed_at = 0.0
        self.trainer = Trainer(engine)
        self._selection_log = SelectionLog()
        self._rejection_log = RejectionLog(engine.shard)

    def commit_metadata(self, cluster: ClusterAdmin, plan: InputPlan) -> None:
        """Journal changed settings, input topics or release before any record is processed."""
        progress, settings = self.writer.progress, build_service_settings(self._config)
        origin = None if progress.origin else resolve_start_position(cluster, plan)
        events = [Reconfigured(settings)] if origin or self.engine.settings != settings else []
        new_topics = plan.topic_ids.keys() - progress.topic_ids.keys()
        is_new_release = (progress.release, progress.semantics) != (__version__, SEMANTICS)
        if events or new_topics or is_new_release:
            changes = settings.describe_changes(self.engine.settings)
            result = failpoints.transform("computed", self.engine.step(events))
            self._commit_step(
                PendingCommit(events, result, plan.start_offsets, (), plan.topic_ids, origin)
            )
            fields = {"shard": progress.shard, "config": settings.compute_config_hash()}
            log.info("journaled the settings", extra=fields | {"changed": changes})

    def run_step(self, inputs: LiveInputReader) -> float:
        """Process the available records, if any. Return the seconds spent in the Engine."""
        events = self.trainer.poll_events()
        records = inputs.poll(self._step_size.record_limit, 0 if events else POLL_TIMEOUT_SECONDS)
        drained_at_ms = inputs.get_drained_time_ms()
        events += self._decode_records(records)
        if drained_at_ms is not None and self.engine.needs_tick(drained_at_ms):
            events.append(Tick(drained_at_ms))
        if not events and not self._has_skipped_markers(inputs):
            return 0.0
        with self._metrics.health.extend_timeout():
            # 1. Compute with no transaction open, so that a slow step can't exceed its timeout.
            started_at = time.monotonic()
            result = failpoints.transform("computed", self.engine.step(events))
            engine_seconds = time.monotonic() - started_at
            letters = _build_dead_letters(result.rejections, records)
            positions = inputs.get_positions()
            self._commit_step(
                PendingCommit(events, result, positions, letters, decoding=self._decoding_hash)
            )
        commit_seconds = self._committed_at - started_at - engine_seconds
        times_ms = [record.time_ms for record in records]
        self._metrics.record_commit(self.engine.shard, times_ms, engine_seconds, commit_seconds)
        self._step_size.update(len(records), engine_seconds + commit_seconds)
        return engine_seconds

    def report_lag(self, inputs: LiveInputReader) -> None:
        lag_by_topic = Counter[str]()
        for partition, lag in inputs.get_lag().items():
            lag_by_topic[partition.topic] += lag
        self._metrics.record_lag(self.engine.shard, lag_by_topic)

    def _commit_step(self, pending: PendingCommit) -> None:
        self.writer.commit(pending)
        self._committed_at = time.monotonic()
        failpoints.trigger("committed")
        # 8. Only now update the metrics: an aborted step is recomputed.
        self._metrics.record_step(pending.result)
        self._selection_log.record_snapshot(pending.result.snapshot)
        self.trainer.log_outcomes(pending.result.fit_outcomes)
        self._rejection_log.record_rejections(pending.result.rejections, self._committed_at)

    def _has_skipped_markers(self, inputs: LiveInputReader) -> bool:
        """Until committed, skipped transaction markers show as lag, and their expiry as a loss."""
        if time.monotonic() - self._committed_at < 1:
            return False
        committed = to_offsets(self.writer.progress.positions)
        return not inputs.get_positions().items() <= committed.items()

    def _decode_records(self, records: list[Record]) -> list[RecordEvent]:
        events: list[RecordEvent] = []
        objects_topic, backoff = self._config.kafka.objects_topic, ExponentialBackoff(0.25, 10)
        while len(events) < len(records):
            try:
                failpoints.trigger("decoding")
                for record in records[len(events) :]:
                    events.append(decode_record(self._decoder, record, objects_topic))
            except DecoderUnavailable as error:
                fields = {"shard": self.engine.shard, "cause": str(error)}
                log.warning("waiting for the decoder", extra=fields)
                self._metrics.record_failure("decoder")
                self._check_stop(backoff.get_next_delay())
        self._mark_learn_only(records, events)
        return events

    def _mark_learn_only(self, records: list[Record], events: list[RecordEvent]) -> None:
        origin = self.writer.progress.origin
        assert origin is not None
        start_offsets, start_ms = to_offsets(origin.learn_only_before), origin.learn_only_before_ms
        if start_offsets or start_ms:
            for record, event in zip(records, events, strict=True):
                if type(event) is ObjectArrived:
                    start_offset = start_offsets.get((record.topic, record.partition), 0)
                    event.learn_only = record.offset < start_offset or record.time_ms < start_ms


def _build_dead_letters(rejections: Sequence[Rejection], records: list[Record]) -> list[DeadLetter]:
    if not rejections:
        return []
    by_source: dict[Position | str, Record] = {
        Position(record.topic, record.partition, record.offset): record for record in records
    }

    def get_raw_record(event: RecordEvent) -> RawRecord:
        if record := by_source.get(event.source):
            return RawRecord(record.key, record.value, record.headers)
        # Only labels are rejected in a later step. A whole example's label has no raw record.
        assert isinstance(event, LabelArrived)
        label = {"id": event.id, "label": event.label}
        return event.raw_record or RawRecord(None, msgspec.json.encode(label), [])

    return [build_dead_letter(each, get_raw_record(each.event)) for each in rejections]
