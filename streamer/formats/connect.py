"""Kafka Connect's JSON wrapper and Debezium's change events."""

import base64
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from streamer.engine.errors import RecordRejectedError
from streamer.formats.values import PARSE_ERRORS, make_malformed_error

_CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_SCALE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_ROW_FIELDS = {"c": "after", "r": "after", "u": "after", "d": "before"}


class ChangeEvent(NamedTuple):
    operation: str  # Debezium's `op`: c (insert), r (snapshot), u (update) or d (delete)
    row: Mapping[str, Any]
    log_position: int | None  # PostgreSQL's log sequence number


def has_connect_wrapper(decoded: Any) -> bool:
    return isinstance(decoded, Mapping) and decoded.keys() == {"schema", "payload"}


def unwrap_connect_payload(decoded: Any) -> Any:
    """Remove the wrapper that `JsonConverter` adds under `schemas.enable`, if there is one."""
    if not has_connect_wrapper(decoded):
        return decoded
    try:
        return _restore_decimals(decoded["payload"], decoded["schema"] or {})
    except (TypeError, AttributeError, *PARSE_ERRORS):
        raise make_malformed_error("the payload doesn't match its Connect schema") from None


def is_change_event(decoded: Any) -> bool:
    return isinstance(decoded, Mapping) and "op" in decoded and "source" in decoded


def parse_change_event(decoded: Any) -> ChangeEvent:
    if not is_change_event(decoded := unwrap_connect_payload(decoded)):
        raise make_malformed_error(
            'the record lacks Debezium\'s "op" and "source": remove the connector\'s '
            "ExtractNewRecordState transform, or unset input.change_format"
        )
    operation, source = str(decoded["op"]), decoded["source"]
    if operation not in _ROW_FIELDS:
        raise RecordRejectedError("bad_field", "op is not an insert, a read, an update or a delete")
    row = decoded.get(_ROW_FIELDS[operation]) or {}
    if not isinstance(row, Mapping):
        raise make_malformed_error(f"{_ROW_FIELDS[operation]} must be an object of named columns")
    position = source.get("lsn") if isinstance(source, Mapping) else None
    columns = {name: convert_variable_scale(value) for name, value in row.items()}
    return ChangeEvent(operation, columns, position if type(position) is int else None)


def convert_variable_scale(value: Any) -> Any:
    """Convert Debezium's form of a NUMERIC column that has no declared scale."""
    match value:
        case {"scale": int(scale), "value": bytes(unscaled)} if len(value) == 2:
            return build_decimal(unscaled, scale)
    return value


def build_decimal(unscaled: bytes, scale: int) -> Decimal:
    try:
        return Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}")
    except PARSE_ERRORS:
        raise make_malformed_error("a decimal is out of range") from None


def _restore_decimals(value: Any, schema: Mapping[str, Any]) -> Any:
    """`JsonConverter` writes a decimal as base64, which would otherwise be read as a category."""
    if schema.get("name") == _CONNECT_DECIMAL and isinstance(value, str):
        return build_decimal(base64.b64decode(value), int(schema["parameters"]["scale"]))
    if not isinstance(value, Mapping):
        return value
    if schema.get("name") == _VARIABLE_SCALE_DECIMAL:
        return build_decimal(base64.b64decode(value["value"]), int(value["scale"]))
    fields = {field["field"]: field for field in schema.get("fields", ())}
    return {name: _restore_decimals(item, fields.get(name, {})) for name, item in value.items()}
