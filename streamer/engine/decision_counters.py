"""Sums over decisions and their labels, by decided label."""

from collections.abc import Sequence

import numpy as np

from conformal.arrays import Floats
from conformal.storage.array_capacity import ensure_capacity
from streamer.engine.outputs import StepResult

# A stored order. The last three are sums of the trials' weights.
DECISION_COLUMNS = ("objects", "trials", "errors", "weight", "error_weight", "squared_weight")


class DecisionCounters:
    """Row 0 of `table` counts the undecided objects, and row i + 1 the decisions for label i."""

    def __init__(self) -> None:
        self.table: Floats = np.zeros((1, len(DECISION_COLUMNS)))

    def add(self, result: StepResult) -> None:
        decisions, labels, weights = result.decision_trials
        if not len(decisions) and not len(result.decisions):
            return
        self.table = ensure_capacity(self.table, len(result.snapshot.labels) + 1)
        np.add.at(self.table[:, 0], result.decisions + 1, 1.0)
        errors = (decisions >= 0) & (decisions != labels)
        columns = np.ones(len(errors)), errors * 1.0, weights, errors * weights, weights * weights
        for index, column in enumerate(columns, start=1):
            np.add.at(self.table[:, index], decisions + 1, column)  # in order, whatever the step

    def get_sums(self, labels: Sequence[str]) -> dict[str | None, Floats]:
        """Return the rows of None, for the undecided objects, and of each decided label."""
        rows = zip([None, *labels], self.table, strict=False)
        return {label: row for label, row in rows if label is None or row[0]}

    def build_summary(self, labels: Sequence[str]) -> dict[str, object]:
        sums = self.get_sums(labels)
        return {
            "undecided": int(sums.pop(None)[0]),
            "labels": {
                label: dict(zip(("decided", "trials", "errors"), map(int, row), strict=False))
                for label, row in sums.items()
            },
        }
