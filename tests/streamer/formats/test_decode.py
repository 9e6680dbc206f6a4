import base64
import json
import random
import struct

import numpy as np
import pytest

from conformal.settings import MAX_FEATURES
from streamer.config.load import load_config
from streamer.engine.events import (
    ExampleArrived,
    LabelArrived,
    ObjectArrived,
    Position,
    RawRecord,
    RetractionArrived,
    UnreadableArrived,
)
from streamer.engine.outputs import REJECTION_REASONS
from streamer.errors import ConfigError
from streamer.formats import values
from streamer.formats.decode import RecordDecoder

POSITION = Position("events", 2, 41)


def pack_floats(*numbers):
    return np.array(numbers, "<f4").tobytes()


def decode(topic, value, *settings, key=None, headers=()):
    data = value if isinstance(value, bytes | None) else json.dumps(value).encode()
    decoder = RecordDecoder(load_config(None, settings))
    return getattr(decoder, f"decode_{topic}")(key, data, headers, POSITION, 9)


def test_an_object_has_all_its_fields_and_ignores_others():
    value = {"id": "a1", "features": [0.1, 7], "batch": 17, "batch_size": 5.0, "label": {"x": []}}
    value |= {"attributes": {"site": "north", "floor": 2.0, "gone": None}, "time": "soon"}
    assert decode("object", value) == ObjectArrived(
        "a1", 9, POSITION, pack_floats(0.1, 7), None, {"site": "north", "floor": "2"}, "17", 5
    )


def test_the_three_forms_of_features_give_the_same_float32():
    numbers = [0.1, -1e-40, 16_777_217, 3.4e38]
    named = dict(reversed(list(zip("abcd", numbers, strict=True))))
    forms = [numbers, named, base64.b64encode(pack_floats(*numbers)).decode()]
    events = [decode("object", {"features": form}) for form in forms]
    assert {event.features for event in events} == {pack_floats(*numbers)}
    assert [event.names for event in events] == [None, ("a", "b", "c", "d"), None]


def test_a_single_named_feature_is_read():
    assert decode("object", {"features": {"x": 2}}).features == pack_floats(2)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(7, "7"), (7.0, "7"), ("7", "7"), ("007", "007"), (True, "true"), (2**70, str(2**70))],
)
def test_ids_and_labels_are_text(value, expected):
    event = decode("example", {"id": value, "label": value})
    assert (event.id, event.label) == (expected, expected)


def test_a_missing_id_defaults_to_the_position():
    assert decode("example", {"features": [1], "label": 0}) == ExampleArrived(
        "events-2-41", 9, POSITION, "0", pack_floats(1)
    )


def test_a_label_keeps_its_record_for_a_later_dead_letter():
    value, headers = b'{"id": "a", "label": "b"}', [("trace", b"1")]
    assert decode("example", value, key=b"k", headers=headers) == LabelArrived(
        "a", 9, POSITION, "b", RawRecord(b"k", value, headers), len(b"k" + value + b"trace1")
    )


def test_a_retraction_needs_only_its_id():
    assert decode("example", {"id": "a", "retract": True}) == RetractionArrived("a", 9, POSITION)
    assert decode("example", {"id": "a", "retract": False, "label": 1}).label == "1"


def test_fields_can_be_renamed_nested_or_the_key():
    value = {"id": "no", "data": {"x": {"v": [1, 2]}}, "a.b": "spam", "label": "no"}
    settings = "fields.id=@key", "fields.features=data.x.v", "fields.label=a.b"
    assert decode("example", value, *settings, key=b"k1") == ExampleArrived(
        "k1", 9, POSITION, "spam", pack_floats(1, 2)
    )


def test_features_and_attributes_can_be_collected_from_a_flat_record():
    settings = 'fields.features=["mass", "box.width"]', 'fields.attributes=["site"]'
    event = decode("object", {"mass": 1, "box": {"width": 2}, "site": "north"}, *settings)
    assert (event.names, event.features) == (("box.width", "mass"), pack_floats(2, 1))
    assert event.attributes == {"site": "north"}
    assert isinstance(decode("example", {"id": 1, "label": 2}, *settings), LabelArrived)
    assert decode("object", {"mass": 1}, *settings).features == struct.pack("<2f", float("nan"), 1)


def test_a_byte_order_mark_is_ignored():
    assert decode("object", b'\xef\xbb\xbf{"features": [1]}').features == pack_floats(1)


