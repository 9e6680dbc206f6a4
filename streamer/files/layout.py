"""Detects a table's separator, header and decimal mark from its first rows."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile

from streamer.errors import StreamerError
from streamer.files import cells
from streamer.files.lines import InputFile
from streamer.formats.values import quote_name

SAMPLE_ROWS = 2_000
_SAMPLE_CHARACTERS = 4_000_000
_PROBE_ROWS = 50
_PROBE_CELLS = 5_000
_SEPARATORS = "\t;,|"

NumberedRow = tuple[int, list[str]]


@dataclass(frozen=True)
class TableLayout:
    separator: str
    decimal_comma: bool
    width: int
    header: list[str] | None
    first_line: int  # line number of the first data row
    sample: list[list[str]]  # the first rows that have the table's width
    numeric: list[bool]  # for each column
    skipped_lines: list[int]  # lines above the data, other than the header

    def get_column_sample(self, index: int) -> list[str]:
        """Return the column's sampled values, except missing ones."""
        return [row[index].strip() for row in self.sample if not cells.is_missing(row[index])]

    def describe_column(self, index: int) -> str:
        named = self.header is not None and self.header[index]
        return f"column {quote_name(named)}" if named else f"column {index}"


def read_rows(file: InputFile, separator: str, first_line: int = 1) -> Iterator[NumberedRow]:
    """Yield each non-empty row with the number of its first line."""

    def read_text() -> Iterator[str]:
        for number, line in islice(file.read_lines(), first_line - 1, None):
            if not line.isascii():
                file.require_text(number, line)
            yield line

    reader = csv.reader(read_text(), delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise file.make_error(line, f"unbalanced quote or oversized cell: {error}") from None


def has_width(row: list[str], width: int) -> bool:
    """Ignore empty cells beyond `width`, which trailing separators produce."""
    return len(row) == width or (len(row) > width and not any(map(str.strip, row[width:])))


def detect_layout(file: InputFile, known_names: Collection[str]) -> TableLayout:
    """`known_names`, in lower case, identify a header even if its other names are numbers."""
    separator = _detect_separator(file)
    rows = read_sample(read_rows(file, separator))
    if not rows:
        raise StreamerError(f"{file.name} has no rows")
    modal_length = _find_modal_length(row for _, row in rows)
    width = max(_get_trimmed_length(row) for _, row in rows if len(row) == modal_length)
    full_rows = [row for _, row in rows if has_width(row, width)]
    body = full_rows[1:] or full_rows
    probe = body[: max(5, min(_PROBE_ROWS, _PROBE_CELLS // width))]
    decimal_comma = cells.uses_decimal_comma(chain.from_iterable(probe))
    numeric = [_is_numeric(body, index, decimal_comma) for index in range(width)]
    if not any(numeric) and (separator == " " or len(rows) < 2):
        raise StreamerError(
            f"{file.name} has no rows of plain numbers: it must be JSON Lines, or a table "
            "separated by commas, semicolons, tabs, bars or spaces"
        )
    preamble = list(
        takewhile(lambda row: _is_preamble(row[1], numeric, decimal_comma, known_names), rows)
    )
    if not any(numeric) and not any(has_width(row, width) for _, row in preamble):
        preamble = rows[: len(preamble) + 1]  # Categories need names, so there must be a header.
    if len(preamble) == len(rows):
        raise StreamerError(f"{file.name} has no rows below its header")
    header_line, header = _select_header(file, preamble, width)
    return TableLayout(
        separator,
        decimal_comma,
        width,
        header,
        first_line=rows[len(preamble)][0],
        sample=[row for _, row in rows[len(preamble) :] if has_width(row, width)],
        numeric=numeric,
        skipped_lines=[line for line, _ in preamble if line != header_line],
    )


def _detect_separator(file: InputFile) -> str:
    """Return the separator that yields the most numbers, or a space if none splits the rows."""
    nonblank = (line for _, line in file.read_lines() if line.strip())
    lines = [line[:10_000] for line in islice(nonblank, _PROBE_ROWS)]
    numbers = {}
    for separator in _SEPARATORS:
        rows = [line.split(separator, 40) for line in lines]
        if 2 * sum(len(row) > 1 for row in rows) > len(rows):
            numbers[separator] = sum(
                cells.parse_number(cell.strip().strip('"'), "," in cell) is not None
                for row in rows
                for cell in row
            )
    return max(numbers, key=numbers.__getitem__, default=" ")


def read_sample(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    sample, characters = [], 0
    for line, row in islice(rows, SAMPLE_ROWS):
        sample.append((line, row))
        characters += len(row) + len("".join(row))
        if characters > _SAMPLE_CHARACTERS and len(sample) >= 5:
            break
    return sample


def _find_modal_length(rows: Iterable[list[str]]) -> int:
    lengths = Counter(map(len, rows))
    return max(lengths, key=lambda length: (lengths[length], length))


def _get_trimmed_length(row: list[str]) -> int:
    return next(length for length in range(len(row), 0, -1) if row[length - 1].strip())


def _is_numeric(rows: list[list[str]], index: int, decimal_comma: bool) -> bool:
    """Whether numbers are at least half of the column's first values."""
    present = (row[index] for row in rows if not cells.is_missing(row[index]))
    first = list(islice(present, 21))
    numbers = sum(cells.parse_number(cell, decimal_comma) is not None for cell in first)
    return 2 * numbers >= max(len(first), 1)


def _is_preamble(
    row: list[str], numeric: list[bool], decimal_comma: bool, known_names: Collection[str]
) -> bool:
    """Whether a row at the top is a title or a header, not data."""
    if all(map(cells.is_missing, row)):
        return True  # such as dashes for units
    is_text = [
        not cells.is_missing(c) and cells.parse_number(c, decimal_comma) is None for c in row
    ]
    if not has_width(row, len(numeric)):
        return 2 * sum(is_text) >= sum(not cells.is_missing(cell) for cell in row) and any(is_text)
    if any(cell.strip().lower() in known_names for cell in row):
        return True
    nonblank = [cell.strip() for cell in row if cell.strip()]
    if len(nonblank) > 3 and nonblank == [str(index) for index in range(len(nonblank))]:
        return True  # what pandas writes for columns without names
    in_numeric = [
        flag
        for flag, cell, is_numeric in zip(is_text, row, numeric, strict=False)
        if is_numeric and not cells.is_missing(cell)
    ]
    return 2 * sum(in_numeric) > len(in_numeric) or (len(nonblank) == 1 and is_text[0])


def _select_header(
    file: InputFile, preamble: list[NumberedRow], width: int
) -> tuple[int | None, list[str] | None]:
    """Return the line number and names of the `preamble` row that names the most columns."""
    headers = {}
    for line, row in preamble:
        names = [cells.normalize_text(cell) for cell in (row[1:] if row[0] == "#" else row)]
        if has_width(names, width) and 2 * sum(map(bool, names)) > width:
            headers[line] = [names[0].removeprefix("#").strip(), *names[1:width]]
    if headers:
        line = max(headers, key=lambda line: len(set(headers[line]) - {""}))
        return line, headers[line]
    if preamble and 2 * (count := _get_trimmed_length(preamble[-1][1])) > max(width, 2):
        message = f"the header names {count} columns, but rows have {width}"
        raise file.make_error(preamble[-1][0], message)
    return None, None
