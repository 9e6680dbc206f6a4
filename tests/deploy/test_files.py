"""The deployment's files, validated by their own tools and checked for consistency."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from deploy.grafana import dashboard
from streamer.config.load import load_config
from streamer.config.monitoring import MetricsSettings
from streamer.monitoring.metrics import Metrics
from tests.support.programs import require_program

ROOT = Path(__file__).parents[2]
PROMETHEUS_DIRECTORY = ROOT / "deploy" / "prometheus"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def read_rules(name):
    return [
        rule
        for group in read_yaml(PROMETHEUS_DIRECTORY / name)["groups"]
        for rule in group["rules"]
    ]


def get_metric_names():
    return {family.name for family in Metrics(MetricsSettings()).collect()}


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "config", "prometheus.yml"),
        ("test", "rules", "alerts.test.yml", "alerts.hourly.test.yml"),
    ],
)
def test_promtool_passes(arguments):
    subprocess.run([require_program("promtool"), *arguments], cwd=PROMETHEUS_DIRECTORY, check=True)


@pytest.mark.parametrize("rule", read_rules("alerts.yml"), ids=lambda rule: rule["alert"])
def test_each_alert_has_a_runbook_entry_and_tests_for_firing_and_silence(rule):
    assert rule["for"]
    assert rule["labels"]["severity"] in ("warning", "critical")
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert anchor == rule["alert"].lower()
    assert f"\n## {rule['alert']}\n" in (ROOT / page).read_text()
    expectations = {
        "exp_alerts" in case
        for test in read_yaml(PROMETHEUS_DIRECTORY / "alerts.test.yml")["tests"]
        for case in test["alert_rule_test"]
        if case["alertname"] == rule["alert"]
    }
    assert expectations == {True, False}


def test_rules_name_only_metrics_that_the_service_has():
    expressions = " ".join(
        rule["expr"] for rule in read_rules("alerts.yml") + read_rules("recording.yml")
    )
    used = re.findall(r"(?<!:)\b((?:conformal|streamer)_\w+?)(?:_total|_count)?\b", expressions)
    assert used
    assert set(used) <= get_metric_names()


def test_every_metric_is_documented():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert {
        name for name in get_metric_names() if not re.search(rf"`{name}(_total)?`", page)
    } == set()


def test_the_committed_dashboard_is_the_generated_one():
    expected = dashboard.render_dashboard()
    assert dashboard.OUTPUT_PATH.read_text() == expected, "python -m deploy.grafana.dashboard"


def test_the_kubernetes_configuration_loads_and_listens_on_the_probed_port():
    directory = ROOT / "deploy" / "kubernetes"
    (container,) = read_yaml(directory / "deployment.yaml")["spec"]["template"]["spec"][
        "containers"
    ]
    (port,) = container["ports"]
    address = load_config(directory / "streamer.toml").metrics.host_and_port
    assert address == ("0.0.0.0", port["containerPort"])
    for probe, path in {"liveness": "/healthz", "readiness": "/readyz"}.items():
        assert container[f"{probe}Probe"]["httpGet"] == {"path": path, "port": port["name"]}
