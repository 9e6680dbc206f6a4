import base64
import io
import json
import random
import uuid
from decimal import Decimal

import fastavro
import numpy as np
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamer.config.load import load_config
from streamer.engine.events import ExampleArrived, UnreadableArrived
from streamer.errors import ConfigError
from streamer.formats.decode import DecoderUnavailable, RecordDecoder
from tests.support.application import Application
from tests.support.registry import SchemaRegistry


def make_record_schema(name, **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


SCHEMA_V1 = make_record_schema(
    "Event",
    id="string",
    features=["null", {"type": "array", "items": "float"}],
    label=["null", "int"],
)
SCHEMA_V2 = make_record_schema(
    "Event",
    attributes=["null", {"type": "map", "values": "string"}],
    label=["null", "long"],
    features=["null", {"type": "array", "items": "double"}],
    id="string",
)
EXAMPLE = {"id": "a", "features": [0.5, 2.0], "label": 7}


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def make_avro_decoder(url, *assignments):
    settings = ["input.decoder=avro", f"input.registry_url={url}", *assignments]
    return RecordDecoder(load_config(None, settings))


def encode_framed(registry, schema, value):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, value)
    schema_id = registry.register_schema("events", {"schema": json.dumps(schema)})
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


def decode(decoder, value, key=None):
    return decoder.decode_example(key, value, [], "here", 0)


def test_a_record_decodes_like_json_and_its_schema_is_fetched_once(registry):
    decoder, value = make_avro_decoder(registry.url), encode_framed(registry, SCHEMA_V1, EXAMPLE)
    expected = decode(RecordDecoder(load_config()), json.dumps(EXAMPLE).encode())
    assert isinstance(expected, ExampleArrived)
    assert [decode(decoder, value) for _ in range(3)] == [expected] * 3
    assert registry.request_count == 1


def test_logical_types_enums_and_an_avro_key_are_read(registry):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
    schema = make_record_schema(
        "Sale",
        label={"type": "enum", "name": "Verdict", "symbols": ["ham", "spam"]},
        features=make_record_schema("Features", price=price, count="int"),
    )
    sale = {"label": "spam", "features": {"price": Decimal("1.25"), "count": 3}}
    id = uuid.UUID(int=5)
    key = encode_framed(registry, {"type": "string", "logicalType": "uuid"}, id)
    event = decode(
        make_avro_decoder(registry.url, "fields.id=@key"),
        encode_framed(registry, schema, sale),
        key,
    )
    assert (event.id, event.label, event.names) == (str(id), "spam", ("count", "price"))
    assert np.frombuffer(event.features, "<f4").tolist() == [3, 1.25]


def test_a_schema_may_refer_to_another_subject(registry):
    point = make_record_schema("Point", x="float")
    registry.register_schema("shared/point", {"schema": json.dumps(point)})
    inlined = make_record_schema("Event", label="string", features=point)
    value = encode_framed(registry, inlined, {"label": "a", "features": {"x": 1}})
    registry.schemas[-1] = {
        "schema": json.dumps(make_record_schema("Event", label="string", features="Point")),
        "references": [{"name": "Point", "subject": "shared/point", "version": 1}],
    }
    assert decode(make_avro_decoder(registry.url), value).names == ("x",)


def test_invalid_records_are_rejected_with_the_cause(registry):
    valid = encode_framed(registry, SCHEMA_V1, EXAMPLE)
    registry.register_schema("p", {"schema": "AAAA", "schemaType": "PROTOBUF"})
    registry.register_schema("q", {"schema": '{"type": "nonsense"}'})
    causes = {
        valid[:-2]: "doesn't match schema 1",
        valid + b"x": "doesn't match schema 1",
        b"\0\0\0\0\x02x": "not valid Protobuf",
        b"\0\0\0\0\x03x": "not valid Avro",
        b"\0\0\0\0\x63x": "no schema 99",
        b'{"id": 1}': "looks like JSON",
        encode_framed(registry, SCHEMA_V1, EXAMPLE | {"features": [float("nan")]}): "NaN",
    }
    decoder = make_avro_decoder(registry.url)
    for value, cause in causes.items():
        assert cause in decode(decoder, value).message


