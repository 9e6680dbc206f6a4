"""Detects examples without ids that a producer has sent more than once.

Identical examples may be true ties, which must count. But on exchangeable data an object equals a
stored example about as often as a stored example equals another one. If objects do so far less
often, the copies are not samples of the stream, and their scores of zero would shrink every region.
"""

import math
from collections import OrderedDict

from streamer.engine.state.schema import CopyDetectorState, CopyGroup

# The Chernoff exponent of the shortfall of ties: chance reaches it with probability under 1e-5.
_MIN_EVIDENCE = 12.0
# Both tie counts are halved at this many expected ties, so that recent objects dominate.
_MAX_EXPECTED_TIES = 400.0
# Features that this many objects have had are true ties, and their copies are never removed.
_SHARED_OBJECT_COUNT = 2


class CopyDetector:
    """Tracks the newest `capacity` examples without ids, grouped by the hash of their features."""

    def __init__(self, state: CopyDetectorState) -> None:
        self.capacity = 0
        self._groups = OrderedDict((group.features_hash, group) for group in state.groups)
        self._expected_ties, self._observed_ties = state.expected_ties, state.observed_ties
        self._example_count = self.tied_count = 0
        for group in state.groups:
            self._count_group(group, 1)

    def add_example(self, id_: str, features_hash: int, fields_hash: int) -> None:
        group = self._groups.setdefault(features_hash, CopyGroup(features_hash, []))
        self._count_group(group, -1)
        group.copies.append((id_, fields_hash))
        self._count_group(group, 1)
        while self._example_count > self.capacity:
            self._count_group(self._groups.popitem(last=False)[1], -1)

    def find_original(self, features_hash: int, fields_hash: int) -> str | None:
        """Return the id of the only example with this content, unless objects share it."""
        group = self._groups.get(features_hash)
        if group is None or group.object_count >= _SHARED_OBJECT_COUNT or len(group.copies) > 1:
            return None
        return group.copies[0][0] if group.copies[0][1] == fields_hash else None

    def observe_object(self, features_hash: int) -> list[str]:
        """Return the ids of the copies to remove. Call it only while `tied_count` is above 0."""
        self._expected_ties += self.tied_count / (self._example_count + 1)
        if (group := self._groups.get(features_hash)) is not None:
            group.object_count += 1
            self._observed_ties += 1
        expected, observed = self._expected_ties, self._observed_ties
        if 2 * observed <= expected and _compute_evidence(expected, observed) >= _MIN_EVIDENCE:
            self._expected_ties = self._observed_ties = 0.0
            return self._remove_copies()
        if max(expected, observed) > _MAX_EXPECTED_TIES:
            self._expected_ties, self._observed_ties = expected / 2, observed / 2
        return []

    def get_state(self) -> CopyDetectorState:
        groups = list(self._groups.values())
        return CopyDetectorState(groups, self._expected_ties, self._observed_ties)

    def _remove_copies(self) -> list[str]:
        """Keep the first example of each content, which is the one that corrections refer to."""
        removed_ids = []
        for group in self._groups.values():
            if len(group.copies) > 1 and group.object_count < _SHARED_OBJECT_COUNT:
                first_ids: dict[int, str] = {}
                for id_, fields_hash in group.copies:
                    if first_ids.setdefault(fields_hash, id_) != id_:
                        removed_ids.append(id_)
                self._count_group(group, -1)
                group.copies = [(id_, fields_hash) for fields_hash, id_ in first_ids.items()]
                self._count_group(group, 1)
        return removed_ids

    def _count_group(self, group: CopyGroup, sign: int) -> None:
        self._example_count += sign * len(group.copies)
        if len(group.copies) > 1:
            self.tied_count += sign * len(group.copies)


def _compute_evidence(expected: float, observed: float) -> float:
    """Return a lower bound of the Chernoff exponent, without a processor-dependent logarithm."""
    return (math.sqrt(expected) - math.sqrt(observed)) ** 2
