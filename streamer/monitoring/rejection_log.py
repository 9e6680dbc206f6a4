"""Logs rejected records, in at most one line a minute for each shard and reason."""

import logging
from collections import Counter
from collections.abc import Iterable

from streamer.engine.outputs import Rejection
from streamer.formats.decode import format_position_id

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 60.0


class RejectionLog:
    def __init__(self, shard: int) -> None:
        self._shard = shard
        self._counts = Counter[str]()  # by reason, since its last line
        self._latest: dict[str, Rejection] = {}
        self._due_seconds: dict[str, float] = {}

    def record_rejections(self, rejections: Iterable[Rejection], now_seconds: float) -> None:
        for rejection in rejections:
            self._counts[rejection.reason] += 1
            self._latest[rejection.reason] = rejection
        for reason in list(self._counts):
            if now_seconds >= self._due_seconds.get(reason, now_seconds):
                self._due_seconds[reason] = now_seconds + INTERVAL_SECONDS
                # The message can quote the record, so it stays in the dead letter.
                fields = {
                    "shard": self._shard,
                    "reason": reason,
                    "count": self._counts.pop(reason),
                    "last": format_position_id(self._latest.pop(reason).event.source),
                }
                log.warning("records were dead-lettered", extra=fields)
