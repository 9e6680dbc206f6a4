"""Matches a file's rows with the examples that 0.1.1 stored for them, under other ids."""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter

import numpy as np
from xxhash import xxh3_64_intdigest

from conformal.kernels.tables import NO_INDEX
from streamer.engine.generated_ids import is_file_id
from streamer.engine.state.schema import ObjectState


class FileRowIndex:
    """Each labelled state with a file id can be matched with one row id, which it then keeps."""

    def __init__(self) -> None:
        self.matched: dict[str, str] = {}  # row id to file id
        self._unmatched: dict[int, list[ObjectState]] = {}  # by features hash, in trial order

    def __bool__(self) -> bool:
        return bool(self._unmatched or self.matched)

    def add(self, state: ObjectState) -> None:
        if state.row_id is not None:
            self.matched[state.row_id] = state.id
        elif state.label != NO_INDEX and is_file_id(state.id):
            states = self._unmatched.setdefault(state.features_hash, [])
            insort(states, state, key=attrgetter("trial_index"))

    def remove(self, state: ObjectState) -> None:
        if state.row_id is not None:
            del self.matched[state.row_id]
        elif state.label != NO_INDEX and self._unmatched and is_file_id(state.id):
            self._unmatched[state.features_hash].remove(state)
            if not self._unmatched[state.features_hash]:
                del self._unmatched[state.features_hash]

    def find_unmatched(
        self, features: bytes, is_match: Callable[[ObjectState], bool]
    ) -> ObjectState | None:
        """0.1.1 left out text columns. Their cells are NaN, at the end of `features`."""
        numbers = np.flatnonzero(~np.isnan(np.frombuffer(features, "<f4")))
        features_hash = xxh3_64_intdigest(features[: 4 * (int(numbers.max(initial=-1)) + 1)])
        return next(filter(is_match, tuple(self._unmatched.get(features_hash, ()))), None)
