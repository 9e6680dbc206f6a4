"""A running worker's behaviour, observed through another Kafka client."""

import json
import time
from functools import partial

import numpy as np
import pytest
from confluent_kafka.admin import NewPartitions
from scipy.stats import binomtest
from sklearn.datasets import load_digits

from streamer.engine.events import Reconfigured
from streamer.kafka.inputs import get_current_time_ms
from tests.support import faults
from tests.support.application import wait_until
from tests.support.service_helpers import (
    learn_examples,
    make_examples,
    make_labels,
    make_objects,
    predict_objects,
    read_journal_entries,
    read_published_ids,
    start_recovered_worker,
    wait_for_error_line,
)


def test_the_command_serves_until_sigterm_and_then_leaves_the_group(app):
    worker = app.start({"kafka.outcomes_topic": app.outcomes})
    worker.wait_for_log('"recovered"')
    assert (worker.get("/healthz").status_code, worker.get("/readyz").status_code) == (200, 200)
    learn_examples(app, range(40))
    (prediction,) = predict_objects(app, [101])
    app.send_values(app.examples, make_labels([101]))
    (outcome,) = app.wait_for_records(app.outcomes, 1)
    worker.stop()

    assert prediction["examples_seen"] == 40
    assert prediction["objects"][0]["source"] == {"topic": app.objects, "partition": 0, "offset": 0}
    assert app.read(app.predictions)[0].key() == outcome.key() == b"o101"
    assert json.loads(outcome.value())["region"] == prediction["objects"][0]["region"]
    assert app.get_committed_count() == 42
    assert all(json.loads(line)["message"] for line in worker.read_output().splitlines())
    for group in app.admin.describe_consumer_groups([app.name, f"{app.name}-workers"]).values():
        assert group.result().members == []


def check_online_protocol(app, features, digits, start_first):
    """Send each row's object and then its label, and check each digit's scraped error rate."""
    app.create_topics(app.objects, app.examples, partitions=3)
    worker = start_recovered_worker(app) if start_first else None
    first_ms = get_current_time_ms() - len(digits)
    records = [
        (topic, {"id": n, **value}, {"key": str(n), "timestamp": first_ms + n})
        for n, (row, digit) in enumerate(zip(features.tolist(), digits.tolist(), strict=True))
        for topic, value in [(app.objects, {"features": row}), (app.examples, {"label": digit})]
    ]
    app.send_records(records)
    worker = worker or start_recovered_worker(app)
    get_trials = partial(worker.get_metric, "conformal_trials_total", source="prediction")
    get_errors = partial(worker.get_metric, "conformal_errors_total", source="prediction")
    wait_until(lambda: get_trials() == len(digits), "every label", interval_seconds=0.2)
    assert sorted(map(int, read_published_ids(app))) == list(range(len(digits)))
    counts = [(int(get_errors(label=str(d))), int(get_trials(label=str(d)))) for d in range(10)]
    print("errors and trials:", counts)
    assert all(binomtest(*each, 0.05).pvalue > 0.001 / 10 for each in counts), counts
    if not start_first:
        seen = {
            int(value["batch"]): value["examples_seen"]
            for value in app.read_values(app.predictions)
        }
        assert seen == {n: n for n in seen}  # Each label was learned right after its object.


def shuffle_examples(features, digits):
    order = np.random.default_rng(0).permutation(len(digits))
    return features[order], digits[order].astype(int)


def test_full_topics_are_served_in_the_online_order(app):
    check_online_protocol(app, *shuffle_examples(*load_digits(return_X_y=True)), start_first=False)


@pytest.mark.parametrize("start_first", [True, False])
def test_every_usps_digit_has_an_error_rate_consistent_with_five_percent(
    app, data_directory, start_first
):
    rows = np.vstack([np.loadtxt(data_directory / f"zip.{part}.gz") for part in ("train", "test")])
    check_online_protocol(app, *shuffle_examples(rows[:, 1:], rows[:, 0]), start_first)


