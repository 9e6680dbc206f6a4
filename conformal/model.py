"""The model: routes operations to estimators, enforces the window, and alone writes model state.

Labels, groups and types are indices here. `Predictor` and the service's Engine both drive it.
"""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import Bools, Floats, Ints, State, Vectors
from conformal.calibration.eviction import select_evictions
from conformal.calibration.sorted_scores import SortedScores
from conformal.encoding.cells import resize_rows
from conformal.encoding.schema import FeatureSchema, Names
from conformal.estimators.automatic.estimator import AutomaticEstimator
from conformal.estimators.base import (
    ConformalEstimator,
    EstimatorContext,
    Neighbourhood,
    OperationBatch,
    merge_neighbourhoods,
)
from conformal.estimators.factory import (
    build_pinned_estimator,
    get_feature_count,
    get_feature_names,
    takes_raw_features,
)
from conformal.kernels.tables import NO_INDEX
from conformal.limits import DEFAULT_LIMITS, Limits
from conformal.neighbours.scanner import Scanner
from conformal.outliers.detector import OutlierDetector
from conformal.outliers.inputs import align_rows
from conformal.p_values import PREDICTION_STREAM, Ranks, draw_tau
from conformal.provisional import LABEL_STATUS, LabelTrackers
from conformal.schema import ModelScalars
from conformal.settings import AUTOMATIC_MEASURES, ModelSettings
from conformal.taxonomy import Taxonomy
from conformal.training.scheduler import FitScheduler
from conformal.training.selection.schema import Selection

_SEGMENT_FLOATS = 2**22


