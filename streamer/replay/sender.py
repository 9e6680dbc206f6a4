"""Publishes events to the input topics, so that the service processes them in order."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from streamer.config.load import Config
from streamer.engine.events import ExampleArrived, ObjectArrived, RecordEvent
from streamer.formats.record_parser import JSON_HEADER
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.clients import create_producer
from streamer.kafka.compat.producer import get_key_partition
from streamer.kafka.errors import translate_errors
from streamer.kafka.inputs import get_current_time_ms
from streamer.kafka.topics import create_input_topics, describe_input_topics
from streamer.replay.outgoing import (
    KeyRouter,
    TimestampAssigner,
    encode_record_headers,
    encode_record_value,
)

# Later timestamps would advance the service's stream time, and time out other producers' batches.
MAX_LEAD_MS = 1_000

# The producer's buffer is unbounded.
_FLUSH_RECORDS = 5_000
_FLUSH_BYTES = 16 * 2**20
_FLUSH_SECONDS = 1


def send_events(
    config: Config,
    events: Iterable[RecordEvent],
    rate: float | None = None,
    on_progress: Callable[[int], None] = lambda count: None,
) -> Counter[str]:
    """Return each topic's acknowledged count. `rate` is in objects and examples per second."""
    with ClusterAdmin(config.kafka) as cluster:
        create_input_topics(cluster)
        objects, _ = describe_input_topics(cluster)
    sender = _Sender(config, objects.partition_count)
    started, row_count = time.monotonic(), 0
    try:
        with translate_errors(f"write to {' and '.join(config.kafka.input_topics)}"):
            for count, event in enumerate(events, start=1):
                if rate is not None and isinstance(event, ObjectArrived | ExampleArrived):
                    time.sleep(max(started + row_count / rate - time.monotonic(), 0))
                    row_count += 1
                sender.send(event)
                if rate is not None or count % 256 == 0:
                    on_progress(count)
            sender.flush_and_wait()
    finally:
        sender.close()
    return sender.counts


class _Sender:
    def __init__(self, config: Config, partition_count: int) -> None:
        self.counts: Counter[str] = Counter()
        self._config, self._partition_count = config, partition_count
        self._router = KeyRouter(config)
        self._assigners = defaultdict[int, TimestampAssigner](TimestampAssigner)
        self._headers = [] if config.input.is_plain_json else [JSON_HEADER]
        self._has_header_fields = bool(config.fields.list_header_paths())
        self._futures: list[Any] = []
        self._pending_bytes = 0
        self._flushed_at = time.monotonic()
        self._timeout_seconds = 3 * config.kafka.connect_timeout_seconds
        self._producer = create_producer(config.kafka, max_block_ms=self._timeout_seconds * 1000)

    def send(self, event: RecordEvent) -> None:
        kafka, is_object = self._config.kafka, isinstance(event, ObjectArrived)
        topic = kafka.objects_topic if is_object else kafka.examples_topic
        routing_key = self._router.assign_routing_key(event)
        shard = 0
        if kafka.shards > 1:
            shard = get_key_partition(routing_key.encode(), self._partition_count) % kafka.shards
        time_ms = self._assigners[shard].assign_timestamp(is_object, get_current_time_ms())
        if time_ms > get_current_time_ms() + MAX_LEAD_MS:
            _sleep_until(time_ms - MAX_LEAD_MS + 20)
        value = encode_record_value(event, self._config.fields)
        key = self._router.encode_record_key(event, routing_key)
        headers = self._headers
        if self._has_header_fields:
            headers = headers + encode_record_headers(event, self._config.fields)
        # Partition s belongs to shard s. Using only it preserves order within a millisecond.
        self._futures.append(self._producer.send(topic, value, key, headers, shard, time_ms))
        self._pending_bytes += len(value)
        self.counts[topic] += 1
        if (
            len(self._futures) >= _FLUSH_RECORDS
            or self._pending_bytes >= _FLUSH_BYTES
            or time.monotonic() - self._flushed_at >= _FLUSH_SECONDS
        ):
            self.flush()

    def flush_and_wait(self) -> None:
        """Flush, and wait until the clock has passed every assigned timestamp."""
        self.flush()
        last_ms = max((each.last_timestamp_ms for each in self._assigners.values()), default=0)
        _sleep_until(last_ms + 1)

    def close(self) -> None:
        self._producer.force_close()

    def flush(self) -> None:
        # While a broker is down, the client can ignore a record's delivery timeout.
        self._producer.flush(self._timeout_seconds)
        for future in self._futures:
            future.get(self._timeout_seconds)  # The flush hides failed records.
        self._futures, self._pending_bytes, self._flushed_at = [], 0, time.monotonic()


def _sleep_until(time_ms: int) -> None:
    time.sleep(max(time_ms / 1000 - time.time(), 0))
