"""The metric and the log line for keys of `model.significance_by_type` that match no type."""

import logging
from collections.abc import Iterator

from streamer.engine.snapshot import EngineSnapshot
from streamer.monitoring.catalogue import Labels, Sample, truncate_label_value

MIN_EXAMPLES = 100  # With fewer, a type that is missing may just not have arrived yet.

_log = logging.getLogger(__name__)


class LevelKeySeries:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._checked_levels: dict[str, float] = {}

    def record_step(self, snapshot: EngineSnapshot) -> None:
        levels = snapshot.settings.model.significance_by_type
        if levels != self._checked_levels and snapshot.sizes.examples >= MIN_EXAMPLES:
            self._checked_levels = levels
            for key in snapshot.find_unmatched_level_keys():
                fields = self._labels | {"key": key}
                _log.warning("a key of model.significance_by_type matches no type", extra=fields)

    def collect_samples(self, snapshot: EngineSnapshot) -> Iterator[Sample]:
        unmatched = set(snapshot.find_unmatched_level_keys())
        for key in snapshot.settings.model.significance_by_type:
            labels = self._labels | {"key": truncate_label_value(key)}
            yield "conformal_level_key_unmatched", labels, key in unmatched
