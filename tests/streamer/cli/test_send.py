import json
import subprocess
import time

import pytest

from deploy.kafka.broker import Broker
from streamer.formats.decode import RecordDecoder
from streamer.replay import sender
from tests.support.application import TIMEOUT_SECONDS, Application
from tests.support.broker import require_local_kafka
from tests.support.files import format_table, make_blobs, run_cli, run_replay_command, write_file


def run_send(app, *arguments, settings=None):
    options = [part for setting in app.build_assignments(settings) for part in ("--set", setting)]
    return run_cli("send", *arguments, *options)


def read_merged_inputs(app):
    """Return both input topics' records in the service's merge order."""
    messages = app.read(app.objects) + app.read(app.examples)
    return sorted(
        messages,
        key=lambda m: (m.timestamp()[1], m.topic() == app.examples, m.partition(), m.offset()),
    )


@pytest.fixture
def csv_path(tmp_path):
    return write_file(tmp_path, format_table(*make_blobs(120)))


def test_the_service_predicts_a_sent_file_as_replay_does_and_only_once(app, csv_path, tmp_path):
    del app.settings["model.measure"]  # `replay` has the default too.
    app.create_topics(app.objects, app.examples, partitions=3)
    last = write_file(tmp_path, "a,b,c\n0,0,0\n", "last.csv")
    for arguments in ([csv_path], [csv_path], [last, "--as", "objects", "--no-labels"]):
        assert run_send(app, *arguments).exit_code == 0
    app.start()
    served = [json.loads(message.value()) for message in app.wait_for_records(app.predictions, 121)]
    for prediction in served:
        del prediction["objects"][0]["source"]
    assert served == run_replay_command(tmp_path, csv_path, last)[1]
    assert app.read(app.dead_letters) == []


def test_timestamps_lead_the_clock_by_at_most_max_lead_ms(app, csv_path, monkeypatch):
    monkeypatch.setattr(sender, "MAX_LEAD_MS", 25)
    send_times_ms, encode_value = [], sender.encode_record_value

    def record_send_time(*arguments):
        send_times_ms.append(time.time() * 1000)
        return encode_value(*arguments)

    monkeypatch.setattr(sender, "encode_record_value", record_send_time)
    before = time.time() * 1000
    run_send(app, csv_path)
    after, timestamps_ms = (
        time.time() * 1000,
        [message.timestamp()[1] for message in read_merged_inputs(app)],
    )
    assert before - 1 <= timestamps_ms[0] and timestamps_ms[-1] < after
    assert (
        max(
            timestamp_ms - sent_ms
            for timestamp_ms, sent_ms in zip(timestamps_ms, send_times_ms, strict=True)
        )
        <= 26
    )


def test_a_batch_and_its_late_labels_reach_the_shard_of_the_murmur2_partitioner(app, csv_path):
    app.create_topics(app.objects, app.examples, partitions=6)
    run_send(app, csv_path, "--delay", 7, settings={"kafka.shards": 3, "batch.size": 4})
    messages = read_merged_inputs(app)
    keys = [message.key() for message in messages]
    assert {keys.count(key) for key in keys} == {8}
    app.create_topics(app.outcomes, partitions=6)
    app.send_records(
        ((app.outcomes, 0, {"key": k}) for k in set(keys)), partitioner="murmur2_random"
    )
    shards = {(message.key(), message.partition() % 3) for message in app.read(app.outcomes)}
    assert {(message.key(), message.partition() % 3) for message in messages} == shards


def test_examples_are_sent_only_to_their_topic_at_the_given_rate(app, csv_path):
    result = run_send(app, csv_path, "--as", "examples", "--rate", 400)
    assert result.stdout == f"Sent 120 to {app.examples}.\n"
    messages = read_merged_inputs(app)
    assert [json.loads(message.value())["label"] for message in messages] == make_blobs(120)[1]
    assert messages[-1].timestamp()[1] - messages[0].timestamp()[1] >= 119 / 400 * 1000 - 50


def test_a_file_with_an_invalid_row_requires_skip_bad(app, tmp_path):
    path = write_file(tmp_path, "x,label\n1,a\n1e99,b\n2,b\n")
    result = run_send(app, path)
    assert result.exit_code == 1 and "data.csv, line 3" in result.stderr
    assert app.objects not in app.get_partition_counts()
    assert run_send(app, path, "--skip-bad").exit_code == 0
    assert len(read_merged_inputs(app)) == 4


def test_a_record_that_the_broker_rejects_fails_the_command(app, csv_path):
    app.create_topics(app.objects, app.examples, config={"max.message.bytes": "100"})
    result = run_send(app, csv_path)
    assert result.exit_code == 1 and "Sent" not in result.stdout
    assert "MessageSizeTooLarge" in result.stderr


@pytest.mark.chaos
def test_a_broker_failure_ends_the_command_with_a_one_line_error(tmp_path):
    require_local_kafka()
    path = write_file(tmp_path, format_table(*make_blobs(20_000)))
    with Broker(tmp_path) as broker:
        app = Application(broker.address, "broker-failure", tmp_path)
        app.create_topics(app.objects, app.examples)
        settings = {"kafka.connect_timeout_seconds": 2}
        command = app.build_command("send", path, "--rate", 100, settings=settings)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        try:
            app.wait_for_records(app.objects, 1)
            broker.kill()
            last = process.communicate(timeout=TIMEOUT_SECONDS)[1].splitlines()[-1]
        finally:
            process.kill()
    assert process.returncode == 1 and last.startswith("Error: Kafka failed to write to")


def test_json_for_another_decoder_requires_mix_formats_and_is_decodable(app, csv_path):
    settings = {"input.decoder": "base64:b16decode"}
    assert "--mix-formats" in run_send(app, csv_path, settings=settings).stderr
    run_send(app, csv_path, "--as", "examples", "--mix-formats", settings=settings)
    first, decoder = read_merged_inputs(app)[0], RecordDecoder(app.load_config(settings))
    assert (
        decoder.decode_example(None, first.value(), first.headers(), "here", 0).label
        == make_blobs(120)[1][0]
    )
    assert decoder.decode_example(None, first.value(), [], "here", 0).reason == "malformed"
