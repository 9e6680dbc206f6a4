"""JSON Lines: one event a line, as it would be sent to Kafka."""

import unicodedata
from collections.abc import Iterator
from functools import partial

from conformal.text import is_missing_label
from streamer.config.load import Config
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import ExampleArrived, RecordEvent
from streamer.files.lines import InputFile
from streamer.files.row_ids import RowIdGenerator
from streamer.files.times import TimestampParser
from streamer.formats.decode import EventBuilder, build_unreadable_event
from streamer.formats.envelope import EnvelopeBuilder, decode_raw_json
from streamer.formats.record import Record, make_json_parser
from streamer.formats.values import parse_flag, require_record_size


def read_json_lines(
    file: InputFile, config: Config, times: TimestampParser
) -> Iterator[RecordEvent]:
    parse, builder = make_json_parser(config.fields), EventBuilder(config)
    envelopes = EnvelopeBuilder(config.output)
    row_number, row_ids = 0, RowIdGenerator()
    for number, line in file.read_lines():
        if line.isspace() or not line:
            continue
        row_number += 1
        source = f"{file.name}, line {number}"
        try:
            record = parse(require_record_size(line.encode(errors="surrogateescape")))
            _normalize_unicode(record)
            if record.features is not None and is_missing_label(record.label, config.model.labels):
                record.label = None
            time_ms = times.parse_timestamp_ms(record.time)
            if record.label is None and parse_flag(record.retract) is False:
                if record.id is None:
                    record.id = file.generate_id(row_number)
                object_ = builder.build_object_event(record, source, time_ms)
                if envelopes.is_configured:
                    decode_fields = partial(decode_raw_json, line.encode())
                    object_.envelope = envelopes.build_envelope(None, (), decode_fields)
                yield object_
                continue
            event = builder.build_example_event(record, source, time_ms)
            if record.id is None and isinstance(event, ExampleArrived):
                event.id = row_ids.generate_id(event, event.label, record.time is not None)
            yield event
        except RecordRejectedError as error:
            yield build_unreadable_event(error, source, times.last_timestamp_ms)


def _normalize_unicode(record: Record) -> None:
    """Apply NFC: composed and decomposed accents would otherwise give two types."""
    if type(record.label) is str:
        record.label = unicodedata.normalize("NFC", record.label)
    if type(record.attributes) is dict:
        for name, value in record.attributes.items():
            if type(value) is str:
                record.attributes[name] = unicodedata.normalize("NFC", value)
