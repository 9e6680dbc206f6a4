"""Scales the default `[limits]` to the memory that the worker may use."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from conformal.cgroups import list_cgroup_directories
from streamer.engine.settings import Limits

# Three buffers, each copied twice by a checkpoint, then take a seventh of the memory.
_BUFFER_SHARE = 1 / 64
# With this much memory for a shard, the limits on counts have their full defaults.
_FULL_COUNT_BYTES = 4 * 2**30
_COUNT_KEYS = (
    "open_batches",
    "open_objects",
    "pending_predictions",
    "waiting_labels",
    "remembered_ids",
)
_MAX_MEMORY_BYTES = 2**40  # cgroup v1 writes "no limit" as a number near 2**63


def scale_limits(limits: Limits, explicit_keys: Collection[str], shard_count: int) -> Limits:
    """Return `limits` for a worker that may own every shard. `explicit_keys` keep their values."""
    memory_bytes = limits.memory_bytes or read_cgroup_limit_bytes()
    if memory_bytes is None:
        return limits
    shard_bytes = memory_bytes // shard_count
    scaled = {key: getattr(limits, key) * shard_bytes // _FULL_COUNT_BYTES for key in _COUNT_KEYS}
    scaled["buffer_bytes"] = int(shard_bytes * _BUFFER_SHARE)
    values = {
        key: max(min(value, getattr(limits, key)), 1)
        for key, value in scaled.items()
        if key not in explicit_keys
    }
    return replace(limits, **values, memory_bytes=memory_bytes)


def read_cgroup_limit_bytes(root: Path = Path("/")) -> int | None:
    """Return the lowest memory limit of this process's cgroup and its ancestors, if any."""
    limits = []
    for directory in list_cgroup_directories("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2 and v1
            with suppress(OSError, ValueError):  # The file is absent, or holds "max".
                limits.append(int((directory / name).read_text()))
    return min((limit for limit in limits if limit <= _MAX_MEMORY_BYTES), default=None)
