"""Thins the calibration set and weights the trials while labels depend on the decision.

The selection changes only at checks, whose positions depend on counts of predictions and labels,
and not on decisions. So the operation buffer is flushed at a check, and otherwise only for a label
that is selective and whose own prediction is still in the buffer.
"""

import math
from collections.abc import Callable

import numpy as np

from conformal.archive import decode_from_array, encode_as_array
from conformal.arrays import Ints, State
from conformal.kernels.tables import NO_INDEX
from conformal.label_rates import COHORT_SIZE, LabelRates, LabelSelection
from conformal.model import Model
from streamer.engine.operations import (
    REPRESENTATIVE,
    ExampleWeights,
    PendingExample,
    PredictionRequest,
)
from streamer.engine.settings import EngineSettings
from streamer.engine.state.schema import Batch, ObjectState, SelectionSchedule

THINNING_STREAM = 48  # of τ

_MAX_CHECK_INTERVAL, _MAX_SELECTIVE_CHECK_INTERVAL = 32, 2  # in cohorts


class LabelSelector:
    def __init__(self, model: Model) -> None:
        self._model, self._rates, self._schedule = model, LabelRates(), SelectionSchedule()
        self.selection, self._is_enabled = LabelSelection(), False

    def apply_settings(self, settings: EngineSettings) -> None:
        """Rates are counted in every mode, so that a change of mode takes effect at once."""
        self._is_enabled, self._mode = settings.semantics >= 2, settings.labels.selection
        if self._mode == "complete":
            self.selection = LabelSelection()

    def count_batch(self, batch: Batch, flush: Callable[[], None]) -> None:
        """Call this before `batch` is enqueued for its prediction."""
        if not self._is_enabled:
            return
        schedule, members = self._schedule, batch.members
        if schedule.cohort_objects >= COHORT_SIZE:
            self._rates.start_cohort(schedule.last_trial + 1)
            if self._finish_cohort():
                flush()
                selection = self._rates.estimate_selection(self._mode, self.selection)
                self.selection = LabelSelection() if self._mode == "complete" else selection
        schedule.cohort_objects += len(members)
        if (trial_index := members[-1].state.trial_index) > schedule.last_trial:
            schedule.last_trial = trial_index

    def count_label(self, state: ObjectState) -> int:
        """Return the label's delay, in trials."""
        self._schedule.cohort_labels += self._is_enabled and state.arrived_as_object
        return self._schedule.last_trial - state.trial_index

    def select_weights(self, state: ObjectState) -> ExampleWeights:
        """For selective labels. The object's prediction, if it has one, must have been executed."""
        prediction, selection = state.prediction, self.selection
        if prediction is None or prediction.decision_record is None:
            return REPRESENTATIVE
        # Weighted excess errors vary √weight times as much, so their budget is that much wider.
        weight, scale = selection.decided_weight, math.sqrt(selection.decided_weight)
        if prediction.decision != NO_INDEX:
            if not selection.has_estimate:
                return REPRESENTATIVE
            return ExampleWeights(True, weight, weight / scale, weight)
        if not selection.has_estimate:
            return ExampleWeights(False, 0.0, 0.0, 1.0)
        tau = self._model.draw_tau(np.array([state.trial_index]), THINNING_STREAM)[0]
        return ExampleWeights(bool(tau < selection.rate_ratio), 1.0, 1 / scale, 1.0)

    def observe_decisions(
        self, requests: list[PredictionRequest], trial_indices: Ints, decisions: Ints
    ) -> None:
        # An object that repeats an earlier example can't get a label.
        is_new = [not member.seen for request in requests for member in request.batch.members]
        self._rates.add_predictions(trial_indices[is_new], decisions[is_new])

    def observe_labels(self, examples: list[PendingExample]) -> None:
        """A label with `calibrate` false counts as missing, since no estimate uses it."""
        rows = [
            (state.trial_index, prediction.decision, state.label, example.delay)
            for example in examples
            if (prediction := (state := example.state).prediction)
            and prediction.decision_record is not None
            and example.weights.decision
        ]
        if rows:
            self._rates.add_labels(*np.array(rows, np.int64).T)

    def get_state(self) -> State:
        if not self._is_enabled:
            return {}
        scalars = encode_as_array((self._schedule, self.selection))
        return {"scalars": scalars} | self._rates.get_state()

    def load_state(self, state: State) -> None:
        if state:
            self._schedule, self.selection = decode_from_array(
                state["scalars"], tuple[SelectionSchedule, LabelSelection]
            )
            self._rates.load_state(state)

    def _finish_cohort(self) -> bool:
        """Return whether a check is due. Checks get rarer until the labels per object fall."""
        schedule = self._schedule
        objects, labels = schedule.cohort_objects, schedule.cohort_labels
        rate = min(1.0, schedule.label_rate)
        has_fallen = labels < rate * objects - 4 * math.sqrt(rate * (1 - rate) * objects + 1)
        schedule.label_rate += (labels / objects - schedule.label_rate) / (1 if has_fallen else 4)
        schedule.cohort_objects = schedule.cohort_labels = 0
        schedule.cohorts_since_change = 0 if has_fallen else schedule.cohorts_since_change + 1
        schedule.cohorts_since_check += 1
        is_watched = self.selection.is_selective or self._mode == "review"
        limit = _MAX_SELECTIVE_CHECK_INTERVAL if is_watched else _MAX_CHECK_INTERVAL
        if schedule.cohorts_since_check < min(schedule.cohorts_since_change // 4, limit):
            return False
        schedule.cohorts_since_check = 0
        return True
