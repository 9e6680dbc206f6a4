"""The service's Prometheus metrics. Shard threads write them, and HTTP threads read them."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike
from prometheus_client import CollectorRegistry, Metric, ProcessCollector

from streamer import __version__
from streamer.config.monitoring import MetricsSettings
from streamer.engine.outputs import StepResult
from streamer.engine.snapshot import EngineSnapshot
from streamer.monitoring.catalogue import Sample, group_into_families
from streamer.monitoring.health import Health
from streamer.monitoring.shard_series import ShardSeries

FAILURE_KINDS = ("commit", "poll", "checkpoint", "recovery", "decoder")


class Metrics:
    """A shard has series from `start_recovery` to `drop_shard`. Later reports are ignored."""

    def __init__(self, settings: MetricsSettings, shard_count: int = 1) -> None:
        self.settings = settings
        self.health = Health(settings)
        self._shard_count = shard_count
        self._shards: dict[int, ShardSeries] = {}
        self._failures = Counter(dict.fromkeys(FAILURE_KINDS, 0))
        self._lock = threading.Lock()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def start_recovery(self, shard: int) -> None:
        """Create the shard's series if needed. Existing counters keep their values."""
        with self._lock:
            if shard not in self._shards:
                self._shards[shard] = ShardSeries(shard, self.settings.max_types)
            self._shards[shard].state = "recovering"

    def finish_recovery(
        self, snapshot: EngineSnapshot, duration_seconds: float, event_count: int
    ) -> None:
        with self._lock:
            if series := self._shards.get(snapshot.shard):
                series.finish_recovery(snapshot, duration_seconds, event_count)

    def mark_stopped(self, shard: int) -> None:
        """Report that the shard needs an operator."""
        with self._lock:
            if series := self._shards.get(shard):
                series.state = "stopped"

    def drop_shard(self, shard: int) -> None:
        """Remove a revoked shard's series."""
        with self._lock:
            self._shards.pop(shard, None)

    def record_step(self, result: StepResult) -> None:
        """Count a step's outputs, after its commit: an aborted step is recomputed."""
        with self._lock:
            if series := self._shards.get(result.snapshot.shard):
                series.record_step(result)

    def record_commit(
        self, shard: int, record_times_ms: ArrayLike, step_seconds: float, commit_seconds: float
    ) -> None:
        """Record a committed step's durations, and the latency of each input record."""
        latencies = np.maximum(time.time() - np.asarray(record_times_ms) / 1000, 0)
        with self._lock:
            if series := self._shards.get(shard):
                series.record_commit(latencies, step_seconds, commit_seconds)

    def record_lag(self, shard: int, records_by_topic: Mapping[str, int]) -> None:
        with self._lock:
            if series := self._shards.get(shard):
                series.lag.update(records_by_topic)

    def record_checkpoint(
        self, shard: int, size_bytes: int, seconds: float = 0.0, timestamp_ms: int | None = None
    ) -> None:
        """Record a checkpoint written now, or at `timestamp_ms` if recovery found it."""
        timestamp = time.time() if timestamp_ms is None else timestamp_ms / 1000
        with self._lock:
            if series := self._shards.get(shard):
                series.record_checkpoint(size_bytes, seconds, timestamp)

    def record_failure(self, kind: str) -> None:
        """Count a non-fatal failure. `kind` is one of FAILURE_KINDS."""
        with self._lock:
            self._failures[kind] += 1

    def get_unready_reason(self) -> str | None:
        reasons = [
            f"shard {shard} is {series.state}"
            for shard, series in self._shards.copy().items()
            if series.state != "serving"
        ]
        return "; ".join(reasons) or self.health.get_unready_reason()

    def collect(self) -> Iterator[Metric]:
        samples: list[Sample] = [
            ("streamer_info", {"version": __version__}, 1),
            ("streamer_ready", {}, self.get_unready_reason() is None),
            ("streamer_shards", {}, self._shard_count),
        ]
        with self._lock:
            samples += [
                ("streamer_failures_total", {"kind": kind}, count)
                for kind, count in self._failures.items()
            ]
            for series in self._shards.values():
                samples += series.collect_samples()
        return group_into_families(samples)
