"""Benchmarks of the command line."""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.data import load_usps, shuffle_examples
from benchmarks.timing import ROUNDS, BenchmarkRow, measure_best_times
from conformal import Predictor
from streamer.cli.main import main

STREAMER = [sys.executable, "-m", "streamer"]


class _JsonLine(msgspec.Struct):
    id: str
    features: list[float] | None = None
    label: int | None = None


def encode_usps_events(directory):
    """Return each digit's object record and label record, as JSON."""
    objects, labels = shuffle_examples(load_usps(directory))
    rows = zip(objects.astype(float).round(3).tolist(), labels.tolist(), strict=True)
    return [
        (
            msgspec.json.encode({"id": str(n), "features": x}),
            msgspec.json.encode({"id": str(n), "label": y}),
        )
        for n, (x, y) in enumerate(rows)
    ]


def _decode_and_run(path):
    decode = msgspec.json.Decoder(_JsonLine).decode
    with path.open("rb") as lines:
        events = [decode(line) for line in lines]
    objects = np.array([event.features for event in events[::2]], np.float32)
    Predictor(measure="nearest-neighbour").run_online(
        objects, [event.label for event in events[1::2]]
    )


def run_in_process(*arguments):
    """Run a command in this interpreter, and assert that it succeeds."""
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        assert not main(arguments, standalone_mode=False)


def benchmark_replay(directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "usps.jsonl"
        path.write_bytes(b"".join(b"%s\n%s\n" % pair for pair in encode_usps_events(directory)))
        options = "--json", "--set", "model.measure=nearest-neighbour"  # as in the reference
        ours, reference = measure_best_times(
            lambda: lambda: run_in_process("replay", str(path), *options),
            lambda: lambda: _decode_and_run(path),
        )
    yield BenchmarkRow(
        "`replay` of USPS as JSON Lines, once loaded",
        ours,
        "decoding plus `run_online`",
        reference,
        2,
    )


def _time_output(*arguments):
    """Return the seconds until a command's first output, and until it exits."""
    start = time.perf_counter()
    with subprocess.Popen(
        [*STREAMER, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        process.stdout.read(1)
        first_output = time.perf_counter() - start
        process.stdout.read()
    assert process.returncode == 0
    return first_output, time.perf_counter() - start


def benchmark_start_up(_):
    yield BenchmarkRow(
        "`streamer --help`",
        min(_time_output("--help")[1] for _ in range(ROUNDS)),
        "the limit",
        0.3,
        1,
    )
    first_output, total = min(_time_output("demo") for _ in range(ROUNDS))
    yield BenchmarkRow("first output of `streamer demo`", first_output, "the limit", 2, 1)
    yield BenchmarkRow("all of `streamer demo`", total, "its first output", first_output)
