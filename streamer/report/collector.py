"""Aggregates the step results of all shards, in memory that doesn't grow with the stream."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from conformal.arrays import Bools, Floats, Ints
from streamer.engine.alarm_monitor import ALARM_KINDS
from streamer.engine.counters import TrialCounters, build_trial_rows
from streamer.engine.events import Position
from streamer.engine.outputs import Prediction, Rejection, StepResult, Trials
from streamer.engine.settings import EngineSettings
from streamer.engine.snapshot import EngineSnapshot
from streamer.engine.state.schema import AlarmKind
from streamer.report.decisions import DecisionStatistics
from streamer.report.levels import LevelStatistics
from streamer.report.sketches import CumulativeCurve, PeakSampler, PValueHistogram

MAX_CHARTED_TYPES = 48
MAX_SHOWN_REJECTIONS = 3  # for each reason
_MAX_SETTINGS = 20


class TrialCounts(NamedTuple):
    """Sums over trials: TRIAL_COLUMNS, then the extra columns of `_build_rows`."""

    trials: float
    errors: float
    multiple: float
    empty: float
    expected_errors: float
    region_sizes: float = 0
    new_labels: float = 0  # trials of labels that were unknown or provisional at prediction time
    new_label_errors: float = 0
    new_label_levels: float = 0
    late: float = 0  # evaluated after the model had grown by over 5%
    weighted_trials: float = 0  # those whose weight isn't 1
    weight: float = 0  # This and the rest are sums of the trials' weights.
    error_weight: float = 0
    multiple_weight: float = 0
    empty_weight: float = 0
    region_size_weight: float = 0
    new_label_weight: float = 0
    new_label_error_weight: float = 0
    squared_weight: float = 0
    squared_error_weight: float = 0


class NamedCounters:
    """TrialCounters keyed by name, since each shard has its own type and label indices."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}
        self._counters = TrialCounters(len(TrialCounts._fields))

    def add(self, indices: Ints, names: Sequence[str], rows: Floats) -> None:
        present, inverse = np.unique(indices, return_inverse=True)
        shared = [self._indices.setdefault(names[i], len(self._indices)) for i in present.tolist()]
        self._counters.add(np.array(shared)[inverse], rows)

    def get_counts(self) -> dict[str, TrialCounts]:
        sums = self._counters.get_sums(len(self._indices)).tolist()
        return {name: TrialCounts(*sums[index]) for name, index in self._indices.items()}


@dataclass
class ChartData:
    curve: CumulativeCurve = field(
        default_factory=lambda: CumulativeCurve(len(TrialCounts._fields))
    )
    p_values: PValueHistogram = field(default_factory=PValueHistogram)

    def add(self, trials: Trials, rows: Floats, mask: Bools) -> None:
        mask = mask & trials.calibrates  # These represent all objects without weights.
        if not mask.any():
            return
        self.curve.add(rows[mask])
        self.p_values.add(trials.p_values[mask & trials.active])


class TrialStatistics:
    """The trials of one source: published predictions, or learned examples."""

    def __init__(self, with_charts: bool) -> None:
        self.trial_count = 0
        self.label_runs = 0  # sequences of trials with the same label
        self._last_label = -1
        self.types, self.labels = NamedCounters(), NamedCounters()
        self.overall_chart = ChartData()
        self.type_charts: dict[str, ChartData] = {}  # of the first types to appear
        self._with_charts = with_charts

    def add(self, snapshot: EngineSnapshot, trials: Trials) -> None:
        if not len(trials):
            return
        self.trial_count += len(trials)
        self.label_runs += int(np.count_nonzero(np.diff(trials.labels, prepend=self._last_label)))
        self._last_label = int(trials.labels[-1])
        rows = _build_rows(trials)
        self.types.add(trials.types, snapshot.type_names, rows)
        self.labels.add(trials.labels, snapshot.labels, rows)
        if not self._with_charts:
            return
        self.overall_chart.add(trials, rows, np.ones(len(trials), bool))
        for index in dict.fromkeys(trials.types[trials.calibrates].tolist()):
            name = snapshot.type_names[index]
            if name not in self.type_charts and len(self.type_charts) < MAX_CHARTED_TYPES:
                self.type_charts[name] = ChartData()
            if name in self.type_charts:
                self.type_charts[name].add(trials, rows, trials.types == index)


