"""Labels whose objects haven't arrived. Each keeps its whole record, for a dead letter."""

from streamer.engine.events import LabelArrived
from streamer.engine.state.expiry_queue import ExpiryQueue
from streamer.engine.state.schema import UnmatchedLabel


class UnmatchedLabelBuffer(ExpiryQueue[str, UnmatchedLabel]):
    size_bytes = 0

    def add(self, label: UnmatchedLabel) -> None:
        self[label.event.id] = label
        self.size_bytes += label.event.size_bytes

    def pop_label(self, id_: str) -> LabelArrived | None:
        return self._release_bytes(self.pop(id_)).event if id_ in self else None

    def pop_oldest(self) -> UnmatchedLabel:
        return self._release_bytes(super().pop_oldest())

    def _release_bytes(self, label: UnmatchedLabel) -> UnmatchedLabel:
        self.size_bytes -= label.event.size_bytes
        return label
