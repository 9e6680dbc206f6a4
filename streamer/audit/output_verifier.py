"""Compares an output topic's actual records with those expected from the recomputed steps.

Both sequences have about the same order, so matches are found early and few records are buffered.
A record that is unmatched at the end is a difference.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Generic, TypeVar

from msgspec import Struct

from streamer.audit.findings import Difference, DifferenceKind, Findings, format_position
from streamer.audit.offset_range import AuditedOffsetRange, RecordBatches
from streamer.audit.output_kinds import OutputKind, is_foreign
from streamer.audit.record_diff import Content, find_first_change
from streamer.audit.window import MARGIN_MS
from streamer.config.kafka import KafkaSettings
from streamer.engine.events import Position
from streamer.engine.outputs import StepResult
from streamer.formats.values import quote_name
from streamer.journal.reader import format_timestamp
from streamer.journal.schema import Step
from streamer.kafka.errors import OffsetOutOfRangeError
from streamer.kafka.records import Record

T = TypeVar("T")


class _Expected(Struct, gc=False):
    time_ms: int  # of its step
    position: Position | None  # journaled for predictions only


class _UnmatchedBuffer(Generic[T]):
    def __init__(self) -> None:
        self.size_bytes = 0
        self._by_content: dict[Content, list[T]] = {}

    def add(self, content: Content, item: T) -> None:
        self._by_content.setdefault(content, []).append(item)
        self.size_bytes += _estimate_bytes(content)

    def pop(self, content: Content) -> T | None:
        if (items := self._by_content.get(content)) is None:
            return None
        if len(items) == 1:
            del self._by_content[content]
        self.size_bytes -= _estimate_bytes(content)
        return items.pop(0)

    def pop_all(self) -> list[tuple[Content, T]]:
        by_content, self._by_content, self.size_bytes = self._by_content, {}, 0
        return [(content, item) for content, items in by_content.items() for item in items]


class OutputVerifier:
    def __init__(
        self,
        kind: OutputKind,
        offset_range: AuditedOffsetRange,
        settings: KafkaSettings,
        input_topics: set[str],
        findings: Findings,
        max_bytes: int,  # for each of the two buffers
    ) -> None:
        self.offset_range, self._topic = offset_range, offset_range.topic
        self._settings = settings
        self._kind, self._input_topics, self._findings = kind, input_topics, findings
        self._expected: _UnmatchedBuffer[_Expected] = _UnmatchedBuffer()
        self._actual: _UnmatchedBuffer[Record] = _UnmatchedBuffer()
        self._ignored_hashes: set[int] = set()
        self._retained_since_ms = 0 if kind.required else offset_range.get_retained_since_ms()
        self._inside, self._after = offset_range.read_inside(), offset_range.read_after()
        self._unverified_interval_count = self._moved_count = 0
        self._max_bytes, self._aborted = max_bytes, False

    def close(self) -> None:
        self._inside.close()
        self._after.close()

    def verify_step(self, step: Step, result: StepResult) -> None:
        if self._aborted:
            return
        time_ms, starts = step.written_ms, self.offset_range.log_start_offsets
        outputs = self._get_outputs(step, result)
        if time_ms <= self._retained_since_ms:
            self._findings.unavailable_counts[self._kind.name] += sum(1 for _ in outputs)
            if time_ms >= self._retained_since_ms - MARGIN_MS:
                self.ignore_step(step, result)
            return
        for content, position in outputs:
            if (record := self._actual.pop(content)) is not None:
                self._count_match(position, record)
            elif position and position.offset < starts.get((self._topic, position.partition), 0):
                self._count_unavailable(time_ms, "retention has removed")
            else:
                self._expected.add(content, _Expected(time_ms, position))
        self._match_expected()

    def ignore_step(self, step: Step, result: StepResult) -> None:
        """Exclude the records of a step just outside the window from the comparison."""
        self._ignored_hashes.update(map(hash, self._get_outputs(step, result)))

    def verify_remaining_records(self) -> None:
        while not self._aborted and self._read_batch(self._inside):
            if self._actual.size_bytes > self._max_bytes:
                self._report_unmatched(final=False)
        if not self._aborted:
            for batches in (self._after, self.offset_range.read_margin_before()):
                while self._should_read() and self._read_batch(batches):
                    pass
                batches.close()
            self._report_unmatched(final=True)
        if self._moved_count:
            self._findings.notes[self._topic] = (
                f"{self._moved_count:,} records of {self._topic} aren't at their journaled "
                "offsets, as happens when a topic is copied"
            )

    def _get_outputs(
        self, step: Step, result: StepResult
    ) -> Iterator[tuple[Content, Position | None]]:
        positions = step.iter_prediction_positions() if self._kind.required else ()
        expected = self._kind.get_expected(result, self._settings.application)
        return zip(expected, chain(positions, repeat(None)), strict=False)

    def _match_expected(self) -> None:
        if self._unverified_interval_count != len(self._findings.unverified_intervals):
            self._rematch_actual()
        while self._should_read() and any(map(self._read_batch, (self._inside, self._after))):
            pass
        if self._expected.size_bytes > self._max_bytes:
            for content, expected in self._expected.pop_all():
                if not self._check_unavailable(expected):
                    self._expected.add(content, expected)
        if self._expected.size_bytes > self._max_bytes:
            self._abort_comparison(f"over {self._max_bytes:,} bytes of it differ")
            self._report_unmatched(final=True, include_unexpected=False)

    def _should_read(self) -> bool:
        return self._expected.size_bytes > 0 and self._actual.size_bytes <= self._max_bytes

    def _read_batch(self, batches: RecordBatches) -> bool:
        try:
            records = next(batches, None)
        except OffsetOutOfRangeError as error:
            self._abort_comparison(f"records were deleted during the audit ({error})")
            self._expected.pop_all()
            return False
        self._match_records(records or ())
        return records is not None

    def _rematch_actual(self) -> None:
        self._unverified_interval_count = len(self._findings.unverified_intervals)
        self._match_records(record for _, record in self._actual.pop_all())

    def _match_records(self, records: Iterable[Record]) -> None:
        for record in records:
            content = self._kind.get_actual(record, self._input_topics)
            if content is None or is_foreign(record, self._settings):
                continue
            if (expected := self._expected.pop(content)) is not None:
                self._count_match(expected.position, record)
            elif not self._check_ignored(content, record):
                self._actual.add(content, record)

    def _count_match(self, position: Position | None, record: Record) -> None:
        self._findings.checked_counts[self._kind.name] += 1
        if position and (position.offset, position.partition) != (record.offset, record.partition):
            self._moved_count += 1

    def _check_ignored(self, content: Content, record: Record) -> bool:
        if self._ignored_hashes:
            record_hash = hash((content, _get_position(record) if self._kind.required else None))
            if record_hash in self._ignored_hashes:
                self._ignored_hashes.remove(record_hash)
                return True
        time_ms = record.timestamp_ms
        if self._retained_since_ms and time_ms < self._retained_since_ms:
            return True
        return self._unverified_interval_count > 0 and self._findings.is_unverified(time_ms)

    def _check_unavailable(self, expected: _Expected) -> bool:
        """Return whether a cause other than tampering explains the record's absence."""
        if self.offset_range.compacted:
            self._count_unavailable(expected.time_ms, "compaction has removed")
        elif self.offset_range.has_open_transaction:
            self._count_unavailable(None, "an open transaction hides")
        else:
            return self._findings.is_unverified(expected.time_ms, MARGIN_MS)
        return True

    def _count_unavailable(self, time_ms: int | None, cause: str) -> None:
        self._findings.unavailable_counts[self._kind.name] += 1
        if self._kind.required:
            reason = f"{cause} records of {self._topic}"
            self._findings.inconclusive_reasons[reason] = reason
            if time_ms is not None:
                self._findings.mark_uncheckable_until(time_ms)

    def _abort_comparison(self, cause: str) -> None:
        self._aborted = True
        reason = f"{self._topic} wasn't compared to the end: {cause}"
        self._findings.inconclusive_reasons[self._topic] = reason

    def _report_unmatched(self, final: bool, include_unexpected: bool = True) -> None:
        """Unless `final`, an expected record may still be read, so it isn't reported missing."""
        self._rematch_actual()
        actual = {_get_position(r): (content, r) for content, r in self._actual.pop_all()}
        by_key: dict[bytes | None, list[Position]] = {}
        for position, (content, _) in actual.items():
            by_key.setdefault(content[0], []).append(position)
        for content, expected in self._expected.pop_all():
            candidates = [p for p in by_key.get(content[0], ()) if p in actual]
            if self.offset_range.compacted and expected.position:
                candidates = []  # A later record with this key caused its removal.
            if expected.position in actual and (not candidates or expected.position in candidates):
                candidates = [expected.position]
            if candidates:
                self._report_change(content, expected, *actual.pop(candidates[0]))
            elif not final:
                self._expected.add(content, expected)
            elif not self._check_unavailable(expected):
                self._report_missing(content, expected.time_ms, expected.position)
        inside = [item for item in actual.values() if self.offset_range.contains_record(item[1])]
        if inside and include_unexpected:
            self._report_unexpected(inside)

    def _report_change(
        self, content: Content, expected: _Expected, actual: Content, record: Record
    ) -> None:
        if (change := find_first_change(actual, content)) is None:
            return self._count_match(expected.position, record)
        name, position = self._describe_record(content), _get_position(record)
        message = f"{name} at {format_position(position)} was changed: {change}"
        difference = Difference("changed", message, expected.time_ms, position, change.field)
        self._findings.add_difference(difference)

    def _report_missing(self, content: Content, time_ms: int, position: Position | None) -> None:
        name = f"{self._describe_record(content)} of {format_timestamp(time_ms)}"
        message = f"{name} is missing from {format_position(position) if position else self._topic}"
        self._findings.add_difference(Difference("missing", message, time_ms, position))

    def _report_unexpected(self, unexpected: list[tuple[Content, Record]]) -> None:
        """Read the range again, to distinguish repeated records from forged ones."""
        contents = {content for content, _ in unexpected}
        positions = {_get_position(record) for _, record in unexpected}
        originals: dict[Content | None, Position] = {}
        batches = chain(self.offset_range.read_margin_before(), self.offset_range.read_inside())
        for record in chain.from_iterable(batches):
            content = self._kind.get_actual(record, self._input_topics)
            if content in contents and _get_position(record) not in positions:
                originals.setdefault(content, _get_position(record))
        for content, record in unexpected:
            position = _get_position(record)
            kind: DifferenceKind = "forged"
            detail = "is forged: no step published it"
            if original := originals.get(content):
                kind, detail = "repeated", f"repeats {format_position(original)}"
            message = f"{self._describe_record(content)} at {format_position(position)} {detail}"
            self._findings.add_difference(Difference(kind, message, record.timestamp_ms, position))

    def _describe_record(self, content: Content) -> str:
        key = (content[0] or b"").decode(errors="replace")
        return f"the {self._kind.noun} {quote_name(key)}" if key.strip("-") else "the record"


def _get_position(record: Record) -> Position:
    return Position(record.topic, record.partition, record.offset)


def _estimate_bytes(content: Content) -> int:
    return 500 + len(content[0] or b"") + len(content[1] or b"")
