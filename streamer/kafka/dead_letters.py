"""A dead letter is the rejected record, with headers that give the reason."""

from typing import NamedTuple

from streamer.engine.events import Position, RawRecord
from streamer.engine.outputs import Rejection
from streamer.kafka.clients import MAX_RECORD_BYTES

_MAX_KEY_BYTES = 100_000
_MAX_HEADERS_BYTES = 100_000
_MAX_MESSAGE_BYTES = 2_000
_HEADER_FRAMING_BYTES = 10


class DeadLetter(NamedTuple):
    value: bytes | None
    key: bytes | None
    headers: list[tuple[str, bytes]]


def build_dead_letter(rejection: Rejection, original: RawRecord) -> DeadLetter:
    """Truncate what exceeds MAX_RECORD_BYTES, and list those parts in `streamer.truncated`."""
    source = rejection.event.source
    assert isinstance(source, Position)
    key = original.key and original.key[:_MAX_KEY_BYTES]
    headers, header_bytes = [], 0
    for name, data in original.headers:
        size = len(name.encode()) + len(data or b"") + _HEADER_FRAMING_BYTES
        if header_bytes + size <= _MAX_HEADERS_BYTES:
            headers.append((name, data or b""))  # The client refuses a header without a value.
            header_bytes += size
    reserved_bytes = len(key or b"") + header_bytes + 2 * _MAX_MESSAGE_BYTES
    value = original.value and original.value[: MAX_RECORD_BYTES - reserved_bytes]
    truncated = {
        "key": key != original.key,
        "value": value != original.value,
        "headers": len(headers) < len(original.headers),
    }
    metadata = {
        "topic": source.topic,
        "partition": source.partition,
        "offset": source.offset,
        "reason": rejection.reason,
        "message": rejection.message[: _MAX_MESSAGE_BYTES // 4],
    }
    if any(truncated.values()):
        metadata["truncated"] = ",".join(part for part in truncated if truncated[part])
    headers += [(f"streamer.{k}", str(v).encode(errors="replace")) for k, v in metadata.items()]
    # The client also refuses a record with neither a key nor a value.
    return DeadLetter(b"" if key is None and value is None else value, key, headers)