def test_catching_up_splits_no_batch_even_past_a_far_future_timestamp(app):
    app.create_topics(app.objects, partitions=2)
    day_ago_ms, members = get_current_time_ms() - 86_400_000, []
    for n in range(300):
        value = make_objects([n], batch=f"b{n // 2}", batch_size=2)[0]
        timestamp_ms = (
            get_current_time_ms() + 1_800_000 if n in (40, 42) else day_ago_ms + 1_000 * n
        )
        members.append((app.objects, value, {"partition": n % 2, "timestamp": timestamp_ms}))
    app.send_records(members)
    start_recovered_worker(app, {"kafka.step_records": 25, "batch.timeout_seconds": 30})
    messages = app.wait_for_records(app.predictions, 150)
    assert [json.loads(message.value())["complete"] for message in messages] == [True] * 150
    assert all(
        day_ago_ms + 86_400_000 <= message.timestamp()[1] <= get_current_time_ms()
        for message in messages
    )


def test_timeouts_fire_without_input_and_an_idle_shard_journals_nothing(app):
    app.settings |= {"batch.timeout_seconds": 0.2, "labels.max_delay_seconds": 0.2}
    worker = start_recovered_worker(app)
    app.send_values(app.objects, make_objects([1], batch="b", batch_size=2))
    app.send_values(
        app.examples, [b'{"id": "nobody", "label": 1}'], key=b"k", headers=[("h", b"v")]
    )
    assert json.loads(app.wait_for_records(app.predictions, 1)[0].value())["complete"] is False
    (letter,) = app.wait_for_records(app.dead_letters, 1)
    assert (letter.key(), letter.value()) == (b"k", b'{"id": "nobody", "label": 1}')
    assert dict(letter.headers()).items() >= {("h", b"v"), ("streamer.reason", b"orphaned_label")}
    wait_until(lambda: worker.get_metric("streamer_pending_predictions") == 0)
    step_count = len(read_journal_entries(app))
    time.sleep(1.2)  # Long enough for a dozen empty polls.
    assert len(read_journal_entries(app)) == step_count


def test_bad_records_become_dead_letters_and_never_stop_the_stream(app):
    app.create_topics(app.objects, config={"max.message.bytes": 4_000_000})
    invalid_values = [b"{", None, b'{"features": [1, 2, 3]}', b"[" + b" " * 2_000_000]
    records = [
        (app.objects, value, {})
        for value in [*make_objects([1]), *invalid_values, *make_objects([2])]
    ]
    app.send_records(records, **{"message.max.bytes": 4_000_000})
    start_recovered_worker(app, {"model.features": 2})
    app.wait_for_records(app.predictions, 2)
    headers = [dict(letter.headers()) for letter in app.read(app.dead_letters)]
    assert [(each["streamer.offset"], each["streamer.reason"]) for each in headers] == [
        (b"1", b"malformed"),
        (b"2", b"tombstone"),
        (b"3", b"wrong_dimension"),
        (b"4", b"malformed"),
    ]


def test_a_prediction_too_large_for_a_record_is_published_in_parts(app):
    app.create_topics(app.predictions, partitions=3)
    start_recovered_worker(app, {"batch.timeout_seconds": 600})
    attributes = {f"note{n}": "x" * 200 for n in range(10)}
    app.send_values(
        app.objects, make_objects(range(600), batch="b", batch_size=600, attributes=attributes)
    )
    app.send_values(app.objects, make_objects(range(600, 620)))
    messages = app.wait_for_records(app.predictions, 22)
    assert sorted(read_published_ids(app)) == sorted(f"o{n}" for n in range(620))
    positions = [
        (p.partition, p.offset)
        for e in read_journal_entries(app)
        for p in e.step.iter_prediction_positions()
    ]
    keys = {(message.partition(), message.offset()): message.key() for message in messages}
    assert [keys[each] for each in positions] == [
        b"b",
        b"b",
        *(b"o%d" % n for n in range(600, 620)),
    ]


@pytest.mark.parametrize("start", ["latest", "1h"])
def test_history_is_learned_without_being_published_and_its_end_is_stored(app, start):
    app.shorten_session_timeout(0.5)
    app.create_topics(app.objects, app.examples)
    now_ms = get_current_time_ms()
    app.send_values(app.objects, make_objects(range(10)), timestamp=now_ms - 7_200_000)
    app.send_values(app.examples, make_labels(range(10)), timestamp=now_ms - 7_100_000)
    # The first worker is killed after it journals the start position, before it reads a record.
    worker = app.fork_worker({"kafka.predict_from": start}, partial(faults.kill_at, "committed"))
    assert worker.wait() < 0
    app.send_values(app.objects, make_objects([10]))
    start_recovered_worker(app, {"kafka.predict_from": "latest"})
    app.wait_for_records(app.predictions, 1)
    predictions = app.read_values(app.predictions)
    assert [(each["batch"], each["examples_seen"]) for each in predictions] == [("o10", 10)]


