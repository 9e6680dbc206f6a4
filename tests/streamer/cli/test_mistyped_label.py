"""A replay of a file with one mistyped label."""

import json

import numpy as np
from click.testing import CliRunner

from streamer.cli.main import main


def test_the_verdict_names_a_provisional_label_and_counts_only_its_errors(tmp_path):
    noise, path = np.random.default_rng(0).normal(size=200), tmp_path / "examples.jsonl"
    records = [{"features": [x + 6 * (i % 2)], "label": i % 2} for i, x in enumerate(noise)]
    records += [{"features": [50 + i / 100], "label": "spma"} for i in range(10)]
    path.write_text("\n".join(map(json.dumps, records)))
    result = CliRunner().invoke(main, ["replay", str(path), "--json"], catch_exceptions=False)
    summary = json.loads(result.stdout)
    assert summary["provisional_labels"] == {"spma": 10}
    assert any("spma" in finding["headline"] for finding in summary["findings"])
    row = summary["examples"]["spma"]
    assert (row["new_labels"], row["new_label_errors"], row["errors"]) == (10, 1, 1)
