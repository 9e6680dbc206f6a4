"""Kafka skips a transaction's marker in a partition that has no leader when the transaction ends.

These tests cause that: some of the topics are on a second broker, which is stopped immediately
before a transaction ends. A restart is slow, so the cases share one outage. Each is a generator,
which yields once for the broker to stop, and once for it to restart.
"""

import itertools
import os
import signal
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support import faults
from tests.support.application import Application, wait_until
from tests.support.broker import make_unique_name
from tests.support.crashes import TrafficGenerator, drain_and_assert_exactly_once
from tests.support.private_broker import (
    build_worker_settings,
    create_coordinators,
    grant_acls,
    grant_documented_acls,
)
from tests.support.service_helpers import (
    read_checkpoints,
    read_journal_entries,
    start_recovered_worker,
    wait_for_error_line,
)

OUTPUT_TOPICS = ("predictions", "dead_letters", "outcomes")
STEP_TOPICS = ("journal", *OUTPUT_TOPICS)
SETTINGS = {
    "kafka.step_records": 150,
    "kafka.checkpoint_seconds": 3_600,
    "kafka.connect_timeout_seconds": 3,
    "kafka.transaction_timeout_seconds": 600,
}


class OutageScenario:
    def __init__(self, app, first_broker, second_broker):
        self.app, self.first_broker, self._second_broker = app, first_broker, second_broker
        app.settings |= SETTINGS
        app.shorten_session_timeout(2)
        create_coordinators(app, [first_broker])
        self.traffic = TrafficGenerator(app, brokers=[first_broker])

    def create_topics(self, offline_topics):
        """Create the topics, with those named in `offline_topics` on the second broker."""
        self._offline_topics = [getattr(self.app, name) for name in offline_topics]
        partitions_per_shard = dict.fromkeys(STEP_TOPICS, 1) | {"checkpoints": 2, "manifests": 2}
        shard_count = self.app.load_config().kafka.shards
        for name, per_shard in partitions_per_shard.items():
            broker = self._second_broker if name in offline_topics else self.first_broker
            count = per_shard if name in OUTPUT_TOPICS else per_shard * shard_count
            self.app.create_topics(getattr(self.app, name), partitions=count, brokers=[broker])

    def block_step(self, offline_topics, *other_faults):
        """Fork a worker that blocks in its second step of records, which has every output."""
        self.create_topics(offline_topics)
        self.traffic.send_records(450)
        return self.block_commit(3, *other_faults)

    def block_commit(self, hit, *other_faults):
        block = partial(faults.block_at, "committing", self.app.directory / "release", hit)
        return self.app.fork_worker(fault=partial(faults.combine_faults, block, *other_faults))

    def release_commit(self, transaction_count=1):
        (self.app.directory / "release").touch()
        self._wait_for_skipped_markers(transaction_count)

    def lose_commit_markers(self, worker):
        yield
        self.release_commit()
        worker.kill()
        yield

    def abort_transaction(self):
        self.app.workers[0].kill()
        producer = self.app.create_producer(**{"transactional.id": f"{self.app.name}-shard-0"})
        producer.init_transactions()
        self._wait_for_skipped_markers()

    def _wait_for_skipped_markers(self, transaction_count=1):
        def is_skipped(topic):
            lines = self.first_broker.log_path.read_text().splitlines()
            return (
                sum("can be skipped" in line and topic in line for line in lines)
                >= transaction_count
            )

        wait_until(lambda: all(map(is_skipped, self._offline_topics)), "Kafka to skip the markers")


def check_ended_step(end_transaction, offline_topics, scenario):
    worker = scenario.block_step(offline_topics)
    yield
    end_transaction(scenario)
    worker.kill()
    yield
    drain_and_assert_exactly_once(scenario.traffic)


def check_next_step_aborted(offline_topics, scenario):
    worker = scenario.block_step(offline_topics, partial(faults.kill_at, "committing", 4))
    yield
    scenario.release_commit()
    yield
    assert worker.wait() == -signal.SIGKILL
    drain_and_assert_exactly_once(scenario.traffic)


def check_kill_during_resolution(offline_topics, scenario):
    yield from scenario.lose_commit_markers(scenario.block_step(offline_topics))
    successor = scenario.app.fork_worker(fault=faults.kill_while_resolving)
    assert successor.wait() == -signal.SIGKILL
    drain_and_assert_exactly_once(scenario.traffic)


def check_missing_permissions(offline_topics, scenario):
    app = scenario.app
    grant_documented_acls(app, output_operations=["WRITE"])
    yield from scenario.lose_commit_markers(scenario.block_step(offline_topics))
    successor = app.fork_worker(build_worker_settings(scenario.first_broker))
    successor.wait_for_log("grant Read on the outputs")
    grant_documented_acls(app)
    successor.wait_for_log(f"{getattr(app, offline_topics[0])}-0: grant Alter")
    assert "stopped" in successor.get("/readyz").text
    granted = grant_acls(app, "BROKER", "kafka-cluster", "ALTER")
    successor.wait_for_log('"recovered"')
    for future in app.admin.delete_acls(granted).values():
        future.result()
    drain_and_assert_exactly_once(scenario.traffic)


def check_abort_with_documented_acls(scenario):
    grant_documented_acls(scenario.app)
    scenario.block_step(["journal", "predictions"])
    yield
    scenario.abort_transaction()
    yield
    start_recovered_worker(scenario.app, build_worker_settings(scenario.first_broker))
    drain_and_assert_exactly_once(scenario.traffic)


def check_expired_markers(scenario):
    yield from scenario.lose_commit_markers(scenario.block_step(["journal"]))
    for name in OUTPUT_TOPICS:
        scenario.app.delete_records_before(getattr(scenario.app, name))
    assert "whether it was published is gone" in wait_for_error_line(scenario.app.fork_worker())
    assert scenario.app.read(scenario.app.predictions) == []


