"""Reads the objects and examples topics as one stream: a fixed range, or live."""

import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Self

import msgspec

from streamer.config.kafka import KafkaSettings
from streamer.config.load import Config
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import Position, RecordEvent
from streamer.formats.decode import RecordDecoder, build_unreadable_event
from streamer.kafka.admin import Offsets, TopicPartition
from streamer.kafka.merge import PartitionMerger
from streamer.kafka.reader import MAX_PARTITION_BYTES, BoundedReader, PartitionReader
from streamer.kafka.records import Record

# How long the merge waits for a partition that lags but returns nothing, as without a leader.
MERGE_TIMEOUT_SECONDS = 10.0

# A new producer can take a second to find its second topic. A model with no labels errs on every
# object, so a burst of objects waits for the first example.
FIRST_EXAMPLE_TIMEOUT_SECONDS = 2.0
MAX_OBJECTS_BEFORE_FIRST_EXAMPLE = 20

_STABLE_OFFSET_TTL_SECONDS = 2.0
_FILL_TIMEOUT_SECONDS = 0.1  # for filling a step while there is lag
_SHORT_POLL_SECONDS = 0.01


def get_current_time_ms() -> int:
    return time.time_ns() // 1_000_000


def compute_decoding_hash(config: Config) -> str:
    """Hash the settings that determine how a record is decoded."""
    fields = config.fields.model_dump(exclude_defaults=True)
    settings: list[object] = [fields, config.input.decoder, config.kafka.input_topics]
    if (output := config.output).headers or output.passthrough or output.key == "input":
        settings.append([output.headers, output.passthrough, output.key])
    if config.input.key_format != "auto" or config.input.change_format:
        settings.append([config.input.key_format, config.input.change_format])
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:8]


def decode_record(decoder: RecordDecoder, record: Record, objects_topic: str) -> RecordEvent:
    """Raises only DecoderUnavailable."""
    source = Position(record.topic, record.partition, record.offset)
    if record.batch_error:
        error = RecordRejectedError("malformed", record.batch_error)
        return build_unreadable_event(error, source, record.time_ms)
    decode = decoder.decode_object if record.topic == objects_topic else decoder.decode_example
    return decode(record.key, record.value, record.headers, source, record.time_ms)


def read_merged_range(
    settings: KafkaSettings, starts: Offsets, ends: Offsets, max_bytes: int = MAX_PARTITION_BYTES
) -> Iterator[list[Record]]:
    """Yield the range in steps. The records' order and `time_ms` depend on the range alone."""
    merger = PartitionMerger(starts, settings.objects_topic)
    with BoundedReader(settings, starts, ends, max_bytes) as reader:
        while True:
            finished = reader.get_finished_partitions()
            if step := merger.pop_records(finished, settings.step_records):
                yield step
            elif len(finished) == len(starts):
                return
            else:
                paused = merger.get_full_partitions(reader.partition_buffer_bytes)
                for partition, records in reader.poll_range(paused).items():
                    merger.add(partition, records)


