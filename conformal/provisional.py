"""Provisional labels: undeclared labels that first appear after warm-up.

A type of n examples has no p-value below τ/(n + 1), so a mistyped label would be in nearly every
region. Until it has 1/δ - 1 examples, it is ranked among the established labels' pooled scores.
Only counts of labels decide, so the established labels keep their guarantee.
"""

import copy
import math
from collections import Counter

import numpy as np

from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Bools, Floats, Ints, State
from conformal.calibration.sorted_scores import SortedScores, get_pool_row
from conformal.estimators.base import NO_COUNTS, ConformalEstimator, OperationBatch
from conformal.kernels.ranks import NO_POOL, SCORE
from conformal.kernels.tables import NO_INDEX
from conformal.settings import ModelSettings
from conformal.storage.array_capacity import ensure_capacity
from conformal.taxonomy import Taxonomy

# The last plane of a model's counts. An ABSENT label has no example, and its p-value is 0.
LABEL_STATUS = SCORE + 1
ESTABLISHED, PROVISIONAL, ABSENT = range(3)

# Together these bound the size of a prediction, however many junk labels arrive.
MAX_WARMING_LABELS = 256
MAX_PROVISIONAL_CANDIDATES = 10


def compute_min_example_count(level: float) -> int:
    """Return 1/δ - 1, the smallest type in which an unsmoothed p-value can exclude a label."""
    return max(1, math.ceil(1 / level - 1 - 1e-9))


def select_candidate_labels(active: Bools, statuses: Ints, p_values: Floats) -> Bools:
    """By `[object, label]`: the established labels, and the most plausible provisional ones."""
    candidates: Bools = active & (statuses == ESTABLISHED)
    provisional = active & (statuses == PROVISIONAL)
    for row in np.flatnonzero(provisional.sum(axis=1) > MAX_PROVISIONAL_CANDIDATES):
        labels = np.flatnonzero(provisional[row])
        order = np.argsort(-p_values[row, labels], kind="stable")
        provisional[row, labels[order[MAX_PROVISIONAL_CANDIDATES:]]] = False
    return np.asarray(candidates | provisional)


