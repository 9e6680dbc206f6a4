"""What must outlive an id's state, so that a record that is sent again can't undo a change."""

from streamer.engine.state.hash_sets import HashSet, UnsampledIdFilter
from streamer.engine.state.schema import IdHistoryState, ObjectState, Stage


class IdHistory:
    """It stays empty until `is_recording` is set, which semantics 1 never does."""

    def __init__(self, state: IdHistoryState) -> None:
        self.is_recording = False
        self.unsampled_ids = UnsampledIdFilter(state.unsampled_bits, state.min_unsampled_hash)
        self._retracted = HashSet(state.retracted)
        self._replaced_labels = HashSet(state.replaced_labels)

    def record_forgotten_id(self, state: ObjectState) -> None:
        if self.is_recording and state.stage == Stage.UNSAMPLED:
            self.unsampled_ids.add(state.id)
        elif self.is_recording and state.stage == Stage.RETRACTED:
            for id_ in filter(None, (state.id, state.row_id)):
                self._retracted.add(f"{state.features_hash} {id_}")

    def record_replaced_label(self, id_: str, label: str) -> None:
        if self.is_recording:
            self._replaced_labels.add(f"{len(id_)} {id_}{label}")

    def was_retracted(self, id_: str, features_hash: int) -> bool:
        """For a forgotten id. With other features, it is a new object that reuses the id."""
        return bool(self._retracted) and f"{features_hash} {id_}" in self._retracted

    def was_replaced(self, id_: str, label: str) -> bool:
        return bool(self._replaced_labels) and f"{len(id_)} {id_}{label}" in self._replaced_labels

    def get_state(self) -> IdHistoryState:
        return IdHistoryState(
            self._retracted.hashes.tolist(),
            self._replaced_labels.hashes.tolist(),
            bytes(self.unsampled_ids.bits),
            self.unsampled_ids.min_hash,
        )
