import os
import re
import subprocess
import sys
from functools import partial
from operator import neg
from pathlib import Path
from typing import get_args

import pytest

from streamer import failpoints
from tests.support import faults

PACKAGE_DIRECTORY = Path(failpoints.__file__).parent

HIT_IN_EACH_PROCESS = """
from multiprocessing import get_context
from streamer.failpoints import transform

print(transform("chunk_bytes", 1))
for method in ("fork", "spawn", "forkserver"):
    with get_context(method).Pool(1) as pool:
        print(pool.apply(transform, ("chunk_bytes", 1)))
print(transform("chunk_bytes", 1))
"""


def test_each_failpoint_is_in_the_module_that_the_list_names():
    listed = re.findall(r'"(\w+)",  # ([\w.]+):', Path(failpoints.__file__).read_text())
    placed = {
        (name, ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts))
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for name in re.findall(r'failpoints\.\w+\(\s*"(\w+)"', path.read_text())
    }
    assert placed == set(listed)
    assert tuple(name for name, _ in listed) == get_args(failpoints.Name)


def test_a_failpoint_changes_its_value_only_while_it_has_an_action():
    with faults.override_values(chunk_bytes=2):
        assert failpoints.transform("chunk_bytes", 1) == 2
        assert failpoints.transform("transaction_chunks", 1) == 1
    assert failpoints.transform("chunk_bytes", 1) == 1


def test_a_fault_reaches_child_processes_and_counts_their_hits_together(tmp_path):
    fault = partial(list, [faults.Rule("chunk_bytes", neg, hit) for hit in (2, 3, 4)])
    output = subprocess.check_output(
        [sys.executable, "-c", HIT_IN_EACH_PROCESS],
        env=os.environ | faults.export_fault(fault, tmp_path / "fault"),
        cwd=PACKAGE_DIRECTORY.parent,
    )
    assert list(map(int, output.split())) == [1, -1, -1, -1, 1]


def test_an_unknown_failpoint_is_rejected_before_a_worker_starts(tmp_path):
    with pytest.raises(AssertionError, match="comitted"):
        faults.export_fault(partial(faults.kill_at, "comitted"), tmp_path / "fault")
