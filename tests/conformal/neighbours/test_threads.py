import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformal.neighbours.threads import run_in_parallel


def test_the_caller_runs_the_jobs_that_no_thread_starts():
    unblocked, threads = threading.Event(), []
    with ThreadPoolExecutor(1) as busy_pool:
        busy_pool.submit(unblocked.wait)
        try:
            run_in_parallel([lambda: threads.append(threading.current_thread())] * 3, busy_pool)
        finally:
            unblocked.set()
    assert threads == [threading.current_thread()] * 3


def test_an_exception_in_another_thread_reaches_the_caller():
    started = threading.Event()

    def raise_error():
        started.set()
        raise MemoryError

    with pytest.raises(MemoryError):
        run_in_parallel([started.wait, raise_error])
