"""The series that are labelled by type, and the limit on their number."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from conformal.arrays import Ints
from conformal.settings import MAX_LABEL_INDICES
from streamer.engine.counters import TRIAL_COLUMNS, TrialCounters, build_trial_rows
from streamer.engine.outputs import StepResult, Trials
from streamer.engine.snapshot import EngineSnapshot
from streamer.monitoring.catalogue import Labels, Sample, truncate_label_value

RECENT_TRIALS = 1_000

# `overflow` distinguishes these series from those of a type named "other".
_OVERFLOW = {"type": "other", "label": "other", "overflow": "true"}
_SOURCES = ("prediction", "example")


class TypeSeries:
    """Assigns a slot to the first `max_pairs` (type, label) pairs. The others share slot 0."""

    def __init__(self, labels: Labels, max_pairs: int) -> None:
        self._labels = labels
        self._max_pairs = max_pairs
        self._slots: dict[tuple[str, str], int] = {}
        # The last column counts the trials that calibrate: only they enter the ring buffers.
        self._counters = {source: TrialCounters(len(TRIAL_COLUMNS) + 1) for source in _SOURCES}
        # A ring buffer for each source and slot.
        self._recent_errors = {
            source: np.zeros((max_pairs + 1, RECENT_TRIALS), np.bool_) for source in _SOURCES
        }
        self._buffer: list[tuple[Trials, Trials]] = []  # counted in bulk
        self._type_names: tuple[str, ...] = ()
        self._label_names: tuple[str, ...] = ()

    def finish_recovery(self, snapshot: EngineSnapshot) -> None:
        self._flush()  # The buffer's indices refer to the previous Engine's names.
        self._register_names(snapshot, 0)

    def record_step(self, result: StepResult) -> None:
        snapshot, known = result.snapshot, (len(self._type_names), len(self._label_names))
        if known != (len(snapshot.type_names), len(snapshot.labels)):
            self._register_names(snapshot, len(self._type_names))
        if len(result.prediction_trials) or len(result.example_trials):
            self._buffer.append((result.prediction_trials, result.example_trials))
            if len(self._buffer) >= 64:
                self._flush()

    def collect_samples(self, snapshot: EngineSnapshot) -> Iterator[Sample]:
        self._flush()
        yield "conformal_types", self._labels, len(snapshot.type_names)
        if snapshot.settings.has_adaptive_levels:
            yield "conformal_error_budget", self._labels, snapshot.settings.model.error_budget
        for index, name in enumerate(snapshot.type_names[: self._max_pairs]):
            labels = self._labels | {"type": truncate_label_value(name)}
            yield "conformal_significance", labels, float(snapshot.levels[index])
            effective_level = float(snapshot.effective_levels[index])
            yield "conformal_effective_significance", labels, effective_level
            yield "conformal_excess_errors", labels, float(snapshot.excess_errors[index])
            yield "conformal_type_examples", labels, int(snapshot.type_sizes[index])
        slot_labels = {
            slot: {"type": truncate_label_value(name), "label": truncate_label_value(label)}
            for (name, label), slot in self._slots.items()
        }
        if len(self._slots) == self._max_pairs:
            slot_labels[0] = _OVERFLOW
        for source, counters in self._counters.items():
            sums = counters.get_sums(len(self._slots) + 1).tolist()
            for slot, pair_labels in slot_labels.items():
                labels = self._labels | pair_labels | {"source": source}
                for name, total in zip(TRIAL_COLUMNS, sums[slot][:-1], strict=True):
                    yield f"conformal_{name}_total", labels, total
                trial_count = min(sums[slot][-1], RECENT_TRIALS)
                if trial_count and snapshot.label_selection.has_estimate:
                    error_count = np.count_nonzero(self._recent_errors[source][slot])
                    yield "conformal_error_rate", labels, error_count / trial_count

    def _register_names(self, snapshot: EngineSnapshot, first_new_type: int) -> None:
        """Create known series at zero: otherwise Prometheus misses their first increase."""
        self._type_names, self._label_names = snapshot.type_names, snapshot.labels
        type_count, label_count = len(self._type_names), len(self._label_names)
        if "label" in snapshot.settings.model.taxonomy:
            for index in range(first_new_type, min(type_count, self._max_pairs)):
                self._assign_slot(index, snapshot.type_labels[index] or 0)
        elif type_count * label_count <= self._max_pairs:  # or unused pairs would fill the slots
            for index, label in product(range(type_count), range(label_count)):
                self._assign_slot(index, label)

    def _assign_slot(self, type_index: int, label_index: int) -> int:
        pair = self._type_names[type_index], self._label_names[label_index]
        if len(self._slots) < self._max_pairs:
            return self._slots.setdefault(pair, len(self._slots) + 1)
        return self._slots.get(pair, 0)

    def _flush(self) -> None:
        for source, steps in zip(_SOURCES, zip(*self._buffer, strict=True), strict=False):
            trials = Trials.concatenate(list(steps))
            pairs, inverse = np.unique(
                trials.types * MAX_LABEL_INDICES + trials.labels, return_inverse=True
            )
            slots = [self._assign_slot(*divmod(pair, MAX_LABEL_INDICES)) for pair in pairs.tolist()]
            self._add_trials(source, np.array(slots, np.int64)[inverse], trials)
        self._buffer.clear()

    def _add_trials(self, source: str, slots: Ints, trials: Trials) -> None:
        counters, order = self._counters[source], np.argsort(slots, kind="stable")
        order = order[trials.calibrates[order]]
        rows = slots[order]
        earlier_counts = counters.get_sums(len(self._slots) + 1)[rows, -1].astype(np.int64)
        positions = earlier_counts + np.arange(len(rows)) - rows.searchsorted(rows)
        self._recent_errors[source][rows, positions % RECENT_TRIALS] = trials.errors[order]
        weighted = build_trial_rows(trials) * trials.weights[:, None]
        counters.add(slots, np.column_stack([weighted, trials.calibrates]))
