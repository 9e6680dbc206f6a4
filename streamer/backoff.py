"""Delays for retry loops. The caller sleeps, so it can also wait for a stop signal."""


class ExponentialBackoff:
    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds = self._delay_seconds = initial_seconds
        self._max_seconds = max_seconds

    def get_next_delay(self) -> float:
        """Return `initial_seconds`, then twice the previous delay, up to `max_seconds`."""
        delay_seconds = min(self._delay_seconds, self._max_seconds)
        self._delay_seconds = 2 * delay_seconds
        return delay_seconds

    def reset(self) -> None:
        self._delay_seconds = self._initial_seconds
