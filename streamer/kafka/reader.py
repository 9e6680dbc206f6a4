"""Reads committed records from given offsets. It joins no group and writes nothing."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Self

from kafka import errors

from streamer.config.kafka import KafkaSettings
from streamer.kafka.admin import Offsets, TopicPartition
from streamer.kafka.clients import create_consumer
from streamer.kafka.compat.consumer import FailedChecksumOffsets, RecordConsumer, StableOffset
from streamer.kafka.errors import (
    KafkaRefusedError,
    KafkaUnavailableError,
    OffsetOutOfRangeError,
    translate_error,
)
from streamer.kafka.records import Record

MAX_PARTITION_BYTES = 4 * 2**20

_BUFFER_BYTES = 64 * 2**20  # per fetch, divided among the partitions
_MAX_POLL_FAILURES = 5  # consecutive, each with a new consumer

FetchedRecords = dict[TopicPartition, list[Record]]


class PartitionReader:
    """`positions` holds each partition's next offset, past markers and aborted records too."""

    _backoff_ms = 20

    def __init__(
        self,
        settings: KafkaSettings,
        starts: Offsets,
        on_failure: Callable[[], None] = lambda: None,
        max_bytes: int = MAX_PARTITION_BYTES,
    ) -> None:
        self.positions = dict(starts)
        self.partition_buffer_bytes = min(max(_BUFFER_BYTES // len(starts), 2**18), max_bytes)
        self._on_failure = on_failure
        self._failure_count = 0
        self._settings = settings
        self._failed_offsets: FailedChecksumOffsets = set()
        self._open_consumer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1_000)

    def get_last_stable_offset(self, partition: TopicPartition) -> StableOffset | None:
        """Return it as of the partition's last fetch, or None before the first."""
        return self._consumer.stable_offsets.get(partition)

    def poll(
        self, timeout_seconds: float, paused: Collection[TopicPartition] = ()
    ) -> FetchedRecords:
        """An empty result doesn't mean the end: compare `positions` with an end offset."""
        if paused or self._paused:
            self._consumer.resume(*self._paused.difference(paused))
            self._consumer.pause(*paused)
            self._paused: set[TopicPartition] = set(paused)
        try:
            fetched: FetchedRecords = self._consumer.poll(timeout_seconds * 1000)
        except (errors.OffsetOutOfRangeError, errors.LogTruncationError) as error:
            topic, index = next(iter(getattr(error, "divergent_offsets", None) or error.args[0]))
            offset = self.positions[TopicPartition(topic, index)]
            raise OffsetOutOfRangeError(f"{topic}-{index} doesn't hold offset {offset}") from None
        except errors.KafkaError as error:
            self._replace_consumer(error)
            return {}
        for partition, previous in self.positions.items():
            if (position := self._consumer.get_fetch_position(partition)) != previous:
                self.positions[partition], self._failure_count = position, 0
        return fetched

    def _open_consumer(self) -> None:
        self._paused = set()
        self._consumer: RecordConsumer = create_consumer(
            self._settings,
            partial(RecordConsumer, self._failed_offsets),
            max_poll_records=sys.maxsize,
            max_partition_fetch_bytes=self.partition_buffer_bytes,
            fetch_max_bytes=32 * 2**20,
            fetch_max_wait_ms=50,
            retry_backoff_ms=self._backoff_ms,
        )
        self._consumer.assign(list(self.positions))
        for partition, offset in self.positions.items():
            self._consumer.seek(partition, offset)

    def _replace_consumer(self, cause: errors.KafkaError) -> None:
        """After a poll raises, the consumer's next poll may never return."""
        self._on_failure()
        self._failure_count += 1
        topics = sorted({topic for topic, _ in self.positions})
        error = translate_error(cause, f"read {', '.join(topics)}")
        if isinstance(error, KafkaRefusedError) or self._failure_count > _MAX_POLL_FAILURES:
            raise error from None
        self.close()
        self._open_consumer()


class BoundedReader(PartitionReader):
    """Reads up to the offsets `ends`, and raises KafkaUnavailableError if it stalls."""

    _backoff_ms = 2  # The stall timeout bounds the retries in an outage.

    def __init__(
        self,
        settings: KafkaSettings,
        starts: Offsets,
        ends: Offsets,
        max_bytes: int = MAX_PARTITION_BYTES,
    ) -> None:
        super().__init__(settings, starts, max_bytes=max_bytes)
        self._ends = ends
        self._stall_timeout_seconds = 3 * settings.connect_timeout_seconds
        self._stalled_seconds = 0.0

    def get_finished_partitions(self) -> set[TopicPartition]:
        return {each for each, offset in self.positions.items() if offset >= self._ends[each]}

    def poll_range(self, paused: Collection[TopicPartition] = ()) -> FetchedRecords:
        before, started = dict(self.positions), time.monotonic()
        inactive = {*paused, *self.get_finished_partitions()}
        fetched = self.poll(0.02, inactive)  # A poll that finds only markers runs to its timeout.
        elapsed = min(time.monotonic() - started, 1)  # Longer means that the process was suspended.
        self._stalled_seconds = self._stalled_seconds + elapsed if self.positions == before else 0
        if self._stalled_seconds > self._stall_timeout_seconds:
            topic, index = stalled = min(self.positions.keys() - inactive)
            raise KafkaUnavailableError(
                f"reading {topic}-{index} has stalled at offset {self.positions[stalled]} of "
                f"{self._ends[stalled]}: its broker is down, or a transaction is still open"
            )
        return {
            partition: [record for record in records if record.offset < end]
            for partition, records in fetched.items()
            for end in [self._ends[partition]]
        }


def read_partition(
    settings: KafkaSettings, partition: TopicPartition, start: int, end: int
) -> Iterator[Record]:
    """Yield the committed records with `start` <= offset < `end`, in order."""
    if start < end:
        with BoundedReader(settings, {partition: start}, {partition: end}) as reader:
            while not reader.get_finished_partitions():
                yield from reader.poll_range().get(partition, ())
