import json

import jsonschema
import pytest

from streamer.config.load import load_config
from streamer.engine.engine import Engine
from streamer.engine.events import EndOfInput
from streamer.errors import ConfigError
from streamer.formats.decode import RecordDecoder
from streamer.formats.output_records import build_prediction_records
from tests.support.audit_helpers import invoke_json, rewrite_topic
from tests.support.events import generate_mixed_events, make_engine, make_example
from tests.support.files import run_cli, run_replay_command, write_file
from tests.support.service_helpers import learn_examples, start_recovered_worker

OWN_HEADERS = (("streamer.application", b"app"), ("streamer.schema_version", b"1"))
HISTORY = [make_example(index, [index % 2 * 9], "ab"[index % 2]) for index in range(80)]


def publish_record(value, key=None, headers=(), /, **output):
    """Return the prediction's key, value and headers, or else the rejection's reason."""
    assignments = [
        f"output.{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in output.items()
    ]
    config = load_config(None, [*assignments, "model.smoothed=false"])
    event = RecordDecoder(config).decode_object(key, value, headers, "test", 0)
    result = Engine(config.engine).step([*HISTORY, event])
    if result.rejections:
        return result.rejections[0].reason
    ((record,),) = build_prediction_records(result, "app")
    return record


def test_trace_headers_pass_by_default_and_others_when_named():
    trace, other = ("TraceParent", b"00-1-2-01"), [("reply-to", b"r"), ("authorization", b"secret")]
    value = b'{"id": "x", "features": [0]}'
    assert publish_record(value, b"k", [trace, *other])[::2] == (b"x", (trace, *OWN_HEADERS))
    record = publish_record(value, b"\x00k", [trace, *other], headers=["Reply-To"], key="input")
    assert record[::2] == (b"\x00k", (trace, other[0], *OWN_HEADERS))
    with pytest.raises(ConfigError, match="reserved"):
        publish_record(value, headers=["streamer.application"])


def test_passthrough_copies_fields_unchanged_and_within_its_limit():
    value = (
        b'{"features": [0], "price": 1.10, "a": {"n": 123456789012345678901, "m": 1}, "z": null}'
    )
    _, output, _ = publish_record(value, passthrough=["price", "a.n", "z", "absent", "price.x"])
    assert b'"passthrough":{"price":1.10,"a.n":123456789012345678901,"z":null}' in output
    large = json.dumps({"features": [0], "note": "x" * 70_000}).encode()
    assert publish_record(large, passthrough=["note"]) == "too_large"


@pytest.mark.parametrize(("mode", "labels"), [("all", ["a", "b"]), ("region", ["a"]), ("none", [])])
def test_p_values_can_be_limited(mode, labels):
    _, output, _ = publish_record(b'{"features": [0]}', p_values=mode)
    (member,) = json.loads(output)["objects"]
    assert (member["region"], list(member.get("p_values", []))) == (["a"], labels)


def test_replay_passes_fields_of_json_lines_through(tmp_path):
    path = write_file(tmp_path, '{"features": [0], "ref": "r1"}\n', "objects.jsonl")
    _, (prediction,) = run_replay_command(tmp_path, path, "--set", 'output.passthrough=["ref"]')
    assert prediction["objects"][0]["passthrough"] == {"ref": "r1"}


@pytest.mark.parametrize("method", ["bonferroni", "rankmax"])
def test_the_printed_schema_accepts_every_prediction_and_refuses_a_changed_one(method):
    validator = jsonschema.Draft202012Validator(schema := json.loads(run_cli("schema").stdout))
    validator.check_schema(schema)
    engine = make_engine(batch={"method": method})
    result = engine.step([*generate_mixed_events(0, 200), EndOfInput()])
    values = [value for parts in build_prediction_records(result, "") for _, value, _ in parts]
    values.append(
        publish_record(b'{"features": [0], "a": 1}', p_values="none", passthrough=["a"])[1]
    )
    for prediction in map(json.loads, values):
        validator.validate(prediction)
        assert (
            prediction["objects"][0].keys()
            <= schema["$defs"]["ObjectPrediction"]["properties"].keys()
        )
    prediction["objects"][0]["region"] = "a"
    assert not validator.is_valid(prediction)


def test_keys_headers_and_fields_survive_a_restart_and_are_audited(app):
    app.settings |= {
        "output.key": "input",
        "output.passthrough": ["ref"],
        "batch.timeout_seconds": 99,
    }
    worker = start_recovered_worker(app)
    learn_examples(app, range(20))
    member = {"features": [0, 0], "batch": "b", "batch_size": 2}
    app.send_values(app.objects, [member | {"ref": 1}], key=b"k", headers={"traceparent": b"t"})
    app.wait_for_committed(21)
    worker.stop()
    worker = start_recovered_worker(app)
    app.send_values(app.objects, [member | {"ref": 2}])
    app.wait_for_records(app.predictions, 1)
    worker.stop()
    (record,), (value,) = app.read(app.predictions), app.read_values(app.predictions)
    assert [each["passthrough"] for each in value["objects"]] == [{"ref": 1}, {"ref": 2}]
    assert (record.key(), dict(record.headers())) == (
        b"k",
        {
            "traceparent": b"t",
            "streamer.application": app.name.encode(),
            "streamer.schema_version": b"1",
        },
    )
    assert invoke_json(app, "audit")[0] == 0
    with rewrite_topic(
        app, app.predictions, lambda rs: [r._replace(headers=r.headers[1:]) for r in rs]
    ):
        status, output = invoke_json(app, "audit")
    assert (status, output["differences"][0]["field"]) == (1, "headers")
