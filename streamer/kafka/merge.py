"""Merges partitions into one order: by time, then objects before examples, partition and offset.

Order within a partition is preserved, so a timestamp far in the future would block the records
behind it. Therefore `time_ms` is capped at the median timestamp of the next LOOKAHEAD records. That
leaves increasing timestamps unchanged, tolerates short runs of outliers in either direction, and
doesn't depend on how the records were fetched.
"""

import heapq
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from streamer.kafka.admin import TopicPartition
from streamer.kafka.records import Record

LOOKAHEAD = 16
MAX_STEP_BYTES = 16 * 2**20

_MAX_TIME_MS = 2**63
_get_timestamp = attrgetter("timestamp_ms")


@dataclass
class _Queue:
    partition: TopicPartition
    records: list[Record] = field(default_factory=list)
    size_bytes: int = 0


class PartitionMerger:
    """Buffers records until their order is certain. It does no I/O and reads no clock."""

    def __init__(self, partitions: Iterable[TopicPartition], objects_topic: str) -> None:
        ranked = sorted(partitions, key=lambda each: (each.topic != objects_topic, each.partition))
        self._ranked = [_Queue(partition) for partition in ranked]
        self._queues = {queue.partition: queue for queue in self._ranked}

    def add(self, partition: TopicPartition, records: list[Record]) -> None:
        queue = self._queues[partition]
        window = queue.records[-LOOKAHEAD:] + records
        queue.records += records
        queue.size_bytes += sum(map(_estimate_memory_bytes, records))
        times = list(map(_get_timestamp, window))
        if times != sorted(times):
            for index, record in enumerate(window[:-1]):
                following = sorted(times[index + 1 : index + 1 + LOOKAHEAD])
                record.time_ms = min(record.timestamp_ms, following[len(following) // 2])

    def get_next_offset(self, partition: TopicPartition) -> int | None:
        records = self._queues[partition].records
        return records[0].offset if records else None

    def is_empty(self) -> bool:
        return not any(queue.records for queue in self._ranked)

    def needs_records(self, partition: TopicPartition) -> bool:
        """Return whether the merge is blocked until `partition` has more records or finishes."""
        return len(self._queues[partition].records) <= LOOKAHEAD

    def get_full_partitions(self, size_bytes: int) -> list[TopicPartition]:
        return [
            queue.partition
            for queue in self._ranked
            if queue.size_bytes >= size_bytes and len(queue.records) > LOOKAHEAD
        ]

    def pop_records(
        self, finished: Container[TopicPartition], limit: int, now_ms: int = _MAX_TIME_MS
    ) -> list[Record]:
        """Remove and return the next records in order, then cap their `time_ms` at `now_ms`.

        Stop at `limit`, at MAX_STEP_BYTES, or where a partition that isn't `finished` could still
        deliver an earlier record.
        """
        reserves = [0 if queue.partition in finished else LOOKAHEAD for queue in self._ranked]
        stops = [len(queue.records) - reserves[rank] for rank, queue in enumerate(self._ranked)]
        if any(reserve and stop <= 0 for reserve, stop in zip(reserves, stops, strict=True)):
            return []
        heads = [
            (queue.records[0].time_ms, rank)
            for rank, queue in enumerate(self._ranked)
            if queue.records
        ]
        heapq.heapify(heads)
        counts = [0] * len(self._ranked)
        popped: list[Record] = []
        free_bytes = MAX_STEP_BYTES
        while heads and len(popped) < limit and free_bytes > 0:
            time_ms, rank = heads[0]
            queue, index = self._ranked[rank], counts[rank]
            record = queue.records[index]
            if not 0 <= time_ms <= now_ms:
                record.time_ms = min(max(time_ms, 0), now_ms)
            popped.append(record)
            size = _estimate_memory_bytes(record)
            free_bytes -= size
            queue.size_bytes -= size
            counts[rank] = index = index + 1
            if index < stops[rank]:
                heapq.heapreplace(heads, (queue.records[index].time_ms, rank))
            elif reserves[rank]:
                break
            else:
                heapq.heappop(heads)
        for queue, count in zip(self._ranked, counts, strict=True):
            del queue.records[:count]
        return popped


def _estimate_memory_bytes(record: Record) -> int:
    size = 256 + len(record.value or b"") + len(record.key or b"")
    for key, value in record.headers:
        size += 128 + len(key) + len(value or b"")
    return size
