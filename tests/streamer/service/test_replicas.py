"""Three brokers, as in production, whose leader is killed or stopped under load."""

import random
import time
from contextlib import ExitStack

import pytest

from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.topics import prepare_topics
from tests.support.application import wait_until
from tests.support.crashes import TrafficGenerator, drain_and_assert_exactly_once
from tests.support.private_broker import create_coordinators
from tests.support.service_helpers import start_recovered_worker


@pytest.fixture(scope="module")
def replicas(private_broker, tmp_path_factory):
    """The controller comes last, so it leads no partition and is never killed."""
    with ExitStack() as stack:
        directories = [tmp_path_factory.mktemp("replica") for _ in range(2)]
        yield [
            *(stack.enter_context(private_broker.create_peer(d)) for d in directories),
            private_broker,
        ]


def list_partitions(app):
    topics = app.fetch_metadata().topics.values()
    return [partition for topic in topics for partition in topic.partitions.values()]


@pytest.mark.parametrize("outage_count", [1, pytest.param(10, marks=pytest.mark.chaos)])
@pytest.mark.timeout(900)
@pytest.mark.chaos
def test_a_change_of_leader_and_coordinator_loses_and_repeats_nothing(
    private_app, replicas, outage_count
):
    app, rng = private_app, random.Random(0)
    app.settings["kafka.shards"] = 2
    create_coordinators(app, replicas)
    traffic = TrafficGenerator(app, brokers=replicas)
    placement = {"brokers": replicas, "config": {"min.insync.replicas": 2}}
    app.create_topics(
        app.journal, app.predictions, app.dead_letters, app.outcomes, partitions=2, **placement
    )
    app.create_topics(app.checkpoints, app.manifests, partitions=4, **placement)
    worker = start_recovered_worker(app)
    for outage_index in range(outage_count):
        traffic.wait_for_progress()
        (leader,) = [b for b in replicas if b.node_id in {p.leader for p in list_partitions(app)}]
        traffic.send_records(2_000)
        time.sleep(rng.uniform(0, 0.2))
        is_graceful = outage_index % 3 == 2
        leader.stop() if is_graceful else leader.kill()
        try:
            # A broker that stops transfers leadership first, so the worker may catch up.
            assert is_graceful or traffic.get_backlog() > 0
            traffic.wait_for_progress(500)
        finally:
            leader.start()
        wait_until(lambda: all(len(p.isrs) == 3 for p in list_partitions(app)), "the replicas")
    assert worker.poll() is None
    assert "failed to commit within" not in worker.read_output(), "a commit timed out"
    drain_and_assert_exactly_once(traffic)


@pytest.mark.parametrize(("configured", "replica_count", "in_sync"), [(None, 3, "2"), (2, 2, "1")])
def test_created_topics_are_replicated(private_app, replicas, configured, replica_count, in_sync):
    app = private_app
    config = app.load_config({"kafka.replication_factor": configured} if configured else {})
    with ClusterAdmin(config.kafka) as cluster:
        wait_until(lambda: cluster.get_broker_count() == 3)
        prepare_topics(cluster, config)
        topics = app.fetch_metadata().topics
        for name in (app.objects, app.predictions, app.dead_letters, *config.kafka.internal_topics):
            assert len(topics[name].partitions[0].replicas) == replica_count
            assert cluster.get_topic_config(name)["min.insync.replicas"] == in_sync


def test_check_reports_existing_topics_with_unsafe_replication(private_app, replicas):
    app = private_app
    app.create_topics(app.journal, brokers=replicas[:1])
    app.create_topics(app.predictions, brokers=replicas)
    app.create_topics(app.dead_letters, brokers=replicas, config={"min.insync.replicas": 3})
    output = app.invoke_command("check").stdout
    assert f"{app.journal}: has 1 replica: raise that to 3" in output
    assert "can lose records: set min.insync.replicas=2" in output
    assert "can stop the service: set min.insync.replicas=2" in output
    result = app.invoke_command("check", settings={"kafka.replication_factor": 4})
    assert result.exit_code == 1 and "running brokers is 3: lower it" in result.stdout
