"""Writes and reads journal exports: human-readable JSON Lines for `streamer replay`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import numpy as np

from streamer import __version__
from streamer.engine import SEMANTICS
from streamer.engine import events as ev
from streamer.engine.errors import RecordRejectedError
from streamer.errors import StreamerError
from streamer.files.export_schema import FORMAT_VERSION, ExportHeader, ExportLine
from streamer.formats import values

MAX_STEP_EVENTS = 4_000
MAX_STEP_BYTES = 32 * 2**20

_CHUNK_BYTES = 3 * 2**20  # archive bytes per line
_encode_json = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class StoredState:
    """A packed Engine state, from which a shard starts."""

    archive: bytes


ShardStep = tuple[int, list[ev.Event] | StoredState]  # a shard and its next input


class ExportWriter:
    """Each shard starts with `write_state`, or with a Reconfigured that holds its settings."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._write_line(ExportHeader(FORMAT_VERSION, __version__, SEMANTICS))

    def write_state(self, shard: int, archive: bytes) -> None:
        """Start the shard from a checkpoint: `archive` is the packed `engine.get_state()`."""
        self._write_archive(archive, shard=shard, is_state=True)

    def write(self, shard: int, events: Iterable[ev.Event]) -> None:
        """Append events in processing order, with a step's fits before its other events."""
        for event in events:
            if isinstance(event, ev.FitSupplied):
                self._write_archive(event.archive, shard=shard, fit_name=event.name)
            elif isinstance(event, ev.ModelActivated):
                self._write_archive(event.archive, shard=shard, request_id=event.request_id)
            elif isinstance(event, ev.StateImported):
                self.write_state(shard, event.archive)
            else:
                self._write_line(_build_line(event, shard))

    def _write_archive(self, archive: bytes, **fields: Any) -> None:
        for start in range(0, max(len(archive), 1), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            chunk = archive[start:end]
            self._write_line(ExportLine(archive=chunk, has_next_chunk=end < len(archive), **fields))

    def _write_line(self, line: ExportHeader | ExportLine) -> None:
        self._stream.write(_encode_json(line) + b"\n")


def parse_header(name: str, line: bytes) -> ExportHeader | None:
    """Return None unless `line` starts an export. Only newer format versions are refused."""
    try:
        header = msgspec.json.decode(line, type=ExportHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if header.format_version > FORMAT_VERSION:
        raise StreamerError(
            f"{name} has export format version {header.format_version}, but this release reads "
            f"up to version {FORMAT_VERSION}: use release {header.release} or later"
        )
    return header


def read_export(name: str, lines: Iterable[tuple[int, bytes]]) -> Iterator[ShardStep]:
    """Yield the steps in the numbered lines that follow the header."""
    decode = msgspec.json.Decoder(ExportLine).decode
    shard, step, step_bytes = 0, list[ev.Event](), 0
    chunks: list[bytes] = []
    for number, text in lines:
        try:
            line = decode(text)
            chunks.append(line.archive)
            if line.has_next_chunk:
                continue
            item = _build_item(line, b"".join(chunks))
        except (msgspec.DecodeError, RecordRejectedError, ValueError, RecursionError) as error:
            raise StreamerError(f"{name}, line {number}: the export is corrupt: {error}") from None
        chunks.clear()
        is_full = len(step) >= MAX_STEP_EVENTS or step_bytes > MAX_STEP_BYTES
        if step and (line.shard != shard or line.is_state or is_full):
            yield shard, step
            step, step_bytes = [], 0
        shard, step_bytes = line.shard, step_bytes + len(text)
        if isinstance(item, StoredState):
            yield shard, item
        else:
            step.append(item)
    if chunks:
        raise StreamerError(f"{name}: the export is truncated inside a fit or a state")
    if step:
        yield shard, step


def unpack_features(
    packed: bytes, names: values.Names | None, categories: values.Categories | None = None
) -> Any:
    """Return values that parse to the same raw row, rounded to six decimals where possible.

    A missing value stays NaN, which msgspec writes as null.
    """
    exact = np.frombuffer(packed, "<f4").astype(np.float64)
    rounded = exact.round(6)
    numbers = np.where(rounded.astype(np.float32) == exact, rounded, exact).tolist()
    return numbers if names is None else dict(zip(names, numbers, strict=True)) | (categories or {})


def _build_line(event: ev.Event, shard: int) -> ExportLine:
    match event:
        case ev.Tick():
            return ExportLine(tick_ms=event.time_ms, shard=shard)
        case ev.Reconfigured():
            return ExportLine(settings=event.settings, shard=shard)
        case ev.TrainingFailed():
            return ExportLine(
                failed_request_id=event.request_id, message=event.message, shard=shard
            )
        case ev.EndOfInput():
            return ExportLine(end_of_input=True, shard=shard)
    assert isinstance(event, ev.InputEvent)
    line = ExportLine(id=event.id, time_ms=event.time_ms, source=event.source, shard=shard)
    if isinstance(event, ev.ObjectArrived | ev.ExampleArrived):
        line.features = unpack_features(event.features, event.names, event.categories)
        line.attributes = event.attributes
    match event:
        case ev.ObjectArrived():
            line.batch, line.batch_size = event.batch, event.batch_size
            line.learn_only, line.envelope = event.learn_only, event.envelope
        case ev.ExampleArrived():
            line.label, line.label_revision = event.label, event.label_revision
            line.calibrate = event.calibrate
        case ev.LabelArrived():
            line.label, line.size_bytes = event.label, event.size_bytes
            line.label_revision, line.calibrate = event.label_revision, event.calibrate
        case ev.RetractionArrived():
            line.retract = True
        case ev.SkippedArrived():
            line.skipped = True
        case ev.UnreadableArrived():
            line.rejection_reason, line.message = event.reason, event.message
    return line


def _build_item(line: ExportLine, archive: bytes) -> ev.Event | StoredState:
    if line.id is not None and line.time_ms is not None and line.source is not None:
        return _build_record_event(line, (line.id, line.time_ms, line.source))
    if line.tick_ms is not None:
        return ev.Tick(line.tick_ms)
    if line.settings is not None:
        return ev.Reconfigured(line.settings)
    if line.fit_name is not None:
        return ev.FitSupplied(line.fit_name, archive)
    if line.request_id is not None:
        return ev.ModelActivated(line.request_id, archive)
    if line.failed_request_id is not None:
        return ev.TrainingFailed(line.failed_request_id, line.message)
    if line.is_state:
        return StoredState(archive)
    if line.end_of_input:
        return ev.EndOfInput()
    raise ValueError("an event requires id, time and source")


def _build_record_event(line: ExportLine, base: tuple[str, int, ev.Position | str]) -> ev.Event:
    if line.rejection_reason is not None:
        return ev.UnreadableArrived(*base, line.rejection_reason, line.message)
    if line.skipped:
        return ev.SkippedArrived(*base)
    if line.retract:
        return ev.RetractionArrived(*base)
    if line.features is None:
        if line.label is None:
            raise ValueError("an event requires features or a label")
        return ev.LabelArrived(
            *base, line.label, None, line.size_bytes, line.label_revision, line.calibrate
        )
    packed, names, categories = values.parse_features(line.features)
    if line.label is not None:
        return ev.ExampleArrived(
            *base,
            line.label,
            packed,
            names,
            line.attributes,
            categories=categories,
            label_revision=line.label_revision,
            calibrate=line.calibrate,
        )
    return ev.ObjectArrived(
        *base,
        packed,
        names,
        line.attributes,
        line.batch,
        line.batch_size,
        line.learn_only,
        envelope=line.envelope,
        categories=categories,
    )
