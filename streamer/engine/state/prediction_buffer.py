"""Predictions that wait for their labels."""

from collections.abc import Iterator, Mapping

from xxhash import xxh3_64_intdigest

from streamer.engine.state.expiry_queue import ExpiryQueue
from streamer.engine.state.schema import ObjectState, PendingIds


class PredictionBuffer:
    """Over capacity it keeps the newest quarter, and samples the rest by a hash of the id.

    Dropping the oldest would lose every late label, and sampling them all most prompt ones.
    Neither age nor hash depends on the prediction, so the remaining labels are an unbiased sample.
    """

    def __init__(self) -> None:
        self.newest: ExpiryQueue[str, ObjectState] = ExpiryQueue()
        self.sample: ExpiryQueue[str, ObjectState] = ExpiryQueue()
        self.share = 1.0

    def __len__(self) -> int:
        return len(self.newest) + len(self.sample)

    def add(self, state: ObjectState, timestamp_ms: int, capacity: int) -> list[ObjectState]:
        """Return the predictions that are dropped to stay within `capacity`."""
        self.newest.append_item(state.id, state, timestamp_ms)
        if self.share == 1 and not self.sample and 4 * len(self.newest) <= capacity:
            return []
        if self.share < 1 and len(self) <= capacity * 3 // 4:
            self.share = min(1.0, self.share * (1 + min(8 / capacity, 1 / 8)))
        dropped = []
        while len(self.newest) > max(capacity // 4, 1):
            older = self.newest.pop_oldest()
            if self._is_sampled(older.id):
                self.sample[older.id] = older
            else:
                dropped.append(older)
        while self.sample and len(self) > capacity:
            self.share *= 7 / 8
            unsampled_ids = [id_ for id_ in self.sample if not self._is_sampled(id_)]
            dropped += map(self.sample.pop, unsampled_ids)
        return dropped

    def remove_prediction(self, id_: str) -> None:
        if self.newest.pop(id_, None) is None:
            del self.sample[id_]

    def pop_until(self, timestamp_ms: float) -> Iterator[ObjectState]:
        yield from self.sample.pop_until(timestamp_ms)
        yield from self.newest.pop_until(timestamp_ms)

    def get_oldest(self) -> ObjectState:
        return next(iter((self.sample or self.newest).values()))

    def get_state(self) -> PendingIds:
        return PendingIds(list(self.newest), list(self.sample), self.share)

    def load_state(self, pending: PendingIds, states: Mapping[str, ObjectState]) -> None:
        self.newest.update((id_, states[id_]) for id_ in pending.newest)
        self.sample.update((id_, states[id_]) for id_ in pending.sample)
        self.share = pending.share

    def _is_sampled(self, id_: str) -> bool:
        return self.share == 1 or xxh3_64_intdigest(id_.encode()) < self.share * 2**64
