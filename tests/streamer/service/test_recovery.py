"""Recovery from Kafka alone, including after Kafka has lost records."""

import json
from functools import partial

import pytest

from streamer.engine import SEMANTICS
from tests.support import faults
from tests.support.application import wait_until
from tests.support.service_helpers import (
    learn_examples,
    make_examples,
    make_labels,
    make_objects,
    predict_objects,
    read_checkpoints,
    read_journal_entries,
    read_notes,
    read_published_ids,
    start_recovered_worker,
    wait_for_error_line,
)


@pytest.fixture(autouse=True)
def checkpoints_only_at_a_clean_stop(app):
    app.settings["kafka.checkpoint_seconds"] = 3_600
    app.shorten_session_timeout(0.5)


def read_replayed_count(worker):
    lines = [json.loads(line) for line in worker.read_output().splitlines()]
    return next(line["replayed"] for line in lines if line["message"] == "recovered")


def serve_and_kill(app, fault=None):
    worker = start_recovered_worker(app, fault=fault)
    learn_examples(app, range(20))
    predict_objects(app, [100, 101])
    worker.kill()


def test_a_checkpoint_alone_holds_examples_batches_pending_predictions_and_counters(app):
    app.settings |= {"batch.timeout_seconds": 600, "kafka.outcomes_topic": app.outcomes}
    worker = start_recovered_worker(app, fault=faults.use_small_chunks)
    learn_examples(app, range(100))
    (pending,) = predict_objects(app, [200])
    app.send_values(app.objects, make_objects([201], batch="open", batch_size=2))
    app.wait_for_committed(102)
    worker.stop()
    for topic in (app.objects, app.examples, app.journal):
        app.delete_records_before(topic)

    worker = start_recovered_worker(app)
    app.send_values(app.objects, make_objects([202], batch="open", batch_size=2))
    app.wait_for_records(app.predictions, 2)
    app.send_values(app.examples, make_labels([200]))
    app.wait_for_records(app.outcomes, 1)
    assert read_replayed_count(worker) == 0
    assert read_published_ids(app) == ["o200", "o201", "o202"]
    batch = app.read_values(app.predictions)[1]
    assert (batch["examples_seen"], batch["complete"]) == (100, True)
    assert app.read_values(app.outcomes)[0]["region"] == pending["objects"][0]["region"]


def test_recovery_replays_only_what_follows_the_last_checkpoint(app):
    worker = start_recovered_worker(app, {"kafka.checkpoint_seconds": 0})
    example_count = 0
    while worker.read_output().count("wrote a checkpoint") < 2:  # The first is of the empty state.
        learn_examples(app, range(example_count, example_count := example_count + 1_000))
    learn_examples(app, range(example_count, example_count := example_count + 7))
    worker.kill()
    worker = start_recovered_worker(app)
    tail = read_journal_entries(app)[read_checkpoints(app)[-1].progress.sequence :]
    assert read_replayed_count(worker) == sum(len(entry.events) for entry in tail) < example_count
    assert predict_objects(app, [0])[0]["examples_seen"] == example_count


def test_a_step_whose_first_chunks_were_committed_is_served_once(app):
    app.create_topics(app.objects)
    app.send_values(app.objects, make_objects(range(300)))
    assert app.fork_worker(fault=faults.kill_between_chunks).wait() < 0
    assert len(app.read(app.journal)) > 2 and read_published_ids(app) == []
    start_recovered_worker(app, fault=faults.use_small_chunks)
    app.wait_for_records(app.predictions, 300)
    assert read_published_ids(app) == [f"o{n}" for n in range(300)]
    steps = [entry.step for entry in read_journal_entries(app)]
    assert sum(len(list(step.iter_prediction_positions())) for step in steps) == 300


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(app):
    worker = start_recovered_worker(app)
    learn_examples(app, range(50))
    worker.stop()
    app.delete_records_before(app.journal)
    worker = start_recovered_worker(app, fault=faults.corrupt_checkpoints)
    learn_examples(app, range(50, 60))
    worker.stop()
    worker = start_recovered_worker(app)
    assert "skipped a checkpoint" in worker.read_output()
    assert read_replayed_count(worker) >= 10
    assert predict_objects(app, [100])[0]["examples_seen"] == 60
    worker.wait_for_log("wrote a checkpoint")


def test_lost_checkpoints_stop_the_shard_only_if_the_journal_is_incomplete(app):
    worker = start_recovered_worker(app)
    learn_examples(app, range(10))
    worker.stop()
    app.delete_records_before(app.checkpoints, partition=1)
    worker = start_recovered_worker(app)
    assert predict_objects(app, [100])[0]["examples_seen"] == 10
    worker.stop()
    for partition in (0, 1):
        app.delete_records_before(app.checkpoints, partition=partition)
    app.delete_records_before(app.journal, 3)
    assert "no checkpoint makes up for it" in wait_for_error_line(app.fork_worker())


def test_a_journal_that_was_deleted_stops_the_shard_rather_than_publish_again(app):
    worker = start_recovered_worker(app)
    predict_objects(app, [1])
    worker.stop()
    app.admin.delete_topics([app.journal])[app.journal].result()
    wait_until(lambda: app.journal not in app.get_partition_counts())
    assert "deleted or truncated" in wait_for_error_line(app.fork_worker())
    assert read_published_ids(app) == ["o1"]


