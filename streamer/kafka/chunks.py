"""Values of any size, stored as consecutive records in one partition.

A record is a header and up to CHUNK_BYTES of the value. The header holds the format version, the
value's kind, the chunk index, the chunk count, and an XXH3 checksum seeded with the previous
chunk's. The records have no key, so a compacted topic refuses them and can't lose them.
"""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import dropwhile, islice
from typing import NamedTuple

from xxhash import xxh3_64

from streamer import failpoints
from streamer.errors import StreamerError
from streamer.kafka.admin import TopicPartition
from streamer.kafka.clients import MAX_RECORD_BYTES
from streamer.kafka.records import Record
from streamer.kafka.transactions import Transaction, TransactionalProducer

FORMAT_VERSION = 2
CHUNK_BYTES = MAX_RECORD_BYTES - 1_000
MAX_CHUNKS_PER_TRANSACTION = 32  # bounds the producer's buffer and the transaction's duration

_FIELDS = struct.Struct(">BBII")
_HEADER_BYTES = _FIELDS.size + 8


class ValueKind(IntEnum):
    EVENTS = 1
    STEP = 2
    STATE = 3
    MANIFEST = 4


class CorruptDataError(StreamerError):
    """Stored data differs from what was written."""


class NewerFormatError(StreamerError):
    """Stored data is intact, but a later release wrote it."""


class StoredValue(NamedTuple):
    kind: int
    data: bytes
    first_offset: int
    last_offset: int


def split_into_chunks(kind: ValueKind, data: bytes) -> Iterator[bytes]:
    (size, count), checksum = _get_chunk_size_and_count(data), 0
    for index in range(count):
        fields = _FIELDS.pack(FORMAT_VERSION, kind, index, count)
        part = memoryview(data)[index * size : (index + 1) * size]
        checksum = _compute_checksum(fields, part, checksum)
        yield b"".join([fields, checksum.to_bytes(8), part])


def reassemble_chunks(records: Iterable[Record]) -> Iterator[StoredValue]:
    """Yield each complete value up to FORMAT_VERSION. Skip values whose writer never finished."""
    parts: list[memoryview] = []
    checksum = first_offset = 0
    for record in records:
        chunk = memoryview(record.value or b"")
        if len(chunk) < _HEADER_BYTES or record.batch_error:
            raise CorruptDataError(f"{_format_position(record)} has no valid chunk header")
        version, kind, index, count = _FIELDS.unpack_from(chunk)
        if index == 0:
            parts, checksum, first_offset = [], 0, record.offset
        parts.append(chunk[_HEADER_BYTES:])
        checksum = _compute_checksum(chunk[: _FIELDS.size], parts[-1], checksum)
        if checksum != int.from_bytes(chunk[_FIELDS.size : _HEADER_BYTES]):
            raise CorruptDataError(f"{_format_position(record)} fails its checksum")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{_format_position(record)} has format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}: upgrade"
            )
        if len(parts) == count:
            data, parts = b"".join(parts), []
            yield StoredValue(kind, data, first_offset, record.offset)


def skip_continuation_chunks(records: Iterable[Record]) -> Iterator[Record]:
    """Drop the leading records that continue a value begun by `commit_leading_chunks`."""

    def is_continuation(record: Record) -> bool:
        chunk = record.value or b""
        return len(chunk) >= _HEADER_BYTES and _FIELDS.unpack_from(chunk)[2] > 0

    return dropwhile(is_continuation, records)


def send_chunks(
    transaction: Transaction, partition: TopicPartition, chunks: Iterable[bytes]
) -> None:
    for chunk in chunks:
        chunk = failpoints.transform("sending_chunk", chunk)
        transaction.send(partition.topic, chunk, partition=partition.partition)


def commit_leading_chunks(
    producer: TransactionalProducer, partition: TopicPartition, kind: ValueKind, data: bytes
) -> tuple[int | None, list[bytes]]:
    """Commit the chunks that don't fit the value's final transaction.

    Return the first committed offset, if any, and the remaining chunks.
    """
    chunks = split_into_chunks(kind, data)
    group_size = failpoints.transform("transaction_chunks", MAX_CHUNKS_PER_TRANSACTION)

    def send_group(transaction: Transaction) -> int:
        send_chunks(transaction, partition, islice(chunks, group_size))
        return transaction.flush()[0].offset

    _, count = _get_chunk_size_and_count(data)
    offsets = [producer.commit(send_group) for _ in range((count - 1) // group_size)]
    return min(offsets, default=None), list(chunks)


def _get_chunk_size_and_count(data: bytes) -> tuple[int, int]:
    size = failpoints.transform("chunk_bytes", CHUNK_BYTES)
    return size, max(1, -(-len(data) // size))


def _compute_checksum(fields: bytes | memoryview, part: memoryview, seed: int) -> int:
    digest = xxh3_64(fields, seed=seed)
    digest.update(part)
    return digest.intdigest()


def _format_position(record: Record) -> str:
    return f"offset {record.offset} of {record.topic}-{record.partition}"
