"""What a replay's summary, verdict and report say about adaptive levels."""

import pytest

from tests.support.files import format_table, make_blobs, run_replay_command, write_file

SETTINGS = "--set", "model.measure=nearest-neighbour"


@pytest.fixture
def drifting_path(tmp_path):
    """The last rows of `cat` move further from all its examples, each by a larger step."""
    features, labels = make_blobs(4_000, labels=("cat", "dog"), spread=0.3)
    for count, row in enumerate([row for row in range(3_600, 4_000) if labels[row] == "cat"][:100]):
        features[row] = 1.05 ** (count + 20) * (-1) ** count
    return write_file(tmp_path, format_table(features, labels))


def list_headlines(summary):
    return {finding["headline"]: finding["severity"] for finding in summary["findings"]}


def test_drift_within_the_budget_is_a_doubt_and_fixed_levels_fail(tmp_path, drifting_path):
    report_path = tmp_path / "report.html"
    summary, _ = run_replay_command(tmp_path, drifting_path, *SETTINGS, "--report", report_path)
    assert 20 < summary["levels"]["cat"]["peak_excess_errors"] < 51
    assert summary["calibration"] == "consistent"
    assert list_headlines(summary)["Levels were lowered for type cat"] == "doubt"
    assert list_headlines(summary)["1 calibration alarm raised"] == "doubt"
    assert "<h2>Adaptive levels</h2>" in report_path.read_text()

    fixed, _ = run_replay_command(
        tmp_path, drifting_path, *SETTINGS, "--set", "model.adaptive=false"
    )
    assert (fixed["levels"], fixed["calibration"]) == ({}, "miscalibrated")
    assert fixed["types"]["cat"]["errors"] > summary["types"]["cat"]["errors"]
    # Small steps for the report don't change the figures.
    assert run_replay_command(tmp_path, drifting_path, *SETTINGS)[0]["levels"] == summary["levels"]


def test_an_alarm_beyond_the_budget_is_miscalibration(tmp_path, drifting_path):
    arguments = "--delay", 300, "--set", "model.error_budget=30"
    summary, _ = run_replay_command(tmp_path, drifting_path, *SETTINGS, *arguments)
    assert summary["levels"]["cat"]["peak_excess_errors"] > 31
    assert list_headlines(summary)["1 calibration alarm raised"] == "bad"
    assert summary["calibration"] == "miscalibrated"
