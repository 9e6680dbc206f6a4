"""Label frequencies, whose changes label-conditional p-values cannot detect."""

import numpy as np

from conformal.alarms.detector import resize_rows
from conformal.arrays import Floats, Ints, State

RECENT_EXAMPLES = 2_000


class LabelShares:
    def __init__(self) -> None:
        self._recent = np.zeros(0, np.int64)
        self._counts = np.zeros(0, np.int64)

    def observe_labels(self, labels: Ints) -> None:
        self._recent = np.concatenate([self._recent, labels])[-RECENT_EXAMPLES:]
        counts = np.bincount(labels, minlength=len(self._counts))
        counts[: len(self._counts)] += self._counts
        self._counts = counts

    def get_recent_shares(self, label_count: int) -> Floats:
        counts = np.bincount(self._recent, minlength=label_count)[:label_count]
        return counts / max(len(self._recent), 1)

    def get_lifetime_shares(self, label_count: int) -> Floats:
        return resize_rows(self._counts, label_count, 0) / max(int(self._counts.sum()), 1)

    def get_state(self) -> State:
        return {"recent": self._recent, "counts": self._counts}

    def load_state(self, state: State) -> None:
        self._recent, self._counts = state["recent"], state["counts"]
