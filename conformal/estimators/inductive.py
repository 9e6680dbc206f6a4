"""The Inductive Confidence Machine (Vovk et al. 2003, section 4.2), under any taxonomy.

At a renewal, the oldest calibration examples of each type move permanently to the reference set,
and a scorer over that set replaces the last. A renewal is a fit, and may be deferred.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Bools, Ints, State, Vectors
from conformal.calibration.splits import compute_calibration_sizes, select_training_mask
from conformal.estimators.base import EstimatorContext, OperationBatch
from conformal.estimators.batch_splitting import split_operations
from conformal.estimators.fit_functions import encode_options, train_renewal
from conformal.estimators.split import SplitConformalEstimator
from conformal.kernels.inductive.probing import IndexMembers
from conformal.kernels.tables import NO_INDEX
from conformal.neighbours.exact_index import ExactIndex
from conformal.neighbours.index_builder import IndexBuilder
from conformal.neighbours.scanner import NO_ROWS
from conformal.neighbours.spaces import embed_objects, get_space
from conformal.scorers.neighbours import NearestNeighbourScorer
from conformal.storage.column_table import ID_KEY
from conformal.training.requests import PendingFit, TrainingRequest
from conformal.training.scheduler import MAX_ACTIVATION_ROWS

# A renewal costs about as much as scoring the examples that arrive before the next.
RENEWAL_DIVISOR = 4
# More frequent checks give a new or suddenly common label its reference examples sooner.
CHECK_DIVISOR, MIN_LAGGING_EXAMPLES = 32, 8
# A renewal that fits no index and compares fewer coordinates takes milliseconds: it isn't deferred.
MAX_IMMEDIATE_WORK = 2**27


class InductiveEstimator(SplitConformalEstimator):
    """Decides when to replace the nearest-neighbour scorer, and builds the next."""

    scorer: NearestNeighbourScorer

    def __init__(
        self, context: EstimatorContext, is_suspended: Callable[[], bool] = lambda: False
    ) -> None:
        """No renewal starts while `is_suspended()`."""
        self._context, self._settings, self._is_suspended = context, context.settings, is_suspended
        settings, space = context.settings, get_space(context.settings, context.feature_count)
        self._builder = IndexBuilder(
            settings, space, context.scanner, context.fits.artifacts, context.name, context.limits
        )
        scorer = self._build_scorer(IndexMembers(NO_ROWS, NO_ROWS, NO_ROWS), {})
        embed = partial(embed_objects, settings)
        super().__init__(scorer, context.sorted_scores, space.width, embed)
        self.slot = context.fits.create_slot(f"{context.name}/index", self)
        self._learned_count = self._renewal_count = 0
        self._last_id = NO_INDEX  # the newest example when the active renewal started
        self._schedule_renewal()

    def run(self, batch: OperationBatch, counts: Ints) -> None:
        parts = split_operations(batch, counts, lambda: self._check_at - self._learned_count)
        for part, part_counts in parts:
            super().run(part, part_counts)
            self._learned_count += int(np.count_nonzero(part.labels != NO_INDEX))
            if self._learned_count == self._check_at:
                if self.slot.is_pending or self._is_suspended():
                    self._schedule_check()
                elif self._learned_count >= self._renew_at or self._has_lagging_label():
                    self._start_renewal(reuse_index=True)
                else:
                    self._schedule_check()

    def exclude_from_calibration(self, example_ids: Ints) -> None:
        self._calibration.remove_rows(self._calibration.table.find_rows(example_ids))
        self._start_renewal(reuse_index=False)

    def plan_renewal(self, excluded_ids: Ints = NO_ROWS) -> PendingFit:
        """Supersede any pending renewal, and select the next reference set, with `excluded_ids`."""
        self.slot.cancel()
        self._renewal_count += 1
        self._schedule_renewal()
        table = self._calibration.table
        rows = np.delete(np.arange(len(table)), table.find_rows(excluded_ids))
        calibration_ids = table.ids[rows[~self._select_training_mask(rows)]]
        member_ids = np.delete(self.example_ids, self._examples.find_rows(calibration_ids))
        last_id = np.array(self.example_ids.max(initial=self._last_id))
        parameters = {"last_id": last_id, "renewal": np.array(self._renewal_count)}
        return PendingFit(member_ids, parameters)

    def build_training_request(self, fit: PendingFit) -> TrainingRequest:
        arguments: State = {
            ID_KEY: self.example_ids.copy(),
            "labels": self._examples["labels"].astype(np.int64),
            "vectors": self._read_vectors(slice(None)),
            "member_mask": self._get_member_mask(fit),
            "renewal": fit.parameters["renewal"],
            **encode_options(self._context),
            **add_prefix("previous", self._get_reusable_index(fit)),
            **add_prefix("partial", fit.partial_result),
        }
        return TrainingRequest(train_renewal, arguments)

    def activate_fit(self, fit: PendingFit, result: State) -> None:
        if not (self.is_result_outdated(fit, result) and self.slot.continue_fit(fit, result)):
            self.apply_renewal(fit, result)

    def is_result_outdated(self, fit: PendingFit, result: State) -> bool:
        """Whether `apply_renewal` would stall on the examples that `result` has no score for."""
        scores = select_prefix("calibration", result)
        return self.count_unscored_examples(fit.training_ids, scores) > MAX_ACTIVATION_ROWS

    def apply_renewal(self, fit: PendingFit, result: State, vectors: Vectors | None = None) -> None:
        """`vectors` replace those of all examples, if the renewal comes with a new metric."""
        if vectors is not None:
            self._vectors.write(self._examples["addresses"], vectors)
        self._last_id = int(fit.parameters["last_id"])
        del self.scorer  # so that two indexes are never in memory together
        members = self._select_members(self._get_member_mask(fit))
        scorer = self._build_scorer(members, select_prefix("index", result))
        self.replace_scorer(scorer, fit.training_ids, select_prefix("calibration", result))
        if self._learned_count >= self._renew_at:  # The next became due during training.
            self._start_renewal(reuse_index=True)

    def request_refit(self) -> None:
        """Centroids and FAISS indexes keep what they were built from. An exact index doesn't."""
        is_fitted = not isinstance(self.scorer.index, ExactIndex)
        if (is_fitted or self.slot.is_pending) and not self._is_suspended():
            self._start_renewal(reuse_index=False)

    def get_reference_members(self) -> IndexMembers:
        """Return the examples that the active renewal did not keep for calibration."""
        mask = self.example_ids <= self._last_id
        mask[self._examples.find_rows(self._calibration.table.ids)] = False
        return self._select_members(mask)

    def get_state(self) -> State:
        counters = (self._learned_count, self._renewal_count, self._last_id)
        return {
            "clock": np.array([*counters, self._renew_at, self._check_at]),
            **super().get_state(),
            **add_prefix("reference", self.scorer.index.get_state()),
        }

    def load_state(self, state: State) -> None:
        *counters, self._renew_at, self._check_at = state["clock"].tolist()
        self._learned_count, self._renewal_count, self._last_id = counters
        super().load_state(state)
        members = self.get_reference_members()
        self.scorer = self._build_scorer(members, select_prefix("reference", state))

    def _build_scorer(self, members: IndexMembers, state: State) -> NearestNeighbourScorer:
        return NearestNeighbourScorer(self._builder.load_index(members, state), self._settings)

    def _has_lagging_label(self) -> bool:
        """Whether a renewal would double the reference examples of some label."""
        if "label" not in self._settings.taxonomy:
            return False  # only types may decide, and these do not depend on labels
        sizes, table = np.bincount(self._examples["labels"]), self._calibration.table
        labels = self._examples["labels"][self._examples.find_rows(table.ids)]
        reference_sizes = sizes - np.bincount(labels, minlength=len(sizes))
        added = np.bincount(labels[self._select_training_mask()], minlength=len(sizes))
        return bool((added >= reference_sizes.clip(MIN_LAGGING_EXAMPLES)).any())

    def _select_training_mask(self, rows: Ints | slice = slice(None)) -> Bools:
        sizes = compute_calibration_sizes(np.bincount(self.types))
        return select_training_mask(self._calibration.table["types"][rows], sizes)

    def _get_member_mask(self, fit: PendingFit) -> Bools:
        """A relabelled example has a later id: it neither calibrates nor is a member."""
        ids = self.example_ids
        return np.asarray(np.isin(ids, fit.training_ids) & (ids <= fit.parameters["last_id"]))

    def _select_members(self, mask: Bools) -> IndexMembers:
        examples = self._examples
        labels = examples["labels"][mask].astype(np.int64)
        return IndexMembers(examples.ids[mask], labels, examples["addresses"][mask])

    def _get_reusable_index(self, fit: PendingFit) -> State:
        """Only the default index reuses anything: its centroids."""
        reusable = "reuse_index" in fit.parameters and self._settings.index == "auto"
        return self.scorer.index.get_state() if reusable else {}

    def _start_renewal(self, reuse_index: bool) -> None:
        fit = self.plan_renewal()
        member_count = len(fit.training_ids)
        work = member_count * (len(self._examples) - member_count) * self._vectors.width
        if work <= MAX_IMMEDIATE_WORK and not self._builder.needs_fit(member_count):
            self.apply_renewal(fit, {})
        else:
            parameters = fit.parameters | ({"reuse_index": np.array(True)} if reuse_index else {})
            self.slot.start(fit.training_ids, parameters, self._train_index)

    def _train_index(self, fit: PendingFit) -> State:
        """The result of `train_renewal` without its scores, and without a copy of the vectors."""
        members, renewal = self._select_members(self._get_member_mask(fit)), self._renewal_count
        index = self._builder.train_index(members, self._get_reusable_index(fit), renewal)
        return add_prefix("index", index)

    def _schedule_renewal(self) -> None:
        self._renew_at = self._learned_count + max(4, len(self._examples) // RENEWAL_DIVISOR)
        self._schedule_check()

    def _schedule_check(self) -> None:
        self._check_at = self._learned_count + max(256, len(self._examples) // CHECK_DIVISOR)
        if self._renew_at > self._learned_count:  # otherwise it waits for a pending fit
            self._check_at = min(self._renew_at, self._check_at)
