import gzip
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from conformal import Predictor
from tests.support.files import (
    format_json_lines,
    format_table,
    make_blobs,
    run_cli,
    run_replay_command,
    write_file,
)

LABELS = ["cat", "dog", "emu"]
LABEL_OPTIONS = ("--set", f"model.labels={json.dumps(LABELS)}")


@pytest.fixture
def csv_path(tmp_path):
    return write_file(tmp_path, format_table(*make_blobs(200)))


def get_p_values(predictions):
    return [[o["p_values"][y] for y in LABELS] for p in predictions for o in p["objects"]]


def test_a_table_gives_the_p_values_of_the_on_line_protocol(csv_path, tmp_path):
    _, predictions = run_replay_command(tmp_path, csv_path, *LABEL_OPTIONS)
    assert (
        get_p_values(predictions) == Predictor(labels=LABELS).run_online(*make_blobs(200)).tolist()
    )


def test_the_summary_counts_what_was_published(csv_path, tmp_path):
    summary, predictions = run_replay_command(
        tmp_path, csv_path, "--set", "batch.size=4", "--set", "model.significance=0.4"
    )
    regions = [member["region"] for prediction in predictions for member in prediction["objects"]]
    pairs = list(zip(regions, make_blobs(200)[1], strict=True))
    for label in LABELS:
        label_regions = [region for region, true_label in pairs if true_label == label]
        del summary["labels"][label]["interval"]
        assert summary["labels"][label] == {
            "trials": len(label_regions),
            "errors": sum(label not in region for region in label_regions),
            "multiple": sum(len(region) > 1 for region in label_regions),
            "empty": label_regions.count([]),
        }
        assert summary["types"][label].items() >= summary["labels"][label].items()
        assert summary["types"][label]["level"] == 0.1
    batch_errors = np.reshape(
        [true_label not in region for region, true_label in pairs], (50, 4)
    ).any(axis=1)
    assert (summary["batches"]["trials"], summary["batches"]["errors"]) == (50, batch_errors.sum())
    assert (summary["objects"], summary["rejected"]) == (200, 0)


def test_a_report_changes_neither_predictions_nor_summary(csv_path, tmp_path):
    assert run_replay_command(
        tmp_path, csv_path, "--report", tmp_path / "r.html"
    ) == run_replay_command(tmp_path, csv_path)


def test_a_file_given_twice_to_learn_is_learned_once_and_not_predicted(csv_path, tmp_path):
    objects = write_file(
        tmp_path, format_json_lines({"features": {"c": 0, "a": 0, "b": 0}}), "new.jsonl"
    )
    summary, (prediction,) = run_replay_command(
        tmp_path, objects, "--learn", csv_path, "--learn", csv_path
    )
    assert (prediction["examples_seen"], summary["counts"]["duplicates"]) == (200, 200)
    assert prediction["objects"][0]["best"] == "cat"


def test_replay_reads_standard_input_and_writes_standard_output(csv_path, tmp_path):
    result = run_cli("replay", "-", "--out", "-", input=gzip.compress(csv_path.read_bytes()))
    assert (
        list(map(json.loads, result.stdout.splitlines()))
        == run_replay_command(tmp_path, csv_path)[1]
    )
    assert "200 objects predicted" in result.stderr


def test_the_inferred_label_column_and_each_rejection_are_reported(tmp_path):
    result = run_cli("replay", write_file(tmp_path, "0.5,a\n0.1,b\nx,b\n0.3,a\n"))
    assert result.exit_code == 0 and "1 record rejected" in result.stdout
    assert "the label is column 1" in result.stderr
    assert "data.csv, line 3: column 0 holds 'x'" in result.stderr


def test_a_row_number_feature_is_reported(tmp_path):
    path = write_file(tmp_path, "".join(f"{row},0.{row},y\n" for row in range(30)))
    assert "column 0 counts the rows" in run_cli("replay", path).stderr


def test_a_failed_run_preserves_an_existing_output_file(tmp_path):
    out = write_file(tmp_path, "previous", "out.jsonl")
    result = run_cli("replay", write_file(tmp_path, "{oops}\n", "in.jsonl"), "--out", out)
    assert result.exit_code == 1 and "every record was rejected" in result.stderr
    assert out.read_text() == "previous"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_the_input_is_never_overwritten(csv_path):
    before = csv_path.read_bytes()
    assert run_cli("replay", csv_path, "--out", csv_path).exit_code == 2
    assert csv_path.read_bytes() == before


def test_an_unwritable_output_fails_with_a_message(csv_path, tmp_path):
    result = run_cli("replay", csv_path, "--report", tmp_path / "absent" / "report.html")
    assert result.exit_code == 1 and "can't write" in result.stderr


def test_markup_and_control_codes_in_labels_are_not_interpreted(tmp_path):
    labels = ["[bold]x[/]", "\x1b[2Jy", ":smile:"]
    result = run_cli(
        "replay", write_file(tmp_path, format_table(*make_blobs(30, labels=labels))), color=True
    )
    assert all(text in result.stdout for text in ("[bold]x[/]", "\\x1b[2Jy", ":smile:"))
    assert "\x1b" not in result.output


def test_the_automatic_model_is_suggested_if_most_regions_are_multiple(csv_path, tmp_path):
    noisy = write_file(tmp_path, format_table(*make_blobs(300, spread=30)), "noisy.csv")
    assert "model.measure=auto" in run_cli("replay", noisy, "--set", "model.neighbours=1").stdout
    assert run_replay_command(tmp_path, csv_path)[0]["advice"] == []


def test_shuffling_is_suggested_for_a_file_sorted_by_class(tmp_path):
    features, labels = make_blobs(90)
    path = write_file(tmp_path, format_table(features[np.argsort(labels)], sorted(labels)))
    assert "--shuffle" in run_replay_command(tmp_path, path)[0]["advice"][0]
    assert run_replay_command(tmp_path, path, "--shuffle", 0)[0]["advice"] == []


def test_similar_labels_are_reported(tmp_path):
    summary, _ = run_replay_command(
        tmp_path, write_file(tmp_path, format_table(*make_blobs(20, labels=["Cat", "cat."])))
    )
    assert summary["advice"] == ["'Cat' and 'cat.' look alike, but count as two labels."]


def test_progress_is_shown_on_a_terminal_but_not_on_a_pipe(csv_path):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "streamer", "replay", csv_path, "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=slave_fd, env=environment
    ) as process:
        os.close(slave_fd)
        output = b""
        with suppress(OSError):  # raised when the terminal closes
            while chunk := os.read(master_fd, 4096):
                output += chunk
        assert json.load(process.stdout)["objects"] == 200
    os.close(master_fd)
    assert b"Replaying" in output and b"events, " in output
    assert "Replaying" not in run_cli("replay", csv_path).output
