"""Applies the decision rule to predictions, and updates it with labels, in the order of events."""

import numpy as np

from conformal.arrays import Floats, Ints, State, Vectors
from conformal.batch.regions import BatchRegion
from conformal.decision_settings import DecisionSettings
from conformal.decisions import (
    DECISION,
    MAX_OUTLIER_P_VALUE,
    OVERALL,
    RECORD_WIDTH,
    REVIEW_STREAM,
    DecisionFeedback,
    DecisionThresholds,
    Proposals,
    select_proposals,
    select_singletons,
)
from conformal.encoding.cells import resize_rows
from conformal.estimators.automatic.estimator import AutomaticEstimator
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.outliers.detector import OutlierRanks
from conformal.p_values import Ranks
from conformal.provisional import ABSENT, ESTABLISHED
from conformal.scorers.probabilities import LacScorer
from conformal.significance import EARLIER_CALL
from streamer.engine.decision_explanation import explain_decision
from streamer.engine.explanation import NeighbourExplanation
from streamer.engine.operations import OperationList, PredictionRequest
from streamer.engine.outputs import DecisionTrials, Prediction
from streamer.engine.settings import EngineSettings
from streamer.engine.snapshot import DecisionSnapshot
from streamer.engine.state.schema import PredictionSnapshot
from streamer.engine.step_output import StepOutput

_RECORD_DTYPE = np.dtype("<i4")
_NO_RECORD = np.array([NO_INDEX, NO_INDEX, 0, 0, OVERALL], _RECORD_DTYPE).tobytes()


