"""Detects labels that depend on the decision, and estimates how much more often undecided get them.

Objects are counted in cohorts of consecutive trials. A cohort is mature once it is older than
nearly all recent label delays, and only mature cohorts are compared, each within itself, so that
neither a delay nor a change of the overall label rate looks like selection.

Labels may also depend on the class alone. Then the odds of being decided, among unlabelled objects,
are a weighted mean of each class's odds among its labelled objects. So classes whose odds are below
half that mean hold less than half of the unlabelled decided objects. Selection is reported only
when they hold more. docs/selective-labels.md has the method.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from conformal.arrays import Bools, Floats, Ints, State
from conformal.kernels.tables import NO_INDEX

SelectionMode = Literal["auto", "complete", "review"]

COHORT_SIZE = 64  # predictions
MAX_RATE_RATIO = 0.8  # Decided objects that are labelled more often than this cause little bias.
MIN_RATE_RATIO = 0.001  # below it, decided objects count as unlabelled

# The planes of a cohort. Labelled objects are by true label, and the others by decided label.
_UNDECIDED_LABELLED, _DECIDED_LABELLED, _DECIDED_UNLABELLED, _UNDECIDED_UNLABELLED = range(4)
_MAX_CLASSES = 64  # further labels share a column
_COHORTS_PER_OCTAVE = 16  # of age: older cohorts are merged

_DELAY_EDGES = np.unique([(8 + step << octave) // 8 for octave in range(44) for step in range(8)])
_DELAY_QUANTILE, _DELAY_MEMORY = 0.99, 1000.0

# The estimate spans at least the first two counts, unless it reaches the third or a change of rate.
_MIN_DECIDED_LABELS, _MIN_OBJECTS, _MAX_OBJECTS = 400, 2000, 50_000
_MAX_OBJECTS_WITHOUT_DECISION = 256  # Where nothing is decided, every label is representative.
_CHANGE_Z, _POOLED_Z, _CLASS_Z = 5.0, 5.0, 3.5  # standard errors


class LabelSelection(NamedTuple):
    """The default value is that of labels that don't depend on the decision."""

    rate_ratio: float = 1.0  # the label rate of decided objects over that of undecided ones
    decided_weight: float = 1.0  # its inverse, which stays finite
    decided_label_rate: float = 1.0
    undecided_label_rate: float = 1.0

    @property
    def is_selective(self) -> bool:
        return self.rate_ratio < 1

    @property
    def has_estimate(self) -> bool:
        """Whether decided objects get labels, without which no error rate can be estimated."""
        return self.rate_ratio > 0


