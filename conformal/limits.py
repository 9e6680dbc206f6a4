"""Internal size limits. Tests inject smaller ones, to reach the large-data code on small data."""

from dataclasses import dataclass

import numba

from conformal.cgroups import read_core_quota

MAX_THREADS = 8


def count_threads() -> int:
    """Numba counts cores by affinity, but a container is limited by its cgroup's quota."""
    return int(min(numba.config.NUMBA_NUM_THREADS, read_core_quota() or MAX_THREADS, MAX_THREADS))


@dataclass(frozen=True)
class Limits:
    thread_count: int = count_threads()
    min_parallel_bytes: int = 2**21  # a smaller scan ends before a second thread starts
    max_exact_search_size: int = 30_000  # reference examples, with `index = "auto"`
    landmark_count: int = 1024  # divided evenly among the labels
    tree_count: int = 100  # of the forest that weights the features


DEFAULT_LIMITS = Limits()
