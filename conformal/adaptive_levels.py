"""The library's adaptive levels, for class-conditional p-values from any source."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from conformal.arrays import Bools, Floats
from conformal.label_inputs import index_labels, read_label_indices, read_weights
from conformal.settings import ModelSettings, require, require_integer, require_level
from conformal.significance import (
    EARLIER_CALL,
    NO_CANDIDATES,
    NO_FEEDBACK,
    Candidates,
    ErrorBudgets,
    LabelFeedback,
)


class AdaptiveRegions(NamedTuple):
    """Both arrays have a row for each object and a column for each label."""

    members: Bools
    levels: Floats  # effective: a label is a member if its p-value is above this


class AdaptiveLevels:
    """Turns p-values into regions, and lowers a label's level while its errors exceed it.

    On any data, a run of n evaluated predictions of a label has fewer than
    significance × n + error_budget + 1 errors, plus those that were waiting for their labels.

    >>> levels = AdaptiveLevels(["low", "high"], significance=0.1, error_budget=1)
    >>> regions = levels.predict_regions([[0.7, 0.05]])
    >>> regions.members
    array([[ True, False]])
    >>> levels.update_levels(regions.members, ["high"])
    >>> levels.predict_regions([[0.7, 0.05]]).members
    array([[ True,  True]])
    """

    def __init__(
        self,
        labels: Sequence[Hashable],
        significance: float | Mapping[Any, float] = ModelSettings.significance,
        error_budget: float = ModelSettings.error_budget,
    ) -> None:
        """`labels` names the p-values' columns. `significance` may map each label to its level."""
        self.labels = list(labels)
        self._label_indices = index_labels(self.labels)
        if not isinstance(significance, Mapping):
            significance = dict.fromkeys(self.labels, significance)
        for label in self.labels:
            require_level(f"significance of {label!r}", significance.get(label))
        self._levels = np.array([significance[label] for label in self.labels])
        self._budgets = ErrorBudgets(ModelSettings(error_budget=error_budget).error_budget)

    @property
    def effective_levels(self) -> dict[Hashable, float]:
        """The level of each label for the next object."""
        levels = self._levels * self._budgets.get_level_scales(len(self.labels))
        return dict(zip(self.labels, levels.tolist(), strict=True))

    @property
    def excess_errors(self) -> dict[Hashable, float]:
        """The part of each label's budget that is spent."""
        excess = self._budgets.get_excess_errors(len(self.labels))
        return dict(zip(self.labels, excess.tolist(), strict=True))

    def predict_regions(self, p_values: Any) -> AdaptiveRegions:
        """Return the regions of the stream's next objects. Pass each object only once."""
        return self._process_events(self._read_candidates(p_values), NO_FEEDBACK)

    def update_levels(self, members: Any, y: Any, weights: Any = 1.0) -> None:
        """Evaluate earlier regions, given as their rows of `members`, against their labels `y`."""
        members = np.asarray(members, bool)
        self._check_shape("members", members)
        labels = read_label_indices(y, self._label_indices, len(members))
        feedback = LabelFeedback(
            positions=np.zeros_like(labels),
            rows=np.full_like(labels, EARLIER_CALL),
            labels=labels,
            types=labels,
            errors=~members[np.arange(len(labels)), labels],
            levels=self._levels[labels],
            weights=read_weights(weights, len(labels)),
        )
        self._budgets.process_events(NO_CANDIDATES, feedback)

    def run_online(self, p_values: Any, y: Any, delay: int = 0) -> AdaptiveRegions:
        """Predict each row in order, and apply its label `delay` rows later or after the last."""
        require_integer("delay", delay, 0, 2**62)
        candidates = self._read_candidates(p_values)
        labels = read_label_indices(y, self._label_indices, len(candidates.types))
        rows, ones = np.arange(len(labels)), np.ones(len(labels))
        positions = np.minimum(rows + 1 + delay, len(rows))
        feedback = LabelFeedback(positions, rows, labels, labels, ones == 0, ones, ones)
        return self._process_events(candidates, feedback)

    def _process_events(self, candidates: Candidates, feedback: LabelFeedback) -> AdaptiveRegions:
        levels = candidates.levels * self._budgets.process_events(candidates, feedback)
        return AdaptiveRegions(candidates.p_values > levels, levels)

    def _read_candidates(self, p_values: Any) -> Candidates:
        values = np.asarray(p_values, float, order="C")
        self._check_shape("p_values", values)
        require(bool(((values >= 0) & (values <= 1)).all()), "p_values must lie from 0 to 1")
        values = np.maximum(values, np.finfo(float).tiny)  # so that level 0 includes every label
        types, repeats = np.arange(len(self.labels)), (len(values), 1)
        levels = np.tile(self._levels, repeats)
        return Candidates(np.tile(types, repeats), values, levels, np.ones(values.shape, bool))

    def _check_shape(self, name: str, array: Bools | Floats) -> None:
        shape = f"(objects, {len(self.labels)})"
        is_valid = array.shape[1:] == (len(self.labels),)
        require(is_valid, f"{name} must have the shape {shape}, not {array.shape}")
