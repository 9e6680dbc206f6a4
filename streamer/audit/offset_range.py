"""The offsets of an output topic that belong to an audit's window."""

import time
from collections.abc import Generator, Iterable

from streamer.audit.window import MARGIN_MS
from streamer.kafka.admin import ClusterAdmin, Offsets, TopicPartition
from streamer.kafka.inputs import get_current_time_ms, read_merged_range
from streamer.kafka.reader import read_partition
from streamer.kafka.records import Record

RecordBatches = Generator[list[Record], None, None]

_TRANSACTION_WAIT_SECONDS = 5.0


def wait_for_stable_offsets(
    admin: ClusterAdmin, partitions: Iterable[TopicPartition]
) -> tuple[Offsets, bool]:
    """Wait for open transactions. Return the stable end offsets, and whether the wait timed out.

    Commit markers reach partitions one at a time, so one partition can be ahead of another.
    """
    ends, deadline = admin.get_end_offsets(partitions), time.monotonic() + _TRANSACTION_WAIT_SECONDS
    while True:
        stable = admin.get_last_stable_offsets(ends)
        reached = {tp: min(end, stable[tp]) for tp, end in ends.items()}
        if reached == ends or time.monotonic() > deadline:
            return reached, reached != ends
        time.sleep(0.02)


def is_compacted(admin: ClusterAdmin, topic: str) -> bool:
    return "compact" in admin.get_topic_config(topic).get("cleanup.policy", "")


class AuditedOffsetRange:
    """Every record from `start_offsets` to `end_offsets` must have been published by a step.

    Adjacent windows have adjacent ranges, so no timestamp can exclude a record from both audits.
    """

    def __init__(self, admin: ClusterAdmin, topic: str, to_ms: int | None) -> None:
        self.topic, self._admin, self._from_ms = topic, admin, 0
        description = admin.describe_topics([topic]).get(topic)
        self._exists = description is not None
        partitions = description.get_partitions() if description else []
        self.log_start_offsets = self.start_offsets = admin.get_start_offsets(partitions)
        if to_ms is None:
            self.end_offsets = admin.get_last_stable_offsets(partitions)
        else:
            self.end_offsets = admin.get_offsets_for_time(partitions, to_ms)
        self.compacted = self._exists and is_compacted(admin, topic)
        self.has_open_transaction = False

    def set_start_time(self, from_ms: int) -> None:
        self._from_ms = from_ms
        self.start_offsets = self._admin.get_offsets_for_time(self.log_start_offsets, from_ms)

    def read_inside(self) -> RecordBatches:
        return self._read(self.start_offsets, self.end_offsets)

    def read_after(self) -> RecordBatches:
        ends, self.has_open_transaction = wait_for_stable_offsets(self._admin, self.end_offsets)
        yield from self._read(self.end_offsets, ends)

    def read_margin_before(self) -> RecordBatches:
        return self.read_before(self._from_ms - MARGIN_MS)

    def read_before(self, since_ms: int) -> RecordBatches:
        starts = self._admin.get_offsets_for_time(self.start_offsets, since_ms)
        return self._read(starts, self.start_offsets)

    def contains_record(self, record: Record) -> bool:
        tp = TopicPartition(record.topic, record.partition)
        return self.start_offsets[tp] <= record.offset < self.end_offsets[tp]

    def get_retained_since_ms(self) -> int:
        """Return the timestamp up to which retention may have deleted records."""
        if not self._exists:
            return get_current_time_ms()
        times_ms = [0]
        for tp, end in self._admin.get_last_stable_offsets(self.log_start_offsets).items():
            if 0 < (start := self.log_start_offsets[tp]) == self.start_offsets[tp]:
                records = read_partition(self._admin.settings, tp, start, end)
                times_ms.append(next((r.timestamp_ms for r in records), get_current_time_ms()))
        return max(times_ms)

    def _read(self, starts: Offsets, ends: Offsets) -> RecordBatches:
        if unread := {tp: start for tp, start in starts.items() if start < ends[tp]}:
            yield from read_merged_range(self._admin.settings, unread, ends)
