"""Validates and converts the values of a record's fields, in any input format.

Messages appear in logs and headers, so they never contain a field's value.
"""

import binascii
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from conformal.encoding.cells import encode_category, parse_cell
from conformal.settings import MAX_FEATURES
from conformal.text import convert_to_text
from streamer.engine.errors import RecordRejectedError
from streamer.engine.settings import MAX_BATCH_SIZE
from streamer.errors import StreamerError

MAX_RECORD_BYTES = 8 * 2**20
MAX_ID_LENGTH = 1_024  # also limits batch names
MAX_NAME_LENGTH = 256  # limits labels, feature names and attribute names
MAX_ATTRIBUTE_LENGTH = 1_024
MAX_ATTRIBUTES = 64

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity

# Parsers raise these for invalid bytes. Any other exception is a bug, and stops the process.
PARSE_ERRORS = (ValueError, LookupError, EOFError, ArithmeticError, RecursionError, struct.error)

Features = tuple[float, ...] | dict[str, Any] | str | bytes
Names = tuple[str, ...]
Categories = dict[str, str]  # by feature name


class DecoderUnavailable(StreamerError):
    """A dependency of the decoder is unavailable. The record may be valid: retry it later."""


def make_malformed_error(message: str) -> RecordRejectedError:
    return RecordRejectedError("malformed", message)


def quote_name(name: object) -> str:
    """Quote user text for a message, truncated and with control characters escaped."""
    return repr(name if len(name := str(name)) <= 40 else f"{name[:39]}…")


def require_record_size(value: bytes) -> bytes:
    if len(value) > MAX_RECORD_BYTES:
        raise RecordRejectedError("too_large", f"the record exceeds {MAX_RECORD_BYTES:,} bytes")
    return value


def parse_text(value: object, field: str, max_length: int) -> str:
    if type(value) is str:
        if 0 < len(value) <= max_length:
            return value
        if not value:
            raise RecordRejectedError("bad_field", f"{field} is empty")
        raise RecordRejectedError("too_large", f"{field} is longer than {max_length:,} characters")
    if type(value) is Decimal and value.is_finite() and abs(value.adjusted()) < max_length:
        whole, _, fraction = f"{value:f}".partition(".")
        value = f"{whole}.{fraction.rstrip('0')}".removesuffix(".")
    try:
        text = convert_to_text(value)
    except ValueError:
        message = f"{field} must be text, a number or a boolean"
        raise RecordRejectedError("bad_field", message) from None
    return parse_text(str(text), field, max_length)


def parse_flag(value: object) -> bool | None:
    """An absent flag is false, and an invalid one None. Headers and Debezium spell it as text."""
    if type(value) is str:
        return {"true": True, "false": False}.get(value.lower())
    return bool(value) if value is None or type(value) is bool else None


def parse_batch_size(value: object) -> int:
    digits = parse_text(value, "batch_size", MAX_NAME_LENGTH)
    if not digits.isdecimal() or (size := int(digits)) == 0:
        raise RecordRejectedError("bad_field", "batch_size must be a positive integer")
    if size > MAX_BATCH_SIZE:
        raise RecordRejectedError("too_large", f"batch_size exceeds {MAX_BATCH_SIZE:,}")
    return size


def parse_attributes(values: object) -> dict[str, str] | None:
    if values is None:
        return None
    if not isinstance(values, dict):
        raise RecordRejectedError("bad_field", "attributes must be an object of names and values")
    if len(values) > MAX_ATTRIBUTES:
        raise RecordRejectedError("too_large", f"there are more than {MAX_ATTRIBUTES} attributes")
    attributes = {}
    for name, value in values.items():
        if value is None:
            continue
        if type(value) is not str or len(value) > MAX_ATTRIBUTE_LENGTH:
            value = parse_text(value, f"attribute {quote_name(name)}", MAX_ATTRIBUTE_LENGTH)
        attributes[parse_text(name, "an attribute's name", MAX_NAME_LENGTH)] = value
    return attributes or None


def parse_features(value: Features) -> tuple[bytes, Names | None, Categories | None]:
    """Return a raw row, ordered by name if it has names. Only named values can be non-numeric."""
    if isinstance(value, tuple):
        return pack_float32(value), None, None
    if isinstance(value, dict):
        return _parse_named_features(value)
    try:
        packed = binascii.a2b_base64(value, strict_mode=True) if isinstance(value, str) else value
    except ValueError:
        raise RecordRejectedError("bad_features", "features is text, but not base64") from None
    if len(packed) % 4:
        raise RecordRejectedError("bad_features", "features is not a multiple of 4 bytes long")
    _require_dimension(len(packed) // 4)
    require_finite(packed)
    return packed, None, None


def _parse_named_features(features: dict[str, Any]) -> tuple[bytes, Names, Categories | None]:
    _require_dimension(len(features))
    names, get_values = _sort_names(tuple(features))
    cells = get_values(features)
    try:
        if math.isfinite(sum(cells)):
            return _get_packer(len(cells))(*cells), names, None
    except (TypeError, ArithmeticError, ValueError, struct.error):
        pass  # Not all are plain numbers.
    numbers, categories = [], {}
    for name, value in zip(names, cells, strict=True):
        try:
            cell = parse_cell(value)
        except OverflowError:
            cell = math.inf
        except ValueError as error:
            raise RecordRejectedError(
                "bad_features", f"feature {quote_name(name)} {error}"
            ) from None
        if isinstance(cell, str):
            categories[name], cell = cell, encode_category(cell)
        elif abs(cell) >= _FLOAT32_OVERFLOW:
            message = f"feature {quote_name(name)} is infinite, or overflows float32"
            raise RecordRejectedError("bad_features", message)
        numbers.append(cell)
    return pack_float32(numbers), names, categories or None


def pack_float32(numbers: Sequence[float]) -> bytes:
    try:
        return _get_packer(len(numbers))(*numbers)
    except OverflowError:
        raise RecordRejectedError("bad_features", "a feature overflows float32") from None


def require_finite(packed: bytes) -> None:
    if not np.isfinite(np.frombuffer(packed, "<f4")).all():
        raise RecordRejectedError("bad_features", "a feature is NaN or infinite")


@functools.lru_cache(maxsize=16)
def _get_packer(dimension: int) -> Callable[..., bytes]:
    _require_dimension(dimension)
    return struct.Struct(f"<{dimension}f").pack


@functools.lru_cache(maxsize=16)
def _sort_names(keys: Names) -> tuple[Names, Callable[[dict[str, Any]], Any]]:
    """Cached, so that events share one tuple of names."""
    names = tuple(sorted(parse_text(key, "a feature's name", MAX_NAME_LENGTH) for key in keys))
    if len(names) == 1:
        return names, lambda named: tuple(named.values())
    return names, operator.itemgetter(*names)


def _require_dimension(dimension: int) -> None:
    if dimension == 0:
        raise RecordRejectedError("bad_features", "features is empty")
    if dimension > MAX_FEATURES:
        raise RecordRejectedError("too_large", f"there are more than {MAX_FEATURES:,} features")
