"""Data that a release stored must load with the same values. `generate.py` wrote the samples.

Later releases may add fields, so stored data is compared as a subset of today's. Numbers are
compared exactly.
"""

import gzip
import io
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from conformal import Predictor, archive
from streamer.cli.main import main
from streamer.engine import SEMANTICS
from streamer.engine.engine import Engine
from streamer.engine.events import Event
from streamer.files.export import ExportWriter, StoredState, read_export
from streamer.journal.reader import RestorePoint, parse_entries
from streamer.journal.replayer import JournalReplayer
from streamer.journal.schema import Manifest, Progress, Step, decode, encode
from streamer.kafka import chunks
from streamer.kafka.records import Record

ROOT = Path(__file__).parent
ALL_FIELDS_JOURNAL = ROOT / "journals" / "journal-1-archive-1-semantics-1-all-fields.msgpack.gz"
MSGPACK_KEYS = ("engine", "scalars", "history", "totals", "log")
STORED_TYPES = {1: list[Event], 2: Step, 4: Manifest}  # by the kind in a chunk's header


def parametrize_samples(directory):
    paths = sorted((ROOT / directory).glob("*.gz"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name.partition(".")[0])


def read_sample(path):
    return gzip.decompress(path.read_bytes())


def read_expected(path):
    return json.loads(path.with_name(f"{path.name.partition('.')[0]}.json").read_text())


def read_journal_topics(path):
    """Return the values in the journal, checkpoints and manifests topics."""
    topics = msgspec.msgpack.decode(read_sample(path), type=list[list[Record]])
    return [list(chunks.reassemble_chunks(records)) for records in topics]


def convert_to_json(value):
    return json.loads(msgspec.json.encode(value))


def assert_subset(expected, actual, path="", positional=False):
    """`actual` may have more keys and, if structs are stored by position, more trailing items."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}/{key} is missing"
            assert_subset(value, actual[key], f"{path}/{key}", positional)
    elif isinstance(expected, list):
        assert len(actual) == len(expected) or (positional and len(actual) > len(expected)), path
        for index, value in enumerate(expected):
            assert_subset(value, actual[index], f"{path}/{index}", positional)
    else:
        assert actual == expected, path


def assert_msgpack_subset(expected, actual, path=""):
    assert_subset(*map(msgspec.msgpack.decode, (expected, actual)), path, positional=True)


def assert_archive_subset(expected_bytes, actual_bytes):
    expected, actual = (dict(np.load(io.BytesIO(data))) for data in (expected_bytes, actual_bytes))
    for key in expected.keys() - {"format_version"}:
        if key.rpartition("/")[2] in MSGPACK_KEYS:
            assert_msgpack_subset(expected[key].tobytes(), actual[key].tobytes(), key)
        else:
            np.testing.assert_array_equal(actual[key], expected[key], key, strict=True)


def strip_rejection_messages(summary):
    """Keep each rejection's reason and source. Its wording isn't part of any stored format."""
    for rejections in summary["rejections"].values():
        rejections["first"] = [line.partition(": ")[0] for line in rejections["first"]]
    return summary


def load_predictor(path, directory):
    (directory / "stored.npz").write_bytes(read_sample(path))
    return Predictor.load(directory / "stored.npz")


@parametrize_samples("models")
def test_saved_model_gives_the_same_p_values_and_continues_learning(path, tmp_path):
    model, expected = load_predictor(path, tmp_path), read_expected(path)
    assert_subset(expected["settings"], convert_to_json(model.settings))
    assert model.labels == expected["labels"]
    assert model.examples_seen == expected["examples_seen"]
    assert model.type_sizes == expected["type_sizes"]
    assert model.p_values(**expected["rows"]).tolist() == expected["p_values"]
    online_p_values = model.run_online(y=expected["y"], **expected["rows"])
    assert online_p_values.tolist() == expected["online_p_values"]


@parametrize_samples("models")
def test_saved_model_round_trip_keeps_every_field(path, tmp_path):
    load_predictor(path, tmp_path).save(tmp_path / "saved.npz")
    assert_archive_subset(read_sample(path), (tmp_path / "saved.npz").read_bytes())


@parametrize_samples("checkpoints")
def test_checkpoint_round_trip_keeps_every_field(path):
    engine = Engine.from_state(archive.unpack_state(read_sample(path)))
    assert_archive_subset(read_sample(path), archive.pack_state(engine.get_state()))


@parametrize_samples("checkpoints")
def test_checkpoint_continues_with_the_same_output(path):
    engine = Engine.from_state(archive.unpack_state(read_sample(path)))
    expected = read_expected(path)
    result = engine.step(decode(bytes.fromhex(expected["events"]), list[Event]))
    assert convert_to_json(result.predictions) == expected["predictions"]
    assert convert_to_json(result.outcomes) == expected["outcomes"]
    assert [[each.event.id, each.reason] for each in result.rejections] == expected["rejections"]


@parametrize_samples("checkpoints")
def test_checkpoint_loads_as_a_predictor(path, tmp_path):
    model = load_predictor(path, tmp_path)
    assert sorted(model.labels) == ["a", "b", "c"]
    assert model.examples_seen > 400


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("journal", chunks.FORMAT_VERSION),
        ("archive", archive.FORMAT_VERSION),
        ("semantics", SEMANTICS),
    ],
)
def test_each_earlier_version_has_a_journal_sample(name, version):
    for earlier in range(1, version):
        assert list(ROOT.glob(f"journals/*{name}-{earlier}[.-]*"))


@parametrize_samples("journals")
def test_journal_round_trip_keeps_every_field(path):
    journal, _, manifests = read_journal_topics(path)
    for value in (*journal, *manifests):
        assert_msgpack_subset(value.data, encode(decode(value.data, STORED_TYPES[value.kind])))


@parametrize_samples("journals")
def test_journal_replays_from_its_beginning_and_from_each_checkpoint(path):
    journal, states, manifests = read_journal_topics(path)
    restore_points = [RestorePoint(Progress(0))] + [
        RestorePoint(decode(manifest.data, Manifest).progress, archive=state.data)
        for state, manifest in zip(states, manifests, strict=True)
    ]
    final_states = []
    for point in restore_points:
        replayer = JournalReplayer(point)
        tail = [value for value in journal if value.first_offset >= point.progress.offset]
        for entry in parse_entries(point.progress, tail):
            replayer.apply_entry(entry)
        assert replayer.divergence is None, "the same events give other output: raise SEMANTICS"
        final_states.append((replayer.progress, replayer.engine.counters.build_summary()))
    progress, summary = final_states[0]
    assert len(restore_points) > 1 and final_states == [(progress, summary)] * len(restore_points)
    assert progress.sequence == len(journal) // 2 and summary["predictions"] > 20


def test_journal_replay_uses_the_stored_fit_and_gives_the_same_predictions():
    journal, _, _ = read_journal_topics(ALL_FIELDS_JOURNAL)
    replayer = JournalReplayer(RestorePoint(Progress(0)))
    expected = read_expected(ALL_FIELDS_JOURNAL)
    results = [replayer.apply_entry(entry) for entry in parse_entries(Progress(0), journal)]
    predictions = [prediction for result in results for prediction in result.predictions]
    assert not any(result.fits for result in results)
    assert convert_to_json(predictions) == expected["predictions"]
    assert_subset(expected["progress"], convert_to_json(replayer.progress))


@parametrize_samples("exports")
def test_export_replays_with_the_same_predictions_and_summary(path, tmp_path):
    output_path, expected = tmp_path / "predictions.jsonl", read_expected(path)
    result = CliRunner().invoke(main, ["replay", str(path), "--json", "--out", str(output_path)])
    assert result.exit_code == 0, result.output
    assert list(map(json.loads, output_path.read_text().splitlines())) == expected["predictions"]
    summary = strip_rejection_messages(json.loads(result.stdout))
    assert_subset(strip_rejection_messages(expected["summary"]), summary)


@parametrize_samples("exports")
def test_export_round_trip_keeps_every_field(path):
    lines, stream = read_sample(path).splitlines()[1:], io.BytesIO()
    writer = ExportWriter(stream)
    for shard, item in read_export(path.name, enumerate(lines, 2)):
        if isinstance(item, StoredState):
            writer.write_state(shard, item.archive)
        else:
            writer.write(shard, item)
    written_lines = stream.getvalue().splitlines()[1:]
    assert_subset(list(map(json.loads, lines)), list(map(json.loads, written_lines)))