class LabelTracker:
    """Tracks the status of each label in one estimator, and runs that estimator's operations."""

    def __init__(self, settings: ModelSettings, scores: SortedScores, pool_row: int) -> None:
        self.settings, self._scores, self._pool_row = settings, scores, pool_row
        self._is_warm = False
        # By label: examples learned in warm-up. After it, a label is established if this isn't 0.
        self._warm_up_counts = np.zeros(0, np.int64)
        self._provisional_counts = np.zeros(0, np.int64)  # by label: stored examples
        self._provisional_examples: dict[int, int] = {}  # the label, by ascending example id

    def establish_labels(self, example_counts: Ints) -> None:
        """Start tracking an estimator that already has `example_counts`, by label."""
        self._ensure_label_count(len(example_counts))
        self._warm_up_counts[: len(example_counts)] = example_counts
        self.update_warm_up()

    def update_warm_up(self) -> None:
        """End warm-up if it is due. Call this when `settings` changes."""
        self._is_warm = self._is_warm or self._count_warm_up_examples([]) == 0

    def get_provisional_counts(self) -> dict[int, int]:
        """Return the number of stored examples of each provisional label."""
        labels = np.flatnonzero(self._provisional_counts)
        return dict(zip(labels.tolist(), self._provisional_counts[labels].tolist(), strict=True))

    def list_established_labels(self) -> list[int]:
        labels: list[int] = np.flatnonzero(self._warm_up_counts).tolist()
        return labels

    def get_statuses(self, label_count: int) -> Ints:
        if not self._is_warm:
            return np.full(label_count, ESTABLISHED)
        self._ensure_label_count(label_count)
        others = np.where(self._provisional_counts[:label_count], PROVISIONAL, ABSENT)
        return np.where(self._warm_up_counts[:label_count], ESTABLISHED, others)

    def get_ranking_types(self, estimator: ConformalEstimator, types: Ints) -> Ints:
        """Return `types[object, label]` with the pool in place of provisional labels' types."""
        if not self._provisional_examples or "label" not in self.settings.taxonomy:
            return types
        if not self._scores.has_pool(self._pool_row):
            is_provisional = np.isin(estimator.example_ids, list(self._provisional_examples))
            self._scores.create_pool(self._pool_row, np.unique(estimator.types[~is_provisional]))
        return np.where(self.get_statuses(types.shape[1]) == ESTABLISHED, types, self._pool_row)

    def run(
        self, estimator: ConformalEstimator, batch: OperationBatch, counts: Ints, levels: Floats
    ) -> None:
        """Run `batch` in parts that end wherever a status can change. `levels` is by type."""
        self._ensure_label_count(batch.types.shape[1])
        start, size = 0, len(batch.rows)
        while start < size:
            stop = start + self._count_next_operations(batch.labels[start:])
            if stop - start == size:
                return self._run_part(estimator, batch, counts, levels)
            part = batch.select_operations(slice(start, stop)).drop_unused_objects()
            part_counts = np.empty_like(counts[:, start:stop])
            self._run_part(estimator, part, part_counts, levels)
            counts[:, start:stop], start = part_counts, stop

    def add_example(self, example_id: int, label: int, type_: int, level: float) -> None:
        """Call this just before the estimator learns the example."""
        self._ensure_label_count(label + 1)
        if not self._is_warm or self._warm_up_counts[label]:
            return self._add_established_examples(np.array([label]), np.array([type_]))
        self._scores.assign_pool(NO_POOL, np.array([type_]))
        self._provisional_examples[example_id] = label
        self._provisional_counts[label] += 1
        if self._provisional_counts[label] >= compute_min_example_count(level):
            self._warm_up_counts[label] = self._provisional_counts[label]
            examples = self._provisional_examples.items()
            self.remove_examples([id_ for id_, other in examples if other == label])
            self.delete_pool()  # The next one includes the label's scores.

    def remove_examples(self, example_ids: list[int]) -> None:
        if self._provisional_examples:
            for id_ in example_ids:
                if id_ in self._provisional_examples:
                    self._provisional_counts[self._provisional_examples.pop(id_)] -= 1
            if not self._provisional_examples:
                self.delete_pool()

    def reset_label(self, label: int) -> None:
        """Treat `label`, which has no examples left, as new if it appears again."""
        self._warm_up_counts[label : label + 1] = 0
        self.update_warm_up()

    def select_expired_examples(self, newest_id: int) -> Ints:
        """Return the provisional examples that `settings.window` newer examples have followed."""
        ids = np.fromiter(self._provisional_examples, np.int64)
        return ids[ids <= newest_id - self.settings.window]

    def delete_pool(self) -> None:
        self._scores.delete_pool(self._pool_row)

    def get_state(self) -> State:
        return {
            "is_warm": np.array(self._is_warm),
            "warm_up_counts": np.trim_zeros(self._warm_up_counts, "b").copy(),
            "examples": np.array(list(self._provisional_examples.items()), np.int64).reshape(-1, 2),
        }

    def load_state(self, state: State) -> None:
        self._is_warm, self._warm_up_counts = bool(state["is_warm"]), state["warm_up_counts"].copy()
        self._provisional_examples = dict(state["examples"].tolist())
        self._provisional_counts = np.bincount(state["examples"][:, 1])

    def _ensure_label_count(self, label_count: int) -> None:
        self._warm_up_counts = ensure_capacity(self._warm_up_counts, label_count)
        self._provisional_counts = ensure_capacity(self._provisional_counts, label_count)

    def _count_next_operations(self, labels: Ints) -> int:
        """Count the operations up to the end of warm-up, or the next provisional example.

        A provisional example is a part by itself.
        """
        learning = np.flatnonzero(labels != NO_INDEX)
        if not self._is_warm:
            count = self._count_warm_up_examples(labels[learning].tolist())
            return int(learning[count - 1]) + 1 if count else len(labels)
        provisional = learning[self._warm_up_counts[labels[learning]] == 0]
        return max(int(provisional[0]), 1) if len(provisional) else len(labels)

    def _count_warm_up_examples(self, labels: list[int]) -> int | None:
        """Return how many of `labels` end warm-up, or None if it lasts beyond them.

        It ends when two labels have 1/δ - 1 examples and the labels with fewer hold at most δ of
        all examples, so that one early typing error can't prolong it forever.
        """
        level, counts = self.settings.significance, self._warm_up_counts.tolist()
        minimum, total = compute_min_example_count(level), sum(counts)
        small = [count for count in counts if 0 < count < minimum]
        small_count, small_total = len(small), sum(small)
        large_count = sum(count >= minimum for count in counts)
        for index, label in enumerate([*labels, NO_INDEX]):
            is_calibrated = large_count >= 2 and small_total <= level * total
            if is_calibrated or small_count >= MAX_WARMING_LABELS:
                return index
            if label == NO_INDEX:
                break
            count = counts[label] = counts[label] + 1
            total += 1
            small_count += (count == 1) - (count == minimum)
            small_total += (count <= minimum) - minimum * (count == minimum)
            large_count += count == minimum
        return None

    def _run_part(
        self, estimator: ConformalEstimator, batch: OperationBatch, counts: Ints, levels: Floats
    ) -> None:
        counts[LABEL_STATUS] = self.get_statuses(counts.shape[2])
        ranking = batch._replace(types=self.get_ranking_types(estimator, batch.types))
        learning = batch.labels != NO_INDEX
        labels = batch.labels[learning]
        types = batch.types[batch.rows[learning], labels]
        if not self._is_warm or self._warm_up_counts[labels].all():
            self._add_established_examples(labels, types)
            return estimator.run(ranking, counts[:LABEL_STATUS])
        # The example is ranked in the pool, but learned in its own type.
        if counts.size:
            estimator.run(ranking._replace(labels=np.array([NO_INDEX])), counts[:LABEL_STATUS])
        self.add_example(int(batch.example_ids[0]), int(labels[0]), types[0], levels[types[0]])
        estimator.run(batch, NO_COUNTS)

    def _add_established_examples(self, labels: Ints, types: Ints) -> None:
        if not self._is_warm:
            np.add.at(self._warm_up_counts, labels, 1)
            self.update_warm_up()
        elif self._scores.has_pool(self._pool_row):
            self._scores.assign_pool(self._pool_row, types)


