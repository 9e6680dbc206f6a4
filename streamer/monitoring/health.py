"""The state behind /healthz and /readyz."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from streamer.config.monitoring import MetricsSettings


class Health:
    """Tracks a heartbeat for each thread, so that a live shard can't mask a stalled one.

    The creating thread's heartbeat counts only while there is no other thread, as on a standby.
    """

    def __init__(
        self, settings: MetricsSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._owner = threading.current_thread()
        self._heartbeats: dict[threading.Thread, tuple[float, float]] = {}  # (time, timeout)
        self._local = threading.local()
        self._unready_reason: str | None = "starting"
        self.record_heartbeat()

    def record_heartbeat(self) -> None:
        """Call on each loop iteration, even one that only retries an unreachable broker."""
        thread, busy = threading.current_thread(), getattr(self._local, "busy", False)
        is_new = thread not in self._heartbeats
        timeout = self._settings.busy_seconds if busy else self._settings.stall_seconds
        self._heartbeats[thread] = self._clock(), timeout
        if is_new:
            for ended in [known for known in self._heartbeats.copy() if not known.is_alive()]:
                self._heartbeats.pop(ended, None)

    @contextmanager
    def extend_timeout(self) -> Iterator[None]:
        """Apply `busy_seconds`, so that a probe doesn't kill a fit or a recovery."""
        self._local.busy = True
        self.record_heartbeat()
        try:
            yield
        finally:
            self._local.busy = False
            self.record_heartbeat()

    def set_ready(self) -> None:
        """Call when the worker has joined its group."""
        self._unready_reason = None

    def set_unready(self, reason: str) -> None:
        self._unready_reason = reason

    def get_unhealthy_reason(self) -> str | None:
        latest = self._heartbeats.copy()
        others = [latest[each] for each in latest if each is not self._owner and each.is_alive()]
        for heartbeat_time, timeout in others or [max(latest.values())]:
            if (elapsed := self._clock() - heartbeat_time) > timeout:
                return f"no heartbeat for {elapsed:.0f} s (timeout {timeout:g} s)"
        return None

    def get_unready_reason(self) -> str | None:
        return self.get_unhealthy_reason() or self._unready_reason
