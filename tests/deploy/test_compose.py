"""The Compose stack without Docker: its commands run as processes, beside a real Prometheus."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import requests

from deploy.grafana import dashboard
from deploy.kafka.broker import find_free_ports
from tests.support.application import ROOT, SpawnedWorker, wait_until
from tests.support.programs import require_program

GRAFANA_VARIABLES = {
    "$job": "conformal-streamer",
    "$shard": ".*",
    "$__rate_interval": "1m",
    "$__range": "1h",
}


def load_compose_services(**variables):
    command = [require_program("docker-compose"), "config", "--format", "json"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | variables)
    return json.loads(output)["services"]


def test_images_are_pinned_ports_are_on_loopback_and_every_service_has_a_health_check():
    services = load_compose_services()
    assert services.keys() == {"kafka", "streamer", "feeder", "prometheus", "grafana"}
    for service in services.values():
        built = service["image"] == services["streamer"]["image"]
        assert built or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert service["healthcheck"]["test"]
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or (ROOT / volume["source"]).is_dir()


class ComposeStack:
    """Only addresses, paths and topic names differ from the Compose file's."""

    def __init__(self, app):
        self.app = app
        self.address, self.prometheus_address = (f"127.0.0.1:{port}" for port in find_free_ports(2))
        self.heartbeat_path = str(app.directory / "heartbeat")

    def start(self, name, **variables):
        service = load_compose_services(**variables)[name]
        environment = os.environ | service["environment"] | {"PYTHONPATH": str(ROOT)}
        for key, value in (self.app.settings | {"metrics.address": self.address}).items():
            environment[f"STREAMER_{key.replace('.', '__').upper()}"] = str(value)
        environment["FEEDER_HEARTBEAT"] = self.heartbeat_path
        log = self.app.directory / f"{name}-{len(self.app.workers)}.log"
        worker = SpawnedWorker(
            self._localise_command(service["command"]), environment, log, self.address
        )
        self.app.workers.append(worker)

        def is_healthy():
            assert worker.poll() is None, worker.read_output()
            kind, *check = self._localise_command(service["healthcheck"]["test"])
            check = ["sh", "-c", *check] if kind == "CMD-SHELL" else self._localise_command(check)
            return subprocess.run(check, capture_output=True).returncode == 0

        wait_until(is_healthy, f"{name}'s health check", interval_seconds=0.3)
        return worker

    def _localise_command(self, command):
        program, *arguments = (
            word.replace("127.0.0.1:9464", self.address).replace(
                "/tmp/heartbeat", self.heartbeat_path
            )
            for word in command
        )
        programs = {"python": [sys.executable], "streamer": [sys.executable, "-m", "streamer"]}
        return programs.get(program, [program]) + arguments

    @contextmanager
    def run_prometheus(self):
        """Run Prometheus with the unmodified rules and a scrape interval of 1 s."""
        directory = shutil.copytree(
            ROOT / "deploy" / "prometheus", self.app.directory / "prometheus"
        )
        config = directory / "prometheus.yml"
        text = config.read_text().replace("streamer:9464", self.address)
        config.write_text(text.replace("_interval: 15s", "_interval: 1s"))
        command = [
            require_program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={directory / 'data'}",
            f"--web.listen-address={self.prometheus_address}",
        ]
        with subprocess.Popen(command) as process:
            try:
                yield
            finally:
                process.kill()

    def run_query(self, expression):
        """Return the labels of each result that is not NaN, or [] while Prometheus starts."""
        with suppress(requests.ConnectionError):
            url = f"http://{self.prometheus_address}/api/v1/query"
            response = requests.get(url, {"query": expression}, timeout=60)
            if response.status_code != 503:
                assert response.ok, response.text
                results = response.json()["data"]["result"]
                return [each["metric"] for each in results if each["value"][1] != "NaN"]
        return []


def read_dashboard_queries():
    definition = json.loads(dashboard.OUTPUT_PATH.read_text())
    queries = [
        target["expr"] for panel in definition["panels"] for target in panel.get("targets", [])
    ]
    for variable in definition["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            queries.append(f"count by ({match[2]}) ({match[1]})")
    for name, value in GRAFANA_VARIABLES.items():
        queries = [query.replace(name, value) for query in queries]
    return {x.replace("$source", source) for x in queries for source in ("prediction", "example")}


def test_the_dashboard_has_data_and_swapped_labels_fire_the_drift_alert(app):
    del app.settings["model.measure"]  # The stack runs the default model.
    stack = ComposeStack(app)
    with stack.run_prometheus():
        service = stack.start("streamer")
        feeder = stack.start("feeder", FEEDER_RATE="1000")
        wait_until(
            lambda: stack.run_query("streamer_examples > 4000"), "examples", interval_seconds=0.3
        )

        queries = read_dashboard_queries()
        # The stack declares its labels and sends lists, so these two metrics have no series.
        absent = {x for x in queries if re.search("provisional_examples|feature_missing_total", x)}
        queries -= absent
        assert (len(absent), len(queries) > 40) == (2, True)
        with suppress(AssertionError):
            wait_until(
                lambda: all(map(stack.run_query, queries)), timeout_seconds=60, interval_seconds=1
            )
        assert [query for query in queries if not stack.run_query(query)] == []
        assert stack.run_query("streamer_dead_letters_total > 0") == []
        assert stack.run_query('ALERTS{alertstate="firing"}') == []

        feeder.stop()
        feeder = stack.start("feeder", FEEDER_SWAP_LABELS="true")
        alert = 'ALERTS{alertname="ConformalDrift", alertstate="firing", type=~"3|8"}'
        wait_until(lambda: stack.run_query(alert), "the drift alert", interval_seconds=0.3)
        assert "alarm raised" in service.read_output()

        feeder.stop()
        service.stop()