INVALID_RECORDS = [
    ("object", None, "tombstone", "no value"),
    ("object", b"", "malformed", "not JSON"),
    ("object", b'{"features": [1], SECRET', "malformed", "byte 18"),
    ("object", b'{"id": "\xff", "features": [1]}', "malformed", "UTF-8"),
    ("object", b'{"id": ' + b"[" * 100_000, "malformed", "nested"),
    ("object", b"\0\0\0\0\1SECRET", "malformed", 'input.decoder = "registry"'),
    ("object", ["SECRET"], "malformed", "object of named fields"),
    ("object", {"id": "SECRET"}, "bad_features", "features is missing"),
    ("object", {"features": []}, "bad_features", "empty"),
    ("object", {"features": {}}, "bad_features", "empty"),
    ("object", {"features": [float("nan")]}, "bad_features", "NaN"),
    ("object", {"features": [1, float("-inf")]}, "bad_features", "infinite"),
    ("object", {"features": [1e39]}, "bad_features", "float32"),
    ("object", {"features": [10**400]}, "bad_features", "float32"),
    ("object", {"features": ["SECRET"]}, "bad_features", "list of numbers"),
    ("object", {"features": [[1]]}, "bad_features", "list of numbers"),
    ("object", {"features": [None]}, "bad_features", "list of numbers"),
    ("object", {"features": "SECRET!"}, "bad_features", "not base64"),
    ("object", {"features": "AAA="}, "bad_features", "multiple of 4 bytes"),
    ("object", {"features": base64.b64encode(pack_floats(np.nan)).decode()}, "bad_features", "NaN"),
    ("object", {"features": [0] * (MAX_FEATURES + 1)}, "too_large", "65,536 features"),
    ("object", b" " * (values.MAX_RECORD_BYTES + 1), "too_large", "8,388,608 bytes"),
    ("object", {"features": [1], "id": "SECRET" * 200}, "too_large", "id is longer"),
    ("object", {"features": [1], "id": ""}, "bad_field", "id is empty"),
    ("object", {"features": [1], "batch": ["SECRET"]}, "bad_field", "batch must be text"),
    ("object", {"features": [1], "batch_size": 0}, "bad_field", "batch_size"),
    ("object", {"features": [1], "batch_size": 1.5}, "bad_field", "batch_size"),
    ("object", {"features": [1], "batch_size": True}, "bad_field", "batch_size"),
    ("object", {"features": [1], "batch_size": 10**9}, "too_large", "batch_size"),
    ("object", {"features": [1], "attributes": ["SECRET"]}, "bad_field", "attributes"),
    ("object", {"features": [1], "attributes": {"a": ["SECRET"]}}, "bad_field", "attribute 'a'"),
    ("object", {"features": [1], "attributes": dict.fromkeys(range(65), 1)}, "too_large", "64"),
    ("example", {"id": "SECRET", "features": [1]}, "bad_field", "label is missing"),
    ("example", {"label": "SECRET"}, "bad_field", "id is missing"),
    ("example", {"id": 1, "label": "SECRET" * 50}, "too_large", "label is longer"),
    ("example", {"retract": True}, "bad_field", "id is missing"),
    ("example", {"id": 1, "retract": "SECRET"}, "bad_field", "true or false"),
]


@pytest.mark.parametrize("settings", [(), ("fields.time=at",)], ids=["default", "renamed"])
@pytest.mark.parametrize(
    ("topic", "value", "reason", "cause"), INVALID_RECORDS, ids=range(len(INVALID_RECORDS))
)
def test_invalid_input_is_rejected_with_its_cause_and_no_payload(
    topic, value, reason, cause, settings
):
    event = decode(topic, value, *settings)
    assert isinstance(event, UnreadableArrived)
    assert event.reason == reason and reason in REJECTION_REASONS
    assert cause in event.message
    assert "SECRET" not in event.message


def test_corrupt_json_never_raises():
    decoder, rng = RecordDecoder(load_config()), random.Random(0)
    valid = b'{"id":7,"features":{"a":1.5},"label":"x","batch_size":2,"attributes":{"s":true}}'
    fragments = [b"", b"null", b"[]", b"{}", b'"', b"1e999", b"-", b"\\ud800", b"\xc3", b"9" * 5000]
    event_types = set()
    for _ in range(5_000):
        index = rng.randrange(len(valid))
        value = valid[:index] + rng.choice(fragments) + valid[index + rng.randrange(5) :]
        event_types |= {
            type(f(None, value, None, POSITION, 0))
            for f in (decoder.decode_object, decoder.decode_example)
        }
    assert {ObjectArrived, ExampleArrived, UnreadableArrived} <= event_types


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "bars.py").write_text(
        "import numpy as np\n"
        "def decode(value):\n"
        "    label, *numbers = value.decode().split('|')\n"
        "    assert label != 'bug'\n"
        "    return {'y': np.int64(label), 'features': np.array(numbers, float)}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return "input.decoder=bars:decode", "fields.label=y"


def test_a_plugin_reads_any_format(plugin):
    event = decode("example", b"4|1|2.5", *plugin)
    assert (event.label, event.features) == ("4", pack_floats(1, 2.5))
    assert decode("example", b"4|nan", *plugin).reason == "bad_features"
    assert decode("example", b"4|SECRET", *plugin).message == "bars:decode raised ValueError"


def test_a_bug_in_a_plugin_propagates(plugin):
    with pytest.raises(AssertionError):
        decode("example", b"bug|1", *plugin)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("input.decoder=no_such_module:f", "can't load"),
        ("input.decoder=math:pi", "not a function"),
        ("input.decoder=xml", "module:function"),
        ("input.decoder=avro", "registry_url"),
        ("fields.label=@key", "only id and batch"),
        ('fields.features=["x", "label"]', "lists the label"),
    ],
)
def test_invalid_settings_are_refused_at_startup(setting, cause):
    with pytest.raises(ConfigError, match=cause):
        RecordDecoder(load_config(None, [setting]))
