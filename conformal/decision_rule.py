"""The library's decision rule, for class probabilities from any model."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from conformal.arrays import Floats, Ints, State
from conformal.decision_settings import DecisionSettings, ReviewSettings
from conformal.decisions import (
    DECISION,
    MAX_OUTLIER_P_VALUE,
    RECORD_WIDTH,
    REVIEW_STREAM,
    STATUS,
    DecisionFeedback,
    DecisionThresholds,
    Proposals,
    Status,
    compute_curve,
    has_valid_records,
    select_proposals,
    select_singletons,
)
from conformal.kernels.tables import NO_INDEX
from conformal.label_inputs import index_labels, read_label_indices, read_weights
from conformal.p_values import draw_tau
from conformal.settings import ModelSettings, require, require_integer
from conformal.significance import EARLIER_CALL


class Decisions(NamedTuple):
    """Each field has an entry for each object."""

    labels: list[Any]  # None if undecided
    review: list[str | None]  # "undecided", "sample" or None
    reasons: list[str]
    weights: Floats  # for `update_thresholds`, if only the objects marked for review get labels
    records: Ints  # for `update_thresholds`


class DecisionRule:
    """Decides as many objects as it can while errors among decisions stay within a limit.

    >>> rule = DecisionRule(["approve", "decline"], max_error_rate=0.02)
    >>> rule.predict_decisions([[0.99, 0.01]]).reasons
    ['no_evidence']
    >>> rng = np.random.default_rng(0)
    >>> risks = rng.beta(0.3, 0.3, 5000)
    >>> y = np.where(rng.random(5000) < risks, "decline", "approve")
    >>> rule.calibrate(np.column_stack([1 - risks, risks]), y)
    >>> rule.predict_decisions([[0.99, 0.01], [0.6, 0.4]]).labels
    ['approve', None]
    """

    def __init__(
        self,
        labels: Sequence[Hashable],
        max_error_rate: float | None = None,
        max_error_rate_by_label: Mapping[Any, float] | None = None,
        sample_rate: float = ReviewSettings.sample_rate,
        error_budget: float = ModelSettings.error_budget,
        seed: int = 0,
    ) -> None:
        """`labels` names the probabilities' columns. `seed` selects the sample for review."""
        self.labels, by_label = list(labels), dict(max_error_rate_by_label or {})
        self._label_indices = index_labels(self.labels)
        DecisionSettings(max_error_rate, by_label)
        for label in by_label:
            require(
                label in self.labels, f"max_error_rate_by_label has the unknown label {label!r}"
            )
        limits = [max_error_rate, *map(by_label.get, self.labels)]
        self._limits = np.array([limit or 0.0 for limit in limits])
        settings = ModelSettings(error_budget=error_budget, seed=seed)
        self._thresholds, self._seed = DecisionThresholds(settings.error_budget), settings.seed
        self._sample_rate = ReviewSettings(sample_rate).sample_rate
        self._object_count = self._score_version = 0

    def calibrate(self, probabilities: Any, y: Any) -> None:
        """Add a representative sample of labelled objects that the model wasn't trained on."""
        proposals = self._read_proposals(probabilities, None, None, is_published=False)
        self._process_online(proposals, y, 0)

    def predict_decisions(
        self, probabilities: Any, members: Any = None, outlier_p_values: Any = None
    ) -> Decisions:
        """Decide the stream's next objects. Pass each object only once.

        `probabilities` may be any scores that are higher for likelier labels. `members`, the
        regions as a mask, is needed if some label has no limit.
        """
        proposals = self._read_proposals(probabilities, members, outlier_p_values)
        empty = np.empty(0, np.int64)
        feedback = DecisionFeedback(empty, empty, _allocate_records(0), empty, np.empty(0))
        records = self._thresholds.process_events(proposals, feedback, self._limits)
        return self._build_decisions(records)

    def update_thresholds(self, records: Any, y: Any, weights: Any = 1.0) -> None:
        """Evaluate earlier objects, given as their rows of `Decisions.records`, against `y`.

        A weight is the inverse of the probability that the object would get a label.
        """
        records = np.array(records, np.int64, order="C")
        is_valid = has_valid_records(records, len(self.labels))
        require(is_valid, "records must be rows of this rule's Decisions.records")
        labels = read_label_indices(y, self._label_indices, len(records))
        positions, rows = np.zeros_like(labels), np.full_like(labels, EARLIER_CALL)
        weights = read_weights(weights, len(labels))
        feedback = DecisionFeedback(positions, rows, records, labels, weights)
        nothing = self._read_proposals(np.empty((0, len(self.labels))), None, None, False)
        self._thresholds.process_events(nothing, feedback, self._limits)

    def run_online(
        self,
        probabilities: Any,
        y: Any,
        delay: int = 0,
        members: Any = None,
        outlier_p_values: Any = None,
    ) -> Decisions:
        """Decide each row in order, and apply its label `delay` rows later or after the last."""
        require_integer("delay", delay, 0, 2**62)
        proposals = self._read_proposals(probabilities, members, outlier_p_values)
        return self._build_decisions(self._process_online(proposals, y, delay))

    def start_score_version(self) -> None:
        """Call this after retraining the model, as its probabilities may have another scale."""
        self._score_version += 1

    def compute_curve(self) -> tuple[Floats, Floats]:
        """Return each threshold's automated share and error rate, on the recent labels."""
        return compute_curve(self._thresholds.get_histogram())

    def get_state(self) -> State:
        counters = np.array([self._object_count, self._score_version])
        return self._thresholds.get_state() | {"rule": counters}

    def load_state(self, state: State) -> None:
        """`state` must come from a rule with the same `labels`."""
        self._thresholds.load_state(state)
        self._object_count, self._score_version = state["rule"].tolist()

    def _process_online(self, proposals: Proposals, y: Any, delay: int) -> Ints:
        rows = np.arange(count := len(proposals.labels))
        labels = read_label_indices(y, self._label_indices, count)
        positions = np.minimum(rows + 1 + delay, count)
        feedback = DecisionFeedback(
            positions, rows, _allocate_records(count), labels, np.ones(count)
        )
        return self._thresholds.process_events(proposals, feedback, self._limits)

    def _read_proposals(
        self, probabilities: Any, members: Any, outlier_p_values: Any, is_published: bool = True
    ) -> Proposals:
        scores = -np.asarray(probabilities, float)
        count, shape = len(scores), f"(objects, {len(self.labels)})"
        message = f"probabilities must have the shape {shape}, not {scores.shape}"
        require(scores.shape[1:] == (len(self.labels),), message)
        require(not np.isnan(scores).any(), "probabilities must not contain NaN")
        if members is None:
            is_limited = bool(self._limits[0] or self._limits[1:].all())
            require(is_limited or not is_published, "pass members, or set max_error_rate")
            members = np.zeros(scores.shape, bool)
        members = np.asarray(members, bool)
        require(members.shape == scores.shape, f"members must have the shape {scores.shape}")
        p_values = np.ones(count) if outlier_p_values is None else np.asarray(outlier_p_values)
        require(p_values.shape == (count,), f"outlier_p_values must have the shape ({count},)")
        everywhere = np.ones(scores.shape, bool)
        return Proposals(
            *select_proposals(scores, everywhere, everywhere),
            np.full(count, self._score_version),
            select_singletons(members),
            p_values <= MAX_OUTLIER_P_VALUE,
            np.full(count, is_published),
        )

    def _build_decisions(self, records: Ints) -> Decisions:
        trials = self._object_count + np.arange(len(records))
        self._object_count += len(records)
        is_sampled = draw_tau(self._seed, 0, trials, REVIEW_STREAM) < self._sample_rate
        is_decided, names = records[:, DECISION] != NO_INDEX, [*self.labels, None]
        flags = zip(is_decided.tolist(), is_sampled.tolist(), strict=True)
        return Decisions(
            [names[index] for index in records[:, DECISION].tolist()],
            [
                ("sample" if sampled else None) if decided else "undecided"
                for decided, sampled in flags
            ],
            [Status(status).name.lower() for status in records[:, STATUS].tolist()],
            np.where(is_decided, 1 / (self._sample_rate or 1), 1.0),
            records,
        )


def _allocate_records(count: int) -> Ints:
    return np.zeros((count, RECORD_WIDTH), np.int64)
