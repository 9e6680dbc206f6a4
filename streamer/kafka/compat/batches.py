"""Parses the client's record batches, without its per-record overhead.

The client's own parser drops the rest of a batch at a header key that isn't UTF-8.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from kafka.record.util import decode_varint

from streamer.kafka.records import Headers, Record


def read_batch(topic: str, partition: int, batch: Any) -> list[Record]:
    if batch.magic < 2:
        return [
            Record(topic, partition, legacy.offset, time_ms, legacy.key, legacy.value, [], time_ms)
            for legacy in batch
            for time_ms in [legacy.timestamp or -1]
        ]
    iter(batch)  # Decompresses.
    data, end = bytes(batch._buffer), batch._pos
    first_offset, first_ms = batch.base_offset, batch.first_timestamp
    appended_ms = batch.max_timestamp if batch.timestamp_type == batch.LOG_APPEND_TIME else None
    records = []
    for _ in range(batch.records_count):
        length, index = decode_varint(data, end)
        end = index + length
        time_delta, index = decode_varint(data, index + 1)  # Skips the unused attributes byte.
        offset_delta, index = decode_varint(data, index)
        key, index = _read_bytes(data, index)
        value, index = _read_bytes(data, index)
        headers = _read_headers(data, index) if data[index] else []
        time_ms = appended_ms or first_ms + time_delta
        offset = first_offset + offset_delta
        records.append(Record(topic, partition, offset, time_ms, key, value, headers, time_ms))
    return records


def read_until_marker(topic: str, partition: int, batches: Iterable[Any]) -> Iterator[Record]:
    for batch in batches:
        if batch.is_control_batch:
            return
        yield from read_batch(topic, partition, batch)


def is_next_marker_commit(batches: Iterable[Any]) -> bool | None:
    batch = next((batch for batch in batches if batch.is_control_batch), None)
    marker = next(batch, None) if batch else None  # Compaction can empty the batch.
    return marker and bool(marker.commit)


def _read_bytes(data: bytes, index: int) -> tuple[bytes | None, int]:
    length, index = decode_varint(data, index)
    return (None, index) if length < 0 else (data[index : index + length], index + length)


def _read_headers(data: bytes, index: int) -> Headers:
    count, index = decode_varint(data, index)
    headers = []
    for _ in range(count):
        key, index = _read_bytes(data, index)
        value, index = _read_bytes(data, index)
        headers.append(((key or b"").decode(errors="backslashreplace"), value))
    return headers
