"""The scan's thread pool. Its threads start on demand, sleep when idle, and never spin."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait

from conformal.limits import MAX_THREADS

_POOL = ThreadPoolExecutor(MAX_THREADS - 1, "conformal-scan")


def run_in_parallel(jobs: Sequence[Callable[[], None]], pool: Executor = _POOL) -> None:
    """The caller runs the first job, and any that no thread has started, as after a fork."""
    futures = [pool.submit(job) for job in jobs[1:]]
    try:
        jobs[0]()
    finally:
        # Even on an interrupt: a thread must not outlive the memory that it reads.
        if started := [future for future in futures if not future.cancel()]:
            wait(started)
    for job, future in zip(jobs[1:], futures, strict=True):
        job() if future.cancelled() else future.result()