class DecisionMaker:
    def __init__(self, model: Model, output: StepOutput) -> None:
        self._model, self._output = model, output
        self._thresholds = DecisionThresholds(model.settings.error_budget)
        self._settings = DecisionSettings()
        self._watched: dict[int, tuple[NeighbourExplanation, DecisionSnapshot]] = {}

    def apply_settings(self, settings: EngineSettings) -> None:
        """A limit that changes keeps its calibration, and starts with an unspent budget."""
        old_limits = self._build_limits()
        self._settings, self._sample_rate = settings.decision, settings.review.sample_rate
        self._is_enabled = settings.semantics >= 2
        self._thresholds.budget = float(settings.model.error_budget)
        for index in np.flatnonzero(old_limits != self._build_limits()).tolist():
            self._thresholds.reset_budget(index)

    def make_decisions(
        self,
        operations: OperationList,
        objects: Vectors,
        ranks: Ranks,
        region: BatchRegion | None,
        outliers: OutlierRanks | None,
    ) -> Ints | None:
        """Process the operations that the model has just run, and return the predictions' records.

        `objects` is by row, `ranks` by operation, and the other arguments by prediction.
        """
        if not self._is_enabled:
            return None
        rows, examples = np.array(operations.rows), operations.examples
        predicted = np.array(operations.prediction_operations, np.int64)
        learned = np.array([example.operation for example in examples], np.int64)
        snapshots = [example.state.prediction for example in examples]
        earlier = [each and each.decision_record for each in snapshots]

        # A row is proposed at its prediction, or else at its label unless it has a record.
        proposing = np.full(len(objects), EARLIER_CALL)
        unrecorded = learned[np.array([record is None for record in earlier], bool)]
        proposing[rows[unrecorded]] = unrecorded
        proposing[rows[predicted]] = predicted
        proposed = np.union1d(predicted, proposing[proposing != EARLIER_CALL])
        published, sources = np.searchsorted(proposed, predicted), proposing[rows[learned]]

        labels, confidences = self._select_proposals(operations, objects[rows], ranks, learned)
        proposals = Proposals(
            labels[proposed],
            confidences[proposed],
            self._get_score_versions(learned, proposed),
            np.full(len(proposed), NO_INDEX),
            np.zeros(len(proposed), bool),
            np.zeros(len(proposed), bool),
        )
        proposals.is_published[published] = True
        if region is not None:
            proposals.singletons[published] = select_singletons(region.members)
        if outliers is not None:
            outlier_p_values = outliers.get_p_values(self._model.settings.smoothed)
            proposals.is_outlier[published] = outlier_p_values <= MAX_OUTLIER_P_VALUE
        stored = np.frombuffer(b"".join([each or _NO_RECORD for each in earlier]), _RECORD_DTYPE)
        feedback = DecisionFeedback(
            np.searchsorted(proposed, learned, side="right"),
            np.where(sources == EARLIER_CALL, EARLIER_CALL, np.searchsorted(proposed, sources)),
            stored.reshape(-1, RECORD_WIDTH).astype(np.int64),
            np.array(operations.labels)[learned],
            self._get_weights(operations),
        )
        records = self._thresholds.process_events(proposals, feedback, self._build_limits())
        is_trial = np.array(list(map(bool, snapshots)), bool) | np.isin(sources, predicted)
        if is_trial.any():
            columns = feedback.records[:, DECISION], feedback.labels, feedback.weights
            self._output.decision_trials.append(DecisionTrials(*(c[is_trial] for c in columns)))
        return records[published]

    def decide_exact_batch(
        self,
        request: PredictionRequest,
        objects: Vectors,
        region: BatchRegion,
        outliers: OutlierRanks | None,
    ) -> Ints | None:
        rows = list(range(len(objects)))
        operations = OperationList(
            rows=rows, labels=[NO_INDEX] * len(rows), requests=[request], prediction_operations=rows
        )
        return self.make_decisions(operations, objects, region.ranks, region, outliers)

    def attach_decisions(
        self,
        records: Ints,
        trial_indices: Ints,
        predictions: list[Prediction],
        snapshots: list[PredictionSnapshot],
    ) -> None:
        """Write each record to its object's prediction and snapshot."""
        members = (member for prediction in predictions for member in prediction.objects)
        is_sampled = self._model.draw_tau(trial_indices, REVIEW_STREAM) < self._sample_rate
        decisions, labels = records[:, DECISION], self._model.taxonomy.labels
        packed = records.astype(_RECORD_DTYPE).view(f"V{len(_NO_RECORD)}")[:, 0].tolist()
        rows = zip(members, snapshots, packed, decisions.tolist(), is_sampled.tolist(), strict=True)
        for member, snapshot, record, decision, sampled in rows:
            snapshot.decision, snapshot.decision_record = decision, record
            if decision == NO_INDEX:
                member.decision, member.review = None, "undecided"
            else:
                member.decision, member.review = labels[decision], "sample" if sampled else None
        while self._watched:
            trial_index, (explanation, state) = self._watched.popitem()
            watched_record = records[trial_indices == trial_index][0]
            explanation.decision = explain_decision(watched_record, labels, state.limits)
        self._output.decisions.append(decisions)
        if sampled_count := np.count_nonzero(is_sampled & (decisions != NO_INDEX)):
            self._output.increment_counter("sampled_decisions", int(sampled_count))

    def watch_trial(self, trial_index: int, explanation: NeighbourExplanation) -> None:
        """Complete `explanation` at the trial's prediction, which must be in the next batch."""
        self._watched[trial_index] = explanation, self.take_snapshot()

    def take_snapshot(self) -> DecisionSnapshot:
        names, limits = [None, *self._model.taxonomy.labels], self._build_limits()
        states = {
            names[index]: self._thresholds.get_limit_state(index, float(limits[index]))
            for index in np.flatnonzero(limits).tolist()
        }
        return DecisionSnapshot(states, self._thresholds.get_histogram())

    def get_state(self) -> State:
        return self._thresholds.get_state() if self._is_enabled else {}

    def load_state(self, state: State) -> None:
        if state:
            self._thresholds.load_state(state)

    def _get_weights(self, operations: OperationList) -> Floats:
        """Return the inverse of the probability that each of `operations.examples` got a label."""
        return np.array([example.weights.decision for example in operations.examples], np.float64)

    def _get_score_versions(self, learned: Ints, proposed: Ints) -> Ints:
        """Return the number of fits activated before each of the `proposed` operations."""
        counts = self._model.learned_count - len(learned) + np.searchsorted(learned, proposed)
        versions = np.zeros(len(proposed), np.int64)
        for estimator in self._model.estimators.values():
            if isinstance(estimator, AutomaticEstimator) and len(proposed):
                versions += [selection.fit for selection in estimator.find_selections(counts)]
        return versions

    def _select_proposals(
        self, operations: OperationList, objects: Vectors, ranks: Ranks, learned: Ints
    ) -> tuple[Ints, Floats]:
        """By operation. Only labels that were active at the time take part, whatever the step."""
        stack_masks, requests = self._model.taxonomy.stack_label_masks, operations.requests
        active, scores = np.zeros_like(ranks.scores, bool), ranks.scores
        if operations.examples:
            active[learned] = stack_masks([each.active_labels for each in operations.examples])
        if requests:
            masks = [each.active_labels for each in requests for _ in each.batch.members]
            active[operations.prediction_operations] = stack_masks(masks)
        if self._model.settings.measure == "aps":  # Its scores are randomised.
            scores = LacScorer().compute_scores(resize_rows(objects, scores.shape[1]), 0)
        candidates = active & (ranks.statuses != ABSENT)
        return select_proposals(scores, candidates, ranks.statuses == ESTABLISHED)

    def _build_limits(self) -> Floats:
        taxonomy = self._model.taxonomy
        limits = np.zeros(len(taxonomy.labels) + 1)
        limits[OVERALL] = self._settings.max_error_rate or 0
        for label, limit in self._settings.max_error_rate_by_label.items():
            if label in taxonomy.label_indices:
                limits[taxonomy.label_indices[label] + 1] = limit
        return limits
