"""Collects what the adaptive levels did during a run."""

from typing import Any

import numpy as np

from conformal.arrays import Floats
from conformal.storage.array_capacity import ensure_capacity
from streamer.engine.outputs import StepResult
from streamer.engine.snapshot import EngineSnapshot
from streamer.report.sketches import PeakSampler


class LevelStatistics:
    def __init__(self) -> None:
        self.used_fixed_levels = False  # for any evaluated prediction
        # By trials: the largest share of a budget spent, and the largest fall of a level.
        self.history = PeakSampler()
        self.has_history = False
        self._trial_count = 0
        self._snapshots: dict[int, EngineSnapshot] = {}  # each shard's latest adaptive one
        self._peaks: dict[int, Floats] = {}  # by shard, and then by type

    def add(self, result: StepResult) -> None:
        snapshot, trial_count = result.snapshot, len(result.prediction_trials)
        self._trial_count += trial_count
        if not snapshot.settings.has_adaptive_levels:
            self.used_fixed_levels |= trial_count > 0
            return
        self._snapshots[snapshot.shard], peaks = snapshot, snapshot.peak_excess_errors
        earlier = ensure_capacity(self._peaks.get(snapshot.shard, peaks), len(peaks))
        self._peaks[snapshot.shard] = np.maximum(earlier[: len(peaks)], peaks)
        if trial_count:
            excess = max(peaks.max(), snapshot.excess_errors.max())
            reduction = 1 - (snapshot.effective_levels / snapshot.levels).min()
            budget = snapshot.settings.model.error_budget
            self.history.add(self._trial_count, [excess / budget, reduction])
            self.has_history = True

    def build_summary(self) -> dict[str, dict[str, Any]]:
        """Return each type's figures, from the shard on which it had the largest excess."""
        rows: dict[str, dict[str, Any]] = {}
        for shard, snapshot in sorted(self._snapshots.items()):
            columns = self._peaks[shard], snapshot.excess_errors, snapshot.effective_levels
            for name, peak, excess, level in zip(snapshot.type_names, *columns, strict=True):
                if name not in rows or peak > rows[name]["peak_excess_errors"]:
                    rows[name] = {
                        "effective_level": float(level),
                        "excess_errors": float(excess),
                        "peak_excess_errors": float(peak),
                        "error_budget": snapshot.settings.model.error_budget,
                    }
        return rows
