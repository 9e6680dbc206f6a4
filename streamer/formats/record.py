"""Extracts a record's fields from the paths that `[fields]` configures."""

import codecs
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from streamer.config.input import RECORD_KEY, FieldSettings
from streamer.engine.errors import RecordRejectedError
from streamer.formats.values import make_malformed_error


class Record(msgspec.Struct, gc=False):
    """Only the features are typed. Other fields are validated if the event type uses them."""

    id: Any = None
    features: tuple[float, ...] | dict[str, Any] | str | None = None
    label: Any = None
    batch: Any = None
    batch_size: Any = None
    attributes: Any = None
    retract: Any = None
    time: Any = None
    label_revision: Any = None
    calibrate: Any = None


_FEATURES = tuple[float, ...] | dict[str, Any] | str
_JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_CONSTANTS = {b"NaN": b"null", b"Infinity": b'"inf"', b"-Infinity": b'"-inf"'}
_STRING_OR_CONSTANT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|NaN|-?Infinity', re.DOTALL)
_NOT_AN_OBJECT = "the record must be an object of named fields"
_OUT_OF_RANGE = "a number is beyond the range of float32"
_NOT_NUMBERS = (
    "features must be a list of numbers (none null, NaN or infinite), an object of named values, "
    "or base64"
)


def make_json_parser(fields: FieldSettings) -> Callable[[bytes], Record]:
    """Default field names decode directly into a Record, and other paths through a dict."""
    if all(path in (name, RECORD_KEY) for name, path in fields):
        decode = msgspec.json.Decoder(Record).decode
        return lambda value: parse_json(value, decode)
    extract_fields = FieldExtractor(fields)
    return lambda value: extract_fields(parse_json(value))


def parse_json(value: bytes, decode: Callable[[bytes], Any] = msgspec.json.decode) -> Any:
    value = value.removeprefix(codecs.BOM_UTF8)
    try:
        return decode(value)
    except _JSON_ERRORS as error:
        if (standard := replace_python_constants(value)) != value:
            return parse_json(standard, decode)
        raise _translate_json_error(value, error) from None


def replace_python_constants(value: bytes) -> bytes:
    """Python's `json` writes NaN and Infinity, which aren't JSON. NaN means a missing value."""
    if b"NaN" not in value and b"Infinity" not in value:
        return value
    return _STRING_OR_CONSTANT.sub(lambda match: _CONSTANTS.get(match[0], match[0]), value)


def has_registry_framing(value: bytes) -> bool:
    """The Schema Registry's framing is a zero byte, then the schema's id in four bytes."""
    return len(value) >= 5 and value[0] == 0


class FieldExtractor:
    """Builds a Record from any decoded mapping."""

    def __init__(self, fields: FieldSettings) -> None:
        self._paths = [getattr(fields, name) for name in Record.__struct_fields__]

    def __call__(self, decoded: object) -> Record:
        if not isinstance(decoded, Mapping):
            raise make_malformed_error(_NOT_AN_OBJECT)
        record = Record(*[_extract_field(decoded, path) for path in self._paths])
        if record.features is not None:
            record.features = _convert_features(record.features)
        return record


def _extract_field(decoded: Mapping[str, Any], path: str | tuple[str, ...]) -> Any:
    if isinstance(path, tuple):
        collected = {name: _extract_field(decoded, name) for name in path}
        return collected if any(value is not None for value in collected.values()) else None
    if path in decoded:
        value = decoded[path]
        value = value.tolist() if hasattr(value, "tolist") else value  # A plug-in may use NumPy.
        return None if isinstance(value, float) and math.isnan(value) else value
    head, dot, rest = path.partition(".")
    inner = decoded.get(head)
    return _extract_field(inner, rest) if dot and isinstance(inner, Mapping) else None


def _convert_features(features: Any) -> Any:
    if isinstance(features, bytes):
        return features
    try:
        return msgspec.convert(features, _FEATURES)
    except msgspec.ValidationError as error:
        if "out of range" in str(error):
            raise RecordRejectedError("bad_features", _OUT_OF_RANGE) from None
        raise RecordRejectedError("bad_features", _NOT_NUMBERS) from None


def _translate_json_error(value: bytes, error: Exception) -> RecordRejectedError:
    detail = str(error)
    if has_registry_framing(value):
        return make_malformed_error(
            "not JSON, but it has the Schema Registry's framing: "
            'set input.decoder = "registry" and input.registry_url'
        )
    if isinstance(error, RecursionError):
        return make_malformed_error("the JSON is nested too deeply")
    if isinstance(error, UnicodeDecodeError):
        return make_malformed_error("the JSON is not UTF-8")
    if "out of range" in detail:
        return RecordRejectedError("bad_features", _OUT_OF_RANGE)
    if isinstance(error, msgspec.ValidationError):
        if "$.features" in detail:
            return RecordRejectedError("bad_features", f"{_NOT_NUMBERS}: {detail}")
        return make_malformed_error(_NOT_AN_OBJECT)
    return make_malformed_error(f"not JSON: {detail.removeprefix('JSON is malformed: ')}")
