"""A queue of keyed items in timestamp order. It alone writes their timestamps."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol, TypeVar


class Timestamped(Protocol):
    timestamp_ms: int


Key = TypeVar("Key")
Item = TypeVar("Item", bound=Timestamped)


class ExpiryQueue(OrderedDict[Key, Item]):
    @property
    def oldest_ms(self) -> float:
        return next(iter(self.values())).timestamp_ms if self else math.inf

    def append_item(self, key: Key, item: Item, timestamp_ms: int) -> None:
        item.timestamp_ms = timestamp_ms
        self[key] = item

    def pop_oldest(self) -> Item:
        return self.popitem(last=False)[1]

    def pop_until(self, timestamp_ms: float) -> Iterator[Item]:
        while self and self.oldest_ms <= timestamp_ms:
            yield self.pop_oldest()

    def raise_timestamps(self, min_timestamp_ms: int) -> None:
        for item in self.values():
            item.timestamp_ms = max(item.timestamp_ms, min_timestamp_ms)

    def clamp_timestamps(self, max_timestamp_ms: int) -> None:
        """Correct the timestamps that came from a record whose time proved wrong."""
        for item in reversed(self.values()):
            if item.timestamp_ms <= max_timestamp_ms:
                break
            item.timestamp_ms = max_timestamp_ms
