"""Opens the files that a command was given, and reads them as one stream of events."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from streamer.config.load import Config
from streamer.engine import KNOWN_SEMANTICS
from streamer.engine.events import EndOfInput, Event, RecordEvent
from streamer.errors import ConfigError, StreamerError
from streamer.files import export, protocol
from streamer.files.columns import ColumnOptions, ColumnResolver
from streamer.files.export import MAX_STEP_BYTES, MAX_STEP_EVENTS, ShardStep
from streamer.files.export_schema import ExportHeader
from streamer.files.jsonl import read_json_lines
from streamer.files.layout import NumberedRow, TableLayout, detect_layout, read_rows
from streamer.files.lines import InputFile
from streamer.files.protocol import Item, Role
from streamer.files.shuffle import shuffle_items
from streamer.files.signatures import ArrowFormat, detect_arrow_format
from streamer.files.table import TableReader
from streamer.files.times import TimestampParser
from streamer.formats.display import format_count
from streamer.formats.values import quote_name

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_IS_EXPORT = "is an exported journal: only replay reads it"


@dataclass(frozen=True)
class FileOptions:
    columns: ColumnOptions = field(default_factory=ColumnOptions)
    role: Role = "online"
    shuffle: int | None = None  # the seed
    delay: int | None = None  # in rows
    predict_examples: bool = False
    encoding: str = "utf-8"


class FileSource(ExitStack):
    """Inspects all files up front, so that an error in any of them prevents the run.

    `training_paths` are read first, and are learned without being predicted.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        config: Config,
        options: FileOptions,
        training_paths: Sequence[Path] = (),
    ) -> None:
        super().__init__()
        self._notes: dict[InputFile, list[str]] = {}
        self.is_export = False
        self._shuffle_progress = 0.0
        self._config, self._options, self._training_count = config, options, len(training_paths)
        self._resolver = ColumnResolver(options.columns, config, options.role != "objects")
        with ExitStack() as cleanup:
            all_paths = (*training_paths, *paths)
            self.files = [InputFile(path, options.encoding, cleanup) for path in all_paths]
            self._tables = {f: table for f in self.files if (table := self._inspect_file(f))}
            self._reject_unused_options()
            self.push(cleanup.pop_all())

    def get_progress(self) -> float:
        """Return the fraction read, from 0 to 1."""
        fraction = sum(f.bytes_read for f in self.files) / sum(f.size for f in self.files)
        return fraction if self._options.shuffle is None else self._shuffle_progress

    def get_title(self) -> str:
        names = [file.name for file in self.files[self._training_count :]]
        return " and ".join(names) if len(names) <= 2 else f"{len(names):,} files"

    def describe_ranges(self) -> list[tuple[str, str]]:
        """Describe each file and the read options, for a report."""
        ranges = []
        for index, file in enumerate(self.files):
            details = [
                format_count(file.line_count, "row" if file.is_binary else "line"),
                *self._notes.get(file, ()),
            ]
            details += ["learned only"] * (index < self._training_count)
            ranges.append((file.name, "; ".join(details)))
        if self._options.shuffle is not None:
            ranges.append(("Order", f"shuffled with seed {self._options.shuffle}"))
        if self._options.delay is not None:
            ranges.append(("Labels", f"{self._options.delay:,} rows late"))
        if (column := self._options.columns.label_time) is not None:
            ranges.append(("Labels", f"at the times in column {quote_name(column)}"))
        return ranges

    def get_notes(self) -> list[str]:
        """Return the inferred choices for each file."""
        return [f"{file.name}: {'; '.join(notes)}" for file, notes in self._notes.items()]

    def read_events(self) -> Iterator[RecordEvent]:
        if self.is_export:
            raise StreamerError(f"{self.files[0].name} {_IS_EXPORT}")
        options, settings, times = self._options, self._config.engine, TimestampParser()
        self._shuffle_progress = 0.0
        for file in self.files:
            file.bytes_read = 0
        if self._training_count:
            items = self._read_items(self.files[: self._training_count], times)
            yield from protocol.generate_examples(items, settings)
        items = self._read_items(self.files[self._training_count :], times)
        if options.role == "examples":
            yield from protocol.generate_examples(items, settings)
        elif options.role == "objects":
            yield from protocol.generate_objects(items)
        else:
            items = protocol.convert_examples_to_rows(items) if options.predict_examples else items
            if options.columns.label_time is not None:
                yield from protocol.generate_timed_events(items)
            else:
                yield from protocol.generate_online_events(items, settings, options.delay)

    def read_steps(self) -> Iterator[ShardStep]:
        """Yield steps to replay. An export gets no EndOfInput: its open batches stay open."""
        if not self.is_export:
            return split_into_steps(itertools.chain(self.read_events(), [EndOfInput()]))
        lines = itertools.islice(_read_nonblank_lines(self.files[0]), 1, None)
        encoded = ((number, line.encode(errors="surrogateescape")) for number, line in lines)
        return export.read_export(self.files[0].name, encoded)

    def _read_items(self, files: list[InputFile], times: TimestampParser) -> Iterator[Item]:
        items = itertools.chain.from_iterable(self._read_file(file, times) for file in files)
        if self._options.shuffle is None:
            return items
        return shuffle_items(items, self._options.shuffle, self._set_shuffle_progress)

    def _set_shuffle_progress(self, fraction: float) -> None:
        self._shuffle_progress = fraction

    def _read_file(self, file: InputFile, times: TimestampParser) -> Iterator[Item]:
        times.begin_file()
        if file in self._tables:
            return self._tables[file].read_rows(times)
        return read_json_lines(file, self._config, times)

    def _inspect_file(self, file: InputFile) -> TableReader | None:
        """Return a reader for a table, and None for JSON Lines or an export."""
        if arrow_format := detect_arrow_format(file):
            return self._inspect_arrow_file(file, arrow_format)
        first_lines = list(itertools.islice(_read_nonblank_lines(file), 3))
        if not first_lines:
            raise StreamerError(f"{file.name} is empty")
        number, first = first_lines[0]
        if not first.lstrip().startswith("{"):
            file.require_text(number, first)
        if re.match(r"\s*(\[\s*([{\[]|$)|\{\s*$)", first):
            message = "JSON must have one event a line: `jq -c '.[]'` unpacks a list"
            raise file.make_error(number, message)
        if header := export.parse_header(file.name, first.encode(errors="surrogateescape")):
            self._accept_export(file, header)
            return None
        if file.suffixes & _JSON_SUFFIXES or any(t.lstrip()[0] == "{" for _, t in first_lines):
            return None
        layout = detect_layout(file, self._options.columns.get_known_names(self._config))
        skipped = ", ".join(map(str, layout.skipped_lines[:10]))
        notes = [f"lines above the data that were skipped: {skipped}"] if skipped else []
        read_cells = functools.partial(read_rows, file, layout.separator, layout.first_line)
        return self._build_reader(file, layout, read_cells, notes)

    def _inspect_arrow_file(self, file: InputFile, arrow_format: ArrowFormat) -> TableReader:
        from streamer.files.arrow import ArrowFile  # pyarrow is slow to import.

        file.is_binary = True
        arrow = ArrowFile(file, arrow_format)
        skipped = ", ".join(map(quote_name, arrow.skipped_names[:10]))
        notes = [f"left out for their types: {skipped}"] if skipped else []
        return self._build_reader(file, arrow.layout, arrow.read_rows, notes)

    def _build_reader(
        self,
        file: InputFile,
        layout: TableLayout,
        read_cells: Callable[[], Iterator[NumberedRow]],
        notes: list[str],
    ) -> TableReader:
        is_training = file in self.files[: self._training_count]
        columns = self._resolver.resolve_columns(file.name, layout, is_training)
        reader = TableReader(file, layout, read_cells, columns, self._config)
        self._notes[file] = [columns.describe_features(layout), *columns.notes, *notes]
        return reader

    def _reject_unused_options(self) -> None:
        options = self._options
        if not self._tables and options.columns != ColumnOptions():
            raise ConfigError("JSON Lines have no columns: name their fields under [fields]")
        is_reordered = (options.delay, options.shuffle) != (None, None)
        if options.columns.label_time is not None and (is_reordered or options.columns.no_labels):
            raise ConfigError("--label-time-column excludes --delay, --shuffle and --no-labels")
        if options.delay is not None and not (self._tables or options.predict_examples):
            raise ConfigError("--delay is for tables, or for examples with --predict-examples")

    def _accept_export(self, file: InputFile, header: ExportHeader) -> None:
        if len(self.files) > 1 or self._options != FileOptions(encoding=self._options.encoding):
            raise StreamerError(f"{file.name} {_IS_EXPORT}, alone and as it is")
        if header.semantics not in KNOWN_SEMANTICS:
            self._notes[file] = [
                f"release {header.release} exported it, and this one may predict differently"
            ]
        self.is_export = True


def split_into_steps(
    events: Iterable[Event], max_events: int = MAX_STEP_EVENTS
) -> Iterator[ShardStep]:
    """Split shard 0's events into steps, limited by `max_events` and MAX_STEP_BYTES."""
    step: list[Event] = []
    step_bytes = 0
    for event in events:
        step.append(event)
        step_bytes += len(getattr(event, "features", b""))
        if len(step) >= max_events or step_bytes > MAX_STEP_BYTES:
            yield 0, step
            step, step_bytes = [], 0
    if step:
        yield 0, step


def _read_nonblank_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in file.read_lines() if line.strip())