def test_input_that_expired_unread_stops_the_shard_until_it_is_accepted(app):
    worker = start_recovered_worker(app)
    predict_objects(app, [0])
    assert "no expired-input to accept" in app.invoke_command("accept", "expired-input").stderr
    predict_objects(app, [1])
    worker.stop()
    assert worker.read_output().count("recovering") == 1  # The rejected `accept` did not fence.
    app.send_values(app.objects, make_objects(range(2, 8)))
    app.delete_records_before(app.objects, 6)

    problem = f"offsets 2 to 5 of {app.objects}-0 expired before they were read"
    line = wait_for_error_line(app.fork_worker())
    assert problem in line
    command = line.split("streamer ")[-1].split()
    assert problem in app.invoke_command(*command).stdout
    start_recovered_worker(app)
    app.wait_for_records(app.predictions, 4)
    assert read_published_ids(app) == ["o0", "o1", "o6", "o7"]
    assert [(note.kind, note.message) for note in read_notes(app)] == [("expired-input", problem)]


def test_an_input_that_is_replaced_under_a_running_worker_is_detected(app):
    worker = start_recovered_worker(app)
    predict_objects(app, [0, 1])
    app.admin.delete_topics([app.objects])[app.objects].result()
    wait_until(lambda: app.objects not in app.get_partition_counts())
    app.create_topics(app.objects)
    assert "was deleted and created again" in wait_for_error_line(worker)
    assert app.invoke_command("accept", "expired-input").exit_code == 0
    start_recovered_worker(app)
    assert predict_objects(app, [2])[0]["batch"] == "o2"


def test_an_inputs_last_marker_is_no_lag_and_its_expiry_no_loss(app):
    worker = start_recovered_worker(app)
    upstream = app.create_producer(
        **{"transactional.id": f"{app.name}-upstream", "retry.backoff.ms": 5}
    )
    upstream.init_transactions()
    for value, end in zip(make_examples([1, 2]), ["commit", "abort"], strict=True):
        upstream.begin_transaction()
        upstream.produce(app.examples, json.dumps(value))
        upstream.flush()
        getattr(upstream, f"{end}_transaction")()
    app.wait_for_committed(4)
    worker.kill()
    app.delete_records_before(app.examples)
    start_recovered_worker(app)
    assert predict_objects(app, [3])[0]["examples_seen"] == 1


def test_a_divergent_replay_stops_the_shard_until_it_is_accepted(app):
    worker = start_recovered_worker(
        app, fault=partial(faults.simulate_other_release, predictions="other values")
    )
    predict_objects(app, [1])
    worker.kill()
    line = wait_for_error_line(app.fork_worker())
    assert "step 1 " in line and "gives other values" in line
    assert app.invoke_command(*line.split("streamer ")[-1].split()).exit_code == 0
    worker = start_recovered_worker(app)
    worker.wait_for_log("wrote a checkpoint")
    predict_objects(app, [2])
    assert read_published_ids(app) == ["o1", "o2"]
    assert [note.kind for note in read_notes(app)] == ["divergence"]
    assert read_checkpoints(app)[-1].manifest.retained


def test_a_release_with_other_semantics_takes_over_without_stopping_or_repeating(app):
    serve_and_kill(app, partial(faults.simulate_other_release, 0, "other values"))
    worker = start_recovered_worker(app)
    worker.wait_for_log("wrote a checkpoint")
    assert predict_objects(app, [102])[0]["examples_seen"] == 20
    assert read_published_ids(app) == ["o100", "o101", "o102"]
    assert [note.kind for note in read_notes(app)] == ["takeover"]
    entries = read_journal_entries(app)
    assert (entries[0].step.semantics, entries[-1].step.semantics) == (0, SEMANTICS)


def test_a_release_that_would_predict_other_objects_does_not_take_over_a_tail(app):
    old_release = partial(faults.simulate_other_release, 0, "none")
    worker = start_recovered_worker(app, fault=old_release)
    app.send_values(app.objects, make_objects([100, 101]))
    app.wait_for_committed(2)
    worker.kill()
    line = wait_for_error_line(app.fork_worker())
    assert "answers or rejects other records" in line


def test_a_rebalance_during_recovery_does_not_restart_it(app):
    serve_and_kill(app)
    app.shorten_session_timeout(2)
    release_file = app.directory / "release"
    owner = app.fork_worker(fault=partial(faults.block_at, "replaying", release_file, hit=2))
    owner.wait_for_log(faults.BLOCKED_MESSAGE)
    assert owner.get("/readyz").status_code == 503
    standby = app.fork_worker()
    standby.wait_for_log("standing by")
    standby.stop()
    release_file.touch()
    assert predict_objects(app, [102])[0]["examples_seen"] == 20
    assert owner.read_output().count('"recovering"') == 1


def test_steps_continue_while_a_checkpoint_is_written(app):
    fault = partial(faults.block_at, "writing_manifest", app.directory / "never")
    worker = start_recovered_worker(app, {"kafka.checkpoint_seconds": 0}, fault)
    worker.wait_for_log(faults.BLOCKED_MESSAGE)
    predict_objects(app, [1])
    assert read_checkpoints(app) == []


def test_the_journal_and_checkpoints_expire_but_never_the_state(app):
    app.settings["audit.keep_days"] = 1 / 86_400
    worker = start_recovered_worker(app)
    learn_examples(app, range(30))
    wait_until(lambda: app.read(app.journal) == [], "the journal to expire", interval_seconds=0.2)
    worker.kill()
    assert len(read_checkpoints(app)) == 2
    start_recovered_worker(app)
    assert predict_objects(app, [100])[0]["examples_seen"] == 30
