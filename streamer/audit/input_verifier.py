"""Compares a shard's journaled events with the input records that Kafka still retains."""

from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter

from streamer.audit.findings import Difference, Findings, format_position
from streamer.audit.offset_range import is_compacted
from streamer.config.load import Config
from streamer.engine.events import (
    InputEvent,
    ObjectArrived,
    Position,
    RecordEvent,
    UnreadableArrived,
)
from streamer.formats.decode import RecordDecoder
from streamer.journal.partitions import to_offsets
from streamer.journal.reader import JournalEntry
from streamer.journal.schema import Progress, Step
from streamer.kafka.admin import ClusterAdmin, Offsets, TopicPartition, is_recreated
from streamer.kafka.errors import OffsetOutOfRangeError
from streamer.kafka.inputs import compute_decoding_hash, decode_record
from streamer.kafka.reader import BoundedReader
from streamer.kafka.records import Record


class _BufferedReader:
    """Reads several partitions, pausing those that have buffered records."""

    def __init__(self, admin: ClusterAdmin, starts: Offsets) -> None:
        self.log_starts = admin.get_start_offsets(starts)
        self.ends = admin.get_last_stable_offsets(starts)
        starts = {tp: max(start, self.log_starts[tp]) for tp, start in starts.items()}
        self._reader = BoundedReader(admin.settings, starts, self.ends)
        self._buffers: dict[TopicPartition, list[Record]] = {tp: [] for tp in starts}

    def close(self) -> None:
        self._reader.close()

    def read_until(self, partition: TopicPartition, end: int) -> list[Record]:
        buffer = self._buffers[partition]
        while self._reader.positions[partition] < min(end, self.ends[partition]):
            paused = [tp for tp, records in self._buffers.items() if records and tp != partition]
            for tp, records in self._reader.poll_range(paused).items():
                self._buffers[tp] += records
        count = bisect_left(buffer, end, key=attrgetter("offset"))
        records, buffer[:count] = buffer[:count], []
        return records


