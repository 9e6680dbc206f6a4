"""The name, kind and help text of every metric, and helpers for building samples."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from streamer.engine.outputs import COUNTER_DESCRIPTIONS

Labels: TypeAlias = dict[str, str]
Sample: TypeAlias = tuple[str, Labels, float]

MAX_NAME_LENGTH = 200

_COUNTERS = {
    "conformal_trials": "Regions evaluated against their true label, weighted if selective.",
    "conformal_errors": "Evaluated regions without the true label.",
    "conformal_expected_errors": "Sum of the significance levels of evaluated regions.",
    "conformal_multiple": "Evaluated regions with more than one label.",
    "conformal_empty": "Evaluated regions with no label.",
    "conformal_batch_trials": "Batches evaluated after all their labels arrived.",
    "conformal_batch_errors": "Batches whose joint region excluded the true labelling.",
    "conformal_batch_expected_errors": "Sum of the significance levels of evaluated batches.",
    "conformal_predictions": "Published predictions, by the outcome of the joint region.",
    "conformal_decisions": "Decided objects, by decided label.",
    "conformal_undecided": "Objects that were left for review.",
    "conformal_decision_trials": "Decisions that got their true label.",
    "conformal_decision_errors": "Labelled decisions that were wrong.",
    "conformal_decision_weighted_trials": "Sum of labelled decisions' inverse label rates.",
    "conformal_decision_weighted_errors": "Sum of wrong decisions' inverse label rates.",
    "conformal_warming_up": "Objects predicted while some type had too few examples.",
    "conformal_training_only_examples": "Examples that train the model, but don't calibrate it.",
    "conformal_alarms_raised": "Alarms raised, over all types.",
    "conformal_feature_records": "Accepted objects and examples with named features.",
    "conformal_feature_missing": "Those of them in which the feature is missing.",
    "streamer_records": "Input records in committed steps.",
    "streamer_dead_letters": "Rejected records, by reason.",
    "streamer_recoveries": "Recoveries of the shard on this worker.",
    "streamer_failures": "Non-fatal failures, by kind.",
    **{f"streamer_{name}": help_text for name, help_text in COUNTER_DESCRIPTIONS.items()},
}
_GAUGES = {
    "conformal_error_rate": "Error rate over the last 1,000 trials.",
    "conformal_selective_labels": "1 while undecided objects get labels more often than decided.",
    "conformal_label_rate_ratio": "Decided over undecided label rate. At 0, errors are unknown.",
    "conformal_significance": "The type's configured significance level.",
    "conformal_effective_significance": "The level that the type's next prediction gets.",
    "conformal_excess_errors": "Errors above the type's level that it hasn't yet recovered.",
    "conformal_error_budget": "The excess at which a level is 0. Absent with fixed levels.",
    "conformal_decision_max_error_rate": "A configured limit. The overall one has no label.",
    "conformal_decision_effective_max_error_rate": "The limit, as lowered by its error budget.",
    "conformal_decision_excess_errors": "Errors above the limit that aren't yet recovered.",
    "conformal_decision_attainable_share": "The share that this overall limit would automate.",
    "conformal_selected_models": "Estimators for which an automatic measure chose the model.",
    "conformal_type_examples": "Stored examples of the type.",
    "conformal_alarm": "1 while the type's alarm is firing.",
    "conformal_alarm_evidence": "Log evidence divided by its threshold: the alarm fires at 1.",
    "conformal_alarms_firing": "Types whose alarm is firing, including types without series.",
    "conformal_label_share": "The label's frequency in the last 2,000 examples, or in all.",
    "conformal_level_key_unmatched": "1 while the key of significance_by_type matches no type.",
    "conformal_provisional_labels": "Labels that have no guarantee yet.",
    "conformal_provisional_examples": "Stored examples of the provisional label.",
    "conformal_features": "Named features in the shard's schema.",
    "conformal_types": "Types registered in the shard.",
    "streamer_info": "The release, as a label.",
    "streamer_config_info": "The configuration hash in the shard's predictions, as a label.",
    "streamer_ready": "1 while /readyz passes.",
    "streamer_shards": "Shards in the application, over all workers.",
    "streamer_shard_state": "1 for the shard's current state on this worker.",
    "streamer_examples": "Stored examples.",
    "streamer_example_bytes": "Memory used by stored examples.",
    "streamer_open_batches": "Batches waiting for members.",
    "streamer_open_objects": "Objects in open batches.",
    "streamer_pending_predictions": "Predictions waiting for their label.",
    "streamer_pending_share": "Fraction of predictions buffered for the label join.",
    "streamer_waiting_labels": "Labels waiting for their object.",
    "streamer_remembered_ids": "Ids in the deduplication window.",
    "streamer_pending_fits": "Fits that are in training or wait for the training process.",
    "streamer_lag_records": "Unread input records.",
    "streamer_checkpoint_timestamp_seconds": "Unix time of the latest checkpoint.",
    "streamer_checkpoint_age_seconds": "Age of the oldest step that no checkpoint covers, or 0.",
    "streamer_checkpoint_bytes": "Size of the latest checkpoint.",
    "streamer_checkpoint_duration_seconds": "Time taken to write the latest checkpoint.",
    "streamer_recovery_duration_seconds": "Duration of the last recovery.",
    "streamer_recovery_events": "Journal events that the last recovery replayed.",
}
_HISTOGRAMS = {
    "conformal_region_size": "Labels in each published object's region.",
    "conformal_p_value": "Smoothed p-values of examples: uniform if there is no drift.",
    "conformal_outlier_p_value": "Outlier p-values of objects: uniform if there is no drift.",
    "streamer_label_delay_seconds": "Event time from a prediction to its label.",
    "streamer_latency_seconds": "Time from an input record's timestamp to its commit.",
    "streamer_step_seconds": "Time to compute a step.",
    "streamer_commit_seconds": "Time to write and commit a step's transaction.",
}


def group_into_families(samples: Iterable[Sample]) -> Iterator[Metric]:
    """Group samples by metric. A name that isn't in the catalogue is a bug."""
    metrics: list[Metric] = []
    by_sample_name: dict[str, Metric] = {}
    for kind, help_texts, suffixes in (
        ("counter", _COUNTERS, ["_total"]),
        ("gauge", _GAUGES, [""]),
        ("histogram", _HISTOGRAMS, ["_bucket", "_count", "_sum"]),
    ):
        for name, help_text in help_texts.items():
            metrics.append(Metric(name, help_text, kind))
            by_sample_name |= {name + suffix: metrics[-1] for suffix in suffixes}
    for name, labels, value in samples:
        by_sample_name[name].add_sample(name, labels, value)
    return iter(metrics)


