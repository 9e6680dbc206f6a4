"""One application's topics and workers, observed through confluent-kafka."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import requests
from click.testing import CliRunner
from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from prometheus_client.parser import text_string_to_metric_families

from deploy.kafka.broker import find_free_ports
from streamer import failpoints
from streamer.cli.main import main
from streamer.config.load import load_config
from tests.support.faults import export_fault

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 150


def wait_until(
    condition, description="the condition", timeout_seconds=TIMEOUT_SECONDS, interval_seconds=0.05
):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(interval_seconds)
    return value


class Worker:
    """A `streamer run` process, with its output in `log_path`."""

    def read_output(self):
        return self.log_path.read_text()

    def wait_for_log(self, text, count=1):
        def is_logged():
            has_exited = self.poll() is not None
            is_found = self.read_output().count(text) >= count
            assert is_found or not has_exited, (
                f"the worker exited without {text!r}:\n{self.read_output()}"
            )
            return is_found

        wait_until(is_logged, f"{text!r} in {self.log_path}", interval_seconds=0.02)

    def stop(self):
        self.terminate()
        assert self.wait(TIMEOUT_SECONDS) == 0, self.read_output()

    def get(self, path):
        return requests.get(f"http://{self.metrics_address}{path}", timeout=TIMEOUT_SECONDS)

    def get_metric(self, name, **labels):
        """Return the sum of the series with these labels, or None if there are none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


class SpawnedWorker(Worker, subprocess.Popen):
    def __init__(self, command, environment, log_path, metrics_address):
        self.log_path = log_path
        self.metrics_address = metrics_address
        with log_path.open("wb") as output:
            super().__init__(command, env=environment, stdout=output, stderr=output, cwd=ROOT)


class ForkedWorker(Worker):
    """A worker forked from a process that has done the imports, so it starts immediately."""

    def __init__(self, arguments, environment, log_path, metrics_address):
        self.log_path = log_path
        self.metrics_address = metrics_address
        log_path.touch()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preloaded"])
        self._process = context.Process(
            target=_run_forked_worker, args=(arguments, environment, log_path)
        )
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=TIMEOUT_SECONDS):
        self._process.join(timeout)
        return self.poll()


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _run_forked_worker(arguments, environment, log_path):
    with log_path.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environment)
    failpoints.load_actions.cache_clear()
    main(arguments, prog_name="streamer")


