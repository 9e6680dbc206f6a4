"""Parses the text of table cells."""

import re
import unicodedata
from collections.abc import Iterable

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"})
_BOOLEANS = {"true": 1.0, "false": 0.0}
_DECIMAL_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})[.,]\d+([eE][+-]?\d\d?)?")
# A comma before exactly three digits may be a thousands separator, so it doesn't match.
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,})|\d,\d+[eE][+-]?\d+)")
_DECIMAL_POINT = re.compile(r"[+-]?\d*\.\d+([eE][+-]?\d+)?")
_FORMATTED_NUMBER = re.compile(r"[^\w#]{0,3}\d+([\s.,'’]\d{3})*([.,]\d+)?\s?(\W{0,2}|[a-zµ°]{1,3})")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def parse_number(cell: str, decimal_comma: bool) -> float | None:
    cell = cell.strip().replace("−", "-")
    if "_" in cell or (decimal_comma and "." in cell):
        return None
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return _BOOLEANS.get(cell.lower())


def is_formatted_number(cell: str) -> bool:
    """Match $1,200.50, (3.1), 15% or 12 kg: numbers that can't be parsed unambiguously."""
    return _FORMATTED_NUMBER.fullmatch(cell.strip()) is not None


def is_compact_date(text: str) -> bool:
    return len(text) == len("20240131") and text.isdecimal() and text.startswith(("19", "20"))


def uses_decimal_comma(cells: Iterable[str]) -> bool:
    margin = 0
    for cell in map(str.strip, cells):
        margin += bool(_DECIMAL_COMMA.fullmatch(cell)) - bool(_DECIMAL_POINT.fullmatch(cell))
    return margin > 0


def normalize_text(cell: str, decimal_comma: bool = False) -> str:
    """Normalize a label or attribute. As in JSON, 7.0 is 7, 007 is not, and True is true."""
    cell = unicodedata.normalize("NFC", cell.strip())
    if cell in ("True", "TRUE", "False", "FALSE"):
        return cell.lower()
    if _DECIMAL_NUMBER.fullmatch(cell):
        value = parse_number(cell, decimal_comma)
        if value is not None and value.is_integer() and abs(value) < 2**53:
            return str(int(value))
    return cell
