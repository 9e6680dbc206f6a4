"""The Engine's alarms. They are part of its state, so they survive restarts and show in replays."""

from collections import deque
from typing import get_args

import numpy as np

from conformal.alarms.calibration import CalibrationAlarm
from conformal.alarms.detector import AlarmTransition, ChangeDetector
from conformal.alarms.drift import DriftAlarm
from conformal.alarms.input_drift import InputDriftAlarm
from conformal.alarms.label_shares import LabelShares
from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import Ints, State
from streamer.engine.outputs import ObjectObservations, Trials
from streamer.engine.snapshot import AlarmSnapshot
from streamer.engine.state.schema import UNTYPED_ALARM_KINDS, AlarmChange, AlarmKind

ALARM_KINDS: tuple[AlarmKind, ...] = get_args(AlarmKind)

# False alarms in a million trials, of all types together: one in all that need labels.
FALSE_ALARM_BUDGET: dict[AlarmKind, float] = {
    "calibration": 0.5,
    "drift": 0.25,
    "pooled_drift": 0.25,
    "input_drift": 0.5,  # in a million objects
}
HISTORY_LENGTH = 500  # for each kind

_DAY_MS = 86_400_000


class AlarmMonitor:
    def __init__(self) -> None:
        self._calibration = CalibrationAlarm(1e6 / FALSE_ALARM_BUDGET["calibration"])
        self._drift = DriftAlarm(1e6 / FALSE_ALARM_BUDGET["drift"])
        self._pooled_drift = DriftAlarm(1e6 / FALSE_ALARM_BUDGET["pooled_drift"])
        self._input_drift = InputDriftAlarm(1e6 / FALSE_ALARM_BUDGET["input_drift"])
        self.alarms: dict[AlarmKind, ChangeDetector] = {
            "calibration": self._calibration,
            "drift": self._drift,
            "pooled_drift": self._pooled_drift,
            "input_drift": self._input_drift,
        }
        self.label_shares = LabelShares()
        self.raised_counts = dict.fromkeys(ALARM_KINDS, 0)
        # By kind, since the order between kinds depends on the step size.
        self._changes = {kind: deque[AlarmChange](maxlen=HISTORY_LENGTH) for kind in ALARM_KINDS}
        self._history: tuple[AlarmChange, ...] | None = None  # a cache

    def observe_trials(self, predictions: Trials, examples: Trials) -> list[AlarmChange]:
        """Return the alarms that these trials raise or clear."""
        changes = self._observe_predictions(predictions) if len(predictions) else []
        changes += self._observe_examples(examples) if len(examples) else []
        return self._record_changes(changes)

    def observe_objects(self, observations: list[ObjectObservations]) -> list[AlarmChange]:
        """Return the changes of the input drift alarm."""
        changes = []
        for part in observations:
            for row, _, firing in self._input_drift.observe_objects(
                part.outlier_p_values,
                part.calibration_sizes,
                part.p_values,
                part.type_sizes,
                part.level,
            ):
                requests = [each for each in part.requests for _ in each.batch.members]
                request = requests[part.member_indices[row]]
                time_ms, examples_seen = request.batch.timestamp_ms, request.examples_seen
                changes.append(AlarmChange("input_drift", None, firing, time_ms, examples_seen))
        return self._record_changes(changes)

    def _record_changes(self, changes: list[AlarmChange]) -> list[AlarmChange]:
        for change in changes:
            self.raised_counts[change.kind] += change.firing
            self._changes[change.kind].append(change)
            self._history = None
        return changes

    def get_history(self) -> tuple[AlarmChange, ...]:
        """Return the latest changes, oldest first."""
        if self._history is None:
            changes = [change for each in self._changes.values() for change in each]
            self._history = tuple(sorted(changes, key=lambda change: change.examples))
        return self._history

    def take_snapshot(self, type_count: int, label_count: int) -> AlarmSnapshot:
        return AlarmSnapshot(
            {kind: alarm.get_firing_types() for kind, alarm in self.alarms.items()},
            {
                kind: alarm.get_evidence(1 if kind in UNTYPED_ALARM_KINDS else type_count)
                for kind, alarm in self.alarms.items()
            },
            dict(self.raised_counts),
            self.get_history(),
            self.label_shares.get_recent_shares(label_count),
            self.label_shares.get_lifetime_shares(label_count),
        )

    def get_state(self) -> State:
        state = {"log": encode_as_array((self.raised_counts, self.get_history()))}
        for kind, alarm in self.alarms.items():
            state |= add_prefix(kind, alarm.get_state())
        return state | add_prefix("label_shares", self.label_shares.get_state())

    def load_state(self, state: State) -> None:
        for kind, alarm in self.alarms.items():
            alarm.load_state(select_prefix(kind, state))
        self.label_shares.load_state(select_prefix("label_shares", state))
        raised_counts, history = decode_from_array(
            state["log"], tuple[dict[AlarmKind, int], list[AlarmChange]]
        )
        self.raised_counts |= raised_counts
        for change in history:
            self._changes[change.kind].append(change)
        self._history = None

    def _observe_predictions(self, trials: Trials) -> list[AlarmChange]:
        rows = np.flatnonzero(trials.active & trials.calibrates)
        # An empty exact region is an error for all its members. Counting only those whose own
        # p-value is at most the level removes that correlation.
        errors = trials.errors & (~trials.bounded | (trials.p_values <= trials.levels))
        transitions = self._calibration.observe_trials(
            trials.types[rows],
            errors[rows],
            trials.levels[rows],
            type_sizes=trials.type_sizes[rows],
            examples_seen=trials.examples_seen[rows],
            examples_at_label=trials.examples_at_label[rows],
            days=trials.times_ms[rows] // _DAY_MS,
        )
        return _build_changes("calibration", transitions, trials, rows)

    def _observe_examples(self, trials: Trials) -> list[AlarmChange]:
        self.label_shares.observe_labels(trials.labels[trials.calibrates])
        rows = np.flatnonzero(trials.active & trials.calibrates)
        types, p_values = trials.types[rows], trials.smoothed_p_values[rows]
        by_type = self._drift.observe_p_values(types, p_values, trials.times_ms[rows] // _DAY_MS)
        pooled = self._pooled_drift.observe_p_values(np.zeros_like(types), p_values)
        changes = _build_changes("drift", by_type, trials, rows)
        return changes + _build_changes("pooled_drift", pooled, trials, rows)


def _build_changes(
    kind: AlarmKind, transitions: list[AlarmTransition], trials: Trials, rows: Ints
) -> list[AlarmChange]:
    return [
        AlarmChange(
            kind,
            None if kind == "pooled_drift" else type_,
            firing,
            int(trials.times_ms[rows[row]]),
            int(trials.examples_at_label[rows[row]]),
        )
        for row, type_, firing in transitions
    ]