class LabelRates:
    """Counts may be added in any order between two calls of `estimate_selection`."""

    def __init__(self) -> None:
        self._starts: list[int] = [0]  # by cohort: its first trial index
        self._ordinals: list[int] = [0]
        self._counts: Ints = np.zeros((1, 4, 1), np.int64)  # [cohort, plane, class]
        self._delay_counts: Floats = np.zeros(len(_DELAY_EDGES))
        self._new_delay_counts: Ints = np.zeros(len(_DELAY_EDGES), np.int64)

    def start_cohort(self, trial_index: int) -> None:
        """`trial_index` must exceed that of every object that was predicted earlier."""
        self._starts.append(trial_index)
        self._ordinals.append(self._ordinals[-1] + 1)

    def add_predictions(self, trial_indices: Ints, decisions: Ints) -> None:
        """`decisions` has NO_INDEX for an undecided object."""
        self._add_unlabelled(self._find_cohorts(trial_indices, decisions), decisions, 1)

    def add_labels(self, trial_indices: Ints, decisions: Ints, labels: Ints, delays: Ints) -> None:
        """Count the labels of objects that were added. `delays` are in trials."""
        cohorts = self._find_cohorts(trial_indices, labels)
        self._add_unlabelled(cohorts, decisions, -1)
        planes = np.where(decisions == NO_INDEX, _UNDECIDED_LABELLED, _DECIDED_LABELLED)
        np.add.at(self._counts, (cohorts, planes, labels % _MAX_CLASSES), 1)
        np.add.at(self._new_delay_counts, np.searchsorted(_DELAY_EDGES, delays, side="right"), 1)

    def estimate_selection(self, mode: SelectionMode, previous: LabelSelection) -> LabelSelection:
        """Return the selection at the start of the newest cohort."""
        self._merge_old_cohorts()
        mature_until = self._starts[-1] - self._update_delay_horizon()
        mature_count = int(np.searchsorted(self._starts[1:], mature_until, side="right"))
        if not mature_count:
            return previous
        counts = _select_recent_cohorts(self._counts[:mature_count][::-1]).astype(np.float64)
        selection, z_score = _compare_label_rates(counts)
        if mode == "review" or not selection.is_selective:
            return selection
        # Only the first detection needs significance, so that the result doesn't alternate.
        pooled_z, class_z = (0, 0) if previous.is_selective else (_POOLED_Z, _CLASS_Z)
        is_detected = (
            selection.rate_ratio <= MAX_RATE_RATIO
            and z_score >= pooled_z
            and not _can_classes_explain_rates(counts, class_z)
        )
        return selection if is_detected else LabelSelection()

    def get_state(self) -> State:
        self._ensure_shape(1)
        return {
            "cohorts": np.array([self._starts, self._ordinals], np.int64),
            "counts": self._counts.copy(),
            "delays": self._delay_counts.copy(),
            "new_delays": self._new_delay_counts.copy(),
        }

    def load_state(self, state: State) -> None:
        self._starts, self._ordinals = state["cohorts"].tolist()
        self._counts, self._delay_counts = state["counts"].copy(), state["delays"].copy()
        self._new_delay_counts = state["new_delays"].copy()

    def _find_cohorts(self, trial_indices: Ints, labels: Ints) -> Ints:
        self._ensure_shape(min(int(labels.max(initial=0)) + 1, _MAX_CLASSES))
        return np.searchsorted(self._starts, trial_indices, side="right") - 1

    def _ensure_shape(self, class_count: int) -> None:
        rows, planes, columns = self._counts.shape
        if rows < len(self._starts) or columns < class_count:
            counts = np.zeros((len(self._starts), planes, max(columns, class_count)), np.int64)
            counts[:rows, :, :columns] = self._counts
            self._counts = counts

    def _add_unlabelled(self, cohorts: Ints, decisions: Ints, count: int) -> None:
        planes = np.where(decisions == NO_INDEX, _UNDECIDED_UNLABELLED, _DECIDED_UNLABELLED)
        np.add.at(self._counts, (cohorts, planes, decisions.clip(0) % _MAX_CLASSES), count)

    def _merge_old_cohorts(self) -> None:
        """Keep cohort sizes in proportion to their age, so that memory is logarithmic."""
        self._ensure_shape(1)
        newest = self._ordinals[-1]
        kept = [
            index
            for index, ordinal in enumerate(self._ordinals)
            if ordinal % (1 << ((newest - ordinal) // _COHORTS_PER_OCTAVE).bit_length()) == 0
        ]
        self._counts = np.add.reduceat(self._counts, kept)
        self._starts = [self._starts[index] for index in kept]
        self._ordinals = [self._ordinals[index] for index in kept]

    def _update_delay_horizon(self) -> int:
        """Return the delay within which `_DELAY_QUANTILE` of the recent labels arrived."""
        self._delay_counts += self._new_delay_counts
        self._new_delay_counts[:] = 0
        cumulative = np.cumsum(self._delay_counts)
        self._delay_counts *= _DELAY_MEMORY / max(cumulative[-1], _DELAY_MEMORY)
        return int(_DELAY_EDGES[np.searchsorted(cumulative, _DELAY_QUANTILE * cumulative[-1])]) - 1


def _select_recent_cohorts(counts: Ints) -> Ints:
    """Of cohorts from newest to oldest, return those that share the newest decided label rate."""
    sums = np.cumsum(counts.sum(axis=2), axis=0).astype(np.float64)
    objects, labelled = sums.sum(axis=1), sums[:, _DECIDED_LABELLED]
    decided = labelled + sums[:, _DECIDED_UNLABELLED]
    is_enough = objects >= np.where(labelled >= _MIN_DECIDED_LABELS, _MIN_OBJECTS, _MAX_OBJECTS)
    is_enough |= (objects >= _MAX_OBJECTS_WITHOUT_DECISION) & (decided == 0)
    stop = int(np.append(is_enough[:-1], True).argmax()) + 1
    while change := _find_rate_change(labelled[:stop], decided[:stop]):
        stop = change
    return counts[:stop]


def _find_rate_change(labelled: Floats, sizes: Floats) -> int:
    """Return the count of cohorts before the largest change, or 0. The counts are cumulative."""
    total = max(sizes[-1], 1)
    rate = labelled[-1] / total
    variances = rate * (1 - rate) * sizes * (total - sizes) / total
    z_scores = np.abs(labelled - rate * sizes) / np.sqrt(variances + 0.5)
    return int(z_scores.argmax()) + 1 if z_scores.max() > _CHANGE_Z else 0


def _compare_label_rates(counts: Floats) -> tuple[LabelSelection, float]:
    """Return the rate ratio and its z-score, stratified by cohort (Mantel and Haenszel 1959)."""
    undecided_labels, decided_labels, decided, undecided = counts.sum(axis=2).T
    decided, undecided = decided + decided_labels, undecided + undecided_labels
    sizes, labels = (decided + undecided).clip(2), decided_labels + undecided_labels
    observed = math.fsum(decided_labels * undecided / sizes)
    expected = math.fsum(undecided_labels * decided / sizes)
    if observed >= expected:
        return LabelSelection(), 0.0
    variances = decided * undecided * labels * (sizes - labels) / (sizes * sizes * (sizes - 1))
    one_label = math.fsum(decided * undecided / sizes) / math.fsum(decided)
    selection = LabelSelection(
        observed / expected if observed >= MIN_RATE_RATIO * expected else 0.0,
        min((expected + one_label) / (observed + one_label), 1 / MIN_RATE_RATIO),
        math.fsum(decided_labels) / math.fsum(decided),
        math.fsum(undecided_labels) / math.fsum(undecided),
    )
    return selection, (expected - observed) / math.sqrt(math.fsum(variances) + 0.25)


def _can_classes_explain_rates(counts: Floats, z_score: float) -> bool:
    """Whether rates by class alone fit `counts`. An unlabelled object has its decided class."""
    unlabelled_decided = counts[:, _DECIDED_UNLABELLED].sum(axis=1)
    unlabelled_undecided = counts[:, _UNDECIDED_UNLABELLED].sum(axis=1)
    shares = (unlabelled_decided / (unlabelled_decided + 2 * unlabelled_undecided + 1))[:, None]
    labels = counts[:, _DECIDED_LABELLED] + counts[:, _UNDECIDED_LABELLED]
    deficits = np.cumsum(labels * shares - counts[:, _DECIDED_LABELLED], axis=0)[-1]
    variances = np.cumsum(labels * shares * (1 - shares), axis=0)[-1]
    is_rejected: Bools = deficits > z_score * np.sqrt(variances + 0.25)
    by_decision = counts[:, _DECIDED_UNLABELLED].sum(axis=0)
    return bool(2 * by_decision[is_rejected].sum() <= by_decision.sum())
