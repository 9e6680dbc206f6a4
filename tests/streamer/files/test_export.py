import io
import json

import numpy as np
import pytest

from conformal.settings import ModelSettings
from streamer.config.load import load_config
from streamer.engine import SEMANTICS
from streamer.engine import events as ev
from streamer.engine.settings import EngineSettings
from streamer.errors import StreamerError
from streamer.files.export import ExportWriter, StoredState, read_export
from streamer.files.export_schema import FORMAT_VERSION
from streamer.files.read import FileOptions, FileSource
from tests.support.files import format_json_lines, write_file

POSITION = ev.Position("objects", 1, 2)
FEATURES = np.float32([0.1, -0.0]).tobytes()


def write_lines(steps):
    stream = io.BytesIO()
    writer = ExportWriter(stream)
    for shard, item in steps:
        if isinstance(item, StoredState):
            writer.write_state(shard, item.archive)
        else:
            writer.write(shard, item)
    return stream.getvalue().splitlines()[1:]


def read_lines(lines):
    return list(read_export("export", enumerate(lines, start=2)))


def test_every_event_type_survives_a_round_trip():
    model = ModelSettings(labels=("a", "b"), features=("y", "x"), significance=0.1)
    steps = [
        (0, [ev.Reconfigured(EngineSettings(model)), ev.Tick(0)]),
        (1, StoredState(bytes(range(256)) * 30_000)),
        (
            1,
            [
                ev.FitSupplied("metric-1", b"\0\1" * 2**21),
                ev.ObjectArrived(
                    "a", 0, POSITION, FEATURES, ("x", "y"), {"site": ""}, "b", 2, learn_only=True
                ),
                ev.ExampleArrived("b", -1, "a.csv, line 2", "007", FEATURES),
                ev.LabelArrived("a", 3, POSITION, "7"),
                ev.RetractionArrived("a", 4, POSITION),
                ev.UnreadableArrived("objects-1-2", 5, POSITION, "malformed", "not JSON"),
            ],
        ),
        (0, [ev.EndOfInput()]),
    ]
    assert read_lines(write_lines(steps)) == steps


def test_any_float32_survives_bit_for_bit():
    values = np.frombuffer(np.random.default_rng(0).bytes(4 * 60_000), "<f4")
    steps = [(0, [ev.ObjectArrived("a", 1, POSITION, values[np.isfinite(values)].tobytes())])]
    assert read_lines(write_lines(steps)) == steps


def test_a_line_has_the_fields_of_an_input_record():
    (line,) = write_lines([(3, [ev.ExampleArrived("b", 9, POSITION, "4", FEATURES)])])
    source = {"topic": "objects", "partition": 1, "offset": 2}
    expected = {"id": "b", "label": "4", "features": [0.1, 0], "time": 9, "source": source}
    assert json.loads(line) == expected | {"shard": 3}


def test_a_truncated_export_is_refused():
    with pytest.raises(StreamerError, match="line 2: the export is corrupt"):
        read_lines([write_lines([(0, [ev.Tick(1)])])[0][:-3]])
    with pytest.raises(StreamerError, match="truncated inside a fit or a state"):
        read_lines(write_lines([(0, StoredState(bytes(2**22)))])[:1])


def test_invalid_features_are_reported_with_their_line():
    line = b'{"id": "a", "time": 1, "source": "s", "features": [], "shard": 0}'
    with pytest.raises(StreamerError, match="line 2: the export is corrupt: features is empty"):
        read_lines([line])


def read_export_with_version(directory, format_version):
    header = {"streamer_journal": format_version, "release": "9.9.9", "semantics": SEMANTICS}
    path = write_file(directory, format_json_lines(header, {"tick": 5, "shard": 1}), "a.jsonl")
    with FileSource([path], load_config(), FileOptions()) as source:
        return list(source.read_steps())


@pytest.mark.parametrize("format_version", [FORMAT_VERSION - 1, FORMAT_VERSION])
def test_the_current_and_older_format_versions_are_read(tmp_path, format_version):
    assert read_export_with_version(tmp_path, format_version) == [(1, [ev.Tick(5)])]


def test_a_newer_format_version_is_refused(tmp_path):
    expected = rf"version {FORMAT_VERSION + 1}, .* version {FORMAT_VERSION}: use release 9\.9\.9"
    with pytest.raises(StreamerError, match=expected):
        read_export_with_version(tmp_path, FORMAT_VERSION + 1)
