"""Label values and type levels mean what the user meant, in files and on a broker."""

import json

import pytest

from tests.support.files import run_cli, write_file
from tests.support.service_helpers import start_recovered_worker

LEVELS = {"*/fraud": 0.01, "*/fruad": 0.02}
TAXONOMY = ["attribute:segment", "label"]


def replay_file(tmp_path, content, name="data.csv", **model):
    options = [f"--set=model.{key}={json.dumps(value)}" for key, value in model.items()]
    result = run_cli("replay", write_file(tmp_path, content, name), "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), result.stderr


def make_table(labels):
    rows = [f"{i % 7}.5,{'ab'[i % 2]},{labels[i % len(labels)]}" for i in range(60)]
    return "\n".join(["x,segment,label", *rows])


@pytest.mark.parametrize("marker", ["NA", "?", "NULL"])
def test_a_missing_value_in_a_table_is_no_label_unless_declared(tmp_path, marker):
    labels = ["EU", "US", marker]
    summary, notes = replay_file(tmp_path, make_table(labels))
    assert (list(summary["labels"]), summary["objects"], summary["rejected"]) == (labels[:2], 60, 0)
    assert f"{marker!r} is read as no label" in notes
    summary, notes = replay_file(tmp_path, make_table(labels), labels=labels)
    assert set(summary["labels"]) == set(labels) and "no label" not in notes


def test_a_missing_value_in_json_lines_is_no_label(tmp_path):
    content = '{"features": [1], "label": "NA"}\n{"features": [2], "label": "EU"}\n'
    summary, _ = replay_file(tmp_path, content, "data.jsonl")
    assert (list(summary["examples"]), summary["objects"], summary["rejected"]) == (["EU"], 1, 0)


def test_declared_booleans_match_a_table(tmp_path):
    summary, _ = replay_file(tmp_path, make_table(["True", "FALSE"]), labels=["True", "False"])
    assert (list(summary["labels"]), summary["rejected"]) == (["False", "True"], 0)


def test_replay_applies_wildcards_and_reports_an_unmatched_key(tmp_path):
    content = make_table(["fraud", "fine", "fine"])
    summary, _ = replay_file(tmp_path, content, taxonomy=TAXONOMY, significance_by_type=LEVELS)
    levels = {name: row["level"] for name, row in summary["types"].items()}
    assert levels == {"a/fraud": 0.01, "b/fraud": 0.01, "a/fine": 0.05, "b/fine": 0.05}
    assert summary["unmatched_level_keys"] == ["*/fruad"]
    assert any("'*/fruad'" in finding["detail"] for finding in summary["findings"])


def test_check_the_log_and_a_metric_report_an_unmatched_key(app):
    app.settings |= {"model.taxonomy": TAXONOMY, "model.significance_by_type": LEVELS}
    worker = start_recovered_worker(app)
    example = {"label": "fraud", "attributes": {"segment": "a"}}
    app.send_values(app.examples, [example | {"id": i, "features": [i]} for i in range(120)])
    worker.wait_for_log("matches no type")
    assert worker.read_output().count("matches no type") == 1
    values = [worker.get_metric("conformal_level_key_unmatched", key=key) for key in LEVELS]
    assert values == [0, 1]
    assert "'*/fruad' matches no type" in " ".join(app.invoke_command("check").stdout.split())
