"""The markers that end a transaction in each of its partitions, which Kafka can fail to write.

The coordinator treats a partition without a leader as deleted, and skips it (KAFKA-20734). The
transaction then *hangs* there: consumers can't pass it, and the producer's next marker commits or
aborts it, whatever its real outcome.
"""

import time
from collections.abc import Collection, Iterator
from typing import Any

from streamer import failpoints
from streamer.backoff import ExponentialBackoff
from streamer.errors import StreamerError
from streamer.kafka.admin import ClusterAdmin, Offsets, OpenTransaction, TopicPartition
from streamer.kafka.compat.batches import is_next_marker_commit, read_until_marker
from streamer.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from streamer.kafka.records import Record

HangingTransactions = dict[TopicPartition, OpenTransaction]


class MissingPermissionError(StreamerError):
    """A transaction stays open until a permission is granted."""


def format_partitions(partitions: Collection[TopicPartition]) -> str:
    return ", ".join(f"{topic}-{index}" for topic, index in sorted(partitions))


class TransactionMarkers:
    """One producer's markers. Later epochs of its id belong to successors, and are ignored."""

    def __init__(self, cluster: ClusterAdmin, producer_id: int, epoch: int) -> None:
        self._cluster = cluster
        self._producer_id = producer_id
        self._epoch = epoch
        self._can_describe_producers = True

    def wait_for_markers(self, first_offsets: Offsets) -> None:
        if unmarked := self._wait_until_stable(first_offsets):
            names = format_partitions(unmarked)
            raise KafkaUnavailableError(f"Kafka failed to write a commit marker in {names}")

    def find_hanging_transactions(
        self, partitions: Collection[TopicPartition]
    ) -> HangingTransactions:
        """Return the transactions that fencing has left open."""
        ends = self._cluster.get_end_offsets(partitions)
        stable = self._cluster.get_last_stable_offsets(ends)
        blocked = [partition for partition in stable if stable[partition] < ends[partition]]
        try:
            return self._list_own_transactions(blocked)
        except KafkaRefusedError:
            if unmarked := self._wait_until_stable({each: ends[each] - 1 for each in blocked}):
                raise MissingPermissionError(
                    f"a transaction stays open in {format_partitions(unmarked)}, and Kafka refuses "
                    "to describe its producer: grant Read on the outputs"
                ) from None
            return {}

    def write_commit_marker(self, partition: TopicPartition, hanging: OpenTransaction) -> None:
        """Write it directly: through a new transaction, a crash would turn it into an abort.

        It has the records' epoch, so Kafka refuses it once a later epoch has written there.
        """
        failpoints.trigger("writing_marker")
        name, call = format_partitions([partition]), self._cluster.client.write_commit_marker
        marker = hanging.producer_id, hanging.epoch, hanging.coordinator_epoch
        try:
            self._cluster.call_with_retries(f"write a marker in {name}", call, partition, *marker)
        except KafkaRefusedError:
            raise MissingPermissionError(
                f"Kafka lost a commit marker in {name}: grant Alter on the cluster "
                "(ClusterAction on older brokers) until the worker has written it. Aborting the "
                "transaction could lose or repeat records"
            ) from None

    def read_transaction_records(self, partition: TopicPartition, start: int) -> Iterator[Record]:
        """Yield the producer's records from `start` to its next marker, committed or not."""
        batches = self._fetch_batches(partition, start)
        return read_until_marker(partition.topic, partition.partition, batches)

    def is_committed(self, partition: TopicPartition, start: int) -> bool | None:
        """Read the producer's next marker from `start`. Return None if there is none."""
        try:
            return is_next_marker_commit(self._fetch_batches(partition, start))
        except KafkaRefusedError:
            raise MissingPermissionError(
                f"only {format_partitions([partition])} records whether a hanging transaction was "
                "committed: grant Read on the outputs"
            ) from None

    def _wait_until_stable(self, offsets: Offsets) -> Offsets:
        """Return the `offsets` that are still unmarked after `connect_timeout_seconds`."""
        deadline = time.monotonic() + self._cluster.settings.connect_timeout_seconds
        backoff = ExponentialBackoff(initial_seconds=0.001, max_seconds=0.1)
        while (offsets := self._find_unmarked(offsets)) and time.monotonic() < deadline:
            time.sleep(backoff.get_next_delay())
        return offsets

    def _find_unmarked(self, offsets: Offsets) -> Offsets:
        stable = self._cluster.get_last_stable_offsets(offsets)
        unmarked = {each for each, offset in offsets.items() if stable[each] <= offset}
        # An older open transaction, such as another shard's, hides the state of ours.
        hidden = {each for each in unmarked if stable[each] < offsets[each]}
        if hidden and self._can_describe_producers:
            try:
                unmarked -= hidden - self._list_own_transactions(hidden).keys()
            except KafkaRefusedError:
                self._can_describe_producers = False
        return {each: offsets[each] for each in unmarked}

    def _list_own_transactions(self, partitions: Collection[TopicPartition]) -> HangingTransactions:
        return {
            partition: each
            for partition, each in self._cluster.list_open_transactions(partitions)
            if each.producer_id == self._producer_id and each.epoch <= self._epoch
        }

    def _fetch_batches(self, partition: TopicPartition, start: int) -> Iterator[Any]:
        """Fetch without a consumer, which would hide the markers."""
        cluster, operation = self._cluster, f"read {format_partitions([partition])}"
        offset = max(start, cluster.get_start_offsets([partition])[partition])
        end = cluster.get_end_offsets([partition])[partition]
        while offset < end:
            batches, offset = cluster.call_with_retries(
                operation, cluster.client.fetch_batches, partition, offset, self._producer_id
            )
            yield from batches