def truncate_label_value(name: str) -> str:
    """Truncate a long name, appending a hash that keeps it distinct."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[:MAX_NAME_LENGTH]}…{hashlib.sha256(name.encode()).hexdigest()[:12]}"


class Histogram:
    """Buffers arrays of values and bins them in bulk, unlike prometheus_client's histogram."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = np.array([*bounds, np.inf])
        self._counts = np.zeros(len(self._bounds), np.int64)
        self._sum = 0.0
        self._buffer: list[ArrayLike] = []

    def observe(self, values: ArrayLike) -> None:
        self._buffer.append(values)
        if len(self._buffer) >= 64:
            self._flush()

    def collect_samples(self, name: str, labels: Labels) -> Iterator[Sample]:
        self._flush()
        for bound, count in zip(self._bounds, self._counts.cumsum().tolist(), strict=True):
            yield f"{name}_bucket", labels | {"le": floatToGoString(bound)}, count  # type: ignore[no-untyped-call]
        yield f"{name}_count", labels, int(self._counts.sum())
        yield f"{name}_sum", labels, self._sum

    def _flush(self) -> None:
        values = np.concatenate([[], *self._buffer])
        self._buffer.clear()
        self._counts += np.bincount(self._bounds.searchsorted(values), minlength=len(self._bounds))
        self._sum += float(values.sum())
