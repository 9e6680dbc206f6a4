"""Finds `[input]` and `[fields]` settings that don't fit the sampled records, and names the fix."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from streamer.check.finding import Finding
from streamer.config.input import HEADER_PREFIX, RECORD_KEY
from streamer.config.load import Config
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import ObjectArrived, Position, RecordEvent, UnreadableArrived
from streamer.formats.connect import has_connect_wrapper, is_change_event
from streamer.formats.decode import RecordDecoder
from streamer.formats.keys import detect_key_format
from streamer.formats.record import FieldExtractor
from streamer.formats.record_parser import JSON_HEADER, get_schema_id_header
from streamer.formats.values import quote_name
from streamer.kafka.records import Record

_BASE64_NUMBER = re.compile(r"(?:[\w+/]{4}){0,5}(?:[\w+/]{2}==|[\w+/]{3}=)")


def check_input_formats(
    config: Config, decoder: RecordDecoder, records: list[Record], events: list[RecordEvent]
) -> Iterator[Finding]:
    for topic in config.kafka.input_topics:
        sample = [r for r in records if r.topic == topic and JSON_HEADER not in r.headers]
        decoded = list(_decode_values(decoder, sample))
        yield from _check_keys(config, topic, sample)
        yield from _check_wrappers(config, topic, decoded)
        if topic == config.kafka.objects_topic:
            yield from _check_roles(config, decoded, records, events)
    yield from _check_headers(config, records, events)
    if config.input.change_format:
        yield from _check_decimals(events)


def _decode_values(decoder: RecordDecoder, records: list[Record]) -> Iterator[Mapping[str, Any]]:
    for record in records:
        source = Position(record.topic, record.partition, record.offset)
        with suppress(RecordRejectedError):
            value = decoder.parser.decode_value(record.value or b"", record.headers, source)
            if isinstance(value, Mapping):
                yield value


def _check_keys(config: Config, topic: str, records: list[Record]) -> Iterator[Finding]:
    if RECORD_KEY not in (config.fields.id, config.fields.batch):
        return
    configured, has_registry = config.input.key_format, config.input.has_registry_values
    formats = Counter(
        "registry"
        if has_registry and get_schema_id_header(record.headers, "key")
        else detect_key_format(record.key, has_registry)
        for record in records
        if record.key
    )
    if not formats:
        return
    detected = formats.most_common(1)[0][0]
    binary = next((name for name in ("long", "int", "uuid") if name in formats), None)
    if configured == "text" and detected not in ("text", "auto"):
        message = (
            f'the keys look like "{detected}", but their bytes are taken as text, so they match '
            f'only keys of the same bytes: set input.key_format = "{detected}"'
        )
        yield Finding("warning", topic, message)
    elif configured == "auto" and binary:
        message = (
            f'the keys are binary, which is ambiguous, and are read as "{binary}": set '
            f'input.key_format = "{binary}" to confirm that, or else "decimal" or "registry"'
        )
        yield Finding("warning" if len(formats) == 1 else "problem", topic, message)
    elif configured == "auto" and "auto" not in formats:
        yield Finding("ok", topic, f"the keys are read as {' and '.join(sorted(formats))}")


def _check_wrappers(
    config: Config, topic: str, decoded: list[Mapping[str, Any]]
) -> Iterator[Finding]:
    if config.input.change_format:
        return
    payloads = [each["payload"] if has_connect_wrapper(each) else each for each in decoded]
    paths = str(config.fields.features), config.fields.label
    has_row_paths = any("after." in path for path in paths)
    if any(map(is_change_event, payloads)) and not has_row_paths:
        message = 'the records are Debezium change events: set input.change_format = "debezium"'
        yield Finding("problem", topic, message)
    elif any(map(has_connect_wrapper, decoded)) and not any("payload" in path for path in paths):
        message = 'Kafka Connect wraps the records: start each path in [fields] with "payload."'
        yield Finding("problem", topic, message)
    elif any("__deleted" in each for each in payloads) and "__deleted" not in config.fields.retract:
        message = 'deleted rows are read as live ones: set fields.retract = "__deleted"'
        yield Finding("warning", topic, message)


def _check_roles(
    config: Config,
    decoded: list[Mapping[str, Any]],
    records: list[Record],
    events: list[RecordEvent],
) -> Iterator[Finding]:
    topic = config.kafka.objects_topic
    if len(config.kafka.input_topics) == 1:
        is_readable = any(type(event) is not UnreadableArrived for event in events)
        if is_readable and not any(type(event) is ObjectArrived for event in events):
            message = (
                "no sampled record is an object: a record with a label is learned, not predicted, "
                "so an object must omit it (in Protobuf, declare the label `optional`)"
            )
            yield Finding("warning", topic, message)
    elif all(record.topic == topic for record in records):
        extract_label = FieldExtractor(config.fields.model_copy(update={"features": "@none"}))
        has_labels = any(extract_label(each).label is not None for each in decoded)
        if has_labels or (decoded and config.input.change_format):
            message = (
                f"{config.kafka.examples_topic} has no records, and labels in {topic} are ignored: "
                f'to read both from one topic, set kafka.examples_topic = "{topic}"'
            )
            yield Finding("warning", topic, message)


def _check_headers(
    config: Config, records: list[Record], events: list[RecordEvent]
) -> Iterator[Finding]:
    names = {name for record in records for name, _ in record.headers}
    for path in config.fields.list_header_paths() if records else ():
        if path.removeprefix(HEADER_PREFIX) not in names:
            present = ", ".join(map(quote_name, sorted(names)[:10])) or "none"
            message = f"no sampled record has {quote_name(path)}; the headers are: {present}"
            yield Finding("warning", "fields", message)
    if config.input.decoder == "json" and any(
        type(event) is UnreadableArrived
        and event.reason == "malformed"
        and get_schema_id_header(record.headers, "value")
        for record, event in zip(records, events, strict=True)
    ):
        message = 'headers hold schema ids: set input.decoder = "registry" and input.registry_url'
        yield Finding("problem", "input.decoder", message)


def _check_decimals(events: list[RecordEvent]) -> Iterator[Finding]:
    """Without its schema, Connect's base64 form of a decimal can't be converted."""
    cells = [cell for e in events for cell in (getattr(e, "categories", None) or {}).items()]
    totals = Counter(name for name, _ in cells)
    padded = Counter(name for name, text in cells if _BASE64_NUMBER.fullmatch(text))
    for name in sorted(name for name in padded if 4 * padded[name] >= totals[name]):
        message = (
            f"{quote_name(name)} looks like a decimal in base64, and would be a category: set "
            "decimal.handling.mode=double in the connector"
        )
        yield Finding("problem", "features", message)