class LiveInputReader:
    """A step is every record available, so it grows with the backlog."""

    def __init__(
        self,
        settings: KafkaSettings,
        starts: Offsets,
        on_failure: Callable[[], None] = lambda: None,  # called for each retried poll
        merge_timeout_seconds: float = MERGE_TIMEOUT_SECONDS,
    ) -> None:
        self._reader = PartitionReader(settings, starts, on_failure)
        self._merger = PartitionMerger(starts, settings.objects_topic)
        self._merge_timeout_seconds = merge_timeout_seconds
        self._waited_seconds = dict.fromkeys(starts, 0.0)
        self._returned_records = False
        self._examples_topic = settings.examples_topic
        self._early_object_count: int | None = None  # fetched before the first example

    def expect_first_example(self, timeout_seconds: float = FIRST_EXAMPLE_TIMEOUT_SECONDS) -> None:
        self._early_object_count, self._example_timeout_seconds = 0, timeout_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def poll(self, limit: int, idle_seconds: float) -> list[Record]:
        """Return up to `limit` records in order. If there are none, wait up to `idle_seconds`."""
        started = time.monotonic()
        self._fetch_records(idle_seconds if self._merger.is_empty() else 0)
        if self._returned_records and self._is_caught_up_before(started):
            # That response was prefetched, so it is a step old. Wait for the fetch in flight too,
            # or every later step is late by as much.
            self._fetch_records(_SHORT_POLL_SECONDS)
        self._wait_for_first_example()
        deadline = time.monotonic() + _FILL_TIMEOUT_SECONDS
        step = self._pop_records(limit)
        while len(step) < limit and self._is_starved() and time.monotonic() < deadline:
            self._fetch_records(_SHORT_POLL_SECONDS)
            self._wait_for_first_example()
            step += self._pop_records(limit - len(step))
        if not all(map(self._is_finished, self._waited_seconds)):
            self._fetch_records(0)  # Sends the next fetch, which completes during the step.
        self._returned_records = bool(step)
        return step

    def get_positions(self) -> Offsets:
        """Return each partition's first offset that `poll` has not returned."""
        return {
            partition: fetched if buffered is None else buffered
            for partition, fetched in self._reader.positions.items()
            for buffered in [self._merger.get_next_offset(partition)]
        }

    def get_lag(self) -> Offsets:
        return {
            partition: max(end.offset - position, 0)
            for partition, position in self.get_positions().items()
            if (end := self._reader.get_last_stable_offset(partition))
        }

    def get_drained_time_ms(self) -> int | None:
        """Return a recent wall-clock time up to which all records were polled, or None on lag."""
        times = list(map(self._get_caught_up_time, self._waited_seconds))
        if None in times or not self._merger.is_empty():
            return None
        return get_current_time_ms() - round((time.monotonic() - min(filter(None, times))) * 1000)

    def _wait_for_first_example(self) -> None:
        if (self._early_object_count or 0) > MAX_OBJECTS_BEFORE_FIRST_EXAMPLE:
            deadline = time.monotonic() + self._example_timeout_seconds
            while self._early_object_count is not None and time.monotonic() < deadline:
                self._fetch_records(_SHORT_POLL_SECONDS)
            self._early_object_count = None

    def _get_caught_up_time(self, partition: TopicPartition) -> float | None:
        """Return when the partition last had no lag, if recently. Open transactions aren't lag:
        they may stay open for minutes."""
        end = self._reader.get_last_stable_offset(partition)
        if end is None or self._reader.positions[partition] < end.offset:
            return None
        is_recent = time.monotonic() - end.fetched_at < _STABLE_OFFSET_TTL_SECONDS
        return end.fetched_at if is_recent else None

    def _is_caught_up_before(self, monotonic_time: float) -> bool:
        times = map(self._get_caught_up_time, self._waited_seconds)
        return all(each is not None and each < monotonic_time for each in times)

    def _is_finished(self, partition: TopicPartition) -> bool:
        timed_out = self._waited_seconds[partition] > self._merge_timeout_seconds
        return timed_out or self._get_caught_up_time(partition) is not None

    def _is_starved(self) -> bool:
        return any(
            self._merger.needs_records(partition) and not self._is_finished(partition)
            for partition in self._waited_seconds
        )

    def _pop_records(self, limit: int) -> list[Record]:
        finished = set(filter(self._is_finished, self._waited_seconds))
        return self._merger.pop_records(finished, limit, get_current_time_ms())

    def _fetch_records(self, timeout_seconds: float) -> None:
        started = time.monotonic()
        paused = self._merger.get_full_partitions(self._reader.partition_buffer_bytes)
        fetched = self._reader.poll(timeout_seconds, paused)
        for partition, records in fetched.items():
            self._merger.add(partition, records)
            if partition.topic == self._examples_topic:
                self._early_object_count = None
            elif self._early_object_count is not None:
                self._early_object_count += len(records)
        for partition in self._waited_seconds:
            if partition in fetched or self._get_caught_up_time(partition) is not None:
                self._waited_seconds[partition] = 0
            elif self._merger.needs_records(partition):
                self._waited_seconds[partition] += min(time.monotonic() - started, timeout_seconds)