class LabelTrackers:
    """The trackers of a model's estimators, by residue. It is empty if the labels are declared."""

    def __init__(self, scores: SortedScores) -> None:
        self.by_residue: dict[int, LabelTracker] = {}
        self._scores = scores
        self._settings: ModelSettings | None = None

    def configure(
        self, settings: ModelSettings | None, taxonomy: Taxonomy, types: dict[int, Ints]
    ) -> None:
        """Stop tracking if `settings` is None. Otherwise track the estimators that store `types`.

        Where tracking starts, the active labels are established: none loses its guarantee.
        """
        self._settings = None if settings is None or settings.labels is not None else settings
        if self._settings is None:
            for tracker in self.by_residue.values():
                tracker.delete_pool()
            return self.by_residue.clear()
        for tracker in self.by_residue.values():
            tracker.settings = self._settings
            tracker.update_warm_up()
        for residue in types.keys() - self.by_residue.keys():
            self.add_tracker(residue)
            if len(types[residue]):
                counts = _count_label_examples(taxonomy, types[residue])
                self.by_residue[residue].establish_labels(counts)

    def add_tracker(self, residue: int) -> None:
        if self._settings is not None:
            pool_row = get_pool_row(residue)
            self.by_residue[residue] = LabelTracker(self._settings, self._scores, pool_row)

    def get_provisional_counts(self, labels: list[str]) -> dict[str, int]:
        """Return the number of examples of each provisional label, by name."""
        counts = Counter[int]()
        for tracker in self.by_residue.values():
            counts.update(tracker.get_provisional_counts())
        return {labels[label]: count for label, count in sorted(counts.items())}

    def collect_established_labels(self) -> set[int]:
        """Return the labels that are established in any residue."""
        return set().union(*(each.list_established_labels() for each in self.by_residue.values()))

    def count_unused_labels(self, label_count: int) -> int:
        """Count the labels that are neither established nor provisional in any residue."""
        used = self.collect_established_labels()
        used.update(*(each.get_provisional_counts() for each in self.by_residue.values()))
        return label_count - len(used)

    def copy(self) -> "LabelTrackers":
        """Return trackers that share the counts, but have their own settings. They can't learn."""
        trackers = copy.copy(self)
        trackers.by_residue = {
            residue: copy.copy(each) for residue, each in self.by_residue.items()
        }
        return trackers

    def get_state(self) -> State:
        state: State = {}
        for residue in sorted(self.by_residue):
            state |= add_prefix(str(residue), self.by_residue[residue].get_state())
        return state

    def load_state(self, state: State) -> None:
        """Drop the trackers that `state` lacks, so that `configure` starts them."""
        for residue in list(self.by_residue):
            if tracker_state := select_prefix(str(residue), state):
                self.by_residue[residue].load_state(tracker_state)
            else:
                del self.by_residue[residue]


def _count_label_examples(taxonomy: Taxonomy, types: Ints) -> Ints:
    """An active label counts at least once. Types that mix labels tell no more than that."""
    active = np.frombuffer(taxonomy.active_label_mask, bool)
    labels = [label for t in types.tolist() if (label := taxonomy.type_labels[t]) is not None]
    return np.asarray(np.maximum(np.bincount(labels, minlength=len(active)), active))
