"""A consumer that exposes last stable offsets, which distinguish lag from an open transaction.

Unlike KafkaConsumer, it can pass an empty control batch (left by compaction) and a corrupt batch.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from kafka import IsolationLevel, KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.errors import CorruptRecordError

from streamer.kafka.compat.batches import read_batch
from streamer.kafka.records import Record

FailedChecksumOffsets = set[tuple[TopicPartition, int]]


class StableOffset(NamedTuple):
    offset: int
    fetched_at: float  # monotonic time at which the fetch was sent


class RecordConsumer(KafkaConsumer):  # type: ignore[misc]
    """`poll` returns `Record`s. Each fetch response updates `stable_offsets` on arrival."""

    def __init__(self, failed_offsets: FailedChecksumOffsets, **config: Any) -> None:
        # Without sessions, every response covers every requested partition.
        super().__init__(enable_incremental_fetch_sessions=False, **config)
        self._fetcher = _Fetcher(self._client, self._subscription, metrics=None, **self.config)
        self._fetcher.PartitionRecords = partial(_PartitionRecords, failed_offsets)
        self.stable_offsets: dict[TopicPartition, StableOffset] = {}
        self._fetcher.stable_offsets = self.stable_offsets
        # The client doesn't forward this setting, and would delay metadata requests by 100 ms.
        self._cluster.config["retry_backoff_ms"] = self.config["retry_backoff_ms"]

    def get_fetch_position(self, partition: TopicPartition) -> int:
        """Return `position` without its round trips, which block while a broker is down."""
        return int(self._subscription.assignment[partition].position.offset)


class _Fetcher(Fetcher):  # type: ignore[misc]
    def _handle_fetch_response(
        self, node_id: int, fetch_offsets: Any, send_time: float, response: Any
    ) -> None:
        for topic in response.responses:
            for data in topic.partitions:
                if data.error_code == 0:
                    key = TopicPartition(topic.topic, data.partition_index)
                    self.stable_offsets[key] = StableOffset(data.last_stable_offset, send_time)
        super()._handle_fetch_response(node_id, fetch_offsets, send_time, response)


class _PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    """One partition's part of a fetch. It advances by batches, so it must be consumed whole."""

    def __init__(self, failed_offsets: FailedChecksumOffsets, *args: Any, **kwargs: Any) -> None:
        self._failed_offsets = failed_offsets
        super().__init__(*args, **kwargs)

    def _unpack_records(self, partition: TopicPartition, batches: Any, *_: Any) -> Iterator[Record]:
        assert self.isolation_level == IsolationLevel.READ_COMMITTED
        for batch in batches:
            if not batch.validate_crc():
                records = [self._wrap_corrupt_batch(partition, batch)]
            elif batch.magic < 2 or self._is_committed_data(batch):
                records = read_batch(partition.topic, partition.partition, batch)
            else:
                records = []
            yield from records
            if batch.magic < 2:
                self.next_fetch_offset = records[-1].offset + 1
            else:
                self.next_fetch_offset, self.leader_epoch = batch.next_offset, batch.leader_epoch
        self.drain()

    def _is_committed_data(self, batch: Any) -> bool:
        if batch.has_producer_id():
            self._consume_aborted_transactions_up_to(batch.last_offset)
        if batch.is_control_batch:
            marker = next(batch, None)
            if marker is not None and marker.abort:
                self.aborted_producer_ids.discard(batch.producer_id)
            return False
        return not self._is_batch_aborted(batch)

    def _wrap_corrupt_batch(self, partition: TopicPartition, batch: Any) -> Record:
        """Raise the first time, so that a batch corrupted in transit is fetched again."""
        first = batch.base_offset
        last = batch.last_offset if batch.magic >= 2 else first
        message = f"the batch of offsets {first} to {last} fails its checksum"
        if (partition, first) not in self._failed_offsets:
            self._failed_offsets.add((partition, first))
            raise CorruptRecordError(message)
        topic, index = partition
        return Record(topic, index, last, -1, None, bytes(batch._buffer), [], -1, message)
