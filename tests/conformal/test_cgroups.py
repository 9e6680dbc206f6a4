import pytest

from conformal import limits
from conformal.cgroups import read_core_quota


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/id\n3:cpuset:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_core_quota_is_the_lowest_of_the_cgroups(tmp_path, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(value)
    assert read_core_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(None, 6), (2, 2), (64, 6)])
def test_the_thread_count_does_not_exceed_the_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(limits.numba.config, "NUMBA_NUM_THREADS", 6)
    monkeypatch.setattr(limits, "read_core_quota", lambda: quota)
    assert limits.count_threads() == expected
