"""The results of an audit, in bounded memory."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from streamer.engine.events import Position

MAX_STORED_DIFFERENCES = 20

DifferenceKind = Literal[
    "changed", "missing", "forged", "repeated", "input", "broken-chain", "recomputed"
]


class Difference(Struct, omit_defaults=True):
    kind: DifferenceKind
    message: str
    time_ms: int  # of its step, or else of its record
    position: Position | None = None
    field: str | None = None


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)  # the earliest
    difference_counts: Counter[str] = field(default_factory=Counter)  # by kind
    # Messages by subject: required checks that were impossible, and notes that change no verdict.
    inconclusive_reasons: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    checked_counts: Counter[str] = field(default_factory=Counter)
    unavailable_counts: Counter[str] = field(default_factory=Counter)  # no longer in Kafka
    checkable_from_ms: int | None = None
    unverified_intervals: list[tuple[float, float]] = field(default_factory=list)  # in ms

    def add_difference(self, difference: Difference) -> None:
        self.difference_counts[difference.kind] += 1
        # Within a step, differences that name a field are the most specific.
        insort(self.differences, difference, key=lambda item: (item.time_ms, item.field is None))
        del self.differences[MAX_STORED_DIFFERENCES:]

    def mark_uncheckable_until(self, time_ms: int) -> None:
        self.checkable_from_ms = max(self.checkable_from_ms or 0, time_ms + 1)

    def is_unverified(self, time_ms: int, margin_ms: int = 0) -> bool:
        return any(start - margin_ms <= time_ms <= end for start, end in self.unverified_intervals)

    @property
    def verdict(self) -> Literal["identical", "different", "unknown"]:
        if self.difference_counts:
            return "different"
        return "unknown" if self.inconclusive_reasons else "identical"


def format_position(position: Position) -> str:
    return f"offset {position.offset} of {position.topic}-{position.partition}"
