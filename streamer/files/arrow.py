"""Streams Parquet and Arrow files as rows of text, so that they give what the same CSV gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from conformal.settings import MAX_FEATURES
from streamer.errors import StreamerError
from streamer.files.layout import NumberedRow, TableLayout, read_sample
from streamer.files.lines import InputFile
from streamer.files.signatures import ArrowFormat

_BATCH_ROWS = 1_024
_BATCH_CELLS = 2**18


class ArrowFile:
    """A struct's fields become the columns `name.field`, and a list's numbers `name[index]`."""

    def __init__(self, file: InputFile, file_format: ArrowFormat) -> None:
        self._file, self._format = file, file_format
        self.skipped_names: list[str] = []  # of columns whose type has no text form
        self._list_lengths: dict[int, int] = {}  # by column index
        self._indices: list[int] = []
        self.layout = self._detect_layout()

    def read_rows(self) -> Iterator[NumberedRow]:
        """A row whose list has another length than the first row's gets another width."""
        number, width = 0, len(self._indices) + sum(self._list_lengths.values())
        with self._translate_errors():
            for table in self._read_tables():
                for batch in table.to_batches(max(1, _BATCH_CELLS // width)):
                    columns = [_convert_to_text(batch.column(index)) for index in self._indices]
                    for row in zip(*columns, strict=True):
                        number += 1
                        yield number, _flatten_row(row) if self._list_lengths else list(row)
        self._file.bytes_read, self._file.line_count = self._file.size, number

    def _detect_layout(self) -> TableLayout:
        with self._translate_errors():
            table = next((each for each in self._read_tables() if len(each)), None)
        if table is None:
            raise StreamerError(f"{self._file.name} has no rows")
        header, numeric = [], []
        for index, column in enumerate(table.schema):
            names, value_type = [column.name], column.type
            if _is_number_list(value_type):
                lengths = pc.list_value_length(table.column(index)).drop_null()
                length = self._list_lengths[index] = lengths[0].as_py() if len(lengths) else 0
                if length > MAX_FEATURES:
                    message = f"{column.name[:40]!r} has more than {MAX_FEATURES:,} numbers"
                    raise StreamerError(f"{self._file.name}: column {message}")
                names, value_type = [f"{column.name}[{i}]" for i in range(length)], pa.float32()
            elif _lacks_text_form(value_type):
                self.skipped_names.append(column.name)
                continue
            self._indices.append(index)
            header += names
            numeric += [_is_number(value_type)] * len(names)
        if not header:
            raise StreamerError(f"{self._file.name} has no column of numbers or text")
        sample = [row for _, row in read_sample(self.read_rows()) if len(row) == len(header)]
        return TableLayout("", False, len(header), header, 1, sample, numeric, [])

    def _read_tables(self) -> Iterator[Any]:
        with self._file.open_binary() as stream:
            if self._format == "parquet":
                parquet = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
                batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            elif self._format == "ipc":
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            for batch in batches:
                table = pa.Table.from_batches([batch])
                while any(map(pa.types.is_struct, table.schema.types)):
                    table = table.flatten()
                self._file.bytes_read = min(stream.tell(), self._file.size)
                yield table

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, EOFError, UnicodeError) as error:
            kind = "Parquet" if self._format == "parquet" else "Arrow"
            raise StreamerError(f"{self._file.name} can't be read as {kind}: {error}") from None


def _is_number(value_type: Any) -> bool:
    types = pa.types
    checks = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    return any(check(value_type) for check in checks)


def _is_number_list(value_type: Any) -> bool:
    is_list = isinstance(value_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and _is_number(value_type.value_type)


def _lacks_text_form(value_type: Any) -> bool:
    types = pa.types
    checks = types.is_nested, types.is_binary, types.is_large_binary, types.is_fixed_size_binary
    is_opaque = isinstance(value_type, pa.BaseExtensionType) and not _is_uuid(value_type)
    return is_opaque or any(check(value_type) for check in checks)


def _is_uuid(value_type: Any) -> bool:
    return getattr(value_type, "extension_name", None) == "arrow.uuid"


def _convert_to_text(column: Any) -> Any:
    """Null becomes an empty cell. A list column gives a list of cells for each row."""
    if _is_number_list(column.type):
        lists = column.cast(pa.large_list(pa.string())).to_pylist()
        return [[cell or "" for cell in cells or ()] for cells in lists]
    if _is_uuid(column.type):
        return [str(value or "") for value in column.to_pylist()]
    return column.cast(pa.string()).fill_null("").to_pylist()


def _flatten_row(row: tuple[str | list[str], ...]) -> list[str]:
    return [cell for value in row for cell in ([value] if isinstance(value, str) else value)]
