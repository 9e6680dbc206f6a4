import json
import random
import sys

import numpy as np
import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import message_factory, text_format, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

from streamer.config.load import load_config
from streamer.engine.events import ExampleArrived, ObjectArrived, Position, UnreadableArrived
from streamer.formats import registry_decoder
from streamer.formats.decode import DecoderUnavailable, RecordDecoder
from tests.support.registry import SchemaRegistry

POSITION = Position("objects", 0, 0)
EXAMPLE = {"id": "a", "features": {"amount": 0.0, "country": "NO"}, "label": "FRAUD"}

PROTO_FILES = [
    """name: "shared/features.proto" package: "shop" syntax: "proto3"
    message_type { name: "Features"
        field { name: "amount" number: 1 type: TYPE_DOUBLE }
        field { name: "country" number: 2 type: TYPE_STRING } }""",
    """name: "events.proto" package: "shop" syntax: "proto3"
    dependency: ["shared/features.proto", "google/protobuf/timestamp.proto",
        "google/protobuf/wrappers.proto", "confluent/type/decimal.proto"]
    enum_type { name: "Verdict"
        value { name: "VERDICT_UNSPECIFIED" number: 0 } value { name: "FRAUD" number: 1 } }
    message_type { name: "Union" oneof_decl { name: "event" }
        field { name: "payment" number: 1 type_name: ".shop.Payment" oneof_index: 0 }
        field { name: "refund" number: 2 type_name: ".shop.Payment.Refund" oneof_index: 0 } }
    message_type { name: "Payment"
        field { name: "id" number: 1 type: TYPE_STRING }
        field { name: "features" number: 2 type_name: ".shop.Features" }
        field { name: "label" number: 3 type_name: ".shop.Verdict" }
        nested_type { name: "Refund"
            field { name: "id" number: 1 type_name: ".confluent.type.Decimal" }
            field { name: "features" number: 2 type: TYPE_FLOAT label: LABEL_REPEATED }
            field { name: "label" number: 3 type_name: ".google.protobuf.Int32Value" }
            field { name: "label_revision" number: 4 type_name: ".google.protobuf.Timestamp" } } }
    """,
]