def check_step_with_leading_chunks(scenario):
    scenario.create_topics(["journal"])
    scenario.traffic.send_records(450)
    fault = partial(faults.block_last_commit_of_large_step, scenario.app.directory / "release")
    yield from scenario.lose_commit_markers(scenario.app.fork_worker(fault=fault))
    drain_and_assert_exactly_once(scenario.traffic)


def check_checkpoint_by_resumed_owner(scenario):
    scenario.app.settings["kafka.connect_timeout_seconds"] = 300  # It must not time out.
    owner = scenario.block_step(STEP_TOPICS, partial(faults.suspend_at, "awaiting_markers", 3))
    yield
    scenario.release_commit()
    yield
    successor = scenario.app.fork_worker(fault=partial(faults.kill_at, "replaying"))
    assert successor.wait() == -signal.SIGKILL
    owner.terminate()
    os.kill(owner.pid, signal.SIGCONT)
    assert owner.wait() == 0
    assert [each.progress.sequence for each in read_checkpoints(scenario.app)] == [3]
    drain_and_assert_exactly_once(scenario.traffic)


def check_renamed_output(scenario):
    app = scenario.app
    yield from scenario.lose_commit_markers(scenario.block_step(["predictions"]))
    start_recovered_worker(app, {"kafka.predictions_topic": f"{app.name}-renamed"})
    app.wait_for_committed(scenario.traffic.sent_count)
    steps = [
        e.step for e in read_journal_entries(app) if e.step.predictions_topic == app.predictions
    ]
    journaled = [each.offset for step in steps for each in step.iter_prediction_positions()]
    assert [message.offset() for message in app.read(app.predictions)] == journaled


def check_two_hanging_shards(offline_topics, scenario):
    scenario.app.settings["kafka.shards"] = 2
    scenario.create_topics(offline_topics)
    scenario.traffic.send_records(600)
    fault = partial(faults.block_commits_with_predictions, scenario.app.directory / "release")
    worker = scenario.app.fork_worker(fault=fault)
    worker.wait_for_log(faults.BLOCKED_MESSAGE, count=2)
    yield
    scenario.release_commit(transaction_count=2)
    worker.kill()
    yield
    drain_and_assert_exactly_once(scenario.traffic)


def check_committed_checkpoint(offline_topics, scenario):
    scenario.create_topics(offline_topics)
    scenario.app.settings["kafka.checkpoint_seconds"] = 0
    # An idle shard commits its settings, and then a checkpoint.
    yield from scenario.lose_commit_markers(scenario.block_commit(2))
    scenario.traffic.send_records(450)
    drain_and_assert_exactly_once(scenario.traffic)
    assert '"replayed": 0' in start_recovered_worker(scenario.app).read_output()


def run_cases(cases, first, tmp_path_factory, subtests):
    with ExitStack() as stack:
        second = stack.enter_context(first.create_peer(tmp_path_factory.mktemp("second-broker")))
        stack.callback(second.stop)  # A killed broker would stay in the cluster's metadata.
        apps = [
            Application(first.address, make_unique_name(), tmp_path_factory.mktemp("app"))
            for _ in cases
        ]
        generators = [
            case(OutageScenario(stack.enter_context(app), first, second))
            for case, app in zip(cases, apps, strict=True)
        ]
        for generator in generators:
            next(generator)
        for app in apps:
            app.workers[0].wait_for_log(faults.BLOCKED_MESSAGE)
        second.stop()
        for generator in generators:
            next(generator)
        second.start()
        for case, generator in zip(cases, generators, strict=True):
            with subtests.test(str(case)):
                next(generator, None)


def test_a_transaction_whose_markers_are_lost_takes_effect_once(
    private_broker, tmp_path_factory, subtests
):
    cases = [
        check_abort_with_documented_acls,
        partial(check_missing_permissions, ["predictions"]),
        check_step_with_leading_chunks,
        check_checkpoint_by_resumed_owner,
        partial(check_kill_during_resolution, ["journal", "predictions", "outcomes"]),
        partial(check_next_step_aborted, ["dead_letters"]),
        partial(check_committed_checkpoint, ["checkpoints"]),
    ]
    run_cases(cases, private_broker, tmp_path_factory, subtests)


@pytest.mark.chaos
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "case",
    [
        partial(check_ended_step, OutageScenario.release_commit),
        partial(check_ended_step, OutageScenario.abort_transaction),
        check_next_step_aborted,
    ],
    ids=["commit", "abort", "surviving-worker"],
)
def test_markers_may_be_lost_in_any_set_of_topics(private_broker, tmp_path_factory, subtests, case):
    subsets = [
        offline_topics
        for size in range(1, 5)
        for offline_topics in itertools.combinations(STEP_TOPICS, size)
    ]
    run_cases(
        [partial(case, offline_topics) for offline_topics in subsets],
        private_broker,
        tmp_path_factory,
        subtests,
    )


@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_resolution_and_checkpoints_tolerate_other_lost_markers(
    private_broker, tmp_path_factory, subtests
):
    cases = [
        partial(check_kill_during_resolution, STEP_TOPICS),
        partial(check_kill_during_resolution, OUTPUT_TOPICS),
        partial(check_missing_permissions, ["journal"]),
        check_expired_markers,
        check_renamed_output,
        partial(check_two_hanging_shards, ["journal", "predictions"]),
        partial(check_two_hanging_shards, OUTPUT_TOPICS),
        partial(check_committed_checkpoint, ["manifests"]),
        partial(check_committed_checkpoint, ["checkpoints", "manifests"]),
    ]
    run_cases(cases, private_broker, tmp_path_factory, subtests)
