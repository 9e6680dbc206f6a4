import json
import uuid

import pytest

from streamer.config.load import load_config
from streamer.engine.events import ExampleArrived, LabelArrived, ObjectArrived, RetractionArrived
from streamer.errors import ConfigError
from streamer.formats.decode import RecordDecoder
from streamer.replay.outgoing import encode_record_headers, encode_record_value

ID = uuid.UUID("0b1f6c3e-8d11-4c2a-9f00-7a5e12cd34ef")
DECIMAL_SCHEMA = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}


def decode_object(value, *settings, key=None, headers=()):
    decoder = RecordDecoder(load_config(None, settings))
    return decoder.decode_object(key, json.dumps(value).encode(), headers, "here", 0)


def decode_key(key, key_format):
    settings = "fields.id=@key", f"input.key_format={key_format}"
    return decode_object({"features": [1]}, *settings, key=key)


@pytest.mark.parametrize(
    ("key", "key_format", "expected"),
    [
        (b"p-204", "auto", "p-204"),
        (b"12345678", "auto", "12345678"),
        (b"007", "auto", "007"),
        ("Zürich7".encode(), "auto", "Zürich7"),
        (b'"p-204"', "auto", "p-204"),
        (b'"unclosed', "auto", '"unclosed'),
        (b'{"id": 42}', "auto", "42"),
        (b'{"id": 12345678901234567890.50}', "auto", "12345678901234567890.5"),
        (b'{"shop": 1, "id": "a"}', "auto", '{"id":"a","shop":1}'),
        (b'{"schema": {"type": "struct"}, "payload": {"id": 42}}', "auto", "42"),
        (json.dumps({"schema": DECIMAL_SCHEMA, "payload": "BLA="}).encode(), "auto", "12"),
        ((42).to_bytes(8), "auto", "42"),
        ((-(2**40)).to_bytes(8, signed=True), "auto", str(-(2**40))),
        ((42).to_bytes(4), "auto", "42"),
        (ID.bytes, "auto", str(ID)),
        (b"12345678", "long", str(0x3132333435363738)),
        (b'"p-204"', "text", '"p-204"'),
        (b"12.50", "json", "12.5"),
        (str(ID).upper().encode(), "uuid", str(ID)),
        ((10**20).to_bytes(9), "decimal", str(10**20)),
    ],
)
def test_a_key_becomes_the_id_that_its_producer_meant(key, key_format, expected):
    assert decode_key(key, key_format).id == expected


@pytest.mark.parametrize(
    ("key", "key_format"),
    [(b"\xff\xfe\xfd", "auto"), (b"\0\0\0\0\1\2", "auto"), (b"abc", "long"), (b"abc", "json")],
)
def test_an_unreadable_key_names_the_setting(key, key_format):
    event = decode_key(key, key_format)
    assert event.reason == "bad_field" and "input.key_format" in event.message


def test_fields_are_read_from_headers_and_sent_as_headers():
    settings = [
        "fields.id=@header:order.id",
        'fields.attributes=["@header:tenant", "site"]',
        "fields.label_revision=@header:revision",
    ]
    config = load_config(None, settings)
    headers = [("order.id", b"old"), ("order.id", b"a"), ("tenant", b"acme"), ("revision", b"3")]
    decode = RecordDecoder(config).decode_example
    event = decode(None, b'{"features": [1], "label": "x", "site": "n"}', headers, "here", 0)
    assert (event.id, event.label_revision) == ("a", 3)
    assert event.attributes == {"@header:tenant": "acme", "site": "n"}
    value = encode_record_value(event, config.fields)
    assert b"acme" not in value
    assert decode(None, value, encode_record_headers(event, config.fields), "here", 0) == event
    assert "UTF-8" in decode(None, value, [("tenant", b"\xff")], "here", 0).message
    with pytest.raises(ConfigError, match="must name its header"):
        load_config(None, ["fields.id=@header:"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"features": [1]}, ObjectArrived),
        ({"features": [1], "label": "NA", "retract": "false"}, ObjectArrived),
        ({"features": [1], "label": ""}, ObjectArrived),
        ({"features": [1], "label": 0}, ExampleArrived),
        ({"label": False}, LabelArrived),
        ({"features": [1], "retract": "true"}, RetractionArrived),
    ],
)
def test_the_fields_decide_the_event_when_one_topic_carries_both(value, expected):
    assert type(decode_object({"id": "a"} | value, "kafka.examples_topic=objects")) is expected
