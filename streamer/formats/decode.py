"""Decodes records into events. Invalid input becomes an UnreadableArrived, never an exception."""

from functools import partial
from typing import Literal

from conformal.text import is_missing_label
from streamer.config.load import Config
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import (
    ExampleArrived,
    LabelArrived,
    ObjectArrived,
    Position,
    RawRecord,
    RecordEvent,
    RetractionArrived,
    SkippedArrived,
    UnreadableArrived,
)
from streamer.formats import values
from streamer.formats.connect import ChangeEvent
from streamer.formats.envelope import EnvelopeBuilder
from streamer.formats.record import Record
from streamer.formats.record_parser import Headers, RecordParser, Source
from streamer.formats.values import MAX_ID_LENGTH, MAX_NAME_LENGTH, parse_text
from streamer.formats.values import DecoderUnavailable as DecoderUnavailable  # documented here

TopicRole = Literal["objects", "examples", "both"]


def format_position_id(source: Source) -> str:
    """Return the default id of a record that has no id field."""
    if isinstance(source, str):
        return source
    return f"{source.topic}-{source.partition}-{source.offset}"


def build_unreadable_event(
    error: RecordRejectedError, source: Source, time_ms: int
) -> UnreadableArrived:
    event_id = format_position_id(source)
    return UnreadableArrived(event_id, time_ms, source, error.reason, error.message)


class EventBuilder:
    """Builds events from parsed records, or raises RecordRejectedError."""

    def __init__(self, config: Config) -> None:
        self._fields = config.fields

    def build_object_event(self, record: Record, source: Source, time_ms: int) -> ObjectArrived:
        if record.features is None:
            raise self._make_error("features", "is missing", "bad_features")
        packed, names, categories = values.parse_features(record.features)
        return ObjectArrived(
            _resolve_id(record, source),
            time_ms,
            source,
            packed,
            names,
            values.parse_attributes(record.attributes),
            None if record.batch is None else parse_text(record.batch, "batch", MAX_ID_LENGTH),
            None if record.batch_size is None else values.parse_batch_size(record.batch_size),
            categories=categories,
        )

    def parse_label_revision(self, value: object) -> int:
        if type(value) is str and value.isdecimal() and len(value) < 20:  # as in a header
            value = int(value)
        if type(value) is not int or not 0 <= value < 2**63:
            raise self._make_error("label_revision", "must be an integer from 0 to 2**63 - 1")
        return value

    def build_example_event(self, record: Record, source: Source, time_ms: int) -> RecordEvent:
        """Build a complete example, a label or a retraction."""
        if (retract := values.parse_flag(record.retract)) is True:
            return RetractionArrived(self._require_id(record, "a retraction"), time_ms, source)
        if retract is not False:
            raise self._make_error("retract", "must be true or false")
        if record.label is None:
            raise self._make_error("label", "is missing")
        label = parse_text(record.label, "label", MAX_NAME_LENGTH)
        revision = record.label_revision
        revision = 0 if revision is None else self.parse_label_revision(revision)
        calibrate = record.calibrate is None or values.parse_flag(record.calibrate)
        if type(calibrate) is not bool:
            raise self._make_error("calibrate", "must be true or false")
        if record.features is None:
            object_id = self._require_id(record, "a label without features")
            return LabelArrived(
                object_id, time_ms, source, label, label_revision=revision, calibrate=calibrate
            )
        packed, names, categories = values.parse_features(record.features)
        event_id, attributes = (
            _resolve_id(record, source),
            values.parse_attributes(record.attributes),
        )
        return ExampleArrived(
            event_id,
            time_ms,
            source,
            label,
            packed,
            names,
            attributes,
            categories=categories,
            label_revision=revision,
            calibrate=calibrate,
        )

    def _require_id(self, record: Record, kind: str) -> str:
        if record.id is None:
            raise self._make_error("id", f"is missing, but {kind} requires it")
        return parse_text(record.id, "id", MAX_ID_LENGTH)

    def _make_error(self, field: str, cause: str, reason: str = "bad_field") -> RecordRejectedError:
        path = getattr(self._fields, field)
        setting = "" if path == field else f" (fields.{field} = {values.quote_name(path)})"
        return RecordRejectedError(reason, f"{field}{setting} {cause}")


class RecordDecoder:
    """Decodes Kafka records. Raises only DecoderUnavailable: retry that record later."""

    def __init__(self, config: Config) -> None:
        self.parser, self._builder = RecordParser(config), EventBuilder(config)
        self._envelopes = EnvelopeBuilder(config.output)
        self._declared_labels = config.model.labels
        self._is_change_stream = config.input.change_format is not None
        objects_role: TopicRole = "both" if len(config.kafka.input_topics) == 1 else "objects"
        self.decode_example = partial(self._decode_record, "examples")
        self.decode_object = partial(self._decode_record, objects_role)

    def _decode_record(
        self,
        role: TopicRole,
        key: bytes | None,
        value: bytes | None,
        headers: Headers | None,
        source: Source,
        time_ms: int,
    ) -> RecordEvent:
        headers = headers or ()
        try:
            if value is None:
                if self._is_change_stream:  # It follows a delete, for the sake of compaction.
                    return SkippedArrived(format_position_id(source), time_ms, source)
                raise RecordRejectedError("tombstone", "the record has no value")
            record, change = self.parser.parse_record(key, value, headers, source)
            if change is not None:
                event = self._build_change_event(role, record, change, source, time_ms)
            elif role == "objects" or (role == "both" and self._is_object(record)):
                event = self._builder.build_object_event(record, source, time_ms)
            else:
                event = self._builder.build_example_event(record, source, time_ms)
            if type(event) is ObjectArrived and (headers or self._envelopes.is_configured):
                decode = partial(self.parser.decode_passthrough_fields, value, headers, source)
                event.envelope = self._envelopes.build_envelope(
                    key, headers, decode if change is None else lambda: change.row
                )
        except RecordRejectedError as error:
            return build_unreadable_event(error, source, time_ms)
        if type(event) is LabelArrived and type(source) is Position:
            event.raw_record = RawRecord(key, value, list(headers))
            event.size_bytes = len(key or b"") + len(value)
            for name, content in headers:
                event.size_bytes += len(name) + len(content or b"")
        return event

    def _is_object(self, record: Record) -> bool:
        label = record.label
        has_no_label = label in (None, "") or is_missing_label(label, self._declared_labels)
        return has_no_label and values.parse_flag(record.retract) is False

    def _build_change_event(
        self, role: TopicRole, record: Record, change: ChangeEvent, source: Source, time_ms: int
    ) -> RecordEvent:
        is_insert = change.operation in ("c", "r")
        if change.operation == "d":
            record.retract = True
        elif role == "objects":
            record.label = None
        if self._is_object(record):
            if is_insert and role != "examples":
                return self._builder.build_object_event(record, source, time_ms)
            return SkippedArrived(format_position_id(source), time_ms, source)
        if not is_insert:
            # The label belongs to the features that were predicted, whatever the row holds now.
            record.features = None
            if record.label_revision is None:
                offset = source.offset if isinstance(source, Position) else 0
                record.label_revision = change.log_position or offset + 1
        return self._builder.build_example_event(record, source, time_ms)


def _resolve_id(record: Record, source: Source) -> str:
    if record.id is None:
        return format_position_id(source)
    return parse_text(record.id, "id", MAX_ID_LENGTH)
