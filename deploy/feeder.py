"""Continuously sends digits to the service, and their labels after a delay.

The digits are scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak. They are sampled at
random with added noise, so the stream is unbounded, exchangeable and not trivial to classify.
"""

import itertools
import json
import signal
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from sklearn.datasets import load_digits

from streamer.cli.options import pass_config
from streamer.config.load import Config
from streamer.kafka import clients

NOISE_STDDEV = 4.0  # on pixels from 0 to 16
SWAPPED_LABELS = {3: 8, 8: 3}
BURST_SECONDS = 0.1


def generate_digits(swap_labels: bool) -> Iterator[tuple[str, list[float], int]]:
    images, labels = load_digits(return_X_y=True)
    if swap_labels:
        labels = [SWAPPED_LABELS.get(label, label) for label in labels]
    rng, run_id = np.random.default_rng(), uuid.uuid4().hex[:8]  # a restart repeats no id
    for index in itertools.count():
        row = rng.integers(len(images))
        yield (
            f"{run_id}-{index}",
            rng.normal(images[row], NOISE_STDDEV).round(2).tolist(),
            int(labels[row]),
        )


@click.command(
    help=__doc__, context_settings={"auto_envvar_prefix": "FEEDER", "show_default": True}
)
@click.option("--rate", type=click.IntRange(10), default=50, help="Objects per second.")
@click.option("--delay", type=click.IntRange(0), default=100, help="Label delay, in objects.")
@click.option("--swap-labels", is_flag=True, help="Swap the labels 3 and 8.")
@click.option("--heartbeat", type=click.Path(path_type=Path), help="File to touch after each send.")
@pass_config
def feed_digits(
    config: Config, rate: int, delay: int, swap_labels: bool, heartbeat: Path | None
) -> None:
    stopping = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stopping.set())
    producer = clients.create_producer(config.kafka)

    def send_events(topic: str, events: list[dict]) -> None:
        futures = [producer.send(topic, json.dumps(x).encode(), x["id"].encode()) for x in events]
        producer.flush()
        for future in futures:
            future.get()  # a flush doesn't raise for a record that failed

    stream, unlabelled = generate_digits(swap_labels), deque()
    while not stopping.is_set():
        next_burst = time.monotonic() + BURST_SECONDS
        burst = list(itertools.islice(stream, round(rate * BURST_SECONDS)))
        send_events(config.kafka.objects_topic, [{"id": key, "features": x} for key, x, _ in burst])
        unlabelled.extend({"id": key, "label": label} for key, _, label in burst)
        due = [unlabelled.popleft() for _ in range(len(unlabelled) - delay)]
        send_events(config.kafka.examples_topic, due)
        if heartbeat:
            heartbeat.touch()
        stopping.wait(next_burst - time.monotonic())
    send_events(config.kafka.examples_topic, list(unlabelled))
    producer.close()


if __name__ == "__main__":
    feed_digits()
