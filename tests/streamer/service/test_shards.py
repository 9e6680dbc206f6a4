"""Several workers: shard assignment, failover, and stale owners."""

import base64
import json
import os
import signal
import time
from functools import partial

import numpy as np
import pytest
from confluent_kafka.admin import NewPartitions

from tests.support import faults
from tests.support.application import wait_until
from tests.support.crashes import TrafficGenerator, drain_and_assert_exactly_once
from tests.support.service_helpers import (
    make_objects,
    read_checkpoints,
    read_published_ids,
    start_recovered_worker,
    wait_for_error_line,
)


def read_log_lines(worker, message):
    lines = [json.loads(line) for line in worker.read_output().splitlines() if line.endswith("}")]
    return [line for line in lines if line["message"] == message]


def read_served_shards(worker):
    """Return the shards that the log shows as recovered and not released since."""
    lines = [*read_log_lines(worker, "recovered"), *read_log_lines(worker, "released a shard")]
    last = {line["shard"]: line["message"] for line in sorted(lines, key=lambda line: line["time"])}
    return {shard for shard, message in last.items() if message == "recovered"}


def wait_for_balance(traffic, workers):
    def is_balanced():
        assignments = [read_served_shards(worker) for worker in workers]
        sizes = sorted(map(len, assignments))
        shards = sorted(shard for assignment in assignments for shard in assignment)
        return shards == [0, 1, 2, 3] and sizes[-1] - sizes[0] < 2

    traffic.send_until(is_balanced, f"{len(workers)} workers to share the shards")


def check_rebalances(app, round_count):
    app.settings["kafka.shards"] = 4
    app.shorten_session_timeout(2)
    traffic = TrafficGenerator(app, partitions=8)
    workers = []
    for _ in range(3):
        workers.append(app.fork_worker())
        wait_for_balance(traffic, workers)
    # The first worker had all four, and those it kept were never rebuilt.
    assert len(read_log_lines(workers[0], "recovered")) == 4
    for round_index in range(round_count):
        leaving_worker = workers.pop(0)
        leaving_worker.kill() if round_index % 2 else leaving_worker.terminate()
        wait_for_balance(traffic, workers)
        assert leaving_worker.wait() == (-signal.SIGKILL if round_index % 2 else 0)
        workers.append(app.fork_worker())
        wait_for_balance(traffic, workers)
    for worker in workers:
        scraped = {
            s for s in range(4) if worker.get_metric("streamer_examples", shard=str(s)) is not None
        }
        assert scraped == read_served_shards(worker)
    drain_and_assert_exactly_once(traffic)


def test_three_workers_over_four_shards_join_and_leave_under_load(app):
    check_rebalances(app, round_count=2)


@pytest.mark.chaos
@pytest.mark.timeout(1_800)
def test_workers_join_and_leave_many_times(app):
    check_rebalances(app, round_count=12)


@pytest.mark.parametrize(
    "failpoint",
    [
        "journaling",
        *(
            pytest.param(name, marks=pytest.mark.chaos)
            for name in faults.CRASH_FAILPOINTS
            if name != "journaling"
        ),
    ],
)
def test_a_worker_paused_past_its_session_repeats_nothing_when_it_resumes(app, failpoint):
    app.shorten_session_timeout(1.5)
    traffic = TrafficGenerator(app)
    if failpoint == "replaying":
        app.fork_worker(fault=partial(faults.kill_at, "committed")).wait()
    paused = app.fork_worker(
        fault=partial(
            faults.suspend_at, failpoint, 1 if failpoint in ("writing_manifest", "replaying") else 5
        )
    )
    traffic.send_until(lambda: "SIGSTOP" in paused.read_output(), "the pause")
    successor = start_recovered_worker(app)
    committed_count = app.get_committed_count()
    traffic.send_until(lambda: app.get_committed_count() > committed_count, "the successor's steps")
    os.kill(paused.pid, signal.SIGCONT)
    traffic.send_until(lambda: read_log_lines(paused, "released a shard"), "the release")
    drain_and_assert_exactly_once(traffic)
    assert (
        len(read_log_lines(paused, "recovering"))
        == len(read_log_lines(successor, "recovering"))
        == 1
    )