def get_message_class(name):
    pool = DescriptorPool()
    for module in (timestamp_pb2, wrappers_pb2, decimal_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    for text in PROTO_FILES:
        pool.Add(text_format.Parse(text, FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}"))


def make_avro_schema(name, **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def serialize(registry, schema_type, value, conf=None, field=MessageField.VALUE, name="Payment"):
    """Return the bytes and headers that confluent-kafka's serializer writes."""
    client = SchemaRegistryClient({"url": registry.url})
    conf = {"subject.name.strategy.type": "TOPIC", **(conf or {})}
    if schema_type == "protobuf":
        message_class = get_message_class(name)
        serializer, value = ProtobufSerializer(message_class, client, conf), message_class(**value)
    elif schema_type == "json":
        serializer = JSONSerializer('{"title": "Payment", "type": "object"}', client, conf=conf)
    else:
        features = make_avro_schema("Features", amount="double", country="string")
        client.register_schema("features", Schema(json.dumps(features), "AVRO"))
        payment = make_avro_schema("Payment", id="string", features="Features", label="string")
        references = [SchemaReference("Features", "features", 1)]
        schema = Schema(json.dumps(payment), "AVRO", references)
        if field == MessageField.KEY:
            schema = json.dumps(make_avro_schema("Key", id="string"))
        serializer = AvroSerializer(client, schema, conf=conf)
    context = SerializationContext("objects", field, [])
    return serializer(value, context), context.headers


def make_decoder(registry, *settings):
    settings = ["input.decoder=registry", f"input.registry_url={registry.url}", *settings]
    decoder = RecordDecoder(load_config(None, ["kafka.examples_topic=objects", *settings]))
    return lambda value, headers=(), key=None: decoder.decode_object(
        key, value, headers, POSITION, 0
    )


@pytest.mark.parametrize("conf", [{}, {"schema.id.serializer": header_schema_id_serializer}])
@pytest.mark.parametrize("schema_type", ["avro", "protobuf", "json"])
def test_confluents_serializers_give_the_event_of_plain_json(registry, schema_type, conf):
    value, headers = serialize(registry, schema_type, EXAMPLE, conf)
    assert bool(headers) == bool(conf)
    plain = RecordDecoder(load_config())
    expected = plain.decode_example(None, json.dumps(EXAMPLE).encode(), [], POSITION, 0)
    assert type(expected) is ExampleArrived
    assert make_decoder(registry)(value, headers) == expected


@pytest.mark.parametrize("conf", [{}, {"schema.id.serializer": header_schema_id_serializer}])
@pytest.mark.parametrize("schema_type", ["avro", "json"])
def test_a_key_of_one_field_is_read_by_its_schema(registry, schema_type, conf):
    key, headers = serialize(registry, schema_type, {"id": "k7"}, conf, MessageField.KEY)
    value, _ = serialize(registry, "avro", EXAMPLE)
    assert make_decoder(registry, "fields.id=@key")(value, headers, key).id == "k7"


def test_a_long_that_resembles_the_framing_needs_key_format(registry):
    value, key = serialize(registry, "avro", EXAMPLE)[0], (10**12).to_bytes(8)
    decode = make_decoder(registry, "fields.id=@key")
    assert decode(value, key=(42).to_bytes(8)).id == "42"
    assert "input.key_format" in decode(value, key=key).message
    decode = make_decoder(registry, "fields.id=@key", "input.key_format=long")
    assert decode(value, key=key).id == str(10**12)


def test_protobuf_unions_nested_messages_and_well_known_types_are_read(registry):
    refund = {
        "id": {"value": (1250).to_bytes(2), "scale": 2},
        "features": [0.5, 0],
        "label": {"value": 0},
        "label_revision": {"seconds": 2, "nanos": 5_000_000},
    }
    decode = make_decoder(registry)
    event = decode(*serialize(registry, "protobuf", refund, name="Payment.Refund"))
    assert (event.id, event.label, event.label_revision) == ("12.5", "0", 2005)
    assert np.frombuffer(event.features, "<f4").tolist() == [0.5, 0]
    assert decode(*serialize(registry, "protobuf", {"refund": refund}, name="Union")) == event
    unlabelled = {"features": EXAMPLE["features"]}
    event = decode(*serialize(registry, "protobuf", unlabelled))
    assert (type(event), event.id) == (ObjectArrived, "objects-0-0")


def test_corrupt_protobuf_never_raises(registry):
    valid, decode = serialize(registry, "protobuf", EXAMPLE)[0], make_decoder(registry)
    rng, event_types = random.Random(0), set()
    for _ in range(2_000):
        index = rng.randrange(5, len(valid))
        noise = rng.randbytes(rng.randrange(12))
        event_types.add(type(decode(valid[:index] + noise + valid[index + 1 :])))
    assert {ExampleArrived, UnreadableArrived} <= event_types


def test_protobuf_without_the_extra_waits_and_names_it(registry, monkeypatch):
    value, _ = serialize(registry, "protobuf", EXAMPLE)
    monkeypatch.setitem(sys.modules, "streamer.formats.protobuf", None)
    with pytest.raises(DecoderUnavailable, match=r"\[protobuf\]"):
        make_decoder(registry)(value)


def test_a_union_of_references_in_another_context_is_read_despite_a_bad_default(registry):
    registry.register_schema("other", {"schema": '"string"'})  # id 1 of the default context
    verdict = make_avro_schema("x.Verdict", id="string", label="string")
    verdict["fields"][1]["default"] = None
    for schema in (make_avro_schema("x.Payment", id="string"), verdict):
        registry.register_schema(f":.eu:{schema['name']}", {"schema": json.dumps(schema)})
    names = ["x.Payment", "x.Verdict"]
    registry.context_schemas["objects-value", 1] = {
        "subject": ":.eu:objects-value",
        "schema": json.dumps(names),
        "references": [{"name": name, "subject": name, "version": 1} for name in names],
    }
    event = make_decoder(registry)(b"\0\0\0\0\1" + b"\2" + b"\2a" + b"\4ok")
    assert (event.id, event.label) == ("a", "ok")


def test_a_missing_schema_is_requested_again_only_after_its_ttl(registry, monkeypatch):
    now, decode = [0.0], make_decoder(registry)
    monkeypatch.setattr(registry_decoder.time, "monotonic", lambda: now[0])
    value = b"\0\0\0\0\1" + json.dumps(EXAMPLE).encode()
    assert all("no schema 1" in decode(value).message for _ in range(50))
    assert registry.request_count == 2  # with and without the subject
    registry.register_schema("objects-value", {"schema": "{}", "schemaType": "JSON"})
    now[0] += registry_decoder.MISSING_SCHEMA_TTL_SECONDS
    assert decode(value).label == "FRAUD"
