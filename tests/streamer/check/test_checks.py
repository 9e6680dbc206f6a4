from deploy.kafka.broker import find_free_ports
from tests.support.audit_helpers import (
    generate_records,
    invoke_json,
    make_example,
    snapshot_cluster_state,
    wait_until_served,
)


def run_check(app, settings=None):
    """Return the exit status, the problems and the warnings."""
    status, output = invoke_json(app, "check", settings=settings)
    assert output["passed"] == (status == 0)
    return status, *(
        " | ".join(
            f"{f['subject']}: {f['message']}" for f in output["findings"] if f["level"] == level
        )
        for level in ("problem", "warning")
    )


def test_a_new_application_passes_and_nothing_is_created(app):
    status, problems, warnings = run_check(app)
    assert (status, problems) == (0, "") and f"{app.objects}: doesn't exist" in warnings
    assert snapshot_cluster_state(app) == ({}, {})


def test_an_unreachable_broker_is_a_problem(app):
    unused_address = {"kafka.bootstrap_servers": f"127.0.0.1:{find_free_ports(1)[0]}"}
    status, problems, _ = run_check(app, unused_address | {"kafka.connect_timeout_seconds": 0.2})
    assert status == 1 and "connection: can't reach Kafka" in problems


def test_an_invalid_setting_exits_with_2(app):
    result = app.invoke_command("check", settings={"model.significance": 2})
    assert result.exit_code == 2 and "significance" in result.stderr


def test_sampled_rejections_are_reported_with_their_reasons(app):
    app.create_topics(app.objects, app.examples)
    # With equal timestamps, a bad object could precede the example that fixes the features.
    app.send_records(
        (topic, value, options | {"timestamp": 1_700_000_000_000 + index})
        for index, (topic, value, options) in enumerate(generate_records(app, range(100)))
    )
    before = snapshot_cluster_state(app)
    status, problems, warnings = run_check(app)
    assert (status, problems) == (0, "")
    assert "1 of 102 sampled records would be rejected as wrong_dimension" in warnings
    assert "offset 101 of partition 0: the record has 1 features" in warnings
    assert "malformed" in warnings
    status, problems, _ = run_check(app, {"fields.features": "vector"})
    assert status == 1 and "fields.features = 'vector'" in problems
    assert "check fields.id" not in problems
    assert snapshot_cluster_state(app) == before


def test_schema_registry_framing_is_detected(app):
    app.create_topics(app.objects, app.examples)
    app.send_values(app.objects, [b"\0\0\0\0\1avro"] * 3)
    status, problems, _ = run_check(app)
    assert status == 1 and "Schema Registry's framing" in problems


def test_labels_for_objects_without_ids_are_a_problem(app):
    app.create_topics(app.objects, app.examples)
    app.send_values(app.objects, [{"ref": "a", "features": [1]}])
    app.send_values(app.examples, [{"id": "a", "label": "x"}])
    assert "check fields.id" in run_check(app)[1]


def test_short_retention_and_compaction_are_reported(app):
    app.create_topics(app.predictions, config={"retention.ms": 7 * 86_400_000})
    app.create_topics(app.journal, config={"cleanup.policy": "compact", "retention.ms": -1})
    status, problems, warnings = run_check(app)
    assert status == 1 and f"{app.journal}: is compacted" in problems
    assert "retention of 7 days is shorter than audit.keep_days, 90" in warnings
    assert "retention" not in run_check(app, {"audit.keep_days": 7})[2]


def test_labels_routed_to_the_wrong_shard_are_a_problem(app):
    app.create_topics(app.objects, app.examples, partitions=2)
    app.send_records(generate_records(app, range(45), 2))
    assert run_check(app, {"kafka.shards": 2}) == (0, "", "")
    app.send_values(app.examples, [{"id": "o43", "label": make_example(43)[1]}], partition=1)
    status, problems, _ = run_check(app, {"kafka.shards": 2})
    assert status == 1 and "miss their object's shard, such as 'o43'" in problems
    assert "needs the same number of partitions" in run_check(app, {"kafka.shards": 3})[1]


def test_stored_state_is_compared_with_the_configuration(app):
    app.settings["batch.timeout_seconds"] = 0.2
    app.create_topics(app.objects, app.examples)
    app.send_records(generate_records(app, range(45)))
    worker = app.fork_worker()
    wait_until_served(app)
    worker.stop()
    assert run_check(app) == (0, "", "")
    changed = app.invoke_command("check", settings={"model.significance": 0.1})
    assert changed.exit_code == 0 and "would change model.significance" in changed.stdout
    assert "model.distance is 'cosine'" in run_check(app, {"model.distance": "cosine"})[1]
    assert "kafka.shards is 2" in run_check(app, {"kafka.shards": 2})[1]
    app.send_values(app.objects, [{"features": [1]}] * 2)
    app.delete_records_before(app.objects, 46)
    status, problems, _ = run_check(app)
    assert status == 1 and "expired before" in problems and "the model 8" in problems