def test_a_changed_level_is_journaled_and_a_changed_distance_is_refused(app):
    worker = start_recovered_worker(app)
    learn_examples(app, range(40))
    (before,) = predict_objects(app, [100])
    worker.stop()
    line = wait_for_error_line(app.fork_worker({"model.distance": "cosine"}))
    assert "model.distance" in line and "restore the setting" in line
    start_recovered_worker(app, {"model.significance": 0.999})
    (after,) = predict_objects(app, [101])
    assert after["config"] != before["config"]
    assert (after["outcome"], after["examples_seen"]) == ("empty", 40)
    changes = [
        e
        for entry in read_journal_entries(app)
        for e in entry.events
        if isinstance(e, Reconfigured)
    ]
    assert [change.settings.model.significance for change in changes] == [0.05, 0.999]


def test_one_shard_consumes_added_partitions(app):
    start_recovered_worker(app)
    app.admin.create_partitions([NewPartitions(app.objects, 2)])[app.objects].result()
    wait_until(lambda: app.get_partition_counts()[app.objects] == 2)
    app.send_values(app.objects, make_objects([1]), partition=1)
    app.wait_for_records(app.predictions, 1)
    assert app.read_values(app.predictions)[0]["objects"][0]["source"]["partition"] == 1


def test_a_step_longer_than_the_session_and_transaction_timeouts_causes_no_recovery(app):
    app.shorten_session_timeout(1.5)
    app.settings["kafka.transaction_timeout_seconds"] = 2
    release_file = app.directory / "release"
    owner = start_recovered_worker(
        app, fault=partial(faults.block_at, "computed", release_file, hit=2)
    )
    app.send_values(app.examples, make_examples([1]))
    owner.wait_for_log(faults.BLOCKED_MESSAGE)
    standby = app.fork_worker()
    standby.wait_for_log("standing by")
    time.sleep(max(app.settings["kafka.session_timeout_seconds"], 2) + 0.5)
    assert (owner.get("/healthz").status_code, standby.get("/readyz").status_code) == (200, 200)
    release_file.touch()
    assert predict_objects(app, [2])[0]["examples_seen"] == 1
    assert [each.read_output().count("recovering") for each in (owner, standby)] == [1, 0]


def test_sigterm_in_a_blocked_step_still_exits_cleanly(app):
    worker = start_recovered_worker(
        app, fault=partial(faults.block_step_past_stop_timeout, app.directory / "never")
    )
    app.send_values(app.objects, make_objects([1]))
    worker.wait_for_log(faults.BLOCKED_MESSAGE)
    worker.stop()
    start_recovered_worker(app)
    app.wait_for_records(app.predictions, 1)


def test_an_unavailable_decoder_is_retried(app):
    release_file = app.directory / "up"
    worker = start_recovered_worker(app, fault=partial(faults.fail_decoder_until, release_file))
    app.send_values(app.objects, make_objects([1, 2]))
    worker.wait_for_log("waiting for the decoder", count=2)
    assert (app.get_committed_count(), worker.get("/healthz").status_code) == (0, 200)
    release_file.touch()
    app.wait_for_records(app.predictions, 2)
    assert (read_published_ids(app), app.read(app.dead_letters)) == (["o1", "o2"], [])
    assert worker.read_output().count("recovering") == 1


def test_a_bug_stops_the_worker_with_its_traceback_and_loses_nothing(app):
    worker = app.start(fault=faults.raise_in_step)  # Failpoints also reach a spawned worker.
    worker.wait_for_log('"recovered"')
    app.send_values(app.objects, make_objects([1]))
    assert worker.wait() == 1
    assert "ZeroDivisionError" in worker.read_output()
    start_recovered_worker(app)
    app.wait_for_records(app.predictions, 1)
    assert (read_published_ids(app), app.read(app.dead_letters)) == (["o1"], [])
