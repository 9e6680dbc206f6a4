"""Assembles objects into batches, and returns each batch when it closes."""

from collections.abc import Iterator, Mapping

from streamer.engine.settings import EngineSettings
from streamer.engine.state.expiry_queue import ExpiryQueue
from streamer.engine.state.schema import Batch, BatchMember, ObjectState
from streamer.engine.step_output import StepOutput


class Batcher:
    def __init__(self, output: StepOutput) -> None:
        self.open: ExpiryQueue[str | None, Batch] = ExpiryQueue()
        # Named batches that closed incomplete, without members: the rest may still arrive.
        self.unfinished: ExpiryQueue[str | None, Batch] = ExpiryQueue()
        self.object_count = self._size_bytes = 0
        self._output = output

    def apply_settings(self, settings: EngineSettings) -> None:
        self._limits, self._timeout_ms = settings.limits, settings.batch.timeout_seconds * 1000

    def get_declared_size(self, name: str) -> int | None:
        batch = self.open.get(name) or self.unfinished.get(name)
        return None if batch is None else batch.size

    def add_member(
        self, name: str | None, size: int, member: BatchMember, timestamp_ms: int
    ) -> list[Batch]:
        """Return the batches that close as a result. `size` applies only to a new batch."""
        if size == 1 and name is None and None not in self.open:
            return [Batch(None, 1, timestamp_ms, [member])]
        closed, limits = [], self._limits
        # An unconfirmed timestamp expires nothing else, but does time out the record's own batch.
        if name in self.open and self.open[name].timestamp_ms <= timestamp_ms - self._timeout_ms:
            closed.append(self._close_batch(name, timestamp_ms, "timed_out_batches"))
        if (batch := self.open.get(name)) is None:
            batch = self.unfinished.pop(name, None) or Batch(name, size, timestamp_ms, [])
            self.open.append_item(name, batch, timestamp_ms)
        batch.members.append(member)
        self.object_count += 1
        self._size_bytes += _measure_bytes(member)
        if batch.published_count + len(batch.members) >= batch.size:
            closed.append(self._close_batch(name, timestamp_ms))
        while (
            len(self.open) > limits.open_batches
            or self.object_count > limits.open_objects
            or self._size_bytes > limits.buffer_bytes
        ):
            oldest = next(iter(self.open))
            closed.append(self._close_batch(oldest, timestamp_ms, "crowded_out_batches"))
        while len(self.unfinished) > limits.open_batches:
            self.unfinished.pop_oldest()
        return closed

    def close_expired(self, opened_until_ms: float, timestamp_ms: int) -> Iterator[Batch]:
        while self.open and self.open.oldest_ms <= opened_until_ms:
            yield self._close_batch(next(iter(self.open)), timestamp_ms, "timed_out_batches")

    def expire_unfinished(self, until_ms: float) -> None:
        list(self.unfinished.pop_until(until_ms))

    def get_state(self) -> list[Batch]:
        return [*self.open.values(), *self.unfinished.values()]

    def load_state(self, batches: list[Batch], states: Mapping[str, ObjectState]) -> None:
        for batch in batches:
            (self.open if batch.members else self.unfinished)[batch.name] = batch
            self.object_count += len(batch.members)
            for member in batch.members:
                self._size_bytes += _measure_bytes(member)
                if not member.seen:
                    member.state = states[member.state.id]

    def _close_batch(self, name: str | None, timestamp_ms: int, counter: str = "") -> Batch:
        batch = self.open.pop(name)
        self.object_count -= len(batch.members)
        self._size_bytes -= sum(map(_measure_bytes, batch.members))
        published_count = batch.published_count + len(batch.members)
        if name is not None and published_count < batch.size:
            self.unfinished[name] = Batch(
                name, batch.size, timestamp_ms, [], batch.piece + 1, published_count
            )
        if counter:
            self._output.increment_counter(counter)
        return batch


def _measure_bytes(member: BatchMember) -> int:
    text_size = sum([len(name) + len(value) for name, value in member.attributes.items()])
    if envelope := member.envelope:
        parts = envelope.key, envelope.passthrough, *(data for _, data in envelope.headers)
        text_size += sum(len(part or b"") for part in parts)
    return text_size + len(member.state.features or b"")
