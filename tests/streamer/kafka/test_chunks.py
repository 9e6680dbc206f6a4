import random
import struct

import pytest
from xxhash import xxh3_64

from streamer.kafka.chunks import (
    CHUNK_BYTES,
    FORMAT_VERSION,
    CorruptDataError,
    NewerFormatError,
    ValueKind,
    reassemble_chunks,
    split_into_chunks,
)
from streamer.kafka.clients import MAX_RECORD_BYTES
from streamer.kafka.records import Record

LARGE_VALUE = random.Random(0).randbytes(2 * CHUNK_BYTES + 5)


def reassemble_values(chunks):
    records = [Record("t", 0, offset, 0, None, chunk, [], 0) for offset, chunk in enumerate(chunks)]
    return list(reassemble_chunks(records))


def build_chunk(version, data):
    fields = struct.pack(">BBII", version, ValueKind.STEP, 0, 1)
    return fields + xxh3_64(fields + data).digest() + data


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, len(LARGE_VALUE)])
def test_a_value_round_trips_through_records_within_the_broker_limit(size):
    chunks = list(split_into_chunks(ValueKind.STATE, LARGE_VALUE[:size]))
    assert max(map(len, chunks)) <= MAX_RECORD_BYTES
    assert reassemble_values(chunks) == [(ValueKind.STATE, LARGE_VALUE[:size], 0, len(chunks) - 1)]


def test_an_incomplete_value_is_skipped():
    incomplete = list(split_into_chunks(ValueKind.EVENTS, LARGE_VALUE))[:2]
    chunks = [*incomplete, *split_into_chunks(ValueKind.STEP, b"next"), *incomplete]
    assert reassemble_values(chunks) == [(ValueKind.STEP, b"next", 2, 2)]


def test_modified_missing_swapped_and_foreign_chunks_are_detected():
    a, b, c = split_into_chunks(ValueKind.STATE, LARGE_VALUE)
    modified = b[:-4] + b"oops"
    for chunks in ([a, modified, c], [a, c], [b, c], [a, c, b], [a, b, b], [b"{}"], [None]):
        with pytest.raises(CorruptDataError, match="of t-0"):
            reassemble_values(chunks)


@pytest.mark.parametrize("version", [FORMAT_VERSION - 1, FORMAT_VERSION])
def test_older_and_current_format_versions_are_accepted(version):
    assert reassemble_values([build_chunk(version, b"data")]) == [(ValueKind.STEP, b"data", 0, 0)]


def test_a_newer_format_version_requires_an_upgrade():
    with pytest.raises(NewerFormatError, match=f"format version {FORMAT_VERSION + 1}.*upgrade"):
        reassemble_values([build_chunk(FORMAT_VERSION + 1, b"data")])
