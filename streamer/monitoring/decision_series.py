"""Decisions and their errors by decided label, and the state of each limit."""

from collections.abc import Iterator

import numpy as np

from conformal.arrays import Floats
from conformal.decision_settings import CURVE_LIMITS
from conformal.decisions import estimate_automated_share
from streamer.engine.decision_counters import DECISION_COLUMNS, DecisionCounters
from streamer.engine.outputs import StepResult
from streamer.engine.snapshot import EngineSnapshot
from streamer.monitoring.catalogue import Labels, Sample, truncate_label_value

_OVERFLOW = {"label": "other", "overflow": "true"}
_COLUMNS_BY_METRIC = {
    "conformal_decisions_total": "objects",
    "conformal_decision_trials_total": "trials",
    "conformal_decision_errors_total": "errors",
    "conformal_decision_weighted_trials_total": "weight",
    "conformal_decision_weighted_errors_total": "error_weight",
}


class DecisionSeries:
    def __init__(self, labels: Labels, max_labels: int) -> None:
        self._labels, self._max_labels = labels, max_labels
        self._counters = DecisionCounters()
        self._exported_names: set[str] = set()

    def record_step(self, result: StepResult) -> None:
        self._counters.add(result)

    def collect_samples(self, snapshot: EngineSnapshot) -> Iterator[Sample]:
        sums, state = self._counters.get_sums(snapshot.labels), snapshot.decisions
        yield "conformal_undecided_total", self._labels, sums[None][0]
        for name, row in self._merge_labels(sums, snapshot).items():
            labels = self._labels | (_OVERFLOW if name is None else {"label": name})
            for metric, column in _COLUMNS_BY_METRIC.items():
                yield metric, labels, row[DECISION_COLUMNS.index(column)]
        for label, limit in state.limits.items():
            labels = self._labels | (
                {} if label is None else {"label": truncate_label_value(label)}
            )
            yield "conformal_decision_max_error_rate", labels, limit.limit
            yield "conformal_decision_effective_max_error_rate", labels, limit.effective_limit
            yield "conformal_decision_excess_errors", labels, limit.excess_errors
        for rate in CURVE_LIMITS:
            share = estimate_automated_share(state.histogram, rate)
            labels = self._labels | {"max_error_rate": f"{rate:.3f}"}
            yield "conformal_decision_attainable_share", labels, share

    def _merge_labels(
        self, sums: dict[str | None, Floats], snapshot: EngineSnapshot
    ) -> dict[str | None, Floats]:
        """The first `max_labels` decided labels have series, as have those with a limit."""
        merged: dict[str | None, Floats] = {}
        for label, row in sums.items():
            if label is not None:
                if len(self._exported_names) < self._max_labels:
                    self._exported_names.add(label)
                is_exported = label in self._exported_names or label in snapshot.decisions.limits
                name = truncate_label_value(label) if is_exported else None
                merged[name] = merged.get(name, np.zeros_like(row)) + row
        return merged
