import json

import pytest

from tests.support.audit_helpers import invoke_json
from tests.support.registry import SchemaRegistry

OBJECT = {"id": "a", "features": [1.0]}
CHANGE = {"op": "c", "source": {}, "after": OBJECT}
ONE_TOPIC = {"kafka.examples_topic": "OBJECTS"}
REGISTRY = {"input.decoder": "registry", "input.registry_url": "URL"}
KEY_IDS = {"fields.id": "@key"}
GUID_HEADER = {"headers": [("__value_schema_id", b"\1" + (1).to_bytes(16))]}


def list_complaints(app, settings):
    findings = invoke_json(app, "check", settings=settings)[1]["findings"]
    return [
        finding["message"]
        for finding in findings
        if finding["level"] != "ok" and "doesn't exist" not in finding["message"]
    ]


@pytest.mark.parametrize(
    ("value", "options", "settings", "expected", "fix"),
    [
        (b"\0\0\0\0\1\2", {}, {}, 'input.decoder = "registry"', REGISTRY),
        (b"\2", GUID_HEADER, {}, 'input.decoder = "registry"', REGISTRY),
        (
            OBJECT,
            {"key": (7).to_bytes(8)},
            KEY_IDS,
            'format = "long"',
            {"input.key_format": "long"},
        ),
        (
            OBJECT,
            {"key": b'"a"'},
            KEY_IDS | {"input.key_format": "text"},
            'format = "json"',
            {"input.key_format": "json"},
        ),
        (
            OBJECT,
            {"headers": [("Order-Id", b"a")]},
            {"fields.id": "@header:order-id"},
            "the headers are: 'Order-Id'",
            {"fields.id": "@header:Order-Id"},
        ),
        (OBJECT | {"label": "x"}, {}, {}, "set kafka.examples_topic", ONE_TOPIC),
        (CHANGE, {}, ONE_TOPIC, 'format = "debezium"', {"input.change_format": "debezium"}),
        (
            {"schema": {}, "payload": OBJECT},
            {},
            {},
            '"payload."',
            {"fields.features": "payload.features"},
        ),
        (
            OBJECT | {"__deleted": "false"},
            {},
            {},
            "fields.retract",
            {"fields.retract": "__deleted"},
        ),
    ],
)
def test_check_names_a_fix_that_works(app, value, options, settings, expected, fix):
    app.create_topics(app.objects)
    app.send_values(app.objects, [value], **options)
    if fix is ONE_TOPIC:
        app.send_values(app.objects, [OBJECT | {"id": "b"}])
    with SchemaRegistry() as registry:
        features = {"type": "record", "name": "F", "fields": [{"name": "x", "type": "int"}]}
        schema = {"type": "record", "name": "E", "fields": [{"name": "features", "type": features}]}
        registry.register_schema("objects-value", {"schema": json.dumps(schema)})
        placeholders = {"OBJECTS": app.objects, "URL": registry.url}
        before, after = (
            list_complaints(app, {key: placeholders.get(v, v) for key, v in each.items()})
            for each in (settings, settings | fix)
        )
    assert expected in " | ".join(before)
    assert after == []


def test_decimals_in_base64_are_a_problem(app):
    app.create_topics(app.objects)
    app.send_values(app.objects, [CHANGE | {"after": {"features": {"amount": "BOI="}}}])
    complaints = list_complaints(app, {"input.change_format": "debezium"})
    assert "decimal.handling.mode=double" in " | ".join(complaints)
