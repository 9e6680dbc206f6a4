"""Sums over trials by type or label, and the Engine's lifetime counters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conformal.archive import decode_from_array, encode_as_array
from conformal.arrays import Floats, Ints, State
from conformal.storage.array_capacity import ensure_capacity
from conformal.taxonomy import Taxonomy
from streamer.engine.decision_counters import DecisionCounters
from streamer.engine.outputs import StepResult, Trials
from streamer.engine.state.schema import LifetimeTotals

TRIAL_COLUMNS = ("trials", "errors", "multiple", "empty", "expected_errors")  # a stored order
_TABLES = ("prediction_types", "prediction_labels", "example_types", "example_labels")


def build_trial_rows(trials: Trials, *extra_columns: ArrayLike) -> Floats:
    """Return a row for each trial: TRIAL_COLUMNS, and then `extra_columns`."""
    sizes = trials.region_sizes
    columns = sizes >= 0, trials.errors, sizes > 1, sizes == 0, trials.levels
    return np.column_stack([*columns, *extra_columns])


class TrialCounters:
    """Sums rows of `build_trial_rows` by an index, such as the type."""

    def __init__(self, column_count: int = len(TRIAL_COLUMNS)) -> None:
        self.table: Floats = np.zeros((0, column_count))

    def add(self, indices: Ints, rows: Floats) -> None:
        self.table = ensure_capacity(self.table, int(indices.max(initial=-1)) + 1)
        # One addition at a time and in order, so that the sums don't depend on the step size.
        cells = indices[:, None] * rows.shape[1] + np.arange(rows.shape[1])
        np.add.at(self.table.reshape(-1), cells.ravel(), rows.ravel())

    def get_sums(self, index_count: int) -> Floats:
        return ensure_capacity(self.table, index_count)[:index_count]


class LifetimeCounters:
    def __init__(self, taxonomy: Taxonomy) -> None:
        self._taxonomy, self._totals = taxonomy, LifetimeTotals()
        self._counters = {name: TrialCounters() for name in _TABLES}
        self._decisions = DecisionCounters()

    def add(self, result: StepResult) -> None:
        totals = self._totals
        totals.predictions += len(result.predictions)
        totals.objects += sum([len(prediction.objects) for prediction in result.predictions])
        batch_counts = Counter([(each.error, each.outcome) for each in result.batch_trials])
        for (error, outcome), count in batch_counts.items():
            for index, flag in enumerate((True, error, outcome == "multiple", outcome == "empty")):
                totals.batches[index] += count * flag
        for rejection in result.rejections:
            totals.rejected[rejection.reason] = totals.rejected.get(rejection.reason, 0) + 1
        for name, count in result.counts.items():
            totals.counts[name] = totals.counts.get(name, 0) + count
        self._decisions.add(result)
        self._add_trials("prediction", result.prediction_trials)
        self._add_trials("example", result.example_trials)

    def build_summary(self) -> dict[str, Any]:
        """`types`, `labels` and `batches` count published predictions that got their labels.

        Under selective labels they count only those that calibrate, which are representative.
        """
        totals, types, labels = self._totals, self._taxonomy.type_names, self._taxonomy.labels
        return {
            "predictions": totals.predictions,
            "objects": totals.objects,
            "rejected": sum(totals.rejected.values()),
            "rejected_by_reason": dict(sorted(totals.rejected.items())),
            "types": self._summarise_table("prediction_types", types),
            "labels": self._summarise_table("prediction_labels", labels),
            "batches": dict(zip(TRIAL_COLUMNS, totals.batches, strict=False)),
            "decisions": self._decisions.build_summary(labels),
            "examples": {
                "types": self._summarise_table("example_types", types),
                "labels": self._summarise_table("example_labels", labels),
            },
            "counts": dict(sorted(totals.counts.items())),
        }

    def get_state(self) -> State:
        tables = {name: counters.table.copy() for name, counters in self._counters.items()}
        tables["decisions"] = self._decisions.table.copy()
        return {"totals": encode_as_array(self._totals)} | tables

    def load_state(self, state: State) -> None:
        self._totals = decode_from_array(state["totals"], LifetimeTotals)
        self._decisions.table = state.get("decisions", self._decisions.table).copy()
        for name, counters in self._counters.items():
            counters.table = state[name].copy()

    def _add_trials(self, source: str, trials: Trials) -> None:
        if len(trials):
            rows = build_trial_rows(trials) * trials.calibrates[:, None]
            self._counters[f"{source}_types"].add(trials.types, rows)
            self._counters[f"{source}_labels"].add(trials.labels, rows)

    def _summarise_table(self, table: str, names: Sequence[str]) -> dict[str, dict[str, float]]:
        rows = self._counters[table].get_sums(len(names)).tolist()
        return {
            name: dict(zip(TRIAL_COLUMNS, [*map(int, row[:-1]), row[-1]], strict=True))
            for name, row in zip(names, rows, strict=True)
        }
