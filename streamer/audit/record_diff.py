"""Finds the first field in which two records differ."""

from typing import Any, NamedTuple

from msgspec import UNSET, DecodeError, json

# A record's key, value and headers.
Content = tuple[bytes | None, bytes | None, tuple[tuple[str, bytes | None], ...]]


class FieldChange(NamedTuple):
    field: str
    actual: Any
    expected: Any

    def __str__(self) -> str:
        actual, expected = _format_value(self.actual), _format_value(self.expected)
        return f"{self.field} is {actual}, and should be {expected}"


def find_first_change(actual: Content, expected: Content) -> FieldChange | None:
    """Return None if the keys and headers are equal, and the values are equivalent JSON."""
    if actual[0] != expected[0]:
        return FieldChange("key", actual[0], expected[0])
    if actual[2] != expected[2]:
        return FieldChange("headers", _format_headers(actual), _format_headers(expected))
    expected_value = json.decode(expected[1] or b"")
    try:
        return _compare_json("", json.decode(actual[1] or b""), expected_value)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return FieldChange("value", actual[1], expected_value)


def _format_headers(content: Content) -> list[str]:
    return [f"{name}={(data or b'').decode(errors='replace')}" for name, data in content[2]]


def _compare_json(path: str, actual: Any, expected: Any) -> FieldChange | None:
    if isinstance(actual, dict) and isinstance(expected, dict):
        children = [
            (f"{path}.{key}" if path else key, actual.get(key, UNSET), expected.get(key, UNSET))
            for key in expected | actual
        ]
    elif type(actual) is type(expected) is list and len(actual) == len(expected):
        pairs = enumerate(zip(actual, expected, strict=True))
        children = [(f"{path}[{index}]", *pair) for index, pair in pairs]
    elif actual == expected and isinstance(actual, bool) == isinstance(expected, bool):
        return None
    else:
        return FieldChange(path or "value", actual, expected)
    return next(filter(None, (_compare_json(*child) for child in children)), None)


def _format_value(value: Any) -> str:
    if value is UNSET:
        return "absent"
    if isinstance(value, bytes):
        value = value[:100].decode(errors="replace")
    text = json.encode(value).decode()
    return text if len(text) <= 80 else f"{text[:77]}..."
