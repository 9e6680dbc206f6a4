"""Raw rows: float32 with one cell for each feature.

A cell is a finite number, a missing value or a category. The last two are quiet NaNs, whose payload
is a code: 0 for missing, or a hash of the category's text. So a row needs no dictionary, one column
can hold all three kinds, and a row of numbers is an ordinary vector. Copy cells, but do no
arithmetic on them.
"""

import datetime
import math
import re
import unicodedata
from decimal import Decimal
from functools import lru_cache
from numbers import Real

import numpy as np
from xxhash import xxh3_64_intdigest

from conformal.arrays import Ints, Vectors
from conformal.text import convert_to_text

CODE_BITS = 22
CODE_MASK = 2**CODE_BITS - 1
MISSING_CODE = 0
MISSING_BYTES = np.array(np.nan, "<f4").tobytes()
MAX_CATEGORY_LENGTH = 256  # longer text is truncated

# In lower case. "None" is absent: it is a common category, as in "insurance: None".
MISSING_TEXTS = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})

_NUMBER_TYPES = (float, int, Real, Decimal, np.bool_)
_QUIET_NAN = 0x7FC00000
_BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[iI]nf|Infinity)", re.ASCII)


def parse_cell(value: object) -> float | str:
    """Return a number, NaN for a missing value, or a category's text.

    >>> [parse_cell(value) for value in (3, True, " 12.50", "FALSE", "web ", None, "NA")]
    [3.0, 1.0, 12.5, 0.0, 'web', nan, nan]
    """
    if type(value) is str:
        return _parse_text(value[: 4 * MAX_CATEGORY_LENGTH])
    if value is None:
        return math.nan
    if isinstance(value, _NUMBER_TYPES):
        return math.nan if math.isnan(number := float(value)) else number
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    try:
        return _parse_text(convert_to_text(value))
    except ValueError:
        kind = type(value).__name__
        raise ValueError(f"is a {kind}, not a number, a boolean, text or null") from None


@lru_cache(maxsize=4096)
def _parse_text(text: str) -> float | str:
    if not text.isascii():  # Composed and decomposed accents must give one category.
        text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())
    text = text.strip()[:MAX_CATEGORY_LENGTH].rstrip()
    if (lowered := text.lower()) in MISSING_TEXTS:
        return math.nan
    return float(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(lowered, text)


@lru_cache(maxsize=4096)
def encode_category(text: str) -> float:
    """Return the category's cell. Conversion between float32 and float64 keeps its payload."""
    code = xxh3_64_intdigest(text.encode()) % CODE_MASK + 1
    return float(build_cells(np.array([code]))[0])


def build_cells(codes: Ints) -> Vectors:
    return (codes.astype(np.uint32) | np.uint32(_QUIET_NAN)).view(np.float32)


def get_codes(cells: Vectors) -> Ints:
    """Return the code of each cell. It is meaningless where the cell is a number."""
    return np.asarray(cells.view(np.uint32) & CODE_MASK, np.int64)


def resize_rows(rows: Vectors, width: int) -> Vectors:
    """Drop the columns beyond `width`, or append missing ones."""
    if rows.shape[1] == width:
        return rows
    resized = np.full((len(rows), width), np.nan, np.float32)
    resized[:, : rows.shape[1]] = rows[:, :width]
    return resized
