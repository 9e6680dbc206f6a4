import pytest

from tests.streamer.monitoring.test_metrics import MonitoredEngine, generate_events


def test_the_histogram_counts_the_published_outlier_p_values():
    monitored = MonitoredEngine().step(generate_events(["a", "b"] * 100), size=70)
    p_values = [each.objects[0].outlier_p_value for each in monitored.predictions]
    buckets = monitored.sum_by("conformal_outlier_p_value_bucket", "le")
    assert buckets["+Inf"] == len(p_values) == 200
    assert buckets["0.2"] == sum(p_value <= 0.2 for p_value in p_values)
    assert monitored.get_value("conformal_outlier_p_value_sum") == pytest.approx(sum(p_values))