class Application:
    """`settings` holds "table.key": value, and applies to every command and worker."""

    def __init__(self, bootstrap_servers, name, directory):
        self.name = name
        self.directory = directory
        self.objects = f"{name}-objects"
        self.examples = f"{name}-examples"
        self.predictions = f"{name}-predictions"
        self.dead_letters = f"{name}-dead-letters"
        self.outcomes = f"{name}-outcomes"  # written once kafka.outcomes_topic names it
        self.journal = f"{name}-journal"
        self.checkpoints = f"{name}-checkpoints"
        self.manifests = f"{name}-manifests"
        self.settings = {
            "kafka.bootstrap_servers": bootstrap_servers,
            "kafka.application": name,
            "kafka.objects_topic": self.objects,
            "kafka.examples_topic": self.examples,
            "kafka.predictions_topic": self.predictions,
            "kafka.dead_letter_topic": self.dead_letters,
            # When a fit takes effect depends on timing, so runs of `auto` aren't comparable.
            "model.measure": "nearest-neighbour",
        }
        self.client_config = {"bootstrap.servers": bootstrap_servers, "log_level": 0}
        self.admin = AdminClient(self.client_config)
        self.workers = []
        self._offset_reader = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        for worker in self.workers[-4:]:
            # pytest shows this if the test fails.
            print(f"--- {worker.log_path.name}\n{worker.read_output()[-3000:]}")
        if self._offset_reader is not None:
            self._offset_reader.close()
        if topics := [
            topic for topic in self.get_partition_counts() if topic.startswith(self.name)
        ]:
            for deletion in self.admin.delete_topics(topics).values():
                deletion.result()

    def build_assignments(self, settings=None):
        return [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in (self.settings | (settings or {})).items()
        ]

    def load_config(self, settings=None):
        return load_config(None, self.build_assignments(settings))

    def build_arguments(self, *arguments, settings=None):
        options = [part for each in self.build_assignments(settings) for part in ("--set", each)]
        return [*map(str, arguments), *options]

    def build_command(self, *arguments, settings=None):
        arguments = self.build_arguments(*arguments, settings=settings)
        return [sys.executable, "-m", "streamer", *arguments]

    def invoke_command(self, *arguments, settings=None):
        """Run a command in this process."""
        arguments = self.build_arguments(*arguments, settings=settings)
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def run_command(self, *arguments, settings=None):
        """Run a command in a subprocess, and wait for it."""
        command = self.build_command(*arguments, settings=settings)
        return subprocess.run(
            command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, cwd=ROOT
        )

    def start(self, settings=None, environment=None, fault=None):
        """Spawn a worker, with a `fault` from `faults.py`. It is killed when the test ends."""
        settings, fault_environment, log_path, address = self._prepare_worker(settings, fault)
        command = self.build_command("run", settings=settings)
        environment = os.environ | fault_environment | (environment or {})
        self.workers.append(SpawnedWorker(command, environment, log_path, address))
        return self.workers[-1]

    def fork_worker(self, settings=None, fault=None, arguments=()):
        """Like `start`, but faster."""
        settings, environment, log_path, address = self._prepare_worker(settings, fault)
        arguments = self.build_arguments("run", *arguments, settings=settings)
        self.workers.append(ForkedWorker(arguments, environment, log_path, address))
        return self.workers[-1]

    def _prepare_worker(self, settings, fault):
        address = f"127.0.0.1:{find_free_ports(1)[0]}"
        log_path = self.directory / f"{self.name}-worker-{len(self.workers)}.log"
        environment = export_fault(fault, log_path.with_suffix(".fault")) if fault else {}
        return {"metrics.address": address} | (settings or {}), environment, log_path, address

    def shorten_session_timeout(self, seconds=1.0):
        """Set the session timeout to `seconds`, or to the broker's minimum."""
        broker = min(self.fetch_metadata().brokers)
        (response,) = self.admin.describe_configs([ConfigResource("broker", str(broker))]).values()
        min_seconds = int(response.result()["group.min.session.timeout.ms"].value) / 1000
        self.settings["kafka.session_timeout_seconds"] = max(seconds, min_seconds)

    def delete_records_before(self, topic, offset=OFFSET_END, partition=0):
        """Delete records as retention would."""
        for future in self.admin.delete_records(
            [TopicPartition(topic, partition, offset)]
        ).values():
            future.result()

    def get_committed_count(self):
        """Return the sum of the group's committed input offsets."""
        # Not through the admin client, whose request for these can crash when a broker restarts.
        # read_committed would wait for the open transaction of a worker that was killed.
        if self._offset_reader is None:
            self._offset_reader = self.create_consumer(
                self.name, **{"isolation.level": "read_uncommitted"}
            )
        counts, inputs = self.get_partition_counts(), (self.objects, self.examples)
        partitions = [
            TopicPartition(topic, p) for topic in inputs for p in range(counts.get(topic, 0))
        ]
        try:
            response = partitions and self._offset_reader.committed(partitions, TIMEOUT_SECONDS)
        except KafkaException:  # The coordinator is still loading.
            return 0
        return sum(max(each.offset, 0) for each in response)

    def wait_for_committed(self, count):
        def is_reached():
            self.assert_worker_running()
            return self.get_committed_count() >= count

        wait_until(is_reached, f"{count} committed input records")

    def fetch_metadata(self):
        """Retry, because a request to a dying broker only times out."""

        def request_metadata():
            with suppress(KafkaException):
                return self.admin.list_topics(timeout=3)

        return wait_until(request_metadata, "the cluster's metadata")

    def get_partition_counts(self):
        topics = self.fetch_metadata().topics
        return {name: len(topic.partitions) for name, topic in topics.items()}

    def create_topics(self, *topics, partitions=1, config=None, brokers=None):
        """`brokers` hold each partition's replicas, and the first leads."""
        placement = (
            {"replica_assignment": [[b.node_id for b in brokers]] * partitions} if brokers else {}
        )
        new_topics = [
            NewTopic(topic, partitions, config=config or {}, **placement) for topic in topics
        ]
        for creation in self.admin.create_topics(new_topics).values():
            creation.result()
        wait_until(lambda: self.get_partition_counts().keys() >= set(topics), "the new topics")

    def create_producer(self, **config):
        return Producer(self.client_config | {"enable.idempotence": True} | config)

    def send_values(self, topic, values, **options):
        """Send JSON values, or bytes as they are. `options` go to `Producer.produce`."""
        self.send_records((topic, value, options) for value in values)

    def send_records(self, records, **config):
        """Send (topic, value, options) in order."""
        # A topic lookup or a producer id request can otherwise wait up to 1 s for a timer.
        defaults = {"enable.idempotence": False, "max.in.flight": 1}
        producer, errors = self.create_producer(**defaults | config), []
        producer.list_topics(timeout=TIMEOUT_SECONDS)
        for topic, value, options in records:
            data = value if isinstance(value, bytes | None) else json.dumps(value).encode()
            producer.produce(topic, data, on_delivery=lambda e, _: errors.append(e), **options)
            if len(producer) > 20_000:
                producer.flush(TIMEOUT_SECONDS)
        assert producer.flush(TIMEOUT_SECONDS) == 0
        assert not any(errors), set(errors)

    def create_consumer(self, group=None, **config):
        defaults = {
            "group.id": group or f"{self.name}-test",
            "enable.auto.commit": False,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 10,
        }
        return Consumer(self.client_config | defaults | config)

    def read(self, topic):
        """Return the committed messages of `topic`, sorted by partition and offset."""
        unread = set(range(self.get_partition_counts().get(topic, 0)))
        consumer = self.create_consumer(**{"enable.partition.eof": True})
        consumer.list_topics(timeout=TIMEOUT_SECONDS)  # Avoids a 0.5 s leader lookup.
        consumer.assign([TopicPartition(topic, each, OFFSET_BEGINNING) for each in unread])
        messages = []

        def consume_to_end():
            for message in consumer.consume(10_000, 0.02):
                if message.error() is None:
                    messages.append(message)
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
            return not unread

        wait_until(consume_to_end, f"the end of {topic}", interval_seconds=0)
        consumer.close()
        return sorted(messages, key=lambda message: (message.partition(), message.offset()))

    def read_values(self, topic):
        return [json.loads(message.value()) for message in self.read(topic)]

    def wait_for_records(self, topic, count):
        """Return the messages of `topic` once there are at least `count`."""

        def read_if_complete():
            self.assert_worker_running()
            messages = self.read(topic)
            return len(messages) >= count and messages

        return wait_until(read_if_complete, f"{count} records in {topic}", interval_seconds=0.1)

    def assert_worker_running(self):
        if self.workers and all(worker.poll() is not None for worker in self.workers):
            raise AssertionError(f"no worker is running:\n{self.workers[-1].read_output()}")
