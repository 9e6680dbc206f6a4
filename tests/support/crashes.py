"""The crash harness: seeded traffic, workers killed under load, and the exactly-once check."""

import heapq
import itertools
import json
import random
import signal
from collections import Counter
from dataclasses import dataclass
from functools import partial

from tests.support.application import wait_until
from tests.support.faults import CRASH_FAILPOINTS, kill_after_delay, kill_at

SETTINGS = {
    "model.window": 300,
    "batch.timeout_seconds": 0.3,
    "labels.max_delay_seconds": 20,
    "kafka.step_records": 20,
    "kafka.checkpoint_seconds": 0,
}
MIN_BACKLOG = 400
KILL_POINTS = (*CRASH_FAILPOINTS, "random", "idle")


@dataclass(frozen=True)
class TrafficMix:
    """Each float is a probability per object."""

    batch_size: int = 3
    batched: float = 0.4
    labelled: float = 0.8
    whole_examples: float = 0.1
    corrections: float = 0.05
    retractions: float = 0.05
    repeats: float = 0.03
    malformed: float = 0.04
    probabilities: bool = False  # features are class probabilities, for `lac` and `aps`

    def make_features(self, rng, label):
        if not self.probabilities:
            return [round(rng.gauss(label * (axis % 2), 1), 2) for axis in range(4)]
        weights = [rng.random() + (each == label) for each in range(3)]
        return [weight / sum(weights) for weight in weights]


class TrafficGenerator:
    """An endless seeded stream, which records its inputs to derive the expected outputs."""

    def __init__(self, app, mix=None, seed=0, partitions=2, brokers=None):
        self.app = app
        self.sent_count = 0
        self.object_ids = set()
        self.malformed_values = set()
        self._mix = mix or TrafficMix()
        self._rng = random.Random(seed)
        self._records = self._generate_records()
        app.create_topics(app.objects, app.examples, partitions=partitions, brokers=brokers)
        app.settings |= {"kafka.outcomes_topic": app.outcomes} | SETTINGS | app.settings

    def wait_for_progress(self, record_count=100):
        target_count = self.app.get_committed_count() + record_count
        self.send_until(lambda: self.app.get_committed_count() >= target_count, "more steps")

    def send_records(self, count):
        records = list(itertools.islice(self._records, count))
        self.app.send_records((topic, value, {"key": key}) for topic, key, value in records)
        self.sent_count += count
        for topic, _, value in records:
            if isinstance(value, bytes):
                self.malformed_values.add(value)
            elif topic == self.app.objects:
                self.object_ids.add(value["id"])

    def get_backlog(self):
        return self.sent_count - self.app.get_committed_count()

    def refill_backlog(self):
        if self.get_backlog() < MIN_BACKLOG:
            self.send_records(MIN_BACKLOG)

    def send_until(self, condition, description):
        wait_until(lambda: condition() or self.refill_backlog(), description)

    def wait_until_drained(self):
        """Wait until every record is committed, and the last batches have timed out."""
        self.app.wait_for_committed(self.sent_count)
        wait_until(
            lambda: self.count_published_ids().keys() >= self.object_ids, "the last predictions"
        )

    def count_published_ids(self):
        predictions = self.app.read_values(self.app.predictions)
        return Counter(each["id"] for value in predictions for each in value["objects"])

    def _generate_records(self):
        queue, tie_breakers = [], itertools.count()
        for index in itertools.count():
            for delay, *record in self._make_object_records(index):
                heapq.heappush(queue, (index + delay, next(tie_breakers), record))
            while queue and queue[0][0] <= index:
                yield heapq.heappop(queue)[2]

    def _make_object_records(self, index):
        """Return (delay, topic, key, value) for one object and its related records."""
        mix, rng, objects, examples = self._mix, self._rng, self.app.objects, self.app.examples
        id_, label = f"o{index}", rng.randrange(3)
        value, key = {"id": id_, "features": mix.make_features(rng, label)}, id_
        if rng.random() < mix.batched:
            key = f"b{index // (6 * mix.batch_size)}-{rng.randrange(2)}"
            value |= {"batch": key, "batch_size": mix.batch_size}
        example = {"id": f"e{index}", "features": mix.make_features(rng, label), "label": label}
        template = rng.choice([b'{"id": "x%d", "features": [', b'{"id": "x%d", "features": "!"}'])
        candidates = [
            (1, 0, objects, value),
            (mix.labelled, rng.choice([0, 1, 5, 40]), examples, {"id": id_, "label": label}),
            (mix.whole_examples, 0, examples, example),
            (mix.corrections, 60, examples, {"id": id_, "label": (label + 1) % 3}),
            (mix.retractions, 80, examples, {"id": id_, "retract": True}),
            (mix.repeats, 3, objects, value),
            (mix.malformed, 0, rng.choice([objects, examples]), template % index),
        ]
        return [(delay, topic, key, v) for p, delay, topic, v in candidates if rng.random() < p]


