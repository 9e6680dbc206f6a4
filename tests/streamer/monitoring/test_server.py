import pytest
import requests

from streamer.config.load import load_config
from streamer.config.monitoring import MetricsSettings
from streamer.engine.engine import Engine
from streamer.engine.settings import EngineSettings
from streamer.errors import ConfigError, StreamerError
from streamer.monitoring.metrics import Metrics
from streamer.monitoring.server import serve_metrics


@pytest.fixture
def metrics():
    return Metrics(MetricsSettings(address="127.0.0.1:0"))


@pytest.fixture
def port(metrics):
    with serve_metrics(metrics) as port:
        yield port


def fetch_page(port, path):
    response = requests.get(f"http://127.0.0.1:{port}{path}", timeout=60)
    return response.status_code, response.text.strip()


def test_readiness_follows_membership_and_each_shard_but_liveness_does_not(metrics, port):
    assert fetch_page(port, "/readyz") == (503, "starting")
    metrics.health.set_ready()
    assert fetch_page(port, "/readyz") == (200, "ok")  # a standby
    metrics.start_recovery(2)
    assert fetch_page(port, "/readyz") == (503, "shard 2 is recovering")
    metrics.finish_recovery(
        Engine(EngineSettings(), shard=2).take_snapshot(), duration_seconds=1, event_count=0
    )
    assert fetch_page(port, "/readyz?verbose") == (200, "ok")
    metrics.mark_stopped(2)
    assert fetch_page(port, "/readyz") == (503, "shard 2 is stopped")
    assert fetch_page(port, "/healthz") == (200, "ok")


def test_a_stalled_loop_fails_the_health_probe():
    with serve_metrics(Metrics(MetricsSettings(address="127.0.0.1:0", stall_seconds=1e-9))) as port:
        assert fetch_page(port, "/healthz")[0] == 503


def test_metrics_are_served_at_their_own_path_only(port):
    assert "streamer_ready 0.0" in fetch_page(port, "/metrics")[1]
    assert fetch_page(port, "/health")[0] == 404


def test_a_port_in_use_is_a_clear_error(port):
    second = Metrics(MetricsSettings(address=f"127.0.0.1:{port}"))
    with pytest.raises(StreamerError, match=r"in use.*metrics\.address"), serve_metrics(second):
        pass


@pytest.mark.parametrize("address", ["9464", ":9464", "host:", "host:65536", "http://host:1"])
def test_a_malformed_address_is_rejected_with_examples(address):
    with pytest.raises(ConfigError, match=r"metrics\.address: must be HOST:PORT"):
        load_config(None, [f"metrics.address={address}"])


def test_an_ipv6_address_is_written_in_brackets():
    assert load_config(None, ["metrics.address=[::1]:80"]).metrics.host_and_port == ("::1", 80)
