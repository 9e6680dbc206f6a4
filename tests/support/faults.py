"""Actions for the failpoints in `streamer/failpoints.py`.

A fault is a picklable function that returns rules. It applies to a worker and to its child
processes, whose hits are counted together: `app.fork_worker(fault=partial(kill_at, "committing"))`.
"""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args
from unittest import mock

import msgspec

from streamer import failpoints
from streamer.formats.decode import DecoderUnavailable
from streamer.kafka.chunks import ValueKind

# Every stage of a commit, a checkpoint and a recovery.
CRASH_FAILPOINTS = (
    "computed",
    "sending_offsets",
    "journaling",
    "committing",
    "awaiting_markers",
    "committed",
    "writing_manifest",
    "replaying",
)
BLOCKED_MESSAGE = "blocked at a failpoint"


class Rule(NamedTuple):
    failpoint: str
    action: Callable  # takes the failpoint's value, and returns a replacement or None
    hit: int | None = None  # the only hit on which it acts, from 1; None for every hit


def export_fault(fault, directory):
    """Store `fault` in the new `directory`. Return the environment variables that activate it."""
    for rule in fault():
        assert rule.failpoint in get_args(failpoints.Name), f"unknown failpoint {rule.failpoint!r}"
    directory.mkdir()
    (directory / "fault.pickle").write_bytes(pickle.dumps(fault))
    return {failpoints.LOADER_VARIABLE: f"{__name__}:load_fault {directory}"}


def load_fault(directory):
    """Called by `failpoints.load_actions` in each process that inherits the variables."""
    rules = pickle.loads(Path(directory, "fault.pickle").read_bytes())()
    names = {rule.failpoint for rule in rules}
    return {name: partial(_apply_rules, rules, Path(directory, name)) for name in names}


def _apply_rules(rules, counter_file, value):
    # An append is atomic, so the offset after it numbers the hit across threads and processes.
    with counter_file.open("ab", buffering=0) as file:
        file.write(b".")
        hit = file.tell()
    for rule in rules:
        if rule.failpoint == counter_file.name and rule.hit in (None, hit):
            replacement = rule.action(value)
            value = value if replacement is None else replacement
    return value


@contextmanager
def override_values(**values):
    """Make the named failpoints return these values, in this process only."""
    actions = {name: lambda _, value=value: value for name, value in values.items()}
    with mock.patch.dict(failpoints.load_actions(), actions):
        yield


def combine_faults(*faults):
    return [rule for fault in faults for rule in fault()]


def _signal_self(signal_number, failpoint):
    os.write(sys.stderr.fileno(), f"{signal_number.name} at {failpoint}\n".encode())
    os.kill(os.getpid(), signal_number)


def kill_at(failpoint, hit=1):
    rules = [Rule(failpoint, lambda _: _signal_self(signal.SIGKILL, failpoint), hit)]
    # The journal's tail may have fewer than `hit` entries.
    return rules + kill_at("recovered") if failpoint == "replaying" else rules


def kill_after_delay(delay_seconds):
    """SIGKILL at an arbitrary point, `delay_seconds` after the first commit."""
    timer = threading.Timer(delay_seconds, _signal_self, [signal.SIGKILL, "random"])
    return [Rule("committed", lambda _: timer.start(), 1)]


def kill_while_resolving():
    """SIGKILL between two commit markers, or while the aborting transaction is open."""
    return kill_at("writing_marker", hit=2) + kill_at("aborting")


def kill_between_chunks():
    return use_small_chunks() + kill_at("sending_offsets", hit=2)


def suspend_at(failpoint, hit=1):
    return [Rule(failpoint, lambda _: _signal_self(signal.SIGSTOP, failpoint), hit)]


def _wait_for_file(release_file):
    os.write(sys.stdout.fileno(), msgspec.json.encode({"message": BLOCKED_MESSAGE}) + b"\n")
    while not release_file.exists():
        time.sleep(0.02)


def block_at(failpoint, release_file, hit=1):
    """Log BLOCKED_MESSAGE, and block until `release_file` exists."""
    return [Rule(failpoint, lambda _: _wait_for_file(release_file), hit)]


def block_commits_with_predictions(release_file):
    def block_commit(first_offsets):
        if any(partition.topic.endswith("predictions") for partition in first_offsets):
            _wait_for_file(release_file)

    return [Rule("committing", block_commit)]


def block_last_commit_of_large_step(release_file):
    """Block the transaction that completes the third step, whose first chunks are committed."""
    is_journaled = threading.Event()
    return [
        *use_small_chunks(),
        Rule("journaling", lambda _: is_journaled.set(), 3),
        Rule(
            "committing", lambda _: _wait_for_file(release_file) if is_journaled.is_set() else None
        ),
    ]


def block_step_past_stop_timeout(release_file):
    return [Rule("stop_timeout_seconds", lambda _: 0.3), *block_at("computed", release_file, hit=2)]


def raise_in_step():
    return [Rule("computed", lambda _: 1 / 0, 2)]


def fail_decoder_until(release_file):
    def check_decoder(_):
        if not release_file.exists():
            raise DecoderUnavailable("the schema registry doesn't respond")

    return [Rule("decoding", check_decoder)]


def use_small_chunks():
    """Make every checkpoint, and every large step, span several transactions."""
    return [Rule("chunk_bytes", lambda _: 2_000), Rule("transaction_chunks", lambda _: 3)]


def corrupt_checkpoints():
    def corrupt_chunk(chunk):
        return chunk[:-4] + b"oops" if chunk[1] == ValueKind.STATE else chunk  # byte 1: kind

    return [Rule("sending_chunk", corrupt_chunk)]


def simulate_other_release(semantics=None, predictions="the same"):
    """Write as a release of `semantics` whose predictions are "the same", "other values" or "none".

    Use it for a shard's first worker only: it replays as this release does.
    """

    def change_result(result):
        for prediction in result.predictions if predictions == "other values" else ():
            prediction.objects[0].confidence = -1.0
        return replace(result, predictions=[]) if predictions == "none" else result

    def change_step(step):
        # The writer notes a takeover after each step of other semantics, including its own.
        step.notes = [note for note in step.notes if note.kind != "takeover"]
        step.semantics = semantics  # In place: the writer also derives its progress from `step`.

    rules = [Rule("computed", change_result)]
    return rules if semantics is None else [*rules, Rule("journaling", change_step)]
