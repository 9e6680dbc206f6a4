"""The producer operations that KafkaProducer lacks."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from kafka import KafkaProducer, TopicPartition
from kafka.errors import KafkaError
from kafka.partitioner import murmur2


def get_key_partition(key: bytes, partition_count: int) -> int:
    """Return the partition that Java's default partitioner selects."""
    return int(murmur2(key) & 0x7FFFFFFF) % partition_count if partition_count > 1 else 0


class Producer(KafkaProducer):  # type: ignore[misc]
    def send_keyed(
        self, topic: str, records: Sequence[tuple[bytes, bytes, Sequence[tuple[str, bytes]]]]
    ) -> list[Any]:
        """Return a future for each (key, value, headers). Only a partition's first record goes
        through `send`, whose checks take half of the client's time."""
        partition_count = len(self.partitions_for(topic)) if records else 0
        append, futures = self._accumulator.append, []
        checked: dict[int, TopicPartition] = {}
        for key, value, headers in records:
            index = get_key_partition(key, partition_count)
            if partition := checked.get(index):
                futures.append(append(partition, None, key, value, list(headers))[0])
            else:
                futures.append(self.send(topic, value, key, list(headers), partition=index))
                checked[index] = TopicPartition(topic, index)
        return futures

    def disable_epoch_bump(self) -> None:
        """A fenced client requests a new epoch. The broker refuses, but first aborts the open
        transaction, which is its successor's."""
        self._transaction_manager._supports_epoch_bump = lambda: False

    def get_id_and_epoch(self) -> tuple[int, int]:
        identity = self._transaction_manager.producer_id_and_epoch
        return identity.producer_id, identity.epoch

    def set_retry_backoff(self, backoff_ms: int) -> None:
        for component in (self._sender, self._accumulator):
            component.config["retry_backoff_ms"] = backoff_ms

    def add_partitions(self, partitions: Iterable[TopicPartition]) -> None:
        """Wait until the broker has added them to the transaction, or an abort would omit them."""
        manager = self._transaction_manager
        for partition in partitions:
            manager.maybe_add_partition_to_transaction(partition)
        self._sender.wakeup()
        while manager.has_partitions_to_add() and not (manager.has_error() or self._closed):
            time.sleep(0.002)

    def force_close(self) -> None:
        """`close` flushes first, and doesn't close if the flush times out."""
        self._sender.force_close()
        self._sender.join(1)
        # Only this unblocks the thread of an abandoned transactional call.
        self._transaction_manager.authentication_failed(KafkaError("closed"))
        with suppress(KafkaError):
            self.close(timeout=0)
        self._closed: bool = True
