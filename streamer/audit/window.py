"""The time range of an audit, by the clock of the worker that served each step."""

import math
from dataclasses import dataclass

# Steps this close to the window are recomputed too: a record's timestamp is set after its step's,
# possibly by another clock, so their records may lie among the window's.
MARGIN_MS = 60_000


@dataclass(frozen=True)
class TimeWindow:
    from_ms: int
    to_ms: int | None  # exclusive; None is unbounded

    def contains_time(self, time_ms: int, margin_ms: int = 0) -> bool:
        end_ms = math.inf if self.to_ms is None else self.to_ms
        return self.from_ms - margin_ms <= time_ms < end_ms + margin_ms

    def ends_before(self, time_ms: int, margin_ms: int = 0) -> bool:
        return self.to_ms is not None and time_ms >= self.to_ms + margin_ms
