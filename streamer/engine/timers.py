"""Stream time, which is the records' time and never decreases, and the deadlines that it passes.

A timestamp that jumps ahead is unconfirmed until a record with another id agrees with it. Until
then it applies only to what its own record starts, and nothing else expires.

A run of bad timestamps confirms itself. From semantics 2, stream time therefore expires predictions
and unmatched labels only at a tick. A record's time can only make its own label late.
"""

import math
from collections.abc import Sequence
from typing import Any

from streamer.engine.settings import EngineSettings
from streamer.engine.state.expiry_queue import ExpiryQueue
from streamer.engine.state.schema import MIN_TIMESTAMP_MS, StreamTime

MAX_JUMP_MS = 60_000
# March 1973. Earlier timestamps are absent, relative, or in seconds.
MIN_CALENDAR_TIME_MS = 10**11


class TimerService:
    """Items in `batch_queue` expire at the batch timeout, and the others at the label's."""

    def __init__(
        self,
        time: StreamTime,
        batch_queue: ExpiryQueue[Any, Any],
        unfinished_queue: ExpiryQueue[Any, Any],
        join_queues: Sequence[ExpiryQueue[Any, Any]],
    ) -> None:
        self.time, self._batch_queue, self._unfinished_queue = time, batch_queue, unfinished_queue
        self._label_queues = (*join_queues, unfinished_queue)

    def apply_settings(self, settings: EngineSettings) -> None:
        self.batch_timeout_ms = settings.batch.timeout_seconds * 1000
        self.label_timeout_ms = settings.labels.max_delay_seconds * 1000
        self.trusts_records = settings.semantics < 2
        self._next_check_ms: float = MIN_TIMESTAMP_MS  # no deadline is earlier

    @property
    def timestamp_ms(self) -> int:
        """The timestamp for an item that is queued now."""
        unconfirmed_ms = self.time.unconfirmed_timestamp_ms
        return self.time.now_ms if unconfirmed_ms is None else unconfirmed_ms

    @property
    def next_deadline_ms(self) -> float:
        return self._find_deadline_ms(self._label_queues)

    def get_late_until_ms(self, label_time_ms: float = math.inf) -> float:
        """Return the newest prediction time that is overdue by the times of both inputs."""
        if self.trusts_records:
            return -math.inf  # Overdue predictions have already expired.
        time = self.time
        return min(time.now_ms, time.object_time_ms, label_time_ms) - self.label_timeout_ms

    def set_object_time(self, time_ms: int) -> None:
        self.time.object_time_ms = time_ms

    def advance_within_deadlines(self, time_ms: int) -> bool:
        """Advance to `time_ms` if that is no jump and expires nothing. Return whether it was so."""
        time = self.time
        if time_ms >= self._next_check_ms or time.unconfirmed_timestamp_ms is not None:
            return False
        if time_ms > time.now_ms:
            if time_ms > time.now_ms + MAX_JUMP_MS:
                return False
            time.now_ms = time_ms
        return True

    def advance_stream_time(self, time_ms: int, id_: str | None) -> None:
        """Observe the time of a record, or of a tick, which has no id and is always trusted."""
        time, unconfirmed_ms = self.time, self.time.unconfirmed_timestamp_ms
        previous_ms = time.now_ms
        jumps = time_ms > time.now_ms + MAX_JUMP_MS
        if jumps and unconfirmed_ms is not None and id_ == time.unconfirmed_id:
            # An object's own label doesn't confirm its timestamp.
            time.unconfirmed_timestamp_ms = min(unconfirmed_ms, time_ms)
        else:
            if jumps and unconfirmed_ms is not None:
                time.now_ms = min(unconfirmed_ms, time_ms)
            time.unconfirmed_timestamp_ms = None
            if id_ is None or time_ms <= time.now_ms + MAX_JUMP_MS:
                time.now_ms = max(time.now_ms, time_ms)
        if unconfirmed_ms is not None:
            for queue in (self._batch_queue, *self._label_queues):
                queue.clamp_timestamps(self.timestamp_ms)
        if previous_ms < MIN_CALENDAR_TIME_MS <= time.now_ms and not self.trusts_records:
            for queue in self._label_queues:  # Their ages are unknown, so their waits start now.
                queue.raise_timestamps(time.now_ms)

    def finish_advance(self, time_ms: int, id_: str | None) -> None:
        """Call once the queues are expired: schedules the next check, and remembers a jump."""
        time = self.time
        earliest_new_deadline_ms = time.now_ms + min(self.batch_timeout_ms, self.label_timeout_ms)
        queues = self._label_queues if self.trusts_records else [self._unfinished_queue]
        self._next_check_ms = min(self._find_deadline_ms(queues), earliest_new_deadline_ms)
        if id_ is not None and time.unconfirmed_timestamp_ms is None and time_ms > time.now_ms:
            time.unconfirmed_timestamp_ms, time.unconfirmed_id = time_ms, id_

    def _find_deadline_ms(self, label_queues: Sequence[ExpiryQueue[Any, Any]]) -> float:
        label_deadline_ms = min(queue.oldest_ms for queue in label_queues) + self.label_timeout_ms
        return min(self._batch_queue.oldest_ms + self.batch_timeout_ms, label_deadline_ms)
