"""Helpers that write small input files, read them and replay them."""

import json

import numpy as np
from click.testing import CliRunner

from streamer.cli.main import main
from streamer.config.load import load_config
from streamer.files.columns import ColumnOptions
from streamer.files.read import FileOptions, FileSource


def write_file(directory, content, name="data.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def format_json_lines(*values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


def make_blobs(row_count, seed=0, labels=("cat", "dog", "emu"), spread=1.0):
    """Return features rounded to three decimals, and their labels."""
    rng = np.random.default_rng(seed)
    label_indices = rng.integers(len(labels), size=row_count)
    features = rng.normal(2 * label_indices[:, None], spread, (row_count, 3)).round(3)
    return features, [labels[index] for index in label_indices]


def format_table(features, labels):
    rows = (",".join([*map(str, x), y]) for x, y in zip(features.tolist(), labels, strict=True))
    return "a,b,c,label\n" + "\n".join(rows) + "\n"


def read_events(*paths, settings=(), learn=(), columns=None, **options):
    file_options = FileOptions(ColumnOptions(**(columns or {})), **options)
    with FileSource(paths, load_config(None, settings), file_options, learn) as files:
        return list(files.read_events())


def get_features(event):
    return np.frombuffer(event.features, "<f4").tolist()


def run_cli(*arguments, **options):
    """Run a command in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def run_replay_command(output_directory, *arguments):
    """Return the summary and the predictions of `streamer replay`."""
    output_path = output_directory / "predictions.jsonl"
    result = run_cli("replay", *arguments, "--json", "--out", output_path)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), [
        json.loads(line) for line in output_path.read_bytes().splitlines()
    ]
