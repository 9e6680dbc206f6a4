"""Benchmarks of the service, recovery and audits, with a real broker on the same machine."""

import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from benchmarks.commands import encode_usps_events, run_in_process
from benchmarks.references import run_per_event_loop
from benchmarks.timing import BenchmarkRow
from deploy.kafka.broker import Broker
from streamer.kafka.admin import ClusterAdmin
from streamer.service.recovery import Recovery
from tests.support.application import Application

ROUNDS = 3
EVENTS_PER_SECOND = 1000
WARM_UP_COUNT = 1000  # objects excluded from the latencies


@contextmanager
def start_broker():
    """Yield a function that creates an application with empty topics."""
    with tempfile.TemporaryDirectory() as directory, Broker(Path(directory)) as broker:

        def create_application():
            app = Application(broker.address, uuid.uuid4().hex[:8], Path(directory))
            app.settings["model.smoothed"] = False
            app.create_topics(app.objects, app.examples, app.predictions)
            return app

        yield create_application


@contextmanager
def _start_worker(app, first_object):
    """Yield a worker that has loaded its kernels by predicting one unlabelled object."""
    worker = app.start()
    try:
        app.send_values(
            app.objects, [first_object.replace(b'"id":"0"', b'"id":"first"')], key="first"
        )
        app.wait_for_records(app.predictions, 1)
        yield worker
    finally:
        worker.kill()
        worker.wait()


def open_consumer(app, topic):
    consumer = app.create_consumer()
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    return consumer


def _time_service_backlog(app, events):
    """Time a backlog that becomes visible all at once, when its transaction commits."""
    with _start_worker(app, events[0][0]):
        producer = app.create_producer(**{"transactional.id": app.name})
        producer.init_transactions()
        producer.begin_transaction()
        first_ms, consumer, read_count = (
            int(time.time() * 1000) - len(events),
            open_consumer(app, app.predictions),
            0,
        )
        for index, pair in enumerate(events):
            for topic, value in zip((app.objects, app.examples), pair, strict=True):
                producer.produce(topic, value, timestamp=first_ms + index)
        producer.flush()
        start = time.perf_counter()
        producer.commit_transaction()
        while read_count <= len(events):
            read_count += len(consumer.consume(10_000, 0.005))
        return time.perf_counter() - start


def _time_baseline_backlog(app, events):
    app.send_values(app.objects, [value for pair in events for value in pair])
    consumer, producer = open_consumer(app, app.objects), app.create_producer()
    start = time.perf_counter()
    regions = run_per_event_loop(consumer, producer, app.predictions, len(events))
    return time.perf_counter() - start, regions


def _time_call(workload):
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start


def _recover_shard(app):
    with ClusterAdmin(app.load_config().kafka) as admin:
        recovery = Recovery(admin, 0)
        recovery.replay_journal(recovery.journal.get_last_stable_offset(0))


def benchmark_throughput(directory):
    events, rounds = encode_usps_events(directory), []
    with start_broker() as create_application:
        for _ in range(ROUNDS):
            app = create_application()
            app.settings["model.adaptive"] = "false"  # The baseline's levels are fixed.
            ours, (reference, regions) = (
                _time_service_backlog(app, events),
                _time_baseline_backlog(create_application(), events),
            )
            published = [
                prediction["objects"][0]["region"]
                for prediction in app.read_values(app.predictions)[1:]
            ]
            matches = [sorted(map(int, a)) == b for a, b in zip(published, regions, strict=True)]
            assert np.mean(matches[200:]) > 0.999, (
                "the baseline's regions differ from the service's"
            )
            audit = _time_call(
                lambda app=app: run_in_process(*app.build_arguments("audit", "--json"))
            )
            rounds.append((ours, reference, _time_call(lambda app=app: _recover_shard(app)), audit))
    ours, reference, recovery, audit = np.min(rounds, axis=0)
    workload = f"the service, USPS with labels ({len(events) / ours:,.0f} predictions a second)"
    yield BenchmarkRow(
        workload, ours, "a per-event loop without transactions", reference, min_speedup=3
    )
    yield BenchmarkRow("recovery of that run from its journal", recovery, "serving it", ours)
    yield BenchmarkRow("`audit` of that run, once loaded", audit, "serving it", ours, 1)


def _measure_latencies(app, events, with_labels):
    producer, consumer = (
        app.create_producer(**{"linger.ms": 0}),
        open_consumer(app, app.predictions),
    )
    sent, received = {}, {}

    def produce_events():
        start = time.perf_counter()
        for index, (object_, label) in enumerate(events):
            time.sleep(max(0, start + index / EVENTS_PER_SECOND - time.perf_counter()))
            sent[index] = time.perf_counter()
            producer.produce(app.objects, object_, str(index))
            if with_labels:
                producer.produce(app.examples, label)
        producer.flush()

    producer_thread = threading.Thread(target=produce_events)
    producer_thread.start()
    while len(received) < len(events):
        if (message := consumer.poll(1)) is not None and message.key().isdigit():
            received[int(message.key())] = time.perf_counter()
    producer_thread.join()
    return np.percentile(
        [received[n] - sent[n] for n in range(WARM_UP_COUNT, len(events))], [50, 99]
    )


def _measure_copy_latencies(app, events):
    arguments = [app.settings["kafka.bootstrap_servers"], app.objects, app.predictions]
    with subprocess.Popen([sys.executable, "-m", "benchmarks.references", *arguments]) as loop:
        try:
            app.send_values(app.objects, [b""], key="first")
            app.wait_for_records(app.predictions, 1)
            return _measure_latencies(app, events, with_labels=False)
        finally:
            loop.kill()


def benchmark_latency(directory):
    events, rounds = encode_usps_events(directory), []
    with start_broker() as create_application:
        for _ in range(ROUNDS):
            app = create_application()
            with _start_worker(app, events[0][0]):
                ours = _measure_latencies(app, events, with_labels=True)
            rounds.append((ours, _measure_copy_latencies(create_application(), events)))
    ours, reference = np.median(rounds, axis=0)
    yield BenchmarkRow(
        "object to committed prediction at 1,000 a second, median",
        ours[0],
        "a transactional copy loop",
        reference[0],
    )
    yield BenchmarkRow("the same, p99", ours[1], "the same", reference[1], 2)