class ResultCollector:
    """Takes each StepResult in order. `with_charts` also keeps the report's chart data."""

    def __init__(self, with_charts: bool = False) -> None:
        self._with_charts = with_charts
        self.snapshots: dict[int, EngineSnapshot] = {}  # each shard's latest
        self.settings: deque[EngineSettings] = deque(maxlen=_MAX_SETTINGS)
        self.published, self.examples = TrialStatistics(with_charts), TrialStatistics(with_charts)
        self.levels = LevelStatistics()
        self.decisions = DecisionStatistics()
        self.predictions = 0
        self.region_sizes: Counter[int] = Counter()  # of published objects
        self.warm_region_sizes: Counter[int] = Counter()
        self.seen_objects = 0
        self.batches: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.rejections: Counter[str] = Counter()
        self.first_rejections: dict[str, list[str]] = {}
        # By shard. An Engine restored from a checkpoint has alarms from before the run.
        self.first_examples: dict[int, int] = {}
        self.earlier_alarms: dict[int, Counter[AlarmKind]] = {}
        self.evidence = PeakSampler()  # each kind's maximum, by examples learned
        self.times_ms: tuple[int, int] | None = None  # of the first and last trial

    def add(self, result: StepResult) -> None:
        snapshot = self.snapshots[result.snapshot.shard] = result.snapshot
        if snapshot.settings not in self.settings:
            self.settings.append(snapshot.settings)
        self._add_predictions(result.predictions)
        self.published.add(snapshot, result.prediction_trials)
        self.examples.add(snapshot, result.example_trials)
        self.levels.add(result)
        self.decisions.add(result)
        for batch in result.batch_trials:
            self.batches[batch.outcome] += 1
            self.batches["errors"] += batch.error
        self.counts.update(result.counts)
        for rejection in result.rejections:
            self._add_rejection(rejection)
        self._add_alarms(result)

    def _add_predictions(self, predictions: Sequence[Prediction]) -> None:
        objects = [member for prediction in predictions for member in prediction.objects]
        self.predictions += len(predictions)
        self.region_sizes.update([len(member.region) for member in objects])
        self.warm_region_sizes.update([len(o.region) for o in objects if not o.warming_up])
        self.seen_objects += sum([member.seen for member in objects])

    def _add_rejection(self, rejection: Rejection) -> None:
        self.rejections[rejection.reason] += 1
        first = self.first_rejections.setdefault(rejection.reason, [])
        if len(first) < MAX_SHOWN_REJECTIONS:
            first.append(f"{describe_source(rejection.event.source)}: {rejection.message}")

    def _add_alarms(self, result: StepResult) -> None:
        trials = [each for each in (result.prediction_trials, result.example_trials) if len(each)]
        if not trials:
            shard, alarms = result.snapshot.shard, result.snapshot.alarms
            if result.alarm_changes and shard not in self.first_examples:  # without labels
                in_run = Counter(c.kind for c in result.alarm_changes if c.firing)
                self.first_examples[shard] = result.alarm_changes[0].examples
                self.earlier_alarms[shard] = Counter(alarms.raised_counts) - in_run
            if self._with_charts and result.predictions and shard in self.first_examples:
                self.evidence.add(self.examples.trial_count, [*map(self._find_peak, ALARM_KINDS)])
            return
        times = [int(each.times_ms[end]) for each in trials for end in (0, -1)]
        times += self.times_ms or ()
        self.times_ms = min(times), max(times)
        shard, alarms = result.snapshot.shard, result.snapshot.alarms
        if shard not in self.first_examples:
            first = min(int(each.examples_at_label[0]) for each in trials)
            first = min([first, *(change.examples for change in result.alarm_changes)])
            in_run = Counter(c.kind for c in alarms.history if c.firing and c.examples >= first)
            self.first_examples[shard] = first
            self.earlier_alarms[shard] = Counter(alarms.raised_counts) - in_run
        if self._with_charts:
            self.evidence.add(self.examples.trial_count, [*map(self._find_peak, ALARM_KINDS)])

    def _find_peak(self, kind: AlarmKind) -> float:
        evidence = (each.alarms.evidence[kind] for each in self.snapshots.values())
        return max(float(values.max(initial=0)) for values in evidence)


def describe_source(source: Position | str) -> str:
    if isinstance(source, str):
        return source
    return f"{source.topic}, partition {source.partition}, offset {source.offset}"


def _build_rows(trials: Trials) -> Floats:
    growth, is_new = trials.examples_at_label - trials.examples_seen, ~trials.active
    is_late = (growth > 1) & (20 * growth > trials.examples_seen)
    sizes, errors, weights = trials.region_sizes, trials.errors, trials.weights
    columns = sizes, is_new, errors & is_new, trials.levels * is_new, is_late, weights != 1
    factors = 1, errors, sizes > 1, sizes == 0, *columns[:3], weights, errors * weights
    return build_trial_rows(trials, *columns, *(weights * factor for factor in factors))
