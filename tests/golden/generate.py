"""Write the golden samples and their expected values. It needs commit e96f885 (release 0.1.1).

It imports that commit's internal names, so run it from the root of a checkout of that commit:

    PYTHONPATH=. python -m deploy.kafka.broker -- python THIS_FILE OUTPUT_DIRECTORY

Never replace a released sample. Add new ones when a format version or SEMANTICS is raised.
`journals/journal-1-archive-1-semantics-1.msgpack.gz` came from that commit's `make_sample.py`.
"""

# Ruff would sort that commit's modules as third-party once they no longer exist here.
# ruff: noqa: I001

import gzip
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
from msgspec.structs import replace

from conformal import Predictor
from conformal.archive import from_array, pack, unpack
from conformal.settings import ModelSettings
from streamer.config.load import load_config
from streamer.engine import events as ev
from streamer.engine.engine import Engine, _Saved
from streamer.engine.settings import BatchSettings, EngineSettings, LabelSettings, Limits
from streamer.files.export import ExportWriter
from streamer.journal.checkpoints import write_checkpoint
from streamer.journal.format import Note, Origin, Progress, encode
from streamer.journal.writer import JournalWriter, Work, fence
from streamer.kafka.cluster import Cluster, TopicPartition
from streamer.kafka.dead_letters import DeadLetter
from streamer.kafka.reader import read_partition
from streamer.kafka.topics import prepare_topics

LABELS = ("a", "b", "c")
FEATURE_NAMES = ("w", "x", "y", "z")
INDUCTIVE = {"mode": "inductive"}
LEARNED = {"distance": "learned", "fit_after": 150}

# By name: the number of examples, the settings, and an archive key that shows the right kind.
MODELS = {
    "euclidean": (60, {"neighbours": 3, "window": 50, "seed": 7}, "machine0/vectors"),
    "cosine": (50, {"distance": "cosine", "neighbours": 2, "smoothed": False}, "machine0/vectors"),
    "tangent": (40, {"distance": "tangent", "image_shape": [4, 4], "neighbours": 2}, "vectors"),
    "taxonomy": (80, {"taxonomy": ["label", "attribute:site", "delay:2"]}, "machine1/vectors"),
    "learned-before-fit": (60, LEARNED, "inner/vectors"),
    "learned-after-fit": (170, LEARNED, "/metric/"),
    "inductive-learned": (170, INDUCTIVE | LEARNED, "/metric/"),
    "inductive-exact": (80, INDUCTIVE | {"index": "Flat", "neighbours": 2}, "witnesses"),
    "inductive-factory": (450, INDUCTIVE | {"index": "IVF4,Flat", "probes": 2}, "reference/index"),
    "inductive-clustered": (220, INDUCTIVE | {"probes": 2}, "reference/centroids"),
    "lac": (50, {"measure": "lac", "labels": LABELS}, "scores"),
    "aps": (50, {"measure": "aps", "labels": LABELS}, "scores"),
}

LIMITS = Limits(40, 90, 24, 30, 120, 2**20)
CHECKPOINTS = {
    "transductive": EngineSettings(
        ModelSettings(significance=0.2, window=150),
        BatchSettings("rankmax", 2, 3.0),
        LabelSettings(30.0),
        LIMITS,
    ),
    # Every setting but `measure` and `image_shape`, which the saved models cover, is non-default.
    "inductive": EngineSettings(
        ModelSettings(
            labels=LABELS,
            features=FEATURE_NAMES,
            significance=0.2,
            significance_by_type={"a/north": 0.3},
            taxonomy=("label", "attribute:site"),
            smoothed=False,
            seed=5,
            window=200,
            mode="inductive",
            distance="learned",
            neighbours=2,
            fit_after=150,
            index="Flat",
            probes=3,
        ),
        BatchSettings("independent", 2, 3.0),
        LabelSettings(30.0),
        LIMITS,
    ),
}


def make_examples(rng, count, width=4):
    """Only the first feature depends on the label, so that a learned metric beats Euclidean."""
    codes = rng.integers(3, size=count)
    features = 4 * rng.normal(size=(count, width))
    features[:, 0] = codes + 0.2 * rng.normal(size=count)
    return features.round(2), [LABELS[code] for code in codes]


