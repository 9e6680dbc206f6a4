"""Converts a record's key to the text of an id, as `input.key_format` selects."""

import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from streamer.config.input import KeyFormat
from streamer.engine.errors import RecordRejectedError
from streamer.formats.connect import convert_variable_scale, unwrap_connect_payload
from streamer.formats.values import PARSE_ERRORS

_BINARY_FORMATS: dict[int, KeyFormat] = {4: "int", 8: "long", 16: "uuid"}
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_decode_json = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_json = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


def detect_key_format(key: bytes, has_registry: bool) -> KeyFormat:
    """Return the format that "auto" uses, or "auto" if no format fits."""
    is_framed = len(key) > 5 and key[0] == 0 and any(key[1:5])  # No schema has the id 0.
    if is_framed and has_registry:
        return "registry"
    is_text = _is_utf8(key) and b"\0" not in key
    if len(key) in _BINARY_FORMATS and (not is_text or _CONTROL_CHARACTER.search(key)):
        return _BINARY_FORMATS[len(key)]
    if not is_text:
        return "auto"
    if key[0] in b'"{':
        with suppress(*PARSE_ERRORS):
            _decode_json(key)
            return "json"
    return "text"


def decode_key(key: bytes, key_format: KeyFormat, decode_by_schema: Callable[[], Any]) -> Any:
    if key_format == "auto":
        raise _make_key_error("is binary, and not a 4-byte int, an 8-byte long or a 16-byte UUID")
    try:
        if key_format == "text":
            return key.decode()
        if key_format == "json":
            return _convert_to_scalar(unwrap_connect_payload(_decode_json(key)))
        if key_format == "registry":
            return _convert_to_scalar(decode_by_schema())
        if key_format == "decimal" or _BINARY_FORMATS.get(len(key)) == key_format:
            is_uuid = key_format == "uuid"
            return str(uuid.UUID(bytes=key) if is_uuid else int.from_bytes(key, signed=True))
        if key_format == "uuid":
            return str(uuid.UUID(key.decode()))
    except RecordRejectedError as error:
        raise _make_key_error(f"can't be read by its schema ({error.message})") from None
    except (TypeError, *PARSE_ERRORS):
        pass
    raise _make_key_error(f'is not in the format "{key_format}"')


def _convert_to_scalar(decoded: Any) -> Any:
    """A record of one field is that field, and a record of several is its canonical JSON."""
    if isinstance(decoded := convert_variable_scale(decoded), Mapping):
        if len(decoded) == 1:
            return _convert_to_scalar(*decoded.values())
        return _encode_json(decoded).decode()
    if isinstance(decoded, bytes) and len(decoded) == 16:
        return str(uuid.UUID(bytes=decoded))
    return decoded


def _is_utf8(key: bytes) -> bool:
    return key.isascii() or key.decode(errors="ignore").encode() == key


def _make_key_error(cause: str) -> RecordRejectedError:
    return RecordRejectedError(
        "bad_field",
        f'the record\'s key {cause}: set input.key_format to "text", "json", "int", "long", '
        '"uuid", "decimal" or "registry", as its producer writes it',
    )
