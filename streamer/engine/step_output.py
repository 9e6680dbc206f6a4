"""Accumulates the current step's output. The stages only append to it."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from conformal.arrays import Ints
from conformal.training.requests import FitOutcome
from streamer.engine.events import Envelope, FitSupplied, RecordEvent
from streamer.engine.outputs import (
    NO_DECISION_TRIALS,
    BatchTrial,
    DecisionTrials,
    ObjectObservations,
    Outcome,
    Prediction,
    Rejection,
    StepResult,
    Trials,
)
from streamer.engine.snapshot import EngineSnapshot
from streamer.engine.state.schema import AlarmChange, Batch


class StepOutput:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.predictions: list[Prediction] = []
        self.envelopes: dict[int, list[Envelope | None]] = {}
        self.rejections: list[Rejection] = []
        self.outcomes: list[Outcome] = []
        self.batch_trials: list[BatchTrial] = []
        self.prediction_trials: list[Trials] = []
        self.example_trials: list[Trials] = []
        self.object_observations: list[ObjectObservations] = []
        self.decisions: list[Ints] = [NO_DECISION_TRIALS.decisions]
        self.decision_trials = [NO_DECISION_TRIALS]
        self.alarm_changes: list[AlarmChange] = []
        self.fit_outcomes: list[FitOutcome] = []
        self.counts: Counter[str] = Counter()

    def add_predictions(self, predictions: list[Prediction], batches: Iterable[Batch]) -> None:
        for index, batch in enumerate(batches, len(self.predictions)):
            for member in batch.members:
                if member.envelope is not None:
                    self.envelopes[index] = [each.envelope for each in batch.members]
                    break
        self.predictions += predictions

    def increment_counter(self, name: str, count: int = 1) -> None:
        self.counts[name] += count

    def add_fit_outcomes(self, outcomes: list[FitOutcome]) -> None:
        self.fit_outcomes += outcomes
        for outcome in outcomes:
            self.increment_counter("activated_fits" if outcome.error is None else "failed_fits")

    def reject_record(self, event: RecordEvent, reason: str, message: str) -> None:
        self.rejections.append(Rejection(event, reason, message))

    def concatenate_trials(self) -> tuple[Trials, Trials]:
        """Return the step's prediction trials and example trials."""
        for parts in (self.prediction_trials, self.example_trials):
            parts[:] = [Trials.concatenate(parts)]
        return self.prediction_trials[0], self.example_trials[0]

    def take_result(self, snapshot: EngineSnapshot, fits: list[FitSupplied]) -> StepResult:
        """Return the step's result, and start the next step."""
        result = StepResult(
            snapshot,
            *self.concatenate_trials(),
            self.predictions,
            self.rejections,
            self.outcomes,
            self.batch_trials,
            self.alarm_changes,
            fits,
            self.fit_outcomes,
            self.counts,
            envelopes=self.envelopes,
            decisions=np.concatenate(self.decisions),
            decision_trials=DecisionTrials._make(
                map(np.concatenate, zip(*self.decision_trials, strict=True))
            ),
        )
        self.reset()
        return result
