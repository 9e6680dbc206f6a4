import pytest
from scipy.stats import binom

from streamer.report.binomial import compute_binomial_tail
from tests.support.files import format_table, make_blobs, run_replay_command, write_file


@pytest.mark.parametrize(
    ("size", "errors", "expected"), [(1_553, 13, 3.35e-20), (824, 69, 2.87e-5), (834, 23, 9.24e-4)]
)
def test_tails_are_those_of_the_mondrian_papers_first_table(size, errors, expected):
    assert compute_binomial_tail(errors, size, 0.05) == pytest.approx(expected, rel=0.01)


def test_exchangeable_rows_are_within_noise(tmp_path):
    summary, _ = run_replay_command(
        tmp_path, write_file(tmp_path, format_table(*make_blobs(1_000)))
    )
    assert {row["status"] for row in summary["types"].values()} == {"within noise"}
    assert summary["findings"][0]["severity"] == "good"
    assert summary["alarms"]["history"] == []


def test_swapped_labels_fail_the_verdict_and_raise_alarms(tmp_path):
    features, labels = make_blobs(1_200, spread=0.3)
    labels[1_000:] = [{"cat": "dog", "dog": "cat"}.get(label, label) for label in labels[1_000:]]
    path = write_file(tmp_path, format_table(features, labels))
    summary, _ = run_replay_command(tmp_path, path, "--delay", 100)
    assert summary["types"]["cat"]["status"] == "too many errors"
    assert summary["findings"][0]["severity"] == "bad"
    assert summary["alarms"]["raised"]["drift"] >= 1
    assert min(change["examples"] for change in summary["alarms"]["history"]) > 1_000


def test_a_small_frozen_calibration_set_makes_a_high_error_rate_inconclusive(tmp_path):
    training_path = write_file(tmp_path, format_table(*make_blobs(60, seed=7)), "training.csv")
    test_path = write_file(tmp_path, format_table(*make_blobs(2_000, seed=1)))
    summary, _ = run_replay_command(tmp_path, test_path, "--learn", training_path, "--delay", 2_000)
    high = [
        r for r in summary["types"].values() if binom.sf(r["errors"] - 1, r["trials"], 0.05) < 1e-5
    ]
    assert {row["status"] for row in high} == {"high, with late labels"}


def test_first_appearances_of_many_labels_are_not_miscalibration(tmp_path):
    path = write_file(
        tmp_path, format_table(*make_blobs(150, labels=[f"y{n}" for n in range(100)]))
    )
    (row,) = run_replay_command(tmp_path, path, "--set", "model.taxonomy=[]")[0]["types"].values()
    assert row["errors"] >= row["new_labels"] > 60
    assert row["status"] == "too few trials"
