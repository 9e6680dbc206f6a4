"""Reports missing values of named features, in metrics of bounded cardinality."""

from collections.abc import Iterator

from streamer.engine.feature_counters import FeatureSnapshot
from streamer.monitoring.catalogue import Labels, Sample, truncate_label_value

MAX_FEATURE_SERIES = 200


def collect_feature_samples(features: FeatureSnapshot, labels: Labels) -> Iterator[Sample]:
    """In a wider schema, only features that have been missing get a series."""
    if not features.names:
        return
    yield "conformal_features", labels, len(features.names)
    yield "conformal_feature_records_total", labels, features.record_count
    counts = list(zip(features.names, features.missing_counts.tolist(), strict=True))
    if len(counts) > MAX_FEATURE_SERIES:
        counts = [(name, count) for name, count in counts if count][:MAX_FEATURE_SERIES]
    for name, count in counts:
        yield (
            "conformal_feature_missing_total",
            labels | {"feature": truncate_label_value(name)},
            count,
        )
