"""`distance = "learned"`: Euclidean at first, then a metric that is fitted once and frozen.

It is fitted on the oldest examples of each type, which stay as neighbours but never calibrate
again. The others are rescored. Only a retraction causes another fit.
"""

from collections.abc import Callable

import numpy as np

from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Bools, Floats, Ints, State, Vectors
from conformal.calibration import splits
from conformal.calibration.sorted_scores import UNRANKED
from conformal.estimators import fit_functions
from conformal.estimators.base import EstimatorContext, Neighbourhood, OperationBatch
from conformal.estimators.batch_splitting import split_operations
from conformal.estimators.inductive import InductiveEstimator
from conformal.estimators.transductive import TransductiveEstimator
from conformal.kernels.tables import NO_INDEX
from conformal.storage.column_table import ID_KEY, ColumnTable, find_sorted_indices
from conformal.storage.object_table import ObjectTable
from conformal.training.metric import apply_metric, estimate_objects, has_fitted_values
from conformal.training.requests import PendingFit, TrainingRequest
from conformal.training.scheduler import MAX_ACTIVATION_ROWS

_NEVER = 2**62


class LearnedMetricEstimator:
    """Wraps a Euclidean estimator, and applies the metric to its inputs."""

    def __init__(
        self, context: EstimatorContext, train: Callable[..., State] = fit_functions.choose_metric
    ) -> None:
        self._context, self._train, settings = context, train, context.settings
        self._slot = context.fits.create_slot(f"{context.name}/metric", self)
        self._inner = (
            InductiveEstimator(context, lambda: self._slot.is_pending)
            if settings.mode == "inductive"
            else TransductiveEstimator(context)
        )
        self._metric: State = {}
        self._objects = ObjectTable(context.feature_count)  # before the metric, for a refit
        self._unranked = ColumnTable(types=np.int64)  # the window still needs their true types
        self._learned_count = 0
        self._fit_at = min(settings.fit_after, settings.window // settings.delay)

    @property
    def example_ids(self) -> Ints:
        return self._inner.example_ids

    @property
    def types(self) -> Ints:
        types = self._inner.types.copy()
        types[find_sorted_indices(self._unranked.ids, self.example_ids)] = self._unranked["types"]
        return types

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._inner, self._objects, *self._metric.values()))

    def run(self, batch: OperationBatch, counts: Ints) -> None:
        parts = split_operations(batch, counts, lambda: self._fit_at - self._learned_count)
        for part, part_counts in parts:
            objects = apply_metric(self._metric, part.objects)
            self._inner.run(part._replace(objects=objects), part_counts)
            learning = part.labels != NO_INDEX
            if self._keeps_objects and learning.any():
                self._objects.append(part.example_ids[learning], part.objects[part.rows[learning]])
            self._learned_count += int(np.count_nonzero(learning))
            if self._learned_count == self._fit_at:
                self._fit_metric()

    def compute_neighbourhood(self, objects: Vectors, types: Ints, counts: Ints) -> Neighbourhood:
        return self._inner.compute_neighbourhood(apply_metric(self._metric, objects), types, counts)

    def remove_examples(self, example_ids: Ints) -> None:
        self._inner.remove_examples(example_ids)
        self._objects.remove_examples(example_ids)
        self._unranked.remove_rows(self._unranked.find_rows(example_ids))

    def relabel_example(self, example_id: int, types: Ints, label: int, new_id: int) -> None:
        if len(rows := self._unranked.find_rows(np.array([example_id]))):
            self._unranked.remove_rows(rows)
            self._unranked.append(np.array([new_id]), types=types[label])
            types = np.full_like(types, UNRANKED)  # the metric was fitted on its object
        self._inner.relabel_example(example_id, types, label, new_id)
        self._objects.replace_id(example_id, new_id)

    def find_neighbours(self, vector: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        vector = apply_metric(self._metric, vector[None])[0]
        return self._inner.find_neighbours(vector, label_count, k)

    def get_state(self) -> State:
        return {
            "clock": np.array([self._learned_count, self._fit_at]),
            **add_prefix("metric", self._metric),
            **add_prefix("unranked", self._unranked.get_state()),
            **add_prefix("objects", self._objects.get_state()),
            **add_prefix("inner", self._inner.get_state()),
        }

    def load_state(self, state: State) -> None:
        self._learned_count, self._fit_at = state["clock"].tolist()
        self._metric = select_prefix("metric", state)
        self._unranked.load_state(select_prefix("unranked", state))
        self._objects.load_state(select_prefix("objects", state))
        self._inner.load_state(select_prefix("inner", state))

    def build_training_request(self, fit: PendingFit) -> TrainingRequest:
        if isinstance(self._inner, InductiveEstimator):
            arguments = self._inner.build_training_request(fit).arguments
        else:
            state = self._inner.get_state()
            arguments = {key: state[key] for key in (ID_KEY, "vectors")}
            arguments |= add_prefix("partial", fit.partial_result)
            arguments |= fit_functions.encode_options(self._context)
            arguments["labels"] = state["labels"].astype(np.int64)
        arguments["vectors"] = self._restore_objects(arguments["vectors"])
        arguments["metric_mask"] = np.isin(self.example_ids, fit.parameters["metric_ids"])
        arguments["has_metric"] = np.array(bool(self._metric))
        return TrainingRequest(fit_functions.train_metric, arguments)

    def activate_fit(self, fit: PendingFit, result: State) -> None:
        if self._is_result_outdated(fit, result) and self._slot.continue_fit(fit, result):
            return
        state = self._inner.get_state()
        ids, objects = state[ID_KEY], self._restore_objects(state["vectors"])
        self._metric = select_prefix("metric", result)
        retry_at = self._learned_count + self._context.settings.fit_after
        self._fit_at = _NEVER if result["is_fitted"] else retry_at
        self._objects = ObjectTable(self._context.feature_count)
        if self._keeps_objects:
            self._objects.append(ids, objects)
        vectors = apply_metric(self._metric, objects)
        if isinstance(self._inner, InductiveEstimator):
            return self._inner.apply_renewal(fit, result, vectors)
        if graph := select_prefix("graph", result):
            labels = state["labels"].astype(np.int64)
            state |= fit_functions.update_neighbour_graph(
                self._context, graph, ids, vectors, labels
            )
        self._reload_examples(state | {"vectors": vectors}, np.isin(ids, fit.training_ids))

    def request_refit(self) -> None:
        """Train on about `fit_after` of the oldest examples, which seldom calibrate any more."""
        if has_fitted_values(self._metric) or self._slot.is_pending:
            type_count = max(1, len(np.unique(self.types)))
            limit = max(self._context.settings.fit_after // type_count, splits.METRIC_TRAINING_SIZE)
            self._start_fit(self.example_ids[self._select_training_mask(limit)])

    @property
    def _keeps_objects(self) -> bool:
        return self._context.fits.allows_refits and has_fitted_values(self._metric)

    def _select_training_mask(self, max_per_type: int = _NEVER) -> Bools:
        # Inductive mode moves half of each type to its reference set anyway.
        inductive, types = isinstance(self._inner, InductiveEstimator), self.types
        get_sizes = splits.halve_sizes if inductive else splits.compute_metric_calibration_sizes
        sizes = np.bincount(types)
        return splits.select_training_mask(
            types, np.maximum(get_sizes(sizes), sizes - max_per_type)
        )

    def _fit_metric(self) -> None:
        self._fit_at *= 2  # in case this fit is postponed or fails
        if self._slot.is_pending:
            return
        state, training_mask = self._inner.get_state(), self._select_training_mask()
        training_ids = state[ID_KEY][training_mask]
        if fit_functions.can_fit_metric(state["labels"][training_mask]):
            self._start_fit(training_ids)
        # Unless types determine labels, this decision used the examples, as a fit would.
        elif "label" not in self._context.settings.taxonomy:
            if isinstance(self._inner, InductiveEstimator):
                self._inner.exclude_from_calibration(training_ids)
            else:
                self._reload_examples(state, training_mask)

    def _start_fit(self, metric_ids: Ints) -> None:
        fit = PendingFit(metric_ids)
        if has_fitted_values(self._metric):
            # An estimated object isn't exchangeable with new ones, so it must not calibrate.
            estimated_ids = np.setdiff1d(self.example_ids, self._objects.ids)
            fit = PendingFit(np.union1d(metric_ids, estimated_ids))
        if isinstance(self._inner, InductiveEstimator):
            fit = self._inner.plan_renewal(fit.training_ids)
        parameters = fit.parameters | {"metric_ids": metric_ids}
        self._slot.start(fit.training_ids, parameters, self._train_metric)

    def _train_metric(self, fit: PendingFit) -> State:
        arguments = self.build_training_request(fit).arguments
        return fit_functions.train_metric(arguments, self._context.fits.artifacts, self._train)

    def _is_result_outdated(self, fit: PendingFit, result: State) -> bool:
        if isinstance(self._inner, InductiveEstimator):
            return self._inner.is_result_outdated(fit, result)
        graph_ids = select_prefix("graph", result).get(ID_KEY, self.example_ids)
        changed_ids = np.setxor1d(graph_ids, self.example_ids, assume_unique=True)
        return len(changed_ids) > MAX_ACTIVATION_ROWS

    def _restore_objects(self, vectors: Vectors) -> Vectors:
        """Return all examples' objects, given their vectors under the active metric.

        Release 0.1.1 kept only the vectors, so its examples' objects are estimated.
        """
        if not has_fitted_values(self._metric):
            return vectors
        is_kept, objects = np.isin(self.example_ids, self._objects.ids), np.empty_like(vectors)
        objects[is_kept] = self._objects.read_vectors()
        objects[~is_kept] = estimate_objects(self._metric, vectors[~is_kept])
        return objects

    def _reload_examples(self, state: State, training_mask: Bools) -> None:
        """Load a transductive state, and exclude `training_mask` from calibration."""
        ids, unranked = state[ID_KEY], ColumnTable(types=np.int64)
        mask = training_mask | (state["types"] == UNRANKED)
        unranked.append(ids[mask], types=self.types[mask])
        self._inner.remove_examples(ids)
        self._inner, self._unranked = TransductiveEstimator(self._context), unranked
        self._inner.load_state(state | {"types": np.where(mask, UNRANKED, state["types"])})
