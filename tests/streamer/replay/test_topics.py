"""Replays of topics that no service has read."""

import json

import pytest

from streamer.files.read import FileOptions, FileSource
from streamer.journal.reader import format_timestamp
from streamer.kafka.admin import ClusterAdmin
from streamer.replay.topics import RangeBound, TopicSource
from tests.support.audit_helpers import create_application, make_example, snapshot_cluster_state
from tests.support.files import (
    format_json_lines,
    format_table,
    make_blobs,
    run_replay_command,
    write_file,
)

START_MS = 1_750_000_000_000
OBJECT_COUNT = 120


def generate_events(indices):
    """Yield one object per second, and its label 500 ms later."""
    for index in indices:
        (features, label), time_ms = make_example(index, 3), START_MS + 1_000 * index
        yield index, {"id": f"o{index}", "features": features, "time": time_ms}
        yield index, {"id": f"o{index}", "label": label, "time": time_ms + 500}


def send_events(app, indices):
    app.send_records(
        (topic, event, {"partition": index % 4, "timestamp": event["time"]})
        for index, event in generate_events(indices)
        for topic in [app.examples if "label" in event else app.objects]
    )


@pytest.fixture(scope="module")
def history(bootstrap_servers, tmp_path_factory):
    with create_application(bootstrap_servers, tmp_path_factory.mktemp("history")) as app:
        app.create_topics(app.objects, app.examples, partitions=4, config={"retention.ms": -1})
        send_events(app, range(OBJECT_COUNT))
        yield app


def replay_topics(app, *arguments, **options):
    result = app.invoke_command("replay", "--out", "-", *arguments, **options)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line)["objects"][0] for line in result.stdout.splitlines()]


def get_indices(objects):
    return [int(each["id"][1:]) for each in objects]


def test_partitions_merge_by_time_and_match_a_file_replay(history, tmp_path):
    before = snapshot_cluster_state(history)
    path = write_file(
        tmp_path,
        format_json_lines(*(e for _, e in generate_events(range(OBJECT_COUNT)))),
        "events.jsonl",
    )
    from_file = run_replay_command(tmp_path, path, "--set", "model.seed=5")[1]
    from_topics = replay_topics(history, settings={"model.seed": 5})
    assert [o["p_values"] for o in from_topics] == [p["objects"][0]["p_values"] for p in from_file]
    assert (
        replay_topics(history, settings={"model.seed": 5, "kafka.step_records": 7}) == from_topics
    )
    assert snapshot_cluster_state(history) == before and before[1] == {}


def test_the_other_read_only_commands_create_nothing(history, tmp_path):
    before = snapshot_cluster_state(history)
    for command in (["audit"], ["explain", "o1"], ["checkpoint", "--out", tmp_path / "m"]):
        assert history.invoke_command(*command).exit_code != 0
    assert snapshot_cluster_state(history) == before


def test_a_time_range_includes_its_start_and_excludes_its_end(history):
    start, end = (format_timestamp(START_MS + 1_000 * index) for index in (30, 50))
    assert get_indices(replay_topics(history, "--from", start, "--to", end)) == list(range(30, 50))


def test_a_partition_offset_overrides_a_global_offset(history):
    bounds = ["--from-offset", 2, "--to-offset", 4, "--to-offset", f"{history.objects}:1=5"]
    assert get_indices(replay_topics(history, *bounds)) == [*range(8, 16), 17]


def test_each_shard_has_its_own_model(history):
    objects = replay_topics(history, settings={"kafka.shards": 2})
    assert get_indices(objects) == [*range(0, OBJECT_COUNT, 2), *range(1, OBJECT_COUNT, 2)]
    assert objects[0]["p_values"] == objects[OBJECT_COUNT // 2]["p_values"] == {}


def test_a_file_can_be_learned_first(history, tmp_path):
    path, report = write_file(tmp_path, format_table(*make_blobs(90))), tmp_path / "report.html"
    settings = {"model.features": ["a", "b", "c"]}
    first, *_ = replay_topics(history, "--learn", path, "--report", report, settings=settings)
    assert first["p_values"].keys() == {"cat", "dog", "emu"}
    assert "offsets 0 to 29" in report.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "1s"], "no record in this range"),
        (["--from", "1d", "--to", "2d"], "--to must be later"),
        (["--from-offset", "other=3"], "isn't among the inputs"),
        (["--from-offset", "-3"], "must be like 120"),
        (["--shuffle", "1"], "need a FILE"),
        ([__file__, "--from", "1d"], "a range is for the topics"),
    ],
)
def test_an_invalid_range_is_rejected(history, arguments, message):
    result = history.invoke_command("replay", *arguments)
    assert result.exit_code != 0 and message in result.stderr


def test_the_end_offsets_are_fixed_at_construction(app):
    app.create_topics(app.objects, app.examples, partitions=4, config={"retention.ms": -1})
    send_events(app, range(10))
    config = app.load_config()
    with ClusterAdmin(config.kafka) as cluster:
        topics = TopicSource(
            cluster, config, RangeBound(), RangeBound(), FileSource([], config, FileOptions())
        )
    send_events(app, range(10, 20))
    read_ids = {
        event.id for _, step in topics.read_steps() for event in step if hasattr(event, "id")
    }
    assert read_ids == {f"o{index}" for index in range(10)}
