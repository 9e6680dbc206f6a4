import json
import re
import tomllib
from pathlib import Path

import numpy as np

from streamer.config.load import load_config
from streamer.engine.events import LabelArrived, ObjectArrived, Position, SkippedArrived
from streamer.formats.decode import RecordDecoder
from tests.support.audit_helpers import invoke_json

DOCUMENT = Path(__file__).parents[3] / "docs" / "inputs.md"


def read_documented_settings(topic):
    block = re.search(r"## Debezium.*?```toml\n(.*?)```", DOCUMENT.read_text(), re.DOTALL)[1]
    tables = tomllib.loads(block.replace("shop.public.payments", topic))
    return {f"{name}.{key}": value for name in tables for key, value in tables[name].items()}


def make_change(operation, index, verdict, lsn, amount=None):
    """Return the key and value that the PostgreSQL connector writes."""
    amount = amount or 10 * (index % 2) + np.random.default_rng(index).random()
    row = {"id": index, "amount": amount, "country": "NO"}
    value = {
        "before": {"id": index} if operation == "d" else None,
        "after": None if operation == "d" else row | {"verdict": verdict},
        "source": {"connector": "postgresql", "table": "payments", "lsn": lsn},
        "op": operation,
    }
    return json.dumps({"id": index}).encode(), value


def test_the_documented_configuration_serves_a_change_stream_that_passes_an_audit(app, tmp_path):
    verdicts = ["fine", "fraud"]
    changes = [make_change("r", index, verdicts[index % 2], 100) for index in range(20)]
    for index in range(20, 40):
        changes.append(make_change("c", index, None, 10 * index))
        changes.append(make_change("u", index, None, 10 * index + 1, amount=99))
        changes.append(make_change("u", index, verdicts[index % 2], 10 * index + 2, amount=99))
    correction = make_change("u", 20, "fraud", 500)
    changes += [correction, make_change("u", 20, "fine", 501), correction]
    changes += [make_change("d", 21, None, 502), (b'{"id": 21}', None)]
    changes.append(make_change("c", 40, None, 503))
    app.create_topics(app.objects)
    app.send_records((app.objects, value, {"key": key}) for key, value in changes)
    app.settings |= read_documented_settings(app.objects)
    assert invoke_json(app, "check")[0] == 0

    worker = app.fork_worker()
    app.wait_for_records(app.predictions, 21)
    worker.stop()
    predictions = app.read_values(app.predictions)
    assert [each["objects"][0]["id"] for each in predictions] == [str(i) for i in range(20, 41)]
    assert (predictions[0]["examples_seen"], predictions[-1]["objects"][0]["best"]) == (20, "fine")
    (letter,) = app.read(app.dead_letters)  # the correction that the connector sent again
    assert dict(letter.headers())["streamer.reason"] == b"stale_label"
    assert app.examples not in app.get_partition_counts()

    export = tmp_path / "export.jsonl"
    assert app.invoke_command("journal", "--out", export).exit_code == 0
    status, audit = invoke_json(app, "audit")
    assert status == 0, audit
    expected = {"corrections": 2, "retractions": 1, "skipped_changes": 21}
    for summary in (audit["summary"], invoke_json(app, "replay", str(export))[1]):
        assert expected.items() <= summary["counts"].items()


def test_objects_and_labels_can_be_changes_of_two_tables():
    settings = [
        "input.change_format=debezium",
        'fields.features=["amount"]',
        "fields.label=verdict",
    ]
    decoder, source = RecordDecoder(load_config(None, settings)), Position("table", 0, 6)

    def decode(method, operation, verdict):
        return method(
            None, json.dumps(make_change(operation, 1, verdict, None)[1]).encode(), [], source, 0
        )

    assert type(decode(decoder.decode_object, "c", "fine")) is ObjectArrived
    assert type(decode(decoder.decode_object, "u", "fine")) is SkippedArrived
    assert type(decode(decoder.decode_example, "c", None)) is SkippedArrived
    label = decode(decoder.decode_example, "u", "fine")
    assert (type(label), label.label_revision) == (LabelArrived, 7)  # from the offset
    assert decode(decoder.decode_example, "t", None).reason == "bad_field"


def test_decimals_are_restored_from_the_connect_schema():
    decimal = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    schema = {"fields": [{"field": "after", "fields": [{"field": "amount", **decimal}]}]}
    value = {"schema": schema, "payload": make_change("c", 1, None, 5, amount="BOI=")[1]}
    config = load_config(None, ["input.change_format=debezium", 'fields.features=["amount"]'])
    event = RecordDecoder(config).decode_object(None, json.dumps(value).encode(), [], "here", 0)
    assert np.frombuffer(event.features, "<f4").tolist() == [12.5]


def test_a_flattened_delete_retracts_its_example(app, tmp_path):
    row, path = {"id": 1, "a": 1.5, "b": 2, "label": "ok"}, tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps(row | {"__deleted": flag}) for flag in ("false", "true")))
    settings = {"fields.features": ["a", "b"], "fields.retract": "__deleted"}
    summary = invoke_json(app, "replay", str(path), settings=settings)[1]
    assert (summary["rejected"], summary["counts"]["retractions"]) == (0, 1)
