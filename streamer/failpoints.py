"""Named points at which tests inject faults. With no action set, each is one dictionary lookup.

FAILPOINT_LOADER holds "module:function argument". Every process that inherits it, forked or
spawned, gets its actions from `function(argument)`. The actions are in tests/support/faults.py.
"""

import os
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar

T = TypeVar("T")

LOADER_VARIABLE = "FAILPOINT_LOADER"

# Each name, its module, its position there, and in brackets the value that it passes.
Name = Literal[
    "decoding",  # service.step_runner: before input records are decoded
    "computed",  # service.step_runner: after Engine.step [StepResult]
    "sending_offsets",  # kafka.transactions: before input offsets join the transaction
    "journaling",  # journal.writer: outputs acknowledged, step record not yet encoded [Step]
    "committing",  # kafka.transactions: all flushed, before the commit [first offsets]
    "awaiting_markers",  # kafka.transactions: after the commit, before its markers are checked
    "committed",  # service.step_runner: after a step's commit, before its metrics
    "writing_manifest",  # journal.checkpoints: state acknowledged, manifest not yet sent
    "replaying",  # service.recovery: before each journal entry is applied
    "recovered",  # service.shard_task: after the replay
    "writing_marker",  # kafka.markers: before a lost commit marker is written
    "aborting",  # kafka.transactions: before a hanging transaction is aborted
    "sending_chunk",  # kafka.chunks: before each chunk is sent [bytes]
    "chunk_bytes",  # kafka.chunks: each use of the limit [int]
    "transaction_chunks",  # kafka.chunks: each use of the limit [int]
    "training",  # service.training_process: in that process, after it has received a request
    "trained",  # service.trainer: before a fit's result joins a step [its event]
    "stop_timeout_seconds",  # service.worker: the wait for shards to stop [float]
]


def trigger(name: Name) -> None:
    """Run the failpoint's action, if it has one."""
    transform(name, None)


def transform(name: Name, value: T) -> T:
    """Return `value`, or what the failpoint's action returns for it."""
    action = load_actions().get(name)
    return action(value) if action else value


@cache  # Loaded on first use, not on import: the loader may import modules that have failpoints.
def load_actions() -> dict[Name, Callable[[Any], Any]]:
    loader, _, argument = os.environ.get(LOADER_VARIABLE, "").partition(" ")
    return resolve_name(loader)(argument) if loader else {}
