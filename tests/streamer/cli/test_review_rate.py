import json

import pytest
from click.testing import CliRunner

from streamer.cli.main import main
from tests.support.review_loop import make_overlapping_classes


@pytest.fixture
def arguments(tmp_path):
    points, labels = make_overlapping_classes(0, 3000)
    rows = [f"{x},{y},{label}" for (x, y), label in zip(points, labels, strict=True)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["x,y,label", *rows]))
    return ["replay", str(path), "--set", "model.measure=nearest-neighbour", "--review-rate"]


def test_only_reviewed_objects_are_labelled_and_the_estimate_covers_the_true_rate(arguments):
    summary = json.loads(CliRunner().invoke(main, [*arguments, "0.2", "--json"]).stdout)
    review, (lower, upper) = summary["review"], summary["selection"]["interval"]
    assert summary["labelled"] == review["reviewed"] < review["objects"] == 3000
    assert lower < review["true_error_rate"] < upper


def test_at_rate_0_the_true_rates_are_printed_beside_unknown_estimates(arguments):
    result = CliRunner().invoke(main, [*arguments, "0", "--fail-on-miscalibration"])
    (line,) = [line for line in result.stdout.splitlines() if "all regions" in line]
    assert "%" in line and "unknown" in line
    assert result.exit_code == 4 and "Decided objects get no labels" in result.stdout
