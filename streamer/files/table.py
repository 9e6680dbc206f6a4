"""Tables: each row is an object, with its label if it has one."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence

from conformal.text import MISSING_LABELS
from streamer.config.load import Config
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import UnreadableArrived
from streamer.errors import StreamerError
from streamer.files import cells
from streamer.files.columns import ColumnMapping
from streamer.files.layout import NumberedRow, TableLayout, has_width
from streamer.files.lines import InputFile
from streamer.files.protocol import Row
from streamer.files.row_ids import RowIdGenerator
from streamer.files.times import TimestampParser
from streamer.formats import values
from streamer.formats.decode import EventBuilder, build_unreadable_event
from streamer.formats.record import Record
from streamer.formats.values import make_malformed_error, quote_name

_TOTAL_MARKERS = ("total", "totals", "sum", "grand total")


class TableReader:
    def __init__(
        self,
        file: InputFile,
        layout: TableLayout,
        read_cells: Callable[[], Iterator[NumberedRow]],
        columns: ColumnMapping,
        config: Config,
    ) -> None:
        self._file, self._layout, self._columns = file, layout, columns
        self._builder, self._declared_labels = EventBuilder(config), config.model.labels or ()
        # The extra index makes itemgetter return a tuple even for a single feature.
        self._select_cells = operator.itemgetter(*columns.features, 0)
        self._read_cells, self._first_name = read_cells, layout.header and layout.header[0]
        is_numeric = all(layout.numeric[index] for index in columns.features)
        self._has_plain_numbers = is_numeric and not layout.decimal_comma
        self._validate_time_column(columns.time)
        self._validate_time_column(columns.label_time)
        if columns.label is not None:
            sample = {row[columns.label].strip() for row in layout.sample}
            for marker in sorted(sample.intersection(MISSING_LABELS) - set(self._declared_labels)):
                columns.notes.append(f"{marker!r} is read as no label, unless model.labels has it")

    def _validate_time_column(self, index: int | None) -> None:
        """Raise one error for a mostly invalid column, instead of rejecting every row."""
        if index is None:
            return
        times, errors = TimestampParser(), []
        sample = self._layout.get_column_sample(index)[:20]
        for cell in sample:
            try:
                times.parse_timestamp_ms(cell)
            except RecordRejectedError as error:
                errors.append(f"{quote_name(cell)}, but {error.message}")
        if 2 * len(errors) > len(sample):
            raise StreamerError(
                f"{self._file.name}: {self._layout.describe_column(index)} holds {errors[0]}. "
                "Rewrite it, or give --ignore-column or --feature-column"
            )

    def read_rows(self, times: TimestampParser) -> Iterator[Row | UnreadableArrived]:
        rows, unit = self._read_cells(), "row" if self._file.is_binary else "line"
        row_ids, label_times = RowIdGenerator(), TimestampParser()
        for number, (line, row) in enumerate(rows, start=1):
            source = f"{self._file.name}, {unit} {line}"
            try:
                item = self._parse_row(row, number, source, times, row_ids)
                if self._columns.label_time is not None and item.label is not None:
                    label_time_ms = self._parse_label_time(row, label_times)
                    item.label_time_ms = max(label_time_ms, item.object.time_ms)
                yield item
            except RecordRejectedError as error:
                yield build_unreadable_event(error, source, times.last_timestamp_ms)

    def _parse_row(
        self,
        row: list[str],
        number: int,
        source: str,
        times: TimestampParser,
        row_ids: RowIdGenerator,
    ) -> Row:
        columns, width = self._columns, self._layout.width
        if not has_width(row, width):
            raise make_malformed_error(f"the row has {len(row)} cells, expected {width}")
        label = self._parse_label(row)
        if label is None and row[0].strip().lower() in _TOTAL_MARKERS:
            raise make_malformed_error("the row holds totals")
        if (
            row[0].strip() == self._first_name
            and list(map(str.strip, row[:width])) == self._layout.header
        ):
            raise make_malformed_error("the row repeats the header")
        if label is None and self._is_remark(row):
            raise make_malformed_error("the row holds only a remark")
        record = Record(
            id=self._parse_text(row, columns.id),
            features=self._parse_features(row),
            batch=self._parse_text(row, columns.batch),
            batch_size=self._parse_text(row, columns.batch_size),
        )
        if columns.attributes:
            record.attributes = {n: self._parse_text(row, i) for n, i in columns.attributes.items()}
        time = self._parse_text(row, columns.time)
        time_ms = times.parse_timestamp_ms(time)
        event = self._builder.build_object_event(record, source, time_ms)
        event.names = columns.names
        if record.id is None and label is not None:
            event.id = row_ids.generate_id(event, label, time is not None)
        elif record.id is None:
            event.id = self._file.generate_id(number)
        return Row(event, label, self._parse_revision(row))

    def _parse_revision(self, row: list[str]) -> int:
        text = self._parse_text(row, self._columns.label_revision)
        if text is None or cells.is_missing(text):
            return 0
        is_integer = text.isdecimal() and len(text) < 20
        return self._builder.parse_label_revision(int(text) if is_integer else text)

    def _parse_label_time(self, row: list[str], label_times: TimestampParser) -> int:
        index = self._columns.label_time
        assert index is not None
        try:
            return label_times.parse_timestamp_ms(self._parse_text(row, index) or "")
        except RecordRejectedError as error:
            found = quote_name(row[index].strip()) if row[index].strip() else "nothing"
            message = f"{self._layout.describe_column(index)} holds {found}, but {error.message}"
            raise RecordRejectedError(error.reason, message) from None

    def _is_remark(self, row: list[str]) -> bool:
        """Spreadsheets pad a footnote with separators."""
        if len(row) < 3 or any(map(str.strip, row[1:])):
            return False
        return cells.parse_number(row[0], self._layout.decimal_comma) is None

    def _parse_text(self, row: list[str], index: int | None) -> str | None:
        if index is None:
            return None
        return cells.normalize_text(row[index], self._layout.decimal_comma) or None

    def _parse_label(self, row: list[str]) -> str | None:
        index = self._columns.label
        if index is None or (label := self._parse_text(row, index)) is None:
            return None
        is_missing_number = self._layout.numeric[index] and cells.is_missing(label)
        if (is_missing_number or label in MISSING_LABELS) and label not in self._declared_labels:
            return None
        return values.parse_text(label, "label", values.MAX_NAME_LENGTH)

    def _parse_features(self, row: list[str]) -> tuple[float, ...] | dict[str, float | str | None]:
        feature_cells: Sequence[str] = self._select_cells(row)[:-1]
        if self._has_plain_numbers:
            try:
                numbers = tuple(map(float, feature_cells))
                if math.isfinite(sum(numbers)):
                    return numbers
            except ValueError:
                pass  # The slow path parses rarer notations, or reports the invalid cell.
        if (names := self._columns.names) is None:
            return tuple(map(self._parse_number, feature_cells, self._columns.features))
        parsed = map(self._parse_named_cell, feature_cells, self._columns.features)
        return dict(zip(names, parsed, strict=True))

    def _parse_named_cell(self, cell: str, index: int) -> float | str | None:
        """Text is left to the rules of events, except for notations that only tables have."""
        layout = self._layout
        if not layout.numeric[index] and not (layout.decimal_comma and "," in cell):
            return cell
        if (number := cells.parse_number(cell, layout.decimal_comma)) is not None:
            return number
        if layout.numeric[index] and cells.is_missing(cell):
            return None
        is_ambiguous = layout.numeric[index] and cells.is_formatted_number(cell)
        return self._parse_number(cell, index) if is_ambiguous else cell

    def _parse_number(self, cell: str, index: int) -> float:
        number = cells.parse_number(cell, self._layout.decimal_comma)
        if number is None or not math.isfinite(number):
            found = quote_name(cell.strip()) if cell.strip() else "nothing"
            message = f"{self._layout.describe_column(index)} holds {found}, not a finite number"
            raise RecordRejectedError("bad_features", message)
        return number
