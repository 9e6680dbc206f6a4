"""Ids for labelled rows that have none, so that files that overlap teach each row once."""

from functools import lru_cache

import numpy as np
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from conformal.arrays import Ints
from streamer.engine.events import ExampleArrived, ObjectArrived
from streamer.engine.generated_ids import format_row_id

_encode_fields = msgpack.Encoder(order="sorted").encode


class RowIdGenerator:
    """Use one for each pass over a file: identical rows in a file are separate examples.

    The hash covers parsed values, so that column order and number notation don't affect it.
    """

    def __init__(self) -> None:
        self._occurrences: dict[int, int] = {}

    def generate_id(self, event: ObjectArrived | ExampleArrived, label: str, has_time: bool) -> str:
        """Without `has_time`, `event.time_ms` is an earlier row's, and is left out."""
        features = event.features
        if event.names is not None:
            features = np.frombuffer(features, "<u4")[_sort_names(event.names)].tobytes()
        batch = event.batch if isinstance(event, ObjectArrived) else None
        time_ms = event.time_ms if has_time else None
        fields = features, label, event.attributes or None, batch, time_ms
        content_hash = xxh3_64_intdigest(_encode_fields(fields))
        occurrence = self._occurrences[content_hash] = self._occurrences.get(content_hash, 0) + 1
        return format_row_id(content_hash, occurrence)


@lru_cache(maxsize=8)
def _sort_names(names: tuple[str, ...]) -> Ints:
    return np.argsort(names)