def test_corrupt_bytes_never_raise(registry):
    decoder, rng = make_avro_decoder(registry.url), random.Random(0)
    valid = encode_framed(registry, SCHEMA_V2, EXAMPLE | {"attributes": {"site": "north"}})
    event_types = set()
    for _ in range(3_000):
        index = rng.randrange(5, len(valid))
        noise = rng.choice([rng.randbytes(rng.randrange(4)), b"\xfe" * rng.randrange(12) + b"\x7f"])
        event_types.add(type(decode(decoder, valid[:index] + noise + valid[index + 1 :])))
    assert {ExampleArrived, UnreadableArrived} <= event_types


@pytest.mark.parametrize(
    "outage",
    [(503, b""), (500, {"error_code": 50001}), (404, b"<html>"), (404, {}), (200, b"<html>")],
)
def test_a_registry_failure_does_not_reject_the_record(registry, outage):
    decoder, value = make_avro_decoder(registry.url), encode_framed(registry, SCHEMA_V1, EXAMPLE)
    registry.outage = outage
    with pytest.raises(DecoderUnavailable, match=str(outage[0])):
        decode(decoder, value)
    registry.outage = None
    assert decode(decoder, value).label == "7"


def test_a_stopped_registry_is_unavailable():
    with SchemaRegistry() as registry:
        value = encode_framed(registry, SCHEMA_V1, EXAMPLE)
    with pytest.raises(DecoderUnavailable, match="can't be reached"):
        decode(make_avro_decoder(registry.url), value)


@pytest.mark.parametrize(
    ("settings", "header"),
    [
        (
            ["input.registry_username=reader", "input.registry_password=sésame"],
            f"Basic {base64.b64encode('reader:sésame'.encode()).decode()}",
        ),
        (["input.registry_token=sesame"], "Bearer sesame"),
    ],
)
def test_credentials_are_sent_and_never_shown(registry, settings, header):
    decoder, value = (
        make_avro_decoder(registry.url, *settings),
        encode_framed(registry, SCHEMA_V1, EXAMPLE),
    )
    registry.authorization = "another"
    with pytest.raises(DecoderUnavailable, match="refuses the credentials") as raised:
        decode(decoder, value)
    config = load_config(None, settings)
    assert "same" not in f"{raised.value} {config.input!r} {config.input.model_dump_json()}"
    registry.authorization = header
    assert decode(decoder, value).label == "7"


def test_a_password_in_the_url_is_refused_without_being_repeated(registry):
    with pytest.raises(ConfigError, match="registry_password") as raised:
        make_avro_decoder(registry.url.replace("//", "//reader:hunter2@"))
    assert "hunter2" not in str(raised.value)


def test_confluents_serializer_over_two_schemas_gives_the_predictions_of_json(app, registry):
    client = SchemaRegistryClient({"url": registry.url})
    serializers = [AvroSerializer(client, json.dumps(schema)) for schema in (SCHEMA_V1, SCHEMA_V2)]
    rng, row_count = np.random.default_rng(0), 200

    def send_events(target, encode, events):
        target.create_topics(target.objects, target.examples)
        topics = [target.objects if event["features"] else target.examples for event in events]
        target.send_records(
            (topic, encode(event, topic), {"timestamp": 1_700_000_000_000 + number})
            for number, (event, topic) in enumerate(zip(events, topics, strict=True))
        )

    def encode_avro(event, topic):
        context = SerializationContext(topic, MessageField.VALUE)
        return serializers["attributes" in event](event, context)

    events = []
    for row, label in enumerate(rng.integers(3, size=row_count).tolist()):
        extra_fields = {"attributes": {"site": "north"}} if row >= row_count // 2 else {}
        features = rng.normal(label, size=4).tolist()
        events.append({"id": f"r{row}", "features": features, "label": None} | extra_fields)
        events.append({"id": f"r{row}", "features": None, "label": label} | extra_fields)
    with Application(
        app.settings["kafka.bootstrap_servers"], f"j{app.name}", app.directory
    ) as json_app:
        send_events(app, encode_avro, events)
        send_events(json_app, lambda event, _: event, events)
        registry.outage, request_count = (503, b""), registry.request_count
        worker = app.start({"input.decoder": "avro", "input.registry_url": registry.url})
        json_app.start()
        worker.wait_for_log("schema registry")
        assert registry.request_count > request_count
        registry.outage = None
        published = [
            [json.loads(m.value()) for m in a.wait_for_records(a.predictions, row_count)]
            for a in (app, json_app)
        ]
    for prediction in (*published[0], *published[1]):
        del prediction["objects"][0]["source"]["topic"]
    assert len(registry.schemas) == 2
    assert published[0] == published[1]
    assert published[0][-1]["examples_seen"] == row_count - 1
    assert app.read(app.dead_letters) == []
