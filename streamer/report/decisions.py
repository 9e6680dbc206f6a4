"""The automated share and the error rate among decisions, over all shards."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from conformal.arrays import Floats
from conformal.decision_settings import CURVE_LIMITS
from conformal.decisions import BIN_COUNT, estimate_automated_share
from streamer.engine.decision_counters import DecisionCounters
from streamer.engine.outputs import StepResult
from streamer.engine.snapshot import EngineSnapshot
from streamer.report.binomial import NOISE_LEVEL, compute_binomial_tail, compute_confidence_interval


class DecisionStatistics:
    def __init__(self) -> None:
        self._counters: dict[int, DecisionCounters] = {}  # by shard
        self._snapshots: dict[int, EngineSnapshot] = {}

    def add(self, result: StepResult) -> None:
        self._snapshots[result.snapshot.shard] = result.snapshot
        self._counters.setdefault(result.snapshot.shard, DecisionCounters()).add(result)

    def merge_histograms(self) -> Floats:
        histograms = (each.decisions.histogram for _, each in sorted(self._snapshots.items()))
        return sum(histograms, np.zeros((BIN_COUNT, 3)))

    def build_summary(self) -> dict[str, Any] | None:
        """Return None if no object had a `decision` field."""
        sums: dict[str | None, Floats] = {}
        for shard, snapshot in sorted(self._snapshots.items()):
            for label, row in self._counters[shard].get_sums(snapshot.labels).items():
                sums[label] = sums.get(label, 0) + row
        if not (object_count := int(sum(row[0] for row in sums.values()))):
            return None
        total = np.zeros_like(sums.pop(None)) + sum(sums.values())
        settings, histogram = snapshot.settings.decision, self.merge_histograms()
        limits = settings.max_error_rate_by_label
        return {
            "objects": object_count,
            **_summarise_sums(total, object_count, settings.max_error_rate),
            "labels": {
                label: _summarise_sums(sums[label], object_count, limits.get(label))
                for label in sorted(sums, key=str)
                if label is not None
            },
            "lowered_limits": _list_lowered_limits(self._snapshots.values()),
            "unmatched_limit_labels": sorted(
                set(limits).difference(*(each.labels for each in self._snapshots.values()))
            ),
            "curve": [
                {
                    "max_error_rate": rate,
                    "automated_share": estimate_automated_share(histogram, rate),
                }
                for rate in CURVE_LIMITS
            ],
        }


def _summarise_sums(sums: Floats, object_count: int, limit: float | None) -> dict[str, Any]:
    """The interval is Clopper and Pearson's, at Kish's effective sample size."""
    decided, trials, errors, weight, error_weight, squared_weight = sums.tolist()
    rate, interval, is_above_limit = None, None, False
    if weight:
        rate, size = error_weight / weight, weight * weight / squared_weight
        interval = compute_confidence_interval(rate * size, size)
        counts = round(rate * size), round(size)
        if limit and counts[0] > limit * counts[1]:
            is_above_limit = compute_binomial_tail(*counts, limit) < NOISE_LEVEL / 2
    return {
        "decided": int(decided),
        "automated_share": decided / object_count,
        "trials": int(trials),
        "errors": int(errors),
        "error_rate": rate,
        "interval": interval,
        "max_error_rate": limit,
        "is_above_limit": is_above_limit,
    }


def _list_lowered_limits(snapshots: Iterable[EngineSnapshot]) -> list[dict[str, Any]]:
    """List the limits whose effective value is now under a quarter of the configured one."""
    return [
        {"shard": snapshot.shard, "label": label, "effective_max_error_rate": state.effective_limit}
        for snapshot in snapshots
        for label, state in snapshot.decisions.limits.items()
        if 4 * state.effective_limit < state.limit
    ]