def write_json(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def write_gzip(path, data):
    path.write_bytes(gzip.compress(data, mtime=0))


def write_model(directory, name, count, settings, archive_key):
    rng = np.random.default_rng(1)
    features, labels = make_examples(rng, count + 6, 16 if "image_shape" in settings else 4)
    if "measure" in settings:
        features = rng.dirichlet([1, 1, 1], count + 6)
    sites = rng.choice(["north", "south"], count + 6).tolist()
    model, path = Predictor(**settings), directory / f"{name}.npz"
    # Lower limits give the approximate indexes of a large model at the size of a sample.
    with (
        patch("conformal.reference.choice.EXACT_LIMIT", 50 if "probes" in settings else 30_000),
        patch("conformal.reference.probed.LANDMARKS", 12),
    ):
        model.learn(features[:count], labels[:count], {"site": sites[:count]})
    model.save(path)
    assert any(archive_key in key for key in unpack(path.read_bytes())), name
    write_gzip(directory / f"{name}.npz.gz", path.read_bytes())
    path.unlink()
    rows = {"X": features[count:].tolist(), "attributes": {"site": sites[count:]}}
    expected = {
        "settings": msgspec.to_builtins(model.settings),
        "labels": model.labels,
        "examples_seen": model.examples_seen,
        "type_sizes": model.type_sizes,
        "rows": rows,
        "y": labels[count:],
        "p_values": model.p_values(**rows).tolist(),
    }
    # A new fit could differ between processors, so the continuation must need none.
    model._model.fits.made = {}
    expected["online_p_values"] = model.run_online(y=labels[count:], **rows).tolist()
    assert not model._model.fits.made, name
    write_json(directory / f"{name}.json", expected)


class EventFactory:
    """Makes events with rising offsets and times."""

    def __init__(self):
        self.rng, self.offset, self.time_ms = np.random.default_rng(2), 0, 1_700_000_000_000
        self.rows = {}

    def make_header(self, id_):
        self.offset, self.time_ms = self.offset + 1, self.time_ms + 10
        return id_, self.time_ms, ev.Position("objects", 0, self.offset)

    def get_row(self, id_):
        if id_ not in self.rows:
            (features,), (label,) = make_examples(self.rng, 1)
            site = {"site": str(self.rng.choice(["north", "south"]))}
            self.rows[id_] = label, features.astype("<f4").tobytes(), FEATURE_NAMES, site
        return self.rows[id_]

    def make_example(self, id_):
        return ev.ExampleArrived(*self.make_header(id_), *self.get_row(id_))

    def make_object(self, id_, **fields):
        return ev.ObjectArrived(*self.make_header(id_), *self.get_row(id_)[1:], **fields)

    def make_label(self, id_, shift=0):
        label = LABELS[(LABELS.index(self.get_row(id_)[0]) + shift) % 3]
        original = ev.Original(id_.encode(), label.encode(), [("trace", b"1"), ("empty", None)])
        return ev.LabelArrived(*self.make_header(id_), label, original, 40)

    def make_retraction(self, id_):
        return ev.RetractionArrived(*self.make_header(id_))

    def make_tick(self, seconds):
        self.time_ms += 1000 * seconds
        return ev.Tick(self.time_ms)

    def make_drift(self):
        """Objects that move ever further from the examples, which raises the alarms."""
        events = []
        for index in range(120):
            label, features, *rest = self.get_row(f"d{index}")
            moved = np.frombuffer(features, "<f4") + np.float32([0, 1.1**index, 0, 0])
            moved[0] = (moved[0] + 1 + index) % 3
            self.rows[f"d{index}"] = label, moved.tobytes(), *rest
            events += [self.make_object(f"d{index}"), self.make_label(f"d{index}")]
        return events

    def make_open_state(self):
        """Events that leave something in every buffer, and an id in every stage."""
        return [
            *[self.make_object(f"expired{index}") for index in range(2)],
            self.make_tick(40),
            *[self.make_example(f"stored{index}") for index in range(4)],
            self.make_retraction("stored0"),
            self.make_label("stored1", shift=1),
            *[self.make_object(f"pending{index}") for index in range(36)],
            self.make_object("unfinished0", batch="unfinished", batch_size=3),
            self.make_tick(4),
            *[self.make_object(f"part{index}", batch="part", batch_size=3) for index in range(3)],
            self.make_label("part0", shift=1),
            self.make_object("history", quiet=True),
            *[self.make_object(f"open{index}", batch="open", batch_size=4) for index in range(2)],
            self.make_object("stored2", batch="open", batch_size=4),
            self.make_label("open0"),
            self.make_retraction("open1"),
            self.make_object("running0"),
            self.make_label("waiting"),
            self.make_label("orphan"),
            ev.UnreadableArrived("bad", self.time_ms, "a.csv, line 7", "malformed", "not JSON"),
            replace(self.make_label("future"), time_ms=self.time_ms + 10**7),
        ]

    def make_continuation(self):
        """Events whose results depend on each part of that state."""
        labelled = ["part1", "part2", "history", "expired0", "stored0", "open1", "open3"]
        return [
            self.make_object("open3", batch="open", batch_size=4),
            self.make_object("waiting"),
            *[self.make_object(f"unfinished{i}", batch="unfinished", batch_size=3) for i in (1, 2)],
            *[self.make_label(id_) for id_ in labelled],
            *[self.make_label(f"pending{index}") for index in range(0, 36, 2)],
            self.make_example("stored3"),
            self.make_object("pending35"),
            self.make_object("stored2", batch="open", batch_size=4),
            self.make_object("pending34", batch="other", batch_size=2),
            self.make_tick(40),
            self.make_object("last"),
            ev.EndOfInput(),
        ]


def write_export(directory, name, shard, archive, events):
    """Write an export, and what `streamer replay` makes of it."""
    stream, path = io.BytesIO(), directory / f"{name}.jsonl.gz"
    writer = ExportWriter(stream)
    if archive is not None:
        writer.write_state(shard, archive)
    writer.write(shard, events)
    write_gzip(path, stream.getvalue())
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-m", "streamer", "replay", path, "--json", "--out", output.name]
        summary = json.loads(subprocess.check_output(command))
        predictions = [json.loads(line) for line in Path(output.name).read_text().splitlines()]
    write_json(directory / f"{name}.json", {"summary": summary, "predictions": predictions})


def write_engine_checkpoint(root, name, settings):
    factory, engine = EventFactory(), Engine(settings, shard=3)
    engine.step([factory.make_example(f"e{index}") for index in range(300)])
    engine.step(factory.make_drift() + factory.make_open_state())
    archive = pack(engine.state())
    saved = from_array(engine.state()["engine"], _Saved)
    assert engine.monitors.history() and saved.batch_tallies and saved.waiting
    assert saved.pending.newest and saved.pending.sample and saved.pending.share < 1
    assert {bool(batch.members) for batch in saved.batches} == {True, False}
    assert len({entry.stage for entry in saved.entries}) >= 6 and saved.clock.leap_ms
    assert any(entry.early_label for entry in saved.entries)
    write_gzip(root / "checkpoints" / f"{name}.npz.gz", archive)
    events = factory.make_continuation()
    write_export(root / "exports", f"from-{name}-checkpoint", 3, archive, events)
    result = engine.step(events)
    assert not result.fits
    expected = {
        "events": msgspec.msgpack.encode(events).hex(),
        "predictions": msgspec.to_builtins(result.predictions),
        "outcomes": msgspec.to_builtins(result.outcomes),
        "rejections": [[each.event.id, each.reason] for each in result.rejections],
    }
    write_json(root / "checkpoints" / f"{name}.json", expected)


def write_journal(root):
    config = load_config(None, ["kafka.application=golden", "kafka.outcomes_topic=outcomes"])
    settings = EngineSettings(ModelSettings(**LEARNED), BatchSettings(size=2), limits=LIMITS)
    changed = EngineSettings(ModelSettings(**LEARNED, significance=0.2), BatchSettings("ranksum"))
    factory, engine, exported, predictions = EventFactory(), Engine(settings), [], []
    source = TopicPartition("objects", 0)
    with Cluster(config.kafka) as cluster:
        prepare_topics(cluster, config)
        with fence(cluster, 0) as transactor:
            writer = JournalWriter(config.kafka, transactor, Progress(0))

            def commit_step(events, **fields):
                result = engine.step(events)
                writer.commit(Work(events, result, {source: factory.offset + 1}, **fields))
                exported.extend([*result.fits, *events])
                predictions.extend(result.predictions)

            origin = Origin(factory.time_ms, 2, 1234, [ev.Position("objects", 0, 5)])
            commit_step([ev.Reconfigured(settings)], origin=origin, topic_ids={"objects": "id"})
            commit_step(
                [factory.make_example(f"e{index}") for index in range(140)],
                notes=[Note("takeover", "a new release"), Note("divergence", "accepted")],
            )
            write_checkpoint(cluster, writer.progress, pack(engine.state()), False)
            commit_step(
                [factory.make_example(f"f{i}") for i in range(20)] + factory.make_open_state(),
                dead_letters=[DeadLetter(b"not JSON", b"bad", [("reason", b"malformed")])],
                decoding="0123abcd",
            )
            write_checkpoint(cluster, writer.progress, pack(engine.state()), True)
            commit_step(
                [ev.Reconfigured(changed), *factory.make_continuation()],
                notes=[Note("expired-input", "offsets 3 to 4 had expired")],
            )
        topics = []
        for topic, numbers in zip(config.kafka.internal_topics, [[0], [1, 0], [1, 0]], strict=True):
            partitions = [TopicPartition(topic, number) for number in numbers]
            ends = cluster.end_offsets(partitions)
            topics.append(
                [
                    r
                    for each in partitions
                    for r in read_partition(config.kafka, each, 0, ends[each])
                ]
            )
    assert len({type(event) for event in exported}) == 9
    (fit,) = [event for event in exported if isinstance(event, ev.FitSupplied)]
    assert unpack(fit.archive), "the fit chose Euclidean distance"
    name = "journal-1-archive-1-semantics-1-all-fields"
    write_gzip(root / "journals" / f"{name}.msgpack.gz", encode(topics))
    expected = {"progress": writer.progress, "predictions": predictions}
    write_json(root / "journals" / f"{name}.json", msgspec.to_builtins(expected))
    write_export(root / "exports", "from-beginning", 0, None, exported)


def main(root):
    for name in ("models", "checkpoints", "journals", "exports"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name, arguments in MODELS.items():
        write_model(root / "models", name, *arguments)
    for name, settings in CHECKPOINTS.items():
        write_engine_checkpoint(root, name, settings)
    write_journal(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
