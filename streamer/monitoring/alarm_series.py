"""The alarms' series and log lines."""

import logging
from collections.abc import Iterator

from streamer.engine.alarm_monitor import ALARM_KINDS
from streamer.engine.outputs import StepResult
from streamer.engine.snapshot import EngineSnapshot
from streamer.engine.state.schema import UNTYPED_ALARM_KINDS, AlarmKind
from streamer.monitoring.catalogue import Labels, Sample, truncate_label_value

MAX_EXTRA_ALARMS = 100  # firing types beyond `max_types` that still get a series

_log = logging.getLogger(__name__)


class AlarmSeries:
    def __init__(self, labels: Labels, max_types: int) -> None:
        self._labels = labels
        self._max_types = max_types
        self._raised_counts = dict.fromkeys(ALARM_KINDS, 0)  # by this process

    def record_step(self, result: StepResult) -> None:
        for change in result.alarm_changes:
            fields = self._build_labels(result.snapshot, change.kind, change.type or 0)
            if change.firing:
                self._raised_counts[change.kind] += 1
                _log.warning("alarm raised", extra=fields)
            else:
                _log.info("alarm cleared", extra=fields)

    def collect_samples(self, snapshot: EngineSnapshot) -> Iterator[Sample]:
        alarms = snapshot.alarms
        for kind, firing in alarms.firing_types.items():
            evidence = alarms.evidence[kind][: self._max_types]
            labels = self._labels | {"alarm": kind}
            yield "conformal_alarms_raised_total", labels, self._raised_counts[kind]
            yield "conformal_alarms_firing", labels, len(firing)
            exported = set(firing[firing < len(evidence)].tolist())
            for index, value in enumerate(evidence.tolist()):
                labels = self._build_labels(snapshot, kind, index)
                yield "conformal_alarm", labels, index in exported
                yield "conformal_alarm_evidence", labels, value
            for index in firing[len(exported) :][:MAX_EXTRA_ALARMS]:
                yield "conformal_alarm", self._build_labels(snapshot, kind, index), 1
        spans = {"recent": alarms.recent_label_shares, "lifetime": alarms.lifetime_label_shares}
        for span, shares in spans.items():
            for name, share in zip(snapshot.labels[: self._max_types], shares, strict=False):
                labels = self._labels | {"label": truncate_label_value(name), "span": span}
                yield "conformal_label_share", labels, float(share)

    def _build_labels(self, snapshot: EngineSnapshot, kind: AlarmKind, index: int) -> Labels:
        labels = self._labels | {"alarm": kind}
        if kind not in UNTYPED_ALARM_KINDS:
            labels["type"] = truncate_label_value(snapshot.type_names[index])
        return labels
