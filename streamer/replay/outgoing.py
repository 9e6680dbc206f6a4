"""Converts events to the values, keys and timestamps of the records that `send` publishes."""

import base64
from collections import OrderedDict
from typing import Any

import msgspec

from conformal.text import convert_to_text
from streamer.config.input import HEADER_PREFIX, RECORD_KEY, FieldSettings
from streamer.config.load import Config
from streamer.engine.events import (
    ExampleArrived,
    LabelArrived,
    ObjectArrived,
    RecordEvent,
    RetractionArrived,
)
from streamer.errors import ConfigError
from streamer.files.export import unpack_features

_MAX_ARRAY_BYTES = 4 * 20_000  # Longer vectors use base64, to stay under a broker's 1 MiB.

_encode = msgspec.json.Encoder().encode


def encode_record_value(event: RecordEvent, fields: FieldSettings) -> bytes:
    """Return JSON that the service decodes to `event` under the same `[fields]`."""
    record = _build_record(event, fields)
    return _encode({k: v for k, v in record.items() if not k.startswith(HEADER_PREFIX)})


def encode_record_headers(event: RecordEvent, fields: FieldSettings) -> list[tuple[str, bytes]]:
    return [
        (path.removeprefix(HEADER_PREFIX), convert_to_text(value).encode())
        for path, value in _build_record(event, fields).items()
        if path.startswith(HEADER_PREFIX) and value == value  # NaN is a missing feature.
    ]


def _build_record(event: RecordEvent, fields: FieldSettings) -> dict[str, Any]:
    record: dict[str, Any] = {}
    _set_field(record, fields.id, event.id)
    if isinstance(event, ObjectArrived | ExampleArrived):
        _set_field(record, fields.features, _format_features(event, fields))
        _set_field(record, fields.attributes, event.attributes)
    if isinstance(event, ObjectArrived):
        _set_field(record, fields.batch, event.batch)
        _set_field(record, fields.batch_size, event.batch_size)
    elif isinstance(event, ExampleArrived | LabelArrived):
        _set_field(record, fields.label, event.label)
        _set_field(record, fields.label_revision, event.label_revision or None)
        _set_field(record, fields.calibrate, None if event.calibrate else False)
    elif isinstance(event, RetractionArrived):
        _set_field(record, fields.retract, True)
    return record


class KeyRouter:
    """Assigns one routing key, independent of the label, to a batch's objects and labels."""

    def __init__(self, config: Config) -> None:
        self._fields, self._batch_size = config.fields, config.batch.size
        self._capacity = config.limits.remembered_ids
        self._keys: OrderedDict[str, str] = OrderedDict()  # by id, if the key is not the id
        self._batch_key, self._free_slots = "", 0

    def assign_routing_key(self, event: RecordEvent) -> str:
        if not isinstance(event, ObjectArrived):
            return self._keys.get(event.id, event.id)
        key = event.batch or self._assign_batch_key(event.id)
        if key != event.id:
            self._keys[event.id] = key
            if len(self._keys) > self._capacity:
                self._keys.popitem(last=False)
        return key

    def encode_record_key(self, event: RecordEvent, routing_key: str) -> bytes:
        return (event.id if self._fields.id == RECORD_KEY else routing_key).encode()

    def _assign_batch_key(self, object_id: str) -> str:
        if not self._free_slots:
            self._batch_key, self._free_slots = object_id, self._batch_size
        self._free_slots -= 1
        return self._batch_key


class TimestampAssigner:
    """Assigns timestamps under which the service's merge preserves a shard's send order.

    Within a millisecond objects are merged first, so an object after an example needs the next one.
    """

    def __init__(self) -> None:
        self.last_timestamp_ms = 0
        self._after_example = False

    def assign_timestamp(self, is_object: bool, now_ms: int) -> int:
        earliest_ms = self.last_timestamp_ms + (is_object and self._after_example)
        self.last_timestamp_ms = max(now_ms, earliest_ms)
        self._after_example = not is_object
        return self.last_timestamp_ms


def _format_features(event: ObjectArrived | ExampleArrived, fields: FieldSettings) -> Any:
    names = event.names
    if isinstance(fields.features, tuple):
        if names is None and len(event.features) == 4 * len(fields.features):
            names = fields.features
        if names is None:
            raise ConfigError(
                f"{event.source}: the record has {len(event.features) // 4} features, "
                f"but fields.features lists {len(fields.features)}"
            )
    if names is None and len(event.features) > _MAX_ARRAY_BYTES:
        return base64.b64encode(event.features).decode()
    return unpack_features(event.features, names, event.categories)


def _set_field(record: dict[str, Any], path: str | tuple[str, ...], value: Any) -> None:
    if value is None or path == RECORD_KEY:
        return
    if isinstance(path, tuple):
        for name in path:
            _set_field(record, name, value.get(name))
        return
    *parents, last = [path] if path.startswith(HEADER_PREFIX) else path.split(".")
    for name in parents:
        record = record.setdefault(name, {})
    record[last] = value
