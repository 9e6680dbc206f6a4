"""The resource limits of a container, which Linux publishes as files of its control groups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def list_cgroup_directories(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, in v1 and v2."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for directory in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / directory


def read_core_quota(root: Path = Path("/")) -> int | None:
    """Return the lowest CPU quota in cores, rounded up, if there is one."""
    quotas = []
    for directory in list_cgroup_directories("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The file is absent, or holds "max".
                text = " ".join((directory / name).read_text() for name in names)
                quota_us, period_us = map(int, text.split())
                if quota_us > 0:
                    quotas.append(math.ceil(quota_us / period_us))
    return min(quotas, default=None)
