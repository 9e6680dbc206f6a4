"""One shard's series. Gauges come from the snapshot of the last committed step."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal, get_args

from msgspec.structs import asdict

from conformal.arrays import Floats
from streamer.engine.outputs import COUNTER_DESCRIPTIONS, REJECTION_REASONS, StepResult
from streamer.engine.snapshot import EngineSnapshot
from streamer.engine.state.schema import RegionOutcome
from streamer.monitoring.alarm_series import AlarmSeries
from streamer.monitoring.catalogue import Histogram, Sample
from streamer.monitoring.decision_series import DecisionSeries
from streamer.monitoring.feature_series import collect_feature_samples
from streamer.monitoring.level_key_series import LevelKeySeries
from streamer.monitoring.model_series import collect_model_samples
from streamer.monitoring.provisional_series import ProvisionalSeries
from streamer.monitoring.type_series import TypeSeries

ShardState = Literal["recovering", "serving", "stopped"]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_HOUR = 3_600
_DELAYS = (0.1, 1, 5, 15, 60, 300, 900, *(hours * _HOUR for hours in (1, 6, 24, 72, 168, 720)))
_P_VALUES = (0.01, 0.05, *(tenth / 10 for tenth in range(1, 11)))
_BUCKETS = {
    "conformal_region_size": (0, 1, 2, 3, 4, 5, 7, 10, 20, 50, 100, 1_000),
    "conformal_p_value": _P_VALUES,
    "conformal_outlier_p_value": _P_VALUES,
    "streamer_label_delay_seconds": _DELAYS,
    "streamer_latency_seconds": (*_SECONDS, _HOUR),
    "streamer_step_seconds": _SECONDS,
    "streamer_commit_seconds": _SECONDS,
}
_COUNTERS = (
    "conformal_batch_trials",
    "conformal_batch_errors",
    "conformal_batch_expected_errors",
    "conformal_warming_up",
    "conformal_training_only_examples",
    "streamer_records",
    "streamer_recoveries",
    *(f"streamer_{name}" for name in COUNTER_DESCRIPTIONS),
)


class ShardSeries:
    def __init__(self, shard: int, max_types: int) -> None:
        self.state: ShardState = "recovering"
        self.lag: dict[str, int] = {}
        self._labels = {"shard": str(shard)}
        self._types = TypeSeries(self._labels, max_types)
        self._alarms = AlarmSeries(self._labels, max_types)
        self._decisions = DecisionSeries(self._labels, max_types)
        self._provisional = ProvisionalSeries(self._labels)
        self._counters = dict.fromkeys(_COUNTERS, 0.0)
        self._outcomes = Counter(dict.fromkeys(get_args(RegionOutcome), 0))
        self._dead_letters = Counter[str](dict.fromkeys(REJECTION_REASONS, 0))
        self._histograms = {name: Histogram(bounds) for name, bounds in _BUCKETS.items()}
        self._gauges = {"streamer_checkpoint_bytes": 0.0}
        self._snapshot: EngineSnapshot | None = None
        self._level_keys = LevelKeySeries(self._labels)
        self._uncovered_since: float | None = None

    def finish_recovery(self, snapshot: EngineSnapshot, seconds: float, event_count: int) -> None:
        self.state = "serving"
        self._counters["streamer_recoveries"] += 1
        self._gauges["streamer_recovery_duration_seconds"] = seconds
        self._gauges["streamer_recovery_events"] = event_count
        if event_count:
            timestamp = self._gauges.get("streamer_checkpoint_timestamp_seconds")
            self._uncovered_since = timestamp or self._uncovered_since or time.time()
        self._snapshot = snapshot
        self._types.finish_recovery(snapshot)

    def record_step(self, result: StepResult) -> None:
        self._snapshot = result.snapshot
        self._types.record_step(result)
        self._alarms.record_step(result)
        self._decisions.record_step(result)
        self._provisional.record_step(result.snapshot)
        self._level_keys.record_step(result.snapshot)
        self._uncovered_since = self._uncovered_since or time.time()
        counters, histograms = self._counters, self._histograms
        for name, count in result.counts.items():
            counters[f"streamer_{name}"] += count
        self._dead_letters.update([rejection.reason for rejection in result.rejections])
        self._outcomes.update([prediction.outcome for prediction in result.predictions])

        objects = [member for prediction in result.predictions for member in prediction.objects]
        counters["conformal_warming_up"] += sum([member.warming_up for member in objects])
        histograms["conformal_region_size"].observe([len(member.region) for member in objects])
        histograms["conformal_outlier_p_value"].observe(
            [each.outlier_p_value for each in objects if each.outlier_p_value is not None]
        )
        examples = result.example_trials
        histograms["conformal_p_value"].observe(examples.smoothed_p_values[examples.calibrates])
        counters["conformal_training_only_examples"] += int((~examples.calibrates).sum())
        delays = result.prediction_trials.delays_ms / 1000
        histograms["streamer_label_delay_seconds"].observe(delays)

        batches = result.batch_trials
        counters["conformal_batch_trials"] += len(batches)
        counters["conformal_batch_errors"] += sum([batch.error for batch in batches])
        counters["conformal_batch_expected_errors"] += sum([batch.level or 0 for batch in batches])

    def record_commit(self, latencies: Floats, step_seconds: float, commit_seconds: float) -> None:
        self._counters["streamer_records"] += len(latencies)
        self._histograms["streamer_latency_seconds"].observe(latencies)
        self._histograms["streamer_step_seconds"].observe([step_seconds])
        self._histograms["streamer_commit_seconds"].observe([commit_seconds])

    def record_checkpoint(self, size_bytes: int, seconds: float, timestamp: float) -> None:
        self._gauges["streamer_checkpoint_bytes"] = size_bytes
        self._gauges["streamer_checkpoint_duration_seconds"] = seconds
        self._gauges["streamer_checkpoint_timestamp_seconds"] = timestamp
        self._uncovered_since = None

    def collect_samples(self) -> Iterator[Sample]:
        labels = self._labels
        for state in get_args(ShardState):
            yield "streamer_shard_state", labels | {"state": state}, state == self.state
        for name, value in self._counters.items():
            yield f"{name}_total", labels, value
        for name, value in self._gauges.items():
            yield name, labels, value
        for name, key, values in (
            ("conformal_predictions_total", "outcome", self._outcomes),
            ("streamer_dead_letters_total", "reason", self._dead_letters),
            ("streamer_lag_records", "topic", self.lag),
        ):
            yield from ((name, labels | {key: text}, value) for text, value in values.items())
        for name, histogram in self._histograms.items():
            yield from histogram.collect_samples(name, labels)
        # An idle shard needs no new checkpoint, so its age doesn't grow.
        age = time.time() - self._uncovered_since if self._uncovered_since else 0
        yield "streamer_checkpoint_age_seconds", labels, age
        if snapshot := self._snapshot:
            settings, sizes = snapshot.settings, snapshot.sizes
            yield "streamer_config_info", labels | {"config": settings.compute_config_hash()}, 1
            yield from ((f"streamer_{name}", labels, size) for name, size in asdict(sizes).items())
            selection = snapshot.label_selection
            yield "conformal_selective_labels", labels, selection.is_selective
            yield "conformal_label_rate_ratio", labels, selection.rate_ratio
            yield from self._types.collect_samples(snapshot)
            yield from self._alarms.collect_samples(snapshot)
            yield from self._decisions.collect_samples(snapshot)
            yield from self._provisional.collect_samples(snapshot)
            yield from self._level_keys.collect_samples(snapshot)
            yield from collect_model_samples(snapshot, labels)
            yield from collect_feature_samples(snapshot.features, labels)
