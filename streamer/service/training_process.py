"""The process that trains fits, and the worker's handle on it.

A process doesn't share the serving thread's GIL, can be killed in the middle of a fit, and may
crash or run out of memory alone. It reads requests from its standard input, and exits as soon as
that pipe closes, which the kernel does when the worker dies for any reason.
"""

import logging
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from threading import Thread
from typing import IO, Any

import msgspec
import numpy as np

from conformal.archive import pack_state
from conformal.arrays import State
from conformal.training.requests import TrainingRequest, train_model
from conformal.training.scheduler import format_error
from streamer import failpoints

log = logging.getLogger(__name__)

_NICENESS = 5
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"


class TrainingError(Exception):
    """The training function raised an error, or its process died."""


class TrainingProcess:
    def __init__(self) -> None:
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, "1")
        # Import exactly the modules that the worker imports.
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environment,
            start_new_session=True,  # Ctrl-C must reach only the worker.
        )
        self.pid = self._process.pid
        _start_thread("training-log", self._forward_output)

    def train_model(self, request: TrainingRequest) -> bytes:
        """Block, and return the packed result. Empties `request.arguments`, to free them early."""
        process, function = self._process, request.function
        assert process.stdin is not None and process.stdout is not None
        try:
            name = f"{function.__module__}:{function.__qualname__}"
            _write_message(process.stdin, name, request.arguments)
            request.arguments.clear()
            error, response = _read_message(process.stdout)
        except (EOFError, OSError, ValueError):  # ValueError: `close` has closed the pipe.
            status = process.wait()
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            raise TrainingError(f"the training process ended with {cause}{hint}") from None
        if error:
            raise TrainingError(error)
        return response["archive"].tobytes()

    def close(self) -> None:
        """Kill the process. Returns at once, though a large one takes a while to release memory."""
        self._process.kill()
        _start_thread("training-exit", self._release_resources)

    def _release_resources(self) -> None:
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()

    def _forward_output(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                output = line.decode(errors="replace").rstrip()
                log.warning("output of the training process", extra={"output": output})


def _start_thread(name: str, function: Callable[[], None]) -> None:
    Thread(target=function, name=name, daemon=True).start()


def _write_message(pipe: IO[bytes], text: str, arrays: State) -> None:
    """A JSON line, and then each array's memory, which needs no copy and no GIL."""
    layouts = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    pipe.write(msgspec.json.encode([text, layouts]) + b"\n")
    for array in arrays.values():
        pipe.write(array.ravel().view(np.uint8).data)
    pipe.flush()


def _read_message(pipe: IO[bytes] | Any) -> tuple[str, State]:
    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    text, layouts = msgspec.json.decode(line)
    arrays = {name: np.empty(shape, dtype) for name, dtype, shape in layouts}
    for array in arrays.values():
        if pipe.readinto(array.ravel().view(np.uint8)) < array.nbytes:  # type: ignore[union-attr]
            raise EOFError
    return text, arrays


def _receive_requests(requests: "queue.SimpleQueue[tuple[str, State]]") -> None:
    try:
        while True:
            requests.put(_read_message(sys.stdin.buffer))
    finally:
        os._exit(0)


def _compute_response(function_name: str, arguments: State) -> tuple[str, State]:
    try:
        failpoints.trigger("training")
        result = train_model(TrainingRequest(resolve_name(function_name), arguments))
        return "", {"archive": np.frombuffer(pack_state(result), np.uint8)}
    except Exception as error:  # The worker journals and reports it.
        log.exception("The fit failed")
        return format_error(error), {}


def serve_requests() -> None:
    # A service manager may signal every process, but the worker decides when training ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(_NICENESS)
    with suppress(OSError):  # Out of memory, Linux should kill this process and not the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library may print.
    requests: queue.SimpleQueue[tuple[str, State]] = queue.SimpleQueue()
    _start_thread("requests", lambda: _receive_requests(requests))
    while True:
        _write_message(responses, *_compute_response(*requests.get()))


if __name__ == "__main__":
    serve_requests()
