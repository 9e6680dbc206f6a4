import logging
import subprocess
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from conformal.settings import ModelSettings
from streamer.config.monitoring import MetricsSettings
from streamer.engine import SEMANTICS
from streamer.engine.engine import Engine
from streamer.engine.events import (
    ExampleArrived,
    LabelArrived,
    ObjectArrived,
    Reconfigured,
    UnreadableArrived,
)
from streamer.engine.settings import BatchSettings, EngineSettings
from streamer.monitoring.metrics import Metrics
from tests.support.programs import require_program


class MonitoredEngine:
    """An Engine whose steps are recorded as the service records them."""

    def __init__(self, engine=None, max_types=1_000, batch_size=1, **model):
        settings = EngineSettings(
            ModelSettings(**{"measure": "nearest-neighbour"} | model),
            BatchSettings(size=batch_size),
            semantics=SEMANTICS,
        )
        self.engine = engine or Engine(settings)
        self.metrics = Metrics(MetricsSettings(max_types=max_types))
        self.metrics.start_recovery(0)
        self.metrics.finish_recovery(
            self.engine.take_snapshot(), duration_seconds=1.5, event_count=0
        )
        self.predictions = []

    def step(self, events, size=10**6):
        for start in range(0, len(events), size):
            result = self.engine.step(events[start : start + size])
            self.metrics.record_step(result)
            self.predictions += result.predictions
        return self

    def scrape_samples(self):
        text = generate_latest(self.metrics.registry).decode()
        return [x for family in text_string_to_metric_families(text) for x in family.samples]

    def sum_by(self, name, key, **labels):
        totals = Counter()
        for sample in self.scrape_samples():
            if sample.name == name and labels.items() <= sample.labels.items():
                totals[sample.labels.get(key)] += sample.value
        return dict(totals)

    def get_value(self, name, **labels):
        return self.sum_by(name, None, **labels)[None]


def generate_events(labels, centres=None, first=0, batch_size=1):
    """Return objects near their centres, each labelled two seconds after its batch."""
    centres = np.unique(labels, return_inverse=True)[1] if centres is None else np.asarray(centres)
    vectors = np.random.default_rng(first).normal(centres[:, None] * 2, size=(len(labels), 2))
    events = []
    for start in range(0, len(labels), batch_size):
        now, members = (first + start) * 2_000, range(start, start + batch_size)
        for row in members:
            features = vectors[row].astype("<f4").tobytes()
            events.append(ObjectArrived(str(first + row), now, "", features))
        events += [LabelArrived(str(first + row), now + 2_000, "", labels[row]) for row in members]
    return events


def inject_drift(monitored):
    """Learn two well-separated labels, then send outliers labelled b."""
    monitored.step(generate_events(["a", "b"] * 300, [0, 9] * 300))
    return monitored.step(generate_events(["b"] * 20, np.arange(20) * -50, first=600))


def test_counters_match_the_published_regions():
    labels = np.random.default_rng(0).choice(["a", "b"], 2_600).tolist()
    monitored = MonitoredEngine(labels=("a", "b"), significance_by_type={"b": 0.2}).step(
        generate_events(labels), 37
    )
    regions = [prediction.objects[0].region for prediction in monitored.predictions]

    for label, level in {"a": 0.05, "b": 0.2}.items():
        label_regions = [
            region for region, true in zip(regions, labels, strict=True) if true == label
        ]
        assert len(label_regions) > 1_000
        expected = {
            "conformal_trials_total": len(label_regions),
            "conformal_errors_total": sum(label not in region for region in label_regions),
            "conformal_expected_errors_total": level * len(label_regions),
            "conformal_multiple_total": sum(len(region) > 1 for region in label_regions),
            "conformal_empty_total": label_regions.count([]),
            "conformal_error_rate": np.mean(
                [label not in region for region in label_regions[-1_000:]]
            ),
        }
        selector = {"shard": "0", "type": label, "label": label, "source": "prediction"}
        assert {name: monitored.get_value(name, **selector) for name in expected} == pytest.approx(
            expected
        )
        assert monitored.get_value("conformal_significance", type=label) == level
        assert monitored.get_value("conformal_type_examples", type=label) == len(label_regions)
    assert monitored.get_value("conformal_trials_total", source="example") == 2_600
    assert monitored.get_value("conformal_region_size_sum") == sum(map(len, regions))
    assert monitored.get_value("conformal_region_size_bucket", le="0.0") == regions.count([])
    assert monitored.get_value("streamer_label_delay_seconds_sum") == pytest.approx(
        2 * 2_600, abs=2
    )
    outcomes = Counter(prediction.outcome for prediction in monitored.predictions)
    assert monitored.sum_by("conformal_predictions_total", "outcome") == outcomes


