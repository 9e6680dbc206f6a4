"""Decodes Avro, Protobuf and JSON Schema records, each by the type of its writer's schema."""

import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from streamer.config.input import InputSettings
from streamer.engine.errors import RecordRejectedError
from streamer.formats.avro import compile_avro
from streamer.formats.record import has_registry_framing, parse_json
from streamer.formats.registry import RegistryClient, SchemaId
from streamer.formats.values import PARSE_ERRORS, DecoderUnavailable, make_malformed_error

# Short, because a replica of the registry may not have a new schema yet.
MISSING_SCHEMA_TTL_SECONDS = 1.0

_SCHEMA_CACHE_SIZE = 1_000

BodyDecoder = Callable[[bytes], Any]


class RegistryDecoder:
    def __init__(self, settings: InputSettings) -> None:
        self._registry = RegistryClient(settings)
        self._get_decoder = functools.lru_cache(_SCHEMA_CACHE_SIZE)(self._load_decoder)
        self._errors: dict[tuple[SchemaId, str | None], tuple[float, str]] = {}

    def decode(self, data: bytes, id_header: bytes | None, subject: str | None) -> Any:
        """`id_header`, if present, holds the prefix that would otherwise start `data`."""
        schema_id, body = _split_prefix(data if id_header is None else id_header + data)
        expires_at, message = self._errors.get((schema_id, subject), (0.0, ""))
        if message and time.monotonic() < expires_at:
            raise make_malformed_error(message)
        try:
            decode_body = self._get_decoder(schema_id, subject)
        except RecordRejectedError as error:
            if len(self._errors) >= _SCHEMA_CACHE_SIZE:
                self._errors.clear()
            expires_at = time.monotonic() + MISSING_SCHEMA_TTL_SECONDS
            self._errors[schema_id, subject] = expires_at, error.message
            raise
        try:
            return decode_body(body)
        except PARSE_ERRORS:
            raise make_malformed_error(f"the record doesn't match schema {schema_id}") from None

    def _load_decoder(self, schema_id: SchemaId, subject: str | None) -> BodyDecoder:
        schema = self._registry.fetch_by_id(schema_id, subject)
        if schema.schema_type == "JSON":
            return parse_json  # JSON describes itself, and the serializer has validated it.
        compile_schemas = _get_compiler(schema.schema_type, schema_id)
        schemas = [*self._registry.fetch_references(schema), ("<record>", schema.schema)]
        try:
            return compile_schemas(schemas)
        except PARSE_ERRORS:
            message = f"schema {schema_id} is not valid {schema.schema_type.title()}"
            raise make_malformed_error(message) from None


def _get_compiler(
    schema_type: str, schema_id: SchemaId
) -> Callable[[list[tuple[str, str]]], BodyDecoder]:
    if schema_type == "AVRO":
        return compile_avro
    if schema_type != "PROTOBUF":
        raise make_malformed_error(f"schema {schema_id} is not Avro, Protobuf or JSON Schema")
    try:
        import google.type  # noqa: F401

        from streamer.formats.protobuf import compile_protobuf
    except ImportError:
        raise DecoderUnavailable(
            f"schema {schema_id} is Protobuf, which needs an extra: run pip install '.[protobuf]'"
        ) from None
    return compile_protobuf


def _split_prefix(data: bytes) -> tuple[SchemaId, bytes]:
    if has_registry_framing(data):
        return int.from_bytes(data[1:5]), data[5:]
    if len(data) >= 17 and data[0] == 1:
        return uuid.UUID(bytes=data[1:17]), data[17:]
    hint = ': it looks like JSON, so set input.decoder = "json"' * data.startswith(b"{")
    raise make_malformed_error(f"the record lacks the Schema Registry's framing{hint}")
