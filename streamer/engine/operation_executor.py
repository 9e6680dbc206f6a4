"""Takes buffered operations through the last stages: score, apply levels, evaluate and emit."""

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.batch.regions import (
    BatchRegion,
    compute_product_region,
    get_level_divisor,
    predict_batch,
)
from conformal.decisions import DECISION
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.outliers.detector import OutlierRanks
from conformal.p_values import Ranks
from conformal.training.selection.schema import Selection
from streamer.engine.decision_maker import DecisionMaker
from streamer.engine.evaluation import Evaluator
from streamer.engine.feature_counters import stack_features
from streamer.engine.groups import resolve_groups
from streamer.engine.label_selector import LabelSelector
from streamer.engine.level_adapter import LevelAdapter
from streamer.engine.operations import OperationList, PredictionRequest
from streamer.engine.outlier_ranking import build_observations, rank_outliers
from streamer.engine.prediction_builder import build_predictions, name_models
from streamer.engine.settings import EngineSettings
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.step_output import StepOutput


class OperationExecutor:
    def __init__(
        self,
        model: Model,
        store: ObjectStateStore,
        evaluator: Evaluator,
        levels: LevelAdapter,
        output: StepOutput,
    ) -> None:
        self._levels, self.decisions = levels, DecisionMaker(model, output)
        self._model, self._store, self._evaluator, self._output = model, store, evaluator, output
        self.selector = LabelSelector(model)

    def apply_settings(self, settings: EngineSettings) -> None:
        self.selector.apply_settings(settings)
        self._levels.apply_settings(settings)
        self.decisions.apply_settings(settings)
        self._config_hash = settings.compute_config_hash()
        self._max_labelling_bytes = settings.limits.buffer_bytes

    def execute_operations(self, operations: OperationList) -> None:
        with resolve_groups(self._model, operations.states, distinct=False) as groups:
            self._execute_operations(operations, groups)

    def predict_exact_batch(self, request: PredictionRequest) -> None:
        states = [member.state for member in request.batch.members]
        with resolve_groups(self._model, states) as groups:
            self._predict_exact_batch(request, groups)

    def _execute_operations(self, operations: OperationList, groups: Ints) -> None:
        if operations.rows:
            rows = np.array(operations.rows)
            objects, labels = stack_features(operations.features), np.array(operations.labels)
            learned_counts = self._model.get_learned_counts(labels)
            ranks, evicted_ids = self._model.run(
                objects, groups, rows, labels, training_only=operations.get_training_only_mask()
            )
            indices, region = np.array(operations.prediction_operations, np.int64), None
            trials = np.array(list(operations.row_by_trial))[rows[indices]]
            if operations.requests:
                region = self._apply_levels(
                    operations.requests, ranks.select_rows(indices), groups[rows[indices]], trials
                )
            region = self._levels.adapt_levels(operations, region, groups[rows])
            learned, requests = np.flatnonzero(labels != NO_INDEX), operations.requests
            outliers = rank_outliers(
                self._model, objects, operations.states, rows, learned, indices, requests
            )
            records = self.decisions.make_decisions(operations, objects, ranks, region, outliers)
            if region is not None:
                selections = self._model.find_selections(
                    groups[rows[indices]], learned_counts[indices]
                )
                self._emit_predictions(
                    requests, selections, region, groups[rows[indices]], trials, outliers, records
                )
            if operations.examples:
                self.selector.observe_labels(operations.examples)
                self._evaluator.evaluate_labels(operations.examples, ranks)
            self._store.mark_evicted(evicted_ids)
        self._evaluator.discard_batches(operations.discarded)

    def _predict_exact_batch(self, request: PredictionRequest, groups: Ints) -> None:
        states = [member.state for member in request.batch.members]
        objects = stack_features([state.features or b"" for state in states])
        trials = np.array([state.trial_index for state in states])
        region = predict_batch(
            self._model,
            objects,
            groups,
            trials,
            request.method,
            request.declared_size,
            compute_scale=self._levels.compute_batch_scale,
        )
        rows = np.arange(len(states))
        outliers = rank_outliers(self._model, objects, states, rows, rows[:0], rows, [request])
        records = self.decisions.decide_exact_batch(request, objects, region, outliers)
        selections = self._model.find_selections(
            groups, np.full(len(groups), self._model.learned_count)
        )
        self._emit_predictions([request], selections, region, groups, trials, outliers, records)
        if region.listed is not None:
            self._evaluator.keep_labellings(states[0], region.listed[0], self._max_labelling_bytes)
        if region.over_budget:
            self._output.increment_counter("over_budget_batches")

    def get_excess_errors(self) -> Floats:
        return self._levels.get_excess_errors()

    def _apply_levels(
        self, requests: list[PredictionRequest], ranks: Ranks, groups: Ints, trial_indices: Ints
    ) -> BatchRegion:
        model, sizes = self._model, [len(request.batch.members) for request in requests]
        divisors = [get_level_divisor(each.method, each.declared_size) for each in requests]
        active = model.taxonomy.stack_label_masks([each.active_labels for each in requests])
        tau = model.draw_tau(trial_indices)
        return compute_product_region(
            model, ranks, groups, tau, np.repeat(divisors, sizes), active.repeat(sizes, axis=0)
        )

    def _emit_predictions(
        self,
        requests: list[PredictionRequest],
        selections: list[Selection] | None,
        region: BatchRegion,
        groups: Ints,
        trial_indices: Ints,
        outliers: OutlierRanks | None,
        decision_records: Ints | None,
    ) -> None:
        predictions, snapshots = build_predictions(
            self._model, requests, region, groups, trial_indices, self._config_hash
        )
        if outliers is not None:
            settings = self._model.settings
            members = [member for prediction in predictions for member in prediction.objects]
            p_values = outliers.get_p_values(settings.smoothed).tolist()
            for member, p_value in zip(members, p_values, strict=True):
                member.outlier_p_value = p_value
            observations = build_observations(requests, region, outliers, settings.significance)
            self._output.object_observations.append(observations)
        if decision_records is not None:
            self.selector.observe_decisions(requests, trial_indices, decision_records[:, DECISION])
            self.decisions.attach_decisions(decision_records, trial_indices, predictions, snapshots)
        if selections is not None:
            name_models(predictions, selections)
        self._evaluator.expect_labels(requests, predictions, snapshots)
        self._output.add_predictions(predictions, [request.batch for request in requests])
