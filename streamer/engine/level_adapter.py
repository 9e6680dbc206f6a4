"""Applies the error budgets to regions, and updates them with labels, in the order of events."""

import numpy as np

from conformal.arrays import Floats, Ints, State
from conformal.batch.regions import BatchRegion
from conformal.model import Model
from conformal.significance import (
    EARLIER_CALL,
    NO_CANDIDATES,
    NO_FEEDBACK,
    Candidates,
    ErrorBudgets,
    LabelFeedback,
)
from streamer.engine.label_records import read_label_records
from streamer.engine.operations import OperationList
from streamer.engine.settings import EngineSettings


class LevelAdapter:
    def __init__(self, model: Model) -> None:
        self._taxonomy = model.taxonomy
        self._budgets: ErrorBudgets | None = None  # None while levels are fixed

    def apply_settings(self, settings: EngineSettings) -> None:
        """Budgets start unspent whenever adaptation is turned on."""
        if not settings.has_adaptive_levels:
            self._budgets = None
        elif self._budgets is None:
            self._budgets = ErrorBudgets(settings.model.error_budget)
        else:
            self._budgets.budget = float(settings.model.error_budget)

    def adapt_levels(
        self, operations: OperationList, region: BatchRegion | None, groups: Ints
    ) -> BatchRegion | None:
        """Process the operations' predictions, which are the rows of `region`, and their labels.

        `groups` is by operation. Returns `region` at the effective levels.
        """
        if self._budgets is None:
            return region
        feedback = self._build_feedback(operations, groups) if operations.examples else NO_FEEDBACK
        if region is None:
            self._budgets.process_events(NO_CANDIDATES, feedback)
            return None
        candidates = self._build_candidates(region, groups[operations.prediction_operations])
        return region.scale_levels(self._budgets.process_events(candidates, feedback))

    def compute_batch_scale(self, region: BatchRegion, groups: Ints) -> float:
        """Return the one scale of an exact batch, given its Bonferroni `region`.

        It is the lowest of the batch's types, since any member can make the whole region empty.
        """
        if self._budgets is None:
            return 1.0
        scales = self._budgets.process_events(self._build_candidates(region, groups), NO_FEEDBACK)
        return float(scales.min(initial=1.0))

    def get_effective_levels(self) -> Floats:
        """By type."""
        levels = self._taxonomy.levels
        return levels * (self._budgets.get_level_scales(len(levels)) if self._budgets else 1.0)

    def get_excess_errors(self) -> Floats:
        """By type."""
        count = len(self._taxonomy.levels)
        return self._budgets.get_excess_errors(count) if self._budgets else np.zeros(count)

    def take_peak_excess_errors(self) -> Floats:
        """By type, since the last call."""
        count = len(self._taxonomy.levels)
        return self._budgets.take_peak_excess_errors(count) if self._budgets else np.zeros(count)

    def get_state(self) -> State:
        return self._budgets.get_state() if self._budgets else {}

    def load_state(self, state: State) -> None:
        if self._budgets and state:
            self._budgets.load_state(state)

    def _build_candidates(self, region: BatchRegion, groups: Ints) -> Candidates:
        """A provisional label has no guarantee, and so no budget."""
        types, mask = self._taxonomy.type_table[groups], region.guaranteed
        columns = types, region.p_values * mask, region.levels * mask, region.ranks.sizes * mask > 0
        return Candidates._make(map(np.ascontiguousarray, columns))

    def _build_feedback(self, operations: OperationList, groups: Ints) -> LabelFeedback:
        examples, rows = operations.examples, np.array(operations.rows)
        indices = np.array([example.operation for example in examples])
        labels = np.array(operations.labels)[indices]
        predicted = np.array(operations.prediction_operations, np.int64)
        region_rows = np.full(len(operations.features), EARLIER_CALL)
        region_rows[rows[predicted]] = np.arange(len(predicted))
        # A whole example has no prediction: it keeps level 0, and so changes no budget.
        feedback = LabelFeedback(
            positions=np.searchsorted(predicted, indices, side="right"),
            rows=region_rows[rows[indices]],
            labels=labels,
            types=self._taxonomy.type_table[groups[indices], labels],
            errors=np.zeros(len(labels), bool),
            levels=np.zeros(len(labels)),
            weights=np.array([example.weights.budget for example in examples]),
        )
        snapshots = [example.state.prediction for example in examples]
        if published := [snapshot for snapshot in snapshots if snapshot]:
            earlier, names = np.flatnonzero(list(map(bool, snapshots))), self._taxonomy.labels
            pairs = zip(labels[earlier].tolist(), published, strict=True)
            feedback.errors[earlier] = [names[label] not in each.region for label, each in pairs]
            feedback.levels[earlier] = read_label_records(published, labels[earlier])["level"]
            feedback.weights[earlier] *= [each.budget_weight for each in published]
        return feedback