class InputVerifier:
    """`get_latest` returns the shard's latest progress. Only a recreated topic needs it."""

    def __init__(
        self,
        admin: ClusterAdmin,
        config: Config,
        get_latest: Callable[[], Progress],
        findings: Findings,
    ) -> None:
        self._admin, self._get_latest, self._findings = admin, get_latest, findings
        self._decoder, self._decoding_hash = RecordDecoder(config), compute_decoding_hash(config)
        # Semantics 1 took a key's text as it is.
        text_keys = config.input.model_copy(update={"key_format": "text"})
        self._text_key_decoder = RecordDecoder(config.model_copy(update={"input": text_keys}))
        self._has_json_values = config.input.decoder == "json"
        self._reader: _BufferedReader | None = None
        self._partitions: set[TopicPartition] = set()
        self._compacted_topics: set[str] = set()
        self._recreated_topics: set[str] = set()

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader, self._partitions = None, set()

    def verify_step(self, previous: Progress, entry: JournalEntry) -> None:
        step = entry.step
        ends = to_offsets(step.positions)
        if step.topic_ids or step.notes:  # Such a step reads nothing: it only sets positions.
            ends = {}
            self.close()
        events: dict[tuple[str, int], dict[int, RecordEvent]] = {}  # by partition, then offset
        for event in entry.events:
            if isinstance(event, InputEvent) and isinstance(source := event.source, Position):
                events.setdefault((source.topic, source.partition), {})[source.offset] = event
        for tp, end in ends.items():
            unmatched = events.pop(tp, {})
            for record in self._read_records(tp, end, previous, entry.progress):
                if (journaled := unmatched.pop(record.offset, None)) is not None:
                    self._verify_record(record, journaled, step)
                else:
                    source = Position(record.topic, record.partition, record.offset)
                    self._add_difference(step, source, "was read, but isn't in the journal")
            for offset, event in unmatched.items():
                if self._is_retained(tp, offset):
                    self._add_difference(step, event.source, "is in the journal, but not its topic")
                else:
                    self._findings.unavailable_counts["inputs"] += 1
        for unread in events.values():
            for event in unread.values():
                self._add_difference(step, event.source, "is in a step that didn't read it")

    def _read_records(
        self, tp: TopicPartition, end: int, previous: Progress, current: Progress
    ) -> list[Record]:
        while True:
            if tp not in self._partitions:
                self._open_reader(previous, current)
            if not self._reader or tp not in self._reader.ends:
                return []
            try:
                return self._reader.read_until(tp, end)
            except OffsetOutOfRangeError:  # Retention deleted records during the audit.
                self.close()

    def _open_reader(self, previous: Progress, current: Progress) -> None:
        self.close()
        admin, starts, topic_ids = self._admin, to_offsets(previous.positions), current.topic_ids
        self._partitions = set(to_offsets(current.positions))
        topics = admin.describe_topics(topic_ids)
        self._recreated_topics = {
            name for name in topics if is_recreated(topic_ids[name], topics[name].id)
        }
        for name in self._recreated_topics:
            # The service later accepted the new topic, whose offsets refer to other records.
            if self._get_latest().topic_ids[name] != topic_ids[name]:
                del topics[name]
        self._compacted_topics = {name for name in topics if is_compacted(admin, name)}
        existing = {tp for topic in topics.values() for tp in topic.get_partitions()}
        if readable := self._partitions & existing:
            self._reader = _BufferedReader(admin, {tp: starts.get(tp, 0) for tp in readable})

    def _is_retained(self, tp: TopicPartition, offset: int) -> bool:
        if not self._reader or tp not in self._reader.ends or tp.topic in self._compacted_topics:
            return False
        return self._reader.log_starts[tp] <= offset < self._reader.ends[tp]

    def _verify_record(self, record: Record, journaled: RecordEvent, step: Step) -> None:
        decoded = self._decode_like(self._decoder, record, journaled, step)
        if decoded == journaled or (
            step.semantics < 2
            and (
                _was_unsupported(record, decoded, journaled, self._has_json_values)
                or self._decode_like(self._text_key_decoder, record, journaled, step) == journaled
            )
        ):
            self._findings.checked_counts["inputs"] += 1
        elif step.decoding != self._decoding_hash:
            self._findings.inconclusive_reasons["decoding"] = (
                "some steps were served under another [fields], [input] or input topic, so "
                "their inputs can't be compared: use the settings of that time, or --skip-inputs"
            )
            self._findings.mark_uncheckable_until(step.written_ms)
        else:
            field = _find_changed_field(decoded, journaled)
            detail = f"differs from the journal in its {field}"
            self._add_difference(step, journaled.source, detail, field)

    def _decode_like(
        self, decoder: RecordDecoder, record: Record, journaled: RecordEvent, step: Step
    ) -> RecordEvent:
        decoded = decode_record(decoder, record, self._admin.settings.objects_topic)
        # The service sets `time_ms` and `learn_only`, and `message` varies between releases.
        decoded.time_ms = journaled.time_ms
        if type(decoded) is ObjectArrived and type(journaled) is ObjectArrived:
            decoded.learn_only = journaled.learn_only
            if step.semantics < 2:  # It passed no trace headers on.
                decoded.envelope = None
        elif type(decoded) is UnreadableArrived and type(journaled) is UnreadableArrived:
            decoded.message = journaled.message
        return decoded

    def _add_difference(
        self, step: Step, source: Position | str, detail: str, field: str | None = None
    ) -> None:
        assert isinstance(source, Position)
        message = f"the input at {format_position(source)} {detail}"
        if source.topic in self._recreated_topics:
            message += f" ({source.topic} was deleted and created again)"
        self._findings.add_difference(Difference("input", message, step.written_ms, source, field))


def _was_unsupported(
    record: Record, decoded: RecordEvent, journaled: RecordEvent, has_json_values: bool
) -> bool:
    """Whether semantics 1 rejected the record for a form that is now read."""
    if type(journaled) is not UnreadableArrived:
        return False
    value = record.value or b""
    if journaled.reason == "bad_features":  # NaN anywhere, or named features that aren't numbers
        has_constant = b"NaN" in value or b"Infinity" in value
        return has_constant or getattr(decoded, "names", None) is not None
    if has_json_values:  # `retract` as text
        has_text_flag = b'"true"' in value.lower() or b'"false"' in value.lower()
        return journaled.reason == "bad_field" and has_text_flag
    return journaled.reason in ("malformed", "bad_field")  # other schemas, decimals, record keys


def _find_changed_field(left: RecordEvent, right: RecordEvent) -> str:
    if type(left) is not type(right):
        return "kind"
    name = next(n for n in left.__struct_fields__ if getattr(left, n) != getattr(right, n))
    return {"names": "features", "categories": "features", "raw_record": "bytes"}.get(name, name)