def test_a_checkpoint_that_completes_after_revocation_leaves_the_worker_ready(app):
    app.settings["kafka.shards"] = 2
    app.shorten_session_timeout(2)
    release_file = app.directory / "release"
    fault = partial(faults.block_at, "writing_manifest", release_file, hit=None)
    owner = app.fork_worker({"kafka.checkpoint_seconds": 0}, fault)
    owner.wait_for_log(faults.BLOCKED_MESSAGE, count=2)
    # A checkpoint by the successor would fence the blocked one, which would then report nothing.
    app.fork_worker({"kafka.checkpoint_seconds": 3_600})
    owner.wait_for_log("released a shard")
    (revoked_shard,) = {0, 1} - read_served_shards(owner)
    assert read_log_lines(owner, "wrote a checkpoint") == []

    release_file.touch()
    wait_until(
        lambda: {line["shard"] for line in read_log_lines(owner, "wrote a checkpoint")} == {0, 1}
    )
    response = owner.get("/readyz")
    assert response.status_code == 200, response.text
    metrics = owner.get("/metrics").text
    assert f'shard="{1 - revoked_shard}"' in metrics
    assert f'shard="{revoked_shard}"' not in metrics


def test_a_stopped_shard_leaves_the_others_serving_and_resumes_once_accepted(app):
    app.settings["kafka.shards"] = 2
    worker = app.fork_worker()
    worker.wait_for_log('"recovered"', count=2)
    worker.stop()
    for partition in (0, 1):
        app.send_values(app.objects, make_objects([partition, partition + 2]), partition=partition)
    app.delete_records_before(app.objects, 1, partition=1)
    worker = app.fork_worker()
    worker.wait_for_log("streamer accept expired-input --shard 1")
    app.wait_for_records(app.predictions, 2)
    wait_until(lambda: "shard 1 is stopped" in worker.get("/readyz").text)
    assert app.invoke_command("accept", "expired-input", "--shard", 1).exit_code == 0
    app.wait_for_records(app.predictions, 3)
    assert sorted(read_published_ids(app)) == ["o0", "o2", "o3"]


def test_several_shards_refuse_a_changed_partition_count(app):
    app.settings["kafka.shards"] = 2
    worker = app.fork_worker()
    worker.wait_for_log('"recovered"', count=2)
    additions = [NewPartitions(topic, 4) for topic in (app.objects, app.examples)]
    for future in app.admin.create_partitions(additions).values():
        future.result()
    assert "partitions" in wait_for_error_line(worker)
    assert "had 2 partitions and now have 4" in wait_for_error_line(app.fork_worker())


@pytest.mark.chaos
@pytest.mark.timeout(1_800)
def test_a_standby_publishes_within_fifteen_seconds_with_a_full_store(app):
    rng = np.random.default_rng(0)

    def generate_rows(ids, labelled):
        for id_ in ids:
            packed = (rng.normal(size=128) + id_ % 10 / 4).astype("<f4").tobytes()
            label = {"label": id_ % 10} if labelled else {}
            yield {"id": id_, "features": base64.b64encode(packed).decode(), **label}

    app.create_topics(app.objects, app.examples)
    app.send_values(app.examples, generate_rows(range(100_000), labelled=True))
    owner = app.start()
    owner.wait_for_log('"recovered"')
    standby = app.start()
    wait_until(
        lambda: app.get_committed_count() == 100_000,
        "the store to fill",
        timeout_seconds=1_200,
        interval_seconds=0.5,
    )
    standby.wait_for_log("loaded the kernels")
    owner.kill()
    killed_at = time.time()
    app.send_values(app.objects, generate_rows([100_000], labelled=False))
    (message,) = app.wait_for_records(app.predictions, 1)
    seconds = time.time() - killed_at
    print(f"published {seconds:.1f} s after the kill: {read_log_lines(standby, 'recovered')}")
    assert json.loads(message.value())["examples_seen"] == 100_000
    assert read_checkpoints(app)
    assert seconds < 15
