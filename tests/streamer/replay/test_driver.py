import dataclasses

import msgspec
import pytest

from conformal.archive import pack_state
from streamer.config.load import load_config
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured, Tick
from streamer.files.export import ExportWriter
from tests.support.files import (
    format_table,
    make_blobs,
    read_events,
    run_cli,
    run_replay_command,
    write_file,
)

INITIAL_SETTINGS = load_config(
    None, ["model.significance=0.2", "model.seed=5", "batch.size=3"]
).engine
UPDATED_SETTINGS = dataclasses.replace(
    INITIAL_SETTINGS, model=dataclasses.replace(INITIAL_SETTINGS.model, significance=0.1)
)


@pytest.fixture
def export(tmp_path):
    """An export of two shards, one from a checkpoint, and the predictions that it produced."""
    events = read_events(write_file(tmp_path, format_table(*make_blobs(100))), delay=4)
    fresh, restored = Engine(INITIAL_SETTINGS, shard=0), Engine(INITIAL_SETTINGS, shard=1)
    restored.step(events[:50])
    steps = [
        (fresh, [Reconfigured(INITIAL_SETTINGS), *events[:70], Tick(9_000)]),
        (restored, events[50:120]),
        (fresh, [Reconfigured(UPDATED_SETTINGS), *events[70:150]]),
        (restored, events[120:]),
    ]
    predictions, path = [], tmp_path / "journal.jsonl"
    with path.open("wb") as stream:
        writer = ExportWriter(stream)
        writer.write_state(1, pack_state(restored.get_state()))
        for engine, step in steps:
            writer.write(engine.shard, step)
            predictions += engine.step(step).predictions
    assert restored.get_sizes().open_batches == 1
    assert {prediction.complete for prediction in predictions} == {True, False}
    return path, msgspec.json.decode(msgspec.json.encode(predictions))


def test_an_export_reproduces_its_predictions_and_leaves_open_batches_open(export, tmp_path):
    path, predictions = export
    assert run_replay_command(tmp_path, path)[1] == predictions
    assert (
        run_replay_command(tmp_path, path, "--report", tmp_path / "report.html")[1] == predictions
    )


def test_an_explicit_key_overrides_the_export_even_if_it_equals_the_default(export, tmp_path):
    path, published = export
    summary, replayed = run_replay_command(tmp_path, path, "--set", "model.significance=0.05")

    def get_values(field, predictions):
        return [member[field] for prediction in predictions for member in prediction["objects"]]

    assert get_values("p_values", replayed) == get_values("p_values", published)
    assert get_values("region", replayed) != get_values("region", published)
    assert min(row["level"] for row in summary["types"].values()) < 0.1 / 3


def test_a_setting_incompatible_with_the_exported_state_is_refused(export):
    result = run_cli("replay", export[0], "--set", "model.distance=cosine")
    assert result.exit_code != 0 and "model.distance" in result.stderr


def test_an_export_is_not_shuffled_or_mixed(export):
    for extra in (["--shuffle", 1], [export[0]]):
        assert "alone and as it is" in run_cli("replay", export[0], *extra).stderr
