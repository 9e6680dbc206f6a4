"""Serves with one member, and replaces it when a fit chooses another.

While the member is unfitted, a fit only screens the candidates on a small sample. If a fitted one
looks better, a fit on most of the examples follows. No example that a fit has seen calibrates
again, whichever candidate wins.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import Floats, Ints, State, Vectors
from conformal.calibration.sorted_scores import UNRANKED
from conformal.estimators.automatic import adoption, schedule
from conformal.estimators.automatic.examples import RawExampleStore
from conformal.estimators.automatic.members import (
    Member,
    build_member,
    build_metric_transform,
    load_examples,
)
from conformal.estimators.automatic.training import (
    Decision,
    FitOptions,
    get_lowest_level,
    has_comparable_labels,
    train_automatic_model,
)
from conformal.estimators.base import (
    ConformalEstimator,
    EstimatorContext,
    Neighbourhood,
    OperationBatch,
)
from conformal.estimators.batch_splitting import split_operations
from conformal.estimators.factory import build_pinned_estimator
from conformal.estimators.split import SplitConformalEstimator
from conformal.estimators.transductive import TransductiveEstimator
from conformal.kernels.tables import NO_INDEX
from conformal.settings import ModelSettings
from conformal.storage.column_table import ID_KEY
from conformal.training.requests import PendingFit, TrainingRequest
from conformal.training.scheduler import MAX_ACTIVATION_ROWS
from conformal.training.selection.schema import CLASSIFIER, Candidate, Selection

MIN_LAGGING_EXAMPLES = 8
_HISTORY_SIZE = 4096  # more fits than one call of `run` can activate


class _Scalars(NamedTuple):
    """A stored schema, by position."""

    candidate: Candidate | None
    selection: Selection
    adopted_settings: ModelSettings | None
    learned_count: int
    fit_at: int
    check_at: int


class AutomaticEstimator:
    """`get_settings` returns the model's settings, which can change while it runs."""

    def __init__(
        self, context: EstimatorContext, get_settings: Callable[[], ModelSettings]
    ) -> None:
        self._context, self._get_settings = context, get_settings
        self._slot = context.fits.create_slot(f"{context.name}/auto", self)
        self._store = RawExampleStore(context.schema, self._read_member_rows)
        self._fit: State = {}
        self._input_metric: State = {}
        # Without a candidate, the member is an adopted estimator that serves until the first fit.
        self._candidate: Candidate | None = Candidate()
        self._adopted_settings: ModelSettings | None = None
        self._member = build_member(context, Candidate(), {})
        self._history = deque([(0, Selection(Candidate().name, "initial"))], _HISTORY_SIZE)
        self._learned_count = 0
        is_pinned = get_settings().measure == "classifier"
        self._schedule_fit(schedule.FIRST_CLASSIFIER if is_pinned else schedule.FIRST_COMPARISON)

    @property
    def example_ids(self) -> Ints:
        return self._store.table.ids

    @property
    def types(self) -> Ints:
        return self._store.table["types"]

    @property
    def nbytes(self) -> int:
        return self._store.nbytes + self._member.estimator.nbytes

    @property
    def selection(self) -> Selection:
        return self._history[-1][1]

    def find_selections(self, learned_counts: Ints) -> list[Selection]:
        """Return what served operations of the last `run`, given their `example_ids` entries."""
        indices, selections = np.zeros(len(learned_counts), np.int64), []
        for start, selection in reversed(self._history):
            selections.append(selection)
            is_earlier = (indices == len(selections) - 1) & (learned_counts < start)
            if not is_earlier.any():
                break
            indices += is_earlier
        return [selections[index] for index in indices.tolist()]

    def adopt_estimator(self, estimator: ConformalEstimator, settings: ModelSettings) -> None:
        """Start from a pinned model's `estimator`, which serves until a fit replaces it."""
        schema, self._candidate = self._context.schema, adoption.get_candidate(settings)
        state, self._input_metric = adoption.read_adopted_examples(estimator, settings, schema)
        self._store.load_state(state)
        if self._candidate is None:
            self._adopted_settings = settings
            self._member = Member(estimator, schema.base_encoder.transform)
        else:
            self._member = Member(estimator, build_member(self._context, self._candidate, {})[1])
        self._history.append((0, Selection((self._candidate or Candidate()).name, "initial")))
        # The pinned model didn't store missing values, so new examples should calibrate the fit.
        stored_count = len(self.example_ids)
        delay = 1 if schema.names is None else schedule.get_check_interval(stored_count)
        self._schedule_fit(max(self._fit_at - stored_count, delay))

    def run(self, batch: OperationBatch, counts: Ints) -> None:
        parts = split_operations(batch, counts, lambda: self._check_at - self._learned_count)
        for part, part_counts in parts:
            rows, vectors = self._transform_objects(part.objects)
            learning = np.flatnonzero(part.labels != NO_INDEX)
            if len(learning):
                indices, labels = part.rows[learning], part.labels[learning]
                learned = rows[indices]
                if vectors is not rows and not np.array_equal(vectors[indices], learned):
                    self._store.own_rows()
                ids, types = part.example_ids[learning], part.types[indices, labels]
                is_seen = part.get_calibration_labels()[learning] == NO_INDEX
                self._store.append(ids, learned, labels, types, is_seen)
            member_part = part._replace(objects=vectors)
            if self._candidate == CLASSIFIER:  # Its estimator stores only calibration examples.
                member_part = member_part._replace(labels=part.get_calibration_labels())
            self._member.estimator.run(member_part, part_counts)
            self._learned_count += len(learning)
            if self._learned_count == self._check_at:
                self._check_schedule()

    def compute_neighbourhood(self, objects: Vectors, types: Ints, counts: Ints) -> Neighbourhood:
        vectors = self._transform_objects(objects)[1]
        return self._member.estimator.compute_neighbourhood(vectors, types, counts)

    def remove_examples(self, example_ids: Ints) -> None:
        self._member.estimator.remove_examples(example_ids)
        self._store.remove_examples(example_ids)

    def relabel_example(self, example_id: int, types: Ints, label: int, new_id: int) -> None:
        ids, store = np.array([example_id]), self._store
        index = store.table.find_rows(ids)
        rows, is_seen = store.read_rows(index), store.table["is_seen"][index]
        store.remove_examples(ids)
        store.append(np.array([new_id]), rows, np.array([label]), types[[label]], is_seen)
        if is_seen[0] and self._candidate == CLASSIFIER:
            return  # The classifier's estimator stores only calibration examples.
        if is_seen[0] and self._candidate is not None:
            types = np.full_like(types, UNRANKED)
        self._member.estimator.relabel_example(example_id, types, label, new_id)

    def find_neighbours(self, vector: Vectors, label_count: int, k: int) -> tuple[Ints, Floats]:
        rows, vectors = self._transform_objects(vector[None])
        if self._candidate != CLASSIFIER:
            return self._member.estimator.find_neighbours(vectors[0], label_count, k)
        # The classifier has no neighbours, so show the nearest under its features' importances.
        transform, table = build_metric_transform(self._fit), self._store.table
        query, distances = transform(rows).astype(np.float64), np.full(len(table) + k, np.inf)
        for start in range(0, len(table), 4096):
            block = slice(start, min(start + 4096, len(table)))
            differences = transform(self._store.read_rows(block)) - query
            distances[block] = np.linalg.norm(differences, axis=1)
        padding = np.arange(len(table), len(distances))
        nearest = np.empty((label_count, k), np.int64)
        for label in range(label_count):
            indices = np.append(np.flatnonzero(table["labels"] == label), padding)
            nearest[label] = indices[np.argsort(distances[indices], kind="stable")[:k]]
        return np.append(table.ids, np.full(k, NO_INDEX))[nearest], distances[nearest]

    def read_rows(self) -> Vectors:
        """Return the examples' raw rows, oldest first."""
        if self._input_metric:
            raise ValueError("its earlier distance kept only transformed features")
        return self._store.read_rows(slice(None))

    def build_training_request(self, fit: PendingFit) -> TrainingRequest:
        settings, table, schema = self._get_settings(), self._store.table, self._context.schema
        is_screening, width = bool(fit.parameters["is_screening"]), schema.base_encoder.width
        # A refit must drop the fitted values, which may be those of a retracted example.
        is_replaced = self._candidate is None or (fit.is_refit and self._candidate.is_fitted)
        can_rebuild = schedule.can_rebuild(len(table), width)
        if fit.partial_result:
            decision = decode_from_array(fit.partial_result["decision"], Decision)
            can_rebuild = decision.candidate != CLASSIFIER
        training = table.find_rows(fit.training_ids)
        is_seen = table["is_seen"].copy()
        is_seen[training] = True
        limit = schedule.get_training_limit(width, is_screening)
        training = training[schedule.select_newest_rows(self.types[training], limit)]
        # Only the classifier can do without the seen examples, and it needs two labels.
        may_fall_back = is_replaced and not has_comparable_labels(table["labels"][training])
        is_supplied = (~is_seen & (not is_screening)) | can_rebuild | may_fall_back
        examples = self._store.read_examples(np.flatnonzero(is_supplied))
        examples.types[is_seen[is_supplied]] = UNRANKED

        sizes = np.bincount(self.types)
        unseen_sizes = np.bincount(self.types[~is_seen], minlength=len(sizes))
        fitted_sizes = schedule.compute_fitted_calibration_sizes(sizes, get_lowest_level(settings))
        calibration_sizes = np.stack([unseen_sizes, np.minimum(unseen_sizes, fitted_sizes)])
        incumbent, fit_index = None if is_replaced else self._candidate, self.selection.fit + 1
        options = FitOptions(
            settings, schema.names, incumbent, is_screening, can_rebuild, fit_index
        )
        arguments: State = {
            "options": encode_as_array(options),
            "training/rows": self._store.read_rows(training),
            "training/labels": table["labels"][training],
            "training/calibration_sizes": calibration_sizes[:, self.types[training]],
            **add_prefix("examples", examples._asdict()),
            **add_prefix("schema", schema.get_state()),
            **add_prefix("previous", fit.partial_result),
        }
        return TrainingRequest(train_automatic_model, arguments)

    def activate_fit(self, fit: PendingFit, result: State) -> None:
        candidate, selection, replaces_member = decode_from_array(result["decision"], Decision)
        table, precomputed = self._store.table, select_prefix("precomputed", result)
        if replaces_member:
            last_id = max(precomputed[ID_KEY].max(initial=0), fit.training_ids.max(initial=0))
            is_behind = np.count_nonzero(table.ids > last_id) > MAX_ACTIVATION_ROWS
            kept = {key: array for key, array in result.items() if "precomputed/" not in key}
            if is_behind and self._slot.continue_fit(fit, kept):
                return
        training = table.find_rows(fit.training_ids)
        table["is_seen"][training] = True
        if replaces_member:
            self._replace_member(candidate, select_prefix("fit", result), precomputed)
        else:
            assert isinstance(
                self._member.estimator, TransductiveEstimator | SplitConformalEstimator
            )
            self._member.estimator.exclude_from_calibration(table.ids[training])
        self._history.append((int(table.ids[-1]) + 1 if len(table) else 0, selection))
        window = self._get_settings().window // self._get_settings().delay
        # Count from the fit's start: a backlog may have arrived since, with no example to follow.
        learned_count, stored_count = fit.parameters["counts"].tolist()
        interval = schedule.get_fit_interval(stored_count, window, candidate.is_fitted)
        interval = 1 if selection.reason == "promising" else interval
        interval -= self._learned_count - learned_count
        if interval > 0:
            self._schedule_fit(interval)
        else:
            self._start_fit()

    def request_refit(self) -> None:
        if self._slot.is_pending or self._candidate is None or self._candidate.is_fitted:
            self._start_fit()

    def get_state(self) -> State:
        counters = self._learned_count, self._fit_at, self._check_at
        scalars = _Scalars(self._candidate, self.selection, self._adopted_settings, *counters)
        return {
            "automatic": encode_as_array(scalars),
            **add_prefix("examples", self._store.get_state()),
            **add_prefix("fit", self._fit),
            **add_prefix("input_metric", self._input_metric),
            **add_prefix("member", self._member.estimator.get_state()),
        }

    def load_state(self, state: State) -> None:
        scalars = decode_from_array(state["automatic"], _Scalars)
        self._candidate, selection, self._adopted_settings = scalars[:3]
        self._learned_count, self._fit_at, self._check_at = scalars[3:]
        self._history.append((0, selection))
        self._fit = select_prefix("fit", state)
        self._input_metric = select_prefix("input_metric", state)
        if self._candidate is not None:
            self._member = build_member(self._context, self._candidate, self._fit)
        else:
            assert self._adopted_settings is not None
            adopted = build_pinned_estimator(
                self._context._replace(settings=self._adopted_settings)
            )
            self._member = Member(adopted, self._context.schema.base_encoder.transform)
        self._member.estimator.load_state(select_prefix("member", state))
        self._store.load_state(select_prefix("examples", state))

    def _transform_objects(self, objects: Vectors) -> tuple[Vectors, Vectors]:
        """Return the rows as they are stored, and as the member takes them."""
        rows = adoption.apply_input_metric(self._input_metric, self._context.schema, objects)
        return rows, self._member.transform(objects if self._candidate is None else rows)

    def _read_member_rows(self, example_ids: Ints) -> Vectors:
        assert isinstance(self._member.estimator, TransductiveEstimator)
        return self._member.estimator.read_vectors(example_ids)

    def _replace_member(self, candidate: Candidate, fit: State, precomputed: State) -> None:
        is_needed = ~self._store.table["is_seen"] | (candidate != CLASSIFIER)
        examples = self._store.read_examples(np.flatnonzero(is_needed))
        member = build_member(self._context, candidate, fit)
        if candidate.is_fitted or member.transform(examples.rows) is not examples.rows:
            self._store.own_rows()
        previous = self._member.estimator
        previous.remove_examples(previous.example_ids.copy())
        self._context.fits.close_other_slots(f"{self._context.name}/", self._slot)
        self._member, self._candidate, self._fit = member, candidate, fit
        self._adopted_settings = None
        load_examples(member, examples, precomputed)

    def _schedule_fit(self, interval: int) -> None:
        self._fit_at = self._learned_count + interval
        self._schedule_check()

    def _schedule_check(self) -> None:
        self._check_at = self._learned_count + schedule.get_check_interval(len(self.example_ids))
        if self._learned_count < self._fit_at:
            self._check_at = min(self._check_at, self._fit_at)

    def _check_schedule(self) -> None:
        self._schedule_check()
        is_due = self._learned_count >= self._fit_at or self._has_lagging_label()
        if is_due and not self._slot.is_pending:
            self._start_fit()

    def _has_lagging_label(self) -> bool:
        """Whether a fit would triple the classifier's training examples of some label."""
        settings, table = self._get_settings(), self._store.table
        if self._candidate != CLASSIFIER or "label" not in settings.taxonomy:
            return False  # Only types may decide.
        level, labels, is_seen = get_lowest_level(settings), table["labels"], table["is_seen"]
        added = schedule.select_training_examples(self.types, is_seen, level) & ~is_seen
        added_counts, seen_counts = np.bincount(labels, added), np.bincount(labels, is_seen)
        return bool((added_counts >= (2 * seen_counts).clip(MIN_LAGGING_EXAMPLES)).any())

    def _start_fit(self) -> None:
        settings, table = self._get_settings(), self._store.table
        is_screening = (
            settings.measure == "auto"
            and self._candidate is not None
            and not self._candidate.is_fitted
            and self.selection.reason != "promising"
        )
        level = get_lowest_level(settings)
        if is_screening:
            mask = schedule.select_screening_examples(
                self.types, table.ids, table["is_seen"], level
            )
        else:
            mask = schedule.select_training_examples(self.types, table["is_seen"], level)
        # This stands if the fit fails.
        window = settings.window // settings.delay
        self._schedule_fit(schedule.get_fit_interval(len(table), window, not is_screening))
        counts = np.array([self._learned_count, len(table)])
        self._slot.start(
            table.ids[mask], {"is_screening": np.array(is_screening), "counts": counts}
        )
