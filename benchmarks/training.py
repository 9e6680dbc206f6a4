"""The service's latency while it trains a fit, against its latency just before."""

import json
import threading
import time
from datetime import datetime

import numpy as np

from benchmarks.service import EVENTS_PER_SECOND, ROUNDS, open_consumer, start_broker
from benchmarks.timing import BenchmarkRow, make_clusters
from streamer.engine.fit_coordinator import REFIT_DELAY_MS
from tests.support.application import wait_until

WARM_UP_SECONDS, BASELINE_SECONDS, TIMEOUT_SECONDS = 2, 10, 600
SETTLING_SECONDS = 0.5  # after the activation, for the objects that waited for it

# The description, the settings, and the counts of examples and features.
WORKLOADS = [
    ("a classifier's fit", {"model.measure": "classifier"}, 10_000, 16),
    ("a learned metric", {"model.distance": "learned", "model.fit_after": 5000}, 5000, 64),
    ("an inductive renewal", {"model.mode": "inductive"}, 90_000, 64),
]


def _wait_for_fits(worker):
    def is_idle():
        return worker.get_metric("streamer_pending_fits") == 0

    wait_until(is_idle, "the fits", TIMEOUT_SECONDS, interval_seconds=0.5)


def _find_log_times(worker, message):
    lines = [line for line in worker.read_output().splitlines() if f'"{message}"' in line]
    return [datetime.fromisoformat(json.loads(line)["time"]).timestamp() for line in lines]


def _start_fit(app, examples):
    """The last example starts a metric's fit, and an old retraction makes a refit due at once."""
    if "model.fit_after" in app.settings:
        app.send_values(app.examples, examples[-1:])
    else:
        timestamp_ms = int(time.time() * 1000) - REFIT_DELAY_MS
        app.send_values(app.examples, [{"id": "e0", "retract": True}], timestamp=timestamp_ms)


def _measure_fit_latencies(app, worker, examples):
    """Return the p99 before the fit, and the p99 from its start until after its activation."""
    app.send_values(app.examples, examples[:-1])
    wait_until(lambda: app.get_committed_count() >= len(examples) - 1, "examples", TIMEOUT_SECONDS)
    _wait_for_fits(worker)
    producer, consumer = (
        app.create_producer(**{"linger.ms": 0}),
        open_consumer(app, app.predictions),
    )
    features = [json.dumps(example["features"]) for example in examples[:1000]]
    sent, received, stop = [], {}, threading.Event()
    start = time.time()

    def produce_objects():
        while not stop.is_set():
            index = len(sent)
            time.sleep(max(0, start + index / EVENTS_PER_SECOND - time.time()))
            sent.append(time.time())
            value = f'{{"id": "{index}", "features": {features[index % len(features)]}}}'
            producer.produce(app.objects, value, str(index))
            producer.poll(0)
        producer.flush()

    def consume_predictions():
        while threads[0].is_alive() or len(received) < len(sent):
            if (message := consumer.poll(0.1)) is not None:
                received[int(message.key())] = time.time()

    threads = [
        threading.Thread(target=f, daemon=True) for f in (produce_objects, consume_predictions)
    ]
    for thread in threads:
        thread.start()
    time.sleep(WARM_UP_SECONDS + BASELINE_SECONDS)
    triggered_at = time.time()
    _start_fit(app, examples)

    def find_activation():
        return max(_find_log_times(worker, "activated a fit"), default=0) > triggered_at

    wait_until(find_activation, "the activation", TIMEOUT_SECONDS, interval_seconds=0.5)
    time.sleep(SETTLING_SECONDS)
    stop.set()
    for thread in threads:
        thread.join()
    times = np.array(sent)
    latencies = np.array([received[index] for index in range(len(sent))]) - times
    end = _find_log_times(worker, "activated a fit")[-1] + SETTLING_SECONDS
    before = (start + WARM_UP_SECONDS <= times) & (times < triggered_at)
    during = (triggered_at <= times) & (times < end)
    return np.percentile(latencies[before], 99), np.percentile(latencies[during], 99)


def benchmark_fit_latency(_, round_count=ROUNDS):
    with start_broker() as create_application:
        for description, settings, example_count, feature_count in WORKLOADS:
            objects, labels = make_clusters(example_count, feature_count)
            rows = zip(objects.astype(float).round(3).tolist(), labels.tolist(), strict=True)
            examples = [{"id": f"e{n}", "features": x, "label": y} for n, (x, y) in enumerate(rows)]
            rounds = []
            for _ in range(round_count):
                app = create_application()
                app.settings |= settings
                worker = app.start()
                try:
                    rounds.append(_measure_fit_latencies(app, worker, examples))
                finally:
                    worker.kill()
                    worker.wait()
            before, during = np.median(rounds, axis=0)
            workload = f"p99 at 1,000 objects a second during {description}"
            yield BenchmarkRow(
                f"{workload}, {example_count:,} examples", during, "before", before, 2
            )
