"""A transactional producer that reports success only when every record is committed.

After any failure the outcome is unknown, and the client can't safely abort and continue. So the
producer closes, and its successor fences it and reads the outcome from the journal.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, Protocol, Self, TypeVar

from kafka import OffsetAndMetadata
from kafka.errors import KafkaError

from streamer import failpoints
from streamer.formats.output_records import OutputRecord
from streamer.kafka.admin import ClusterAdmin, Offsets, TopicPartition
from streamer.kafka.clients import create_producer
from streamer.kafka.compat.producer import Producer
from streamer.kafka.errors import KafkaUnavailableError, translate_error, translate_errors
from streamer.kafka.markers import TransactionMarkers

T = TypeVar("T")

_FAST_RETRY_MS = 2  # Back-to-back transactions incur this delay.
_SLOW_RETRY_MS = 100
_SLOW_AFTER_SECONDS = 1.0


def run_in_background(name: str, function: Callable[[], T]) -> Future[T]:
    """Use a daemon thread: an executor's thread could block the process's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 (`result` raises it again)
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class RecordMetadata(Protocol):
    partition: int
    offset: int


class Transaction:
    """An open transaction. `TransactionalProducer` translates the client errors that it raises."""

    def __init__(self, producer: Producer, offsets_group: str) -> None:
        self._producer = producer
        self._offsets_group = offsets_group
        self._futures: list[tuple[str, Any]] = []
        self.first_offsets: Offsets = {}  # of the flushed records

    def send(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None = None,
        headers: list[tuple[str, bytes]] | None = None,
        partition: int | None = None,
    ) -> None:
        """The timestamp is the current time: the broker could refuse a copied one."""
        self._futures.append((topic, self._producer.send(topic, value, key, headers, partition)))

    def send_keyed(self, topic: str, records: list[OutputRecord]) -> None:
        """Send records, each under MAX_RECORD_BYTES, to their keys' partitions."""
        self._futures += [(topic, future) for future in self._producer.send_keyed(topic, records)]

    def send_offsets(self, offsets: Offsets) -> None:
        failpoints.trigger("sending_offsets")
        committed = {each: OffsetAndMetadata(offset, "", -1) for each, offset in offsets.items()}
        self._producer.send_offsets_to_transaction(committed, self._offsets_group)

    def flush(self) -> list[RecordMetadata]:
        """Return the metadata of each record since the last flush, in send order."""
        self._producer.flush()
        futures, self._futures = self._futures, []
        try:
            # The client's flush and commit both return normally after a record has failed.
            written = [future.value or future.get() for _, future in futures]
        except KafkaError as error:
            topic = next(topic for topic, future in futures if future.failed())
            raise translate_error(error, f"write to {topic}") from None
        first_offsets = {each.topic_partition: each.offset for each in reversed(written)}
        self.first_offsets = first_offsets | self.first_offsets
        return written


class TransactionalProducer:
    """Creating one fences every earlier producer of its id, and ends their open transaction."""

    def __init__(self, cluster: ClusterAdmin, transactional_id: str) -> None:
        settings = cluster.settings
        self.timeout_seconds = settings.transaction_timeout_seconds  # of a commit or an abort
        self._offsets_group = settings.offsets_group
        self._closed = False
        timeout_ms = round(self.timeout_seconds * 1000)
        self._producer = create_producer(
            settings,
            transactional_id=transactional_id,
            transaction_timeout_ms=timeout_ms,
            max_block_ms=max(timeout_ms, settings.connect_timeout_seconds * 1000),
            retry_backoff_ms=_FAST_RETRY_MS,
            linger_ms=1_000,  # Transactions flush explicitly.
        )
        self._producer.disable_epoch_bump()
        seconds = self.timeout_seconds + settings.connect_timeout_seconds
        self._call_with_timeout("start transactions", self._producer.init_transactions, seconds)
        self.markers = TransactionMarkers(cluster, *self._producer.get_id_and_epoch())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._producer.force_close()

    def commit(self, send_records: Callable[[Transaction], T]) -> T:
        """Call `send_records` in a transaction, commit it, and wait for its markers."""

        def run_transaction() -> T:
            self._producer.begin_transaction()
            transaction = Transaction(self._producer, self._offsets_group)
            result = send_records(transaction)
            transaction.flush()
            failpoints.transform("committing", transaction.first_offsets)
            self._producer.commit_transaction()
            failpoints.trigger("awaiting_markers")
            self.markers.wait_for_markers(transaction.first_offsets)
            return result

        return self._call_with_timeout("commit", run_transaction, self.timeout_seconds)

    def abort_hanging_transactions(self, partitions: Iterable[TopicPartition]) -> None:
        """Abort an empty transaction over `partitions`, and close."""

        def run_transaction() -> None:
            self._producer.begin_transaction()
            self._producer.add_partitions(partitions)
            failpoints.trigger("aborting")
            self._producer.abort_transaction()

        self._call_with_timeout("abort", run_transaction, self.timeout_seconds)
        self.close()

    def _call_with_timeout(self, operation: str, function: Callable[[], T], seconds: float) -> T:
        """The client's transactional calls have no timeout, so they run on another thread."""
        assert not self._closed, "a producer is never used again after a failure"
        future = run_in_background("transaction", function)
        try:
            if not wait([future], _SLOW_AFTER_SECONDS).done:
                self._producer.set_retry_backoff(_SLOW_RETRY_MS)  # Don't spin during an outage.
                if not wait([future], seconds - _SLOW_AFTER_SECONDS).done:
                    raise KafkaUnavailableError(f"Kafka failed to {operation} within {seconds:g} s")
                self._producer.set_retry_backoff(_FAST_RETRY_MS)
            with translate_errors(operation):
                return future.result()
        except BaseException:
            self.close()
            raise
