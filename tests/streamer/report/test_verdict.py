import json

import pytest
from scipy.stats import binomtest

from streamer.report.binomial import compute_confidence_interval
from streamer.report.collector import ResultCollector, TrialCounts
from streamer.report.summary import build_summary, evaluate_types
from streamer.report.verdict import build_findings, classify_calibration
from tests.support.files import format_table, make_blobs, run_cli, write_file


def make_summary(raised=None, **counts_by_type):
    """Each keyword argument is a type's error count and trial count, at a level of 5%."""
    counts = {
        name: TrialCounts(trials, errors, 0, 0, 0.05 * trials)
        for name, (errors, trials) in counts_by_type.items()
    }
    types = evaluate_types(counts, set())
    summary = build_summary(ResultCollector()) | {"types": types, "used_fixed_levels": True}
    summary["alarms"]["raised"] |= raised or {}
    return summary


@pytest.mark.parametrize(("errors", "trials"), [(0, 1), (3, 13), (13, 13), (50, 1_000)])
def test_confidence_interval_matches_scipys_exact_interval(errors, trials):
    expected = binomtest(errors, trials).proportion_ci()
    assert compute_confidence_interval(errors, trials) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("counts", "status", "calibration"),
    [
        ((3, 13), "too few trials", "unknown"),
        ((5, 99), "too few trials", "unknown"),
        ((5, 100), "within noise", "consistent"),
        ((9, 13), "too many errors", "miscalibrated"),
    ],
)
def test_status_depends_on_the_trial_count(counts, status, calibration):
    summary = make_summary(cat=counts)
    assert (summary["types"]["cat"]["status"], classify_calibration(summary)) == (
        status,
        calibration,
    )


def test_verdict_names_a_type_with_too_few_trials():
    (finding,) = build_findings(make_summary(common=(50, 1_000), rare=(3, 13)))
    assert finding.headline == "No excess of errors, but too few trials in type rare"
    assert (finding.severity, finding.calibration) == ("doubt", "consistent")


def test_many_small_types_with_high_error_rates_fail_the_pooled_test():
    (finding,) = build_findings(make_summary(**{f"t{index}": (3, 20) for index in range(100)}))
    assert finding.headline == "High error rate over all types pooled"


@pytest.mark.parametrize(
    ("kind", "expected"), [("calibration", "miscalibrated"), ("drift", "consistent")]
)
def test_only_a_calibration_alarm_counts_as_miscalibration(kind, expected):
    summary = make_summary({kind: 1}, cat=(50, 1_000))
    assert build_findings(summary)[-1].headline == f"1 {kind} alarm raised"
    assert classify_calibration(summary) == expected


def test_verdict_leads_with_rejections_when_most_rows_are_rejected(tmp_path):
    rows = [{"features": [n, n % 3] + [0] * (n >= 6), "label": "ab"[n % 2]} for n in range(100)]
    path = write_file(tmp_path, "\n".join(map(json.dumps, rows)), "rows.jsonl")
    result = run_cli("replay", path, "--json", "--fail-on-miscalibration")
    first = json.loads(result.stdout)["findings"][0]
    assert (result.exit_code, first["severity"]) == (4, "bad")
    assert first["headline"] == "94 records rejected (94.00%)"
    text = run_cli("replay", path).stdout
    assert text.index("94 records rejected (") < text.index("Too few trials")
    assert "within noise" not in text


@pytest.mark.parametrize(("swapped_count", "expected"), [(0, 0), (200, 3)])
def test_fail_on_miscalibration_sets_the_exit_status(tmp_path, swapped_count, expected):
    features, labels = make_blobs(1_000 + swapped_count, spread=0.3)
    labels[1_000:] = [{"cat": "dog", "dog": "cat"}.get(label, label) for label in labels[1_000:]]
    arguments = "replay", write_file(tmp_path, format_table(features, labels)), "--delay", 100
    output_path = tmp_path / "predictions.jsonl"
    result = run_cli(*arguments, "--fail-on-miscalibration", "--out", output_path)
    assert (result.exit_code, output_path.exists()) == (expected, True)
    assert run_cli(*arguments).exit_code == 0
