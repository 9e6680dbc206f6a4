from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from streamer.config.monitoring import MetricsSettings
from streamer.monitoring.health import Health


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def health(clock):
    return Health(MetricsSettings(stall_seconds=10, busy_seconds=100), lambda: clock.now)


def test_a_stalled_loop_is_unhealthy_and_unready_until_its_next_heartbeat(health, clock):
    health.set_ready()
    clock.now = 11
    expected = "no heartbeat for 11 s (timeout 10 s)"
    assert health.get_unhealthy_reason() == health.get_unready_reason() == expected
    health.record_heartbeat()
    assert health.get_unhealthy_reason() is health.get_unready_reason() is None


def test_a_long_recovery_is_healthy_and_a_hung_one_is_not(health, clock):
    with health.extend_timeout():
        clock.now = 99
        assert health.get_unhealthy_reason() is None
        clock.now = 101
        assert health.get_unhealthy_reason()
    assert health.get_unhealthy_reason() is None
    clock.now = 112
    assert health.get_unhealthy_reason()


def test_a_live_shard_does_not_mask_a_stalled_one(health, clock):
    with ThreadPoolExecutor(1) as live_thread:
        with ThreadPoolExecutor(1) as stalled_thread:
            stalled_thread.submit(health.record_heartbeat).result()
            clock.now = 11
            live_thread.submit(health.record_heartbeat).result()
            assert health.get_unhealthy_reason()
        assert health.get_unhealthy_reason() is None  # its shard was released
    assert health.get_unhealthy_reason() is None