def kill_workers_repeatedly(traffic, kill_count, seed=0, kill_points=KILL_POINTS):
    """SIGKILL workers until `kill_count` died with a backlog. Return the counts by point."""
    app, rng, kill_counts = traffic.app, random.Random(seed), Counter()
    app.shorten_session_timeout(0.5)
    for kill_point in itertools.cycle(kill_points):
        if kill_counts.total() == kill_count:
            return kill_counts
        if kill_point == "idle":
            worker = _kill_after_ticks(traffic)
        else:
            traffic.refill_backlog()
            worker = app.fork_worker(fault=_make_fault(kill_point, rng))
            traffic.send_until(lambda w=worker: w.poll() is not None, f"a kill at {kill_point}")
        assert worker.wait() == -signal.SIGKILL, worker.read_output()
        if traffic.get_backlog() > 0:
            kill_counts[kill_point] += 1


def _make_fault(kill_point, rng):
    if kill_point == "random":
        return partial(kill_after_delay, rng.uniform(0.001, 0.3))
    return partial(
        kill_at, kill_point, rng.randint(1, 2 if kill_point == "writing_manifest" else 8)
    )


def _kill_after_ticks(traffic):
    worker = traffic.app.fork_worker()
    traffic.wait_until_drained()
    traffic.send_records(MIN_BACKLOG)
    worker.kill()
    return worker


def drain_and_assert_exactly_once(traffic):
    """Let the workers finish, stop them, and assert that each record took effect once."""
    app = traffic.app
    if all(worker.poll() is not None for worker in app.workers):
        app.fork_worker()
    traffic.wait_until_drained()
    running = [worker for worker in app.workers if worker.poll() is None]
    for worker in running:
        worker.terminate()
    for worker in running:
        assert worker.wait() == 0, worker.read_output()

    assert traffic.count_published_ids() == Counter(traffic.object_ids)
    letters = app.read(app.dead_letters)
    sources = [tuple(value for _, value in letter.headers()[:3]) for letter in letters]
    assert len(set(sources)) == len(sources)
    assert traffic.malformed_values <= {letter.value() for letter in letters}
    outcomes = Counter(outcome["id"] for outcome in app.read_values(app.outcomes))
    assert set(outcomes.values()) == {1}

    export, replayed = app.directory / "journal.jsonl", app.directory / "replayed.jsonl"
    assert app.invoke_command("journal", "--out", export).exit_code == 0
    lines = map(json.loads, export.read_text().splitlines())
    exported = [tuple(line["source"].values()) for line in lines if "source" in line]
    inputs = [*app.read(app.objects), *app.read(app.examples)]
    assert sorted(exported) == sorted((m.topic(), m.partition(), m.offset()) for m in inputs)
    summary = json.loads(app.invoke_command("replay", export, "--out", replayed, "--json").stdout)
    published = [message.value() for message in app.read(app.predictions)]
    assert sorted(replayed.read_bytes().splitlines()) == sorted(published)
    assert summary["rejected"] == len(letters)
    assert sum(each["trials"] for each in summary["labels"].values()) == len(outcomes)
