import json
import os
import subprocess
import sys

import pytest

from streamer.config import memory
from streamer.config.load import load_config
from streamer.engine.settings import Limits
from tests.support.application import ROOT

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": GIB}, GIB),
        ("0::/pod/worker", {"pod/worker/memory.max": "max", "pod/memory.max": GIB}, GIB),
        ("4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": GIB}, GIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/", {}, None),
    ],
)
def test_the_limit_is_the_lowest_of_the_cgroups(tmp_path, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert memory.read_cgroup_limit_bytes(tmp_path) == expected


def test_defaults_are_scaled_in_the_journalled_settings(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_limit_bytes", lambda: 4 * GIB)
    limits = load_config(None, ["kafka.shards=2", "limits.waiting_labels=190000"]).engine.limits
    assert limits == Limits(25_000, 100_000, 100_000, 190_000, 200_000, 2**25, 4 * GIB)
    assert load_config(None, [f"limits.memory_bytes={64 * GIB}"]).limits == Limits(
        memory_bytes=64 * GIB
    )


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA caps mappings only on Linux")
def test_full_buffers_fit_under_a_memory_cap():
    """Unscaled, the pending predictions alone would take 0.8 GiB, and a checkpoint more."""
    counts = {"remembered_ids": 13_000, "open_objects": 1_000, "waiting_labels": 100}
    options = [f"--set=limits.{key}={count}" for key, count in counts.items()]
    command = ["-m", "benchmarks.memory", "--memory-mib=1024", "--features=16384", *options]
    threads = {f"{name}_NUM_THREADS": "1" for name in ("NUMBA", "OMP", "OPENBLAS")}
    output = subprocess.check_output(
        [sys.executable, *command, "--set=model.window=20"], cwd=ROOT, env=os.environ | threads
    )
    report = json.loads(output)
    assert report["peak_mib"] < 1024 and report["sizes"]["pending_share"] < 1
