"""What a table's sampled values say about each column."""

import re
from collections.abc import Sequence
from typing import Literal

from streamer.files import cells
from streamer.files.layout import TableLayout

_MIN_UNIQUE_TEXTS = 100
_MIN_UNIX_TIME = 5e8  # seconds, in 1985
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?|\d\d?([/.])\d\d?\2\d{4}( \d.*)?")
_LABEL_NAME = re.compile(r"(?i)^y$|label|target|outcome|fraud|churn|verdict|diagnosis")


def is_row_index(layout: TableLayout, index: int) -> bool:
    """Data frames write their row numbers in a column without a name."""
    name = layout.header[index] if layout.header else None
    return name == "__index_level_0__" or (index == 0 and name in ("", "Unnamed: 0"))


def is_row_counter(layout: TableLayout, index: int) -> bool:
    first = layout.get_column_sample(index)[:20]
    return any(first == [str(start + row) for row in range(20)] for start in (0, 1))


def is_categorical(layout: TableLayout, index: int) -> bool:
    """Whether the column holds text or integers with few distinct values."""
    values = layout.get_column_sample(index)
    distinct = set(values)
    if not values or len(distinct) > max(5, len(values) // 2):
        return False
    if not layout.numeric[index]:
        return not holds_dates(values)
    numbers = [cells.parse_number(value, layout.decimal_comma) for value in distinct]
    return all(number is None or number.is_integer() for number in numbers)


def is_binary(layout: TableLayout, index: int) -> bool:
    distinct = {row[index] for row in layout.sample}
    return (
        2 <= len(distinct) <= 3
        and is_categorical(layout, index)
        and (sum(not cells.is_missing(value) for value in distinct) == 2)
    )


def has_label_name(layout: TableLayout, index: int) -> bool:
    return layout.header is not None and _LABEL_NAME.search(layout.header[index]) is not None


def holds_dates(values: Sequence[str]) -> bool:
    return 2 * sum(_DATE.fullmatch(value) is not None for value in values) > len(values)


def holds_unique_text(values: Sequence[str]) -> bool:
    return len(set(values)) == len(values) >= _MIN_UNIQUE_TEXTS


def find_formatted_number(layout: TableLayout, values: Sequence[str]) -> str | None:
    """Return a value such as $5, if most are such. A few repeated ones are categories, as 1st."""
    if len(set(values)) <= min(20, len(values) // 10):
        return None
    formatted = [value for value in values if cells.is_formatted_number(value)]
    if 2 * len(formatted) <= len(values):
        return None
    return next((v for v in formatted if cells.parse_number(v, layout.decimal_comma) is None), None)


def classify_time_column(layout: TableLayout, index: int) -> Literal["time", "feature", "either"]:
    """Small numbers are a measurement, but may be elapsed time if they never decrease."""
    values = layout.get_column_sample(index)
    parsed = (cells.parse_number(value, layout.decimal_comma) for value in values)
    numbers = [number for number in parsed if number is not None]
    if not layout.numeric[index] or not numbers or all(map(cells.is_compact_date, values)):
        return "time"
    if sorted(numbers)[len(numbers) // 2] >= _MIN_UNIX_TIME:
        return "time"
    return "either" if numbers == sorted(numbers) else "feature"
