"""Reports provisional labels by name, in the log and in metrics of bounded cardinality."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator

from streamer.engine.snapshot import EngineSnapshot
from streamer.monitoring.catalogue import Labels, Sample, truncate_label_value

_log = logging.getLogger(__name__)

MAX_NAMED_LABELS = 20
LOG_INTERVAL_SECONDS = 60


class ProvisionalSeries:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._logged_names: set[str] = set()
        self._logged_at = -math.inf

    def record_step(self, snapshot: EngineSnapshot) -> None:
        """Log the labels that became provisional since the last message."""
        if time.monotonic() - self._logged_at < LOG_INTERVAL_SECONDS:
            return
        names = [name for name in snapshot.provisional_labels if name not in self._logged_names]
        self._logged_names = set(snapshot.provisional_labels)
        if names:
            self._logged_at = time.monotonic()
            shown = list(map(truncate_label_value, names[:MAX_NAMED_LABELS]))
            fields = {**self._labels, "labels": shown, "count": len(names)}
            _log.warning("new labels are provisional, and have no guarantee yet", extra=fields)

    def collect_samples(self, snapshot: EngineSnapshot) -> Iterator[Sample]:
        yield "conformal_provisional_labels", self._labels, len(snapshot.provisional_labels)
        for name, count in Counter(snapshot.provisional_labels).most_common(MAX_NAMED_LABELS):
            labels = self._labels | {"label": truncate_label_value(name)}
            yield "conformal_provisional_examples", labels, count
