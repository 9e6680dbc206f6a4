"""Parses a Kafka record's value, key and headers into the fields that `[fields]` configures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streamer.config.input import HEADER_PREFIX, RECORD_KEY
from streamer.config.load import Config
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import Position
from streamer.formats import values
from streamer.formats.connect import ChangeEvent, parse_change_event
from streamer.formats.envelope import decode_raw_json
from streamer.formats.keys import decode_key, detect_key_format
from streamer.formats.plugin import load_plugin
from streamer.formats.record import FieldExtractor, Record, make_json_parser, parse_json

# Marks the JSON records that `streamer send` writes to topics of another format.
JSON_HEADER = ("streamer.format", b"json")

Headers = Sequence[tuple[str, bytes | None]]
Source = Position | str


def get_header(headers: Headers, name: str) -> bytes | None:
    """Return the last value of a repeated header, as Kafka's `lastHeader` does."""
    return next((value for key, value in reversed(headers) if key == name), None)


def get_schema_id_header(headers: Headers, part: str) -> bytes | None:
    """`part` is "key" or "value"."""
    return get_header(headers, f"__{part}_schema_id") if headers else None


class RecordParser:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.input
        self._key_fields = [name for name, path in config.fields if path == RECORD_KEY]
        self._header_paths = config.fields.list_header_paths()
        self._parse_json = make_json_parser(config.fields)
        self._extract_fields = FieldExtractor(config.fields)
        self._is_direct = settings.decoder == "json" and not (
            settings.change_format or self._header_paths
        )
        self._decode_value: Callable[[bytes], Any] = parse_json
        if settings.has_registry_values or settings.key_format == "registry":
            # Its libraries are slow to import.
            from streamer.formats.registry_decoder import RegistryDecoder

            self._registry = RegistryDecoder(settings)
        if settings.decoder != "json" and not settings.has_registry_values:
            self._decode_value = load_plugin(settings.decoder)

    def parse_record(
        self, key: bytes | None, value: bytes, headers: Headers, source: Source
    ) -> tuple[Record, ChangeEvent | None]:
        change = None
        if self._is_direct:
            record = self._parse_json(values.require_record_size(value))
        else:
            decoded = self.decode_value(value, headers, source)
            if self._settings.change_format and JSON_HEADER not in headers:
                change = parse_change_event(decoded)
                decoded = change.row
            if self._header_paths and isinstance(decoded, Mapping):
                decoded = {**decoded, **self._read_headers(headers)}
            record = self._extract_fields(decoded)
            if isinstance(record.features, tuple):  # Unlike JSON, other formats can hold NaN.
                values.require_finite(values.parse_features(record.features)[0])
        for field in self._key_fields:
            setattr(record, field, self._decode_key(key, headers, source) if key else None)
        return record, change

    def decode_value(self, value: bytes, headers: Headers, source: Source) -> Any:
        values.require_record_size(value)
        if JSON_HEADER in headers:
            return parse_json(value)
        if self._settings.has_registry_values:
            return self._decode_by_schema(value, headers, source, "value")
        return self._decode_value(value)

    def decode_passthrough_fields(self, value: bytes, headers: Headers, source: Source) -> Any:
        if self._settings.decoder == "json" or JSON_HEADER in headers:
            return decode_raw_json(value)
        return self.decode_value(value, headers, source)

    def _decode_by_schema(self, data: bytes, headers: Headers, source: Source, part: str) -> Any:
        subject = f"{source.topic}-{part}" if isinstance(source, Position) else None
        return self._registry.decode(data, get_schema_id_header(headers, part), subject)

    def _decode_key(self, key: bytes, headers: Headers, source: Source) -> Any:
        key_format = "text" if JSON_HEADER in headers else self._settings.key_format
        if key_format == "auto":
            has_registry = self._settings.has_registry_values
            if has_registry and get_schema_id_header(headers, "key"):
                key_format = "registry"
            else:
                key_format = detect_key_format(key, has_registry)
        return decode_key(
            key, key_format, lambda: self._decode_by_schema(key, headers, source, "key")
        )

    def _read_headers(self, headers: Headers) -> dict[str, str | None]:
        texts = {}
        for path in self._header_paths:
            data = get_header(headers, path.removeprefix(HEADER_PREFIX))
            try:
                texts[path] = data.decode() if data else None
            except UnicodeDecodeError:
                message = f"{values.quote_name(path)} is not UTF-8 text"
                raise RecordRejectedError("bad_field", message) from None
        return texts
