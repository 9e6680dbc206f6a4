"""A fetched record."""

from msgspec import Struct

Headers = list[tuple[str, bytes | None]]


class Record(Struct, gc=False):
    topic: str
    partition: int
    offset: int
    timestamp_ms: int  # Kafka's timestamp, or -1
    key: bytes | None
    value: bytes | None
    headers: Headers
    time_ms: int  # the timestamp as corrected by merge.py
    batch_error: str | None = None  # if set, `value` is a corrupt batch that ends at `offset`