class Model:
    def __init__(
        self, settings: ModelSettings, shard: int = 0, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self.settings, self.shard, self._limits = settings, shard, limits
        self._delay = settings.delay
        self.taxonomy = Taxonomy(settings)
        residues = [] if settings.attributes else range(self._delay)
        self.taxonomy.register_names(settings.labels or (), [((), each) for each in residues])
        self.score_lists = SortedScores(pool_count=self._delay)
        self.semantics = 2
        self.label_trackers = LabelTrackers(self.score_lists)
        self.label_trackers.configure(settings, self.taxonomy, {})
        self.schema = FeatureSchema(get_feature_count(settings), get_feature_names(settings))
        self.outliers = OutlierDetector(settings.seed, shard)
        self.learned_count = 0  # also the next example id
        self.trial_count = 0  # also the next trial index
        self.estimators: dict[int, ConformalEstimator] = {}  # by trial index modulo the delay
        self.fits = FitScheduler()
        self._scanner = Scanner(limits)

    @property
    def feature_count(self) -> int | None:
        return self.schema.count

    @property
    def feature_names(self) -> Names | None:
        return self.schema.names

    def register_features(
        self, rows: Vectors, names: Names | None, ignore_ids: bool = True
    ) -> None:
        """Take the base columns from the first rows. Later calls only append to `names`."""
        schema = self.schema
        if not self.estimators and not (schema.count and rows.shape[1] > schema.count):
            is_declared = get_feature_count(self.settings) is not None
            schema.set_base_columns(rows, schema.names or names, ignore_ids and not is_declared)
        elif schema.names and names:
            schema.append_names(names[len(schema.names) :])
        else:
            schema.declare_columns(rows.shape[1], names)

    def reset_features(self, settings: ModelSettings | None = None) -> None:
        """Keep only the columns that `settings` declare. The model must have no example."""
        settings = settings or self.settings
        self.estimators.clear()
        self.outliers = OutlierDetector(settings.seed, self.shard)
        self.fits.close_slots()
        self.label_trackers.configure(None, self.taxonomy, {})
        self._configure_trackers()
        self.schema.reset_columns(get_feature_count(settings), get_feature_names(settings))

    def register_label(self, label: str) -> int:
        """Activate `label` and return its index."""
        taxonomy = self.taxonomy
        index = taxonomy.label_indices.get(label)
        if index is not None and taxonomy.active_label_mask[index]:
            return index
        taxonomy.register_names([label], [])
        return taxonomy.label_indices[label]

    def register_object(self, attributes: tuple[str, ...], label: str | None) -> tuple[int, int]:
        """Start a trial, and return its index and its group: NO_INDEX until one has a label."""
        taxonomy, group = self.taxonomy, (attributes, self.trial_count % self._delay)
        if group not in taxonomy.group_indices:
            if label is not None or self.semantics < 2:
                taxonomy.register_names([] if label is None else [label], [group])
        elif label is not None:
            self.register_label(label)
        self.trial_count += 1
        return self.trial_count - 1, taxonomy.group_indices.get(group, NO_INDEX)

    def register_group(self, attributes: tuple[str, ...], trial_index: int, label: str) -> int:
        """Index the group of an object that has got `label`, or raise and change nothing."""
        group = attributes, trial_index % self._delay
        self.taxonomy.register_names([label], [group])
        return self.taxonomy.group_indices[group]

    def register_objects(
        self, attributes: Sequence[tuple[str, ...]], labels: Sequence[str], trial_indices: Ints
    ) -> Ints:
        """Return each trial's group. Labelled trials advance `trial_count`."""
        residues = trial_indices % self._delay
        groups = list(zip(attributes, residues.tolist(), strict=False))
        self.taxonomy.register_names(labels, groups)
        self.trial_count += len(labels)
        if not groups:
            return residues
        return np.array([self.taxonomy.group_indices[group] for group in groups], np.int64)

    def skip_trials(self, count: int) -> None:
        """Reserve trial indices, for objects that another model has numbered."""
        self.trial_count += count

    @property
    def can_read_examples(self) -> bool:
        is_unit = self.settings.distance == "cosine" and self.settings.mode == "inductive"
        return not is_unit and self.settings.distance not in ("learned", "tangent")

    def read_examples(self) -> Vectors:
        """Return the raw rows of the stored examples, oldest first."""
        if not self.can_read_examples:
            raise ValueError(f"distance {self.settings.distance!r} keeps only transformed features")
        rows = np.concatenate([self._read_rows(each) for each in self.estimators.values()])
        order = np.argsort(np.concatenate([each.example_ids for each in self.estimators.values()]))
        return rows[order]

    def _read_rows(self, estimator: ConformalEstimator) -> Vectors:
        if isinstance(estimator, AutomaticEstimator):
            return estimator.read_rows()
        state = estimator.get_state()
        vectors = state["vectors" if "vectors" in state else "objects"]
        return self.schema.base_encoder.inverse_transform(vectors)

    def sample_examples(self, rows: Vectors, trial_indices: Ints) -> None:
        """Offer examples that were not predicted to the outlier detector."""
        rows = align_rows(self.schema, rows)
        self.outliers.learn_examples(rows, trial_indices, self.settings.window)

    def sample_stored_examples(self, trial_indices: Ints | None = None) -> None:
        """Initialise an empty outlier detector. `trial_indices` is by example, oldest first."""
        count = sum(len(each.example_ids) for each in self.estimators.values())
        if count and self.outliers.is_empty and self.can_read_examples:
            trial_indices = np.arange(count) if trial_indices is None else trial_indices
            self.sample_examples(self.read_examples(), trial_indices)

    def find_group(self, attributes: tuple[str, ...], trial_index: int) -> int | None:
        return self.taxonomy.group_indices.get((attributes, trial_index % self._delay))

    def deactivate_label(self, label: int) -> None:
        """Exclude `label` from regions until it is registered again."""
        self.taxonomy.set_label_active(label, False)
        for tracker in self.label_trackers.by_residue.values():
            tracker.reset_label(label)

    def set_semantics(self, semantics: int) -> None:
        """Semantics 1 has no provisional labels, and indexes the groups of unlabelled objects."""
        if self.semantics < 2 <= semantics:
            types = [estimator.types for estimator in self.estimators.values()]
            self.taxonomy.release_unused_groups(np.concatenate([np.empty(0, np.int64), *types]))
        self.semantics = semantics
        self._configure_trackers()

    def get_provisional_labels(self) -> dict[str, int]:
        """Return the number of stored examples of each provisional label."""
        return self.label_trackers.get_provisional_counts(self.taxonomy.labels)

    def get_ranking_types(self, groups: Ints) -> Ints:
        """Return the row of `score_lists` in which each `[object, label]` is ranked."""
        types = self._get_types(groups)
        for residue, rows in self._route_groups(groups):
            if tracker := self.label_trackers.by_residue.get(residue):
                types[rows] = tracker.get_ranking_types(self.estimators[residue], types[rows])
        return types

    def supply_fit(self, name: str, fit: State) -> None:
        """Use `fit` instead of fitting when `name` is due."""
        self.fits.artifacts.supplied[name] = fit

    def take_fits(self) -> dict[str, State]:
        """Return the fits made since the last call. Only the first call starts collecting them."""
        artifacts = self.fits.artifacts
        fitted, artifacts.fitted = artifacts.fitted, {}
        return fitted or {}

    def draw_tau(self, trial_indices: Ints, stream: int = PREDICTION_STREAM) -> Floats:
        if stream == PREDICTION_STREAM and not self.settings.smoothed:
            return np.ones(len(trial_indices))
        return draw_tau(self.settings.seed, self.shard, trial_indices, stream)

    def run(
        self,
        objects: Vectors,
        groups: Ints,
        rows: Ints,
        labels: Ints,
        ranked: bool = True,
        training_only: Bools | None = None,
    ) -> tuple[Ranks, list[int]]:
        """Rank `objects[rows]` in order, and learn those whose label isn't NO_INDEX.

        Examples that `training_only` marks, by operation, never calibrate. Returns the ranks, and
        the ids of the examples that left the window.
        """
        objects, labelled = self._encode_objects(objects), labels != NO_INDEX
        example_ids = self.get_learned_counts(labels)
        types = self._get_types(groups)
        batch = OperationBatch(objects, types, rows, labels, example_ids, training_only)
        shape = LABEL_STATUS + 1, len(rows) if ranked else 0, batch.types.shape[1]
        counts = np.zeros(shape, np.int64)
        evicted_ids: list[int] = []
        operation_groups = groups[rows] if batch.types.size else rows[:0]
        for residue, operations in self._route_groups(operation_groups):
            for segment in self._split_segments(self.estimators[residue], operations, labelled):
                if len(segment) == len(rows):
                    self._run_estimator(residue, batch, counts)
                else:
                    part = np.zeros_like(counts[:, : len(segment)])
                    selected = batch.select_operations(segment).drop_unused_objects()
                    self._run_estimator(residue, selected, part)
                    if ranked:
                        counts[:, segment] = part
                evicted_ids += self._evict_excess(residue)
        self.learned_count += int(np.count_nonzero(labelled))
        return Ranks.from_counts(counts), evicted_ids

    def compute_neighbourhood(self, objects: Vectors, groups: Ints) -> tuple[Ranks, Neighbourhood]:
        """Return each object's own ranks, and the distances that exact batch methods need."""
        objects, types, parts = self._encode_objects(objects), self.get_ranking_types(groups), []
        counts = np.zeros((LABEL_STATUS + 1, *types.shape), np.int64)
        for residue, rows in self._route_groups(groups):
            estimator = self.estimators[residue]
            part = np.empty((LABEL_STATUS, len(rows), types.shape[1]), np.int64)
            parts.append((rows, estimator.compute_neighbourhood(objects[rows], types[rows], part)))
            counts[:LABEL_STATUS, rows] = part
            if tracker := self.label_trackers.by_residue.get(residue):
                counts[LABEL_STATUS, rows] = tracker.get_statuses(types.shape[1])
        return Ranks.from_counts(counts), merge_neighbourhoods(parts, len(objects))

    def remove_example(self, example_id: int, group: int) -> None:
        """Remove an example that is in the window."""
        self.remove_examples([example_id], [group])

    def remove_examples(self, example_ids: Sequence[int], groups: Sequence[int]) -> None:
        for residue, rows in self._route_groups(np.array(groups, np.int64)):
            ids = np.sort(np.array(example_ids)[rows])
            if tracker := self.label_trackers.by_residue.get(residue):
                tracker.remove_examples(ids.tolist())
            self.estimators[residue].remove_examples(ids)

    def relabel_example(self, example_id: int, group: int, label: int) -> int:
        """Relabel an example in the window. It becomes the newest: returns its new id."""
        estimator = self._get_estimator(self.taxonomy.residues[group])
        types = self._get_types(np.array([group]))[0]
        if tracker := self.label_trackers.by_residue.get(self.taxonomy.residues[group]):
            tracker.remove_examples([example_id])
            level = self.taxonomy.levels[types[label]]
            tracker.add_example(self.learned_count, label, types[label], level)
        estimator.relabel_example(example_id, types, label, self.learned_count)
        self.fits.follow_relabelling(example_id, self.learned_count)
        self.learned_count += 1
        return self.learned_count - 1

    def find_nearest(self, vector: Vectors, residue: int, count: int) -> tuple[Ints, Floats]:
        vector, label_count = self._encode_objects(vector[None])[0], len(self.taxonomy.labels)
        return self._get_estimator(residue).find_neighbours(vector, label_count, count)

    def get_learned_counts(self, labels: Ints) -> Ints:
        """Return `learned_count` before each operation of the next `run`."""
        labelled = labels != NO_INDEX
        return np.asarray(self.learned_count + np.cumsum(labelled) - labelled)

    def get_selections(self) -> dict[int, Selection]:
        """Return what the automatic model has chosen, by residue. It is empty for other models."""
        estimators = sorted(self.estimators.items())
        return {r: each.selection for r, each in estimators if isinstance(each, AutomaticEstimator)}

    def find_selections(self, groups: Ints, learned_counts: Ints) -> list[Selection] | None:
        """Return what served operations of the last `run`, given `learned_count` before each."""
        if self.settings.measure not in AUTOMATIC_MEASURES:
            return None
        selections = np.empty(len(groups), object)
        for residue, rows in self._route_groups(groups):
            estimator = self.estimators[residue]
            assert isinstance(estimator, AutomaticEstimator)
            selections[rows] = estimator.find_selections(learned_counts[rows])
        return list(selections)

    def get_type_sizes(self) -> Ints:
        self.score_lists.ensure_type_count(len(self.taxonomy.type_names))
        return self.score_lists.get_sizes()[: len(self.taxonomy.type_names)]

    def apply_settings(self, settings: ModelSettings) -> list[int]:
        """Apply compatible settings, and return the ids of the examples that left the window."""
        previous, self.settings = self.settings, settings
        if takes_raw_features(settings) and not takes_raw_features(previous):
            self._adopt_estimators(previous)
        self.taxonomy.apply_settings(settings)
        self.schema.declare_columns(get_feature_count(settings), get_feature_names(settings))
        self._configure_trackers()
        return [id_ for residue in self.estimators for id_ in self._evict_excess(residue)]

    def copy_for_query(self) -> "Model":
        """Return a model that shares the examples, but has its own names and levels."""
        model = copy.copy(self)
        model.schema = copy.copy(self.schema)
        model.taxonomy, model.estimators = self.taxonomy.copy(), dict(self.estimators)
        model.label_trackers = self.label_trackers.copy()
        return model

    def get_state(self) -> State:
        scalars = ModelScalars(
            self.settings,
            self.shard,
            self.feature_count,
            self.feature_names,
            self.learned_count,
            self.trial_count,
            sorted(self.estimators),
        )
        state = {"scalars": encode_as_array(scalars)}
        state |= add_prefix("schema", self.schema.get_state())
        state |= add_prefix("taxonomy", self.taxonomy.get_state())
        state |= add_prefix("fits", self.fits.get_state())
        state |= add_prefix("outliers", self.outliers.get_state())
        state |= add_prefix("labels", self.label_trackers.get_state())
        for residue in scalars.residues:
            state |= add_prefix(f"machine{residue}", self.estimators[residue].get_state())
        return state

    @classmethod
    def from_state(cls, state: State, limits: Limits = DEFAULT_LIMITS) -> "Model":
        scalars = decode_from_array(state["scalars"], ModelScalars)
        model = cls(scalars.settings, scalars.shard, limits)
        model.schema = FeatureSchema(scalars.feature_count, scalars.feature_names)
        model.schema.load_state(select_prefix("schema", state))
        model.learned_count, model.trial_count = scalars.learned_count, scalars.trial_count
        model.taxonomy = Taxonomy.from_state(scalars.settings, select_prefix("taxonomy", state))
        model.score_lists.ensure_type_count(len(model.taxonomy.type_names))
        for residue in scalars.residues:
            model._get_estimator(residue).load_state(select_prefix(f"machine{residue}", state))
        model.fits.load_state(select_prefix("fits", state))
        model.outliers.load_state(select_prefix("outliers", state))
        model.label_trackers.load_state(select_prefix("labels", state))
        model._configure_trackers()
        return model

    def _configure_trackers(self) -> None:
        types = {residue: estimator.types for residue, estimator in self.estimators.items()}
        settings = self.settings if self.semantics >= 2 else None
        self.label_trackers.configure(settings, self.taxonomy, types)

    def _run_estimator(self, residue: int, batch: OperationBatch, counts: Ints) -> None:
        if tracker := self.label_trackers.by_residue.get(residue):
            tracker.run(self.estimators[residue], batch, counts, self.taxonomy.levels)
        else:
            self.estimators[residue].run(batch, counts[:LABEL_STATUS])

    def _encode_objects(self, rows: Vectors) -> Vectors:
        if takes_raw_features(self.settings):
            return resize_rows(rows, self.schema.count or 0)
        return self.schema.base_encoder.transform(rows)

    def _get_types(self, groups: Ints) -> Ints:
        self.score_lists.ensure_type_count(len(self.taxonomy.type_names))
        return np.ascontiguousarray(self.taxonomy.type_table[groups])

    def _build_estimator(self, residue: int) -> ConformalEstimator:
        context = EstimatorContext(
            self.settings,
            self.schema.base_encoder.width,
            self.score_lists,
            self._scanner,
            self.fits,
            str(residue),
            self._limits,
            self.schema,
        )
        if self.settings.measure in AUTOMATIC_MEASURES:
            return AutomaticEstimator(context, lambda: self.settings)
        return build_pinned_estimator(context)

    def _adopt_estimators(self, pinned_settings: ModelSettings) -> None:
        for residue, pinned in self.estimators.items():
            estimator = self.estimators[residue] = self._build_estimator(residue)
            assert isinstance(estimator, AutomaticEstimator)
            estimator.adopt_estimator(pinned, pinned_settings)

    def _get_estimator(self, residue: int) -> ConformalEstimator:
        if residue not in self.estimators:
            assert self.feature_count is not None
            self.estimators[int(residue)] = self._build_estimator(int(residue))
            self.label_trackers.add_tracker(int(residue))
        return self.estimators[residue]

    def _route_groups(self, groups: Ints) -> Iterator[tuple[int, Ints]]:
        """Yield each residue in `groups` with its indices, and create its estimator if needed."""
        if self._delay == 1:
            if len(groups):
                self._get_estimator(0)
                yield 0, np.arange(len(groups))
            return
        residues = self.taxonomy.residues[groups]
        order = np.argsort(residues, kind="stable")
        present, starts = np.unique(residues[order], return_index=True)
        for residue, indices in zip(present.tolist(), np.split(order, starts[1:]), strict=False):
            self._get_estimator(residue)
            yield residue, indices

    def _split_segments(
        self, estimator: ConformalEstimator, operations: Ints, labelled: Ints
    ) -> Iterator[Ints]:
        """Yield runs of `operations` that are cheap to copy, and end where the window overflows."""
        assert self.feature_count is not None
        limit = max(512, _SEGMENT_FLOATS // max(self.feature_count, 4 * len(self.taxonomy.labels)))
        examples, start = np.flatnonzero(labelled[operations]), 0
        while start < len(operations):
            overflow = np.searchsorted(examples, start) + self._window - len(estimator.example_ids)
            stop = examples[overflow] + 1 if overflow < len(examples) else len(operations)
            segment = operations[start : min(stop, start + limit)]
            yield segment
            start += len(segment)

    @property
    def _window(self) -> int:
        return self.settings.window // self._delay

    def _evict_excess(self, residue: int) -> list[int]:
        estimator = self.estimators[residue]
        if len(estimator.example_ids) <= self._window:
            return []
        example_ids = estimator.example_ids[select_evictions(estimator.types, self._window)]
        if tracker := self.label_trackers.by_residue.get(residue):
            expired_ids = tracker.select_expired_examples(int(estimator.example_ids[-1]))
            example_ids = np.union1d(example_ids, expired_ids)
            tracker.remove_examples(example_ids.tolist())
        estimator.remove_examples(example_ids)
        evicted_ids: list[int] = example_ids.tolist()
        return evicted_ids