def test_bonferroni_batches_expect_errors_at_the_divided_level():
    monitored = MonitoredEngine(labels=("a", "b"), batch_size=5).step(
        generate_events(["a", "b"] * 50, batch_size=5)
    )
    assert monitored.get_value(
        "conformal_expected_errors_total", source="prediction"
    ) == pytest.approx(1)
    assert monitored.get_value("conformal_batch_trials_total") == 20
    assert monitored.get_value("conformal_batch_expected_errors_total") == pytest.approx(1)


@pytest.mark.parametrize("taxonomy", [("label",), ()])
def test_known_series_start_at_zero(taxonomy):
    monitored = MonitoredEngine(labels=("a", "b"), taxonomy=taxonomy)
    for source in ("prediction", "example"):
        assert monitored.sum_by("conformal_errors_total", "label", source=source) == {
            "a": 0,
            "b": 0,
        }
    assert monitored.get_value("streamer_dead_letters_total", reason="malformed") == 0
    assert monitored.get_value("streamer_orphaned_labels_total") == 0
    assert monitored.get_value("conformal_alarm", alarm="calibration") == 0


def test_bad_records_and_duplicates_are_counted():
    events = generate_events(["a"])
    monitored = MonitoredEngine().step(
        [*events, events[0], UnreadableArrived("x", 0, "", "tombstone", "")]
    )
    assert monitored.get_value("streamer_dead_letters_total", reason="tombstone") == 1
    assert monitored.get_value("streamer_dead_letters_total") == 1
    assert monitored.get_value("streamer_duplicates_total") == 1


def test_types_over_the_limit_add_no_series_and_lose_no_count():
    def run_with_types(types):
        features = np.float32([0]).tobytes()
        examples = [
            ExampleArrived(str(number), 0, "", "a", features, None, {"site": str(number % types)})
            for number in range(400)
        ]
        return MonitoredEngine(max_types=5, taxonomy=("attribute:site",)).step(examples)

    few, many = run_with_types(10), run_with_types(200)
    assert len(few.scrape_samples()) == len(many.scrape_samples())
    assert many.sum_by("conformal_trials_total", "overflow") == {None: 10, "true": 390}


def test_a_type_over_the_limit_is_named_while_its_alarm_fires():
    monitored = inject_drift(MonitoredEngine(max_types=1))
    assert monitored.sum_by("conformal_alarm", "type", alarm="drift") == {"a": 0, "b": 1}


def test_an_alarm_is_exported_counted_and_logged_once(caplog):
    caplog.set_level(logging.INFO)
    monitored = inject_drift(MonitoredEngine())
    assert monitored.sum_by("conformal_alarm", "type", alarm="calibration") == {"a": 0, "b": 1}
    assert monitored.get_value("conformal_alarm_evidence", alarm="drift", type="b") >= 1
    assert monitored.get_value("conformal_alarms_firing", alarm="drift") == 1

    monitored.step(generate_events(["b"] * 400, [9] * 400, first=620), 50)
    assert monitored.get_value("conformal_alarm") == 0
    assert monitored.get_value("conformal_alarms_raised_total", alarm="drift") == 1
    logged = [(x.message, x.type) for x in caplog.records if getattr(x, "alarm", "") == "drift"]
    assert logged == [("alarm raised", "b"), ("alarm cleared", "b")]


def test_after_a_restart_alarms_still_fire_and_counters_are_reset():
    restarted = MonitoredEngine(
        Engine.from_state(inject_drift(MonitoredEngine()).engine.get_state())
    )
    assert restarted.get_value("conformal_alarm", alarm="drift", type="b") == 1
    assert restarted.get_value("conformal_alarms_raised_total") == 0
    assert restarted.get_value("conformal_trials_total") == 0


