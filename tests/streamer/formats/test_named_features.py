import io
import json
import math
from decimal import Decimal

import pytest

from streamer.config.load import load_config
from streamer.engine.events import UnreadableArrived
from streamer.files.export import ExportWriter, read_export
from streamer.replay.outgoing import encode_record_value
from tests.streamer.formats.test_avro import encode_framed, make_avro_decoder, make_record_schema
from tests.streamer.formats.test_decode import POSITION, decode
from tests.support.registry import SchemaRegistry

PLAIN = {"age": None, "amount": 12.5, "channel": "café", "first": 1}
FLAT_FIELDS = f"fields.features={json.dumps(list(PLAIN))}"


def decode_plain():
    return decode("object", {"id": "a", "features": PLAIN})


@pytest.mark.parametrize(
    "changes",
    [
        {"amount": "12.50"},
        {"first": True},
        {"first": "TRUE"},
        {"age": math.nan},
        {"age": "NA"},
        {"channel": " cafe\u0301"},
    ],
    ids=ascii,
)
def test_equivalent_values_give_the_same_event(changes):
    expected = decode_plain()
    assert expected.categories == {"channel": "café"}
    assert decode("object", {"id": "a", "features": PLAIN | changes}) == expected
    assert decode("object", {"id": "a"} | PLAIN | changes, FLAT_FIELDS) == expected


def test_avro_decimals_booleans_and_nan_give_the_same_event():
    schema = make_record_schema(
        "Payment",
        id="string",
        age=["null", "double"],
        amount={"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
        channel={"type": "string"},
        first="boolean",
    )
    with SchemaRegistry() as registry:
        decoder = make_avro_decoder(registry.url, FLAT_FIELDS)
        for age in (None, math.nan):
            value = PLAIN | {"id": "a", "age": age, "amount": Decimal("12.50"), "first": True}
            data = encode_framed(registry, schema, value)
            assert decoder.decode_object(None, data, [], POSITION, 9) == decode_plain()


def test_nan_is_null_outside_strings_only():
    event = decode("object", {"id": 'a "NaN', "features": [1, 2], "comment": math.nan})
    assert (event.id, len(event.features)) == ('a "NaN', 8)
    assert decode("example", {"features": [1], "label": math.nan}).message == "label is missing"


@pytest.mark.parametrize(
    "value", [[1], {"a": 1}, math.inf, 1e39, 10**400, "1e999"], ids=lambda v: str(v)[:9]
)
def test_an_unsupported_value_is_rejected_with_the_features_name(value):
    event = decode("object", {"features": {"a": 1, "b": value}})
    assert isinstance(event, UnreadableArrived) and event.reason == "bad_features"
    assert "'b'" in event.message or "float32" in event.message


def test_exports_and_sent_records_keep_categories_and_missing_values():
    event, stream = decode_plain(), io.BytesIO()
    assert decode("object", encode_record_value(event, load_config(None, ()).fields)) == event
    ExportWriter(stream).write(0, [event])
    line = stream.getvalue().splitlines()[1]
    assert json.loads(line)["features"] == PLAIN
    assert list(read_export("export", [(2, line)])) == [(0, [event])]