def test_a_new_significance_is_exported_immediately():
    monitored = MonitoredEngine(labels=("a",))
    settings = monitored.engine.settings
    monitored.step(
        [Reconfigured(replace(settings, model=replace(settings.model, significance=0.2)))]
    )
    assert monitored.get_value("conformal_significance") == 0.2


def test_a_scrape_excludes_an_uncommitted_step():
    monitored = MonitoredEngine().step(generate_events(["a"] * 3))
    monitored.engine.step(generate_events(["new"] * 3, first=3))
    assert monitored.sum_by("conformal_type_examples", "type") == {"a": 3}
    assert monitored.get_value("streamer_examples") == 3


def test_dropping_a_shard_removes_its_series():
    monitored = MonitoredEngine().step(generate_events(["a"]))
    monitored.metrics.drop_shard(0)
    assert [sample for sample in monitored.scrape_samples() if "shard" in sample.labels] == []


def test_late_reports_for_a_dropped_shard_are_ignored():
    metrics = MonitoredEngine().metrics
    metrics.health.set_ready()
    metrics.drop_shard(0)
    metrics.record_checkpoint(0, 123)
    metrics.record_lag(0, {"objects": 5})
    metrics.mark_stopped(0)
    assert metrics.get_unready_reason() is None
    assert b'shard="0"' not in generate_latest(metrics.registry)
    metrics.start_recovery(0)
    assert metrics.get_unready_reason() == "shard 0 is recovering"


def test_checkpoint_age_grows_only_while_there_are_newer_steps():
    monitored = MonitoredEngine()
    monitored.metrics.record_checkpoint(0, 123, timestamp_ms=int(time.time() - 500) * 1_000)
    assert monitored.get_value("streamer_checkpoint_age_seconds") == 0
    monitored.metrics.finish_recovery(
        monitored.engine.take_snapshot(), duration_seconds=1, event_count=10
    )
    assert (
        monitored.step(generate_events(["a"])).get_value("streamer_checkpoint_age_seconds") >= 500
    )
    monitored.metrics.record_checkpoint(0, 456)
    assert monitored.get_value("streamer_checkpoint_age_seconds") == 0
    assert monitored.get_value("streamer_checkpoint_bytes") == 456


def test_latency_is_measured_from_the_record_timestamp_and_is_never_negative():
    monitored, now_ms = MonitoredEngine(), time.time() * 1_000
    monitored.metrics.record_commit(0, [now_ms - 400_000, now_ms + 10**7], 0.1, 0.2)
    buckets = monitored.sum_by("streamer_latency_seconds_bucket", "le")
    assert (buckets["0.001"], buckets["300.0"], buckets["3600.0"]) == (1, 1, 2)
    assert monitored.get_value("streamer_latency_seconds_sum") >= 400


def test_special_characters_are_escaped_and_promtool_accepts_the_output():
    names = ['say "x"} 1\n# HELP', "back\\slash", "日本語", "other", "x" * 250, "x" * 251]
    monitored = MonitoredEngine().step(generate_events(names))
    exported = monitored.sum_by("conformal_trials_total", "type", source="example")
    assert list(exported)[:4] == names[:4]
    assert len(exported) == 6
    assert max(map(len, exported)) < 250
    text = generate_latest(monitored.metrics.registry)
    subprocess.run([require_program("promtool"), "check", "metrics"], input=text, check=True)


@pytest.mark.parametrize("adaptive", [True, False])
def test_errors_spend_the_budget_and_lower_the_effective_level(adaptive):
    monitored = inject_drift(MonitoredEngine(labels=("a", "b"), adaptive=adaptive, error_budget=9))
    assert monitored.sum_by("conformal_error_budget", "shard") == ({"0": 9} if adaptive else {})
    assert (monitored.get_value("conformal_excess_errors", type="b") > 3) == adaptive
    level = monitored.get_value("conformal_effective_significance", type="b")
    assert level < 0.02 if adaptive else level == 0.05
