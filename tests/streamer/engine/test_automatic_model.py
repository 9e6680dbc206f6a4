"""The automatic model through the Engine, the configuration and the commands."""

import numpy as np
import pandas as pd
import pytest

from conformal import Predictor
from conformal.estimators.automatic import schedule
from conformal.settings import ModelSettings
from streamer.config.load import load_config
from streamer.engine.events import EndOfInput, Reconfigured
from streamer.engine.settings import EngineSettings
from streamer.errors import ConfigError, StateMismatchError
from tests.streamer.engine.test_determinism import run_engine
from tests.support.events import generate_mixed_events, make_engine, make_example, make_object
from tests.support.files import format_table, make_blobs, run_cli, run_replay_command, write_file


@pytest.mark.parametrize(
    "settings",
    [
        {"measure": "classifier", "window": 90, "batch": {"method": "rankmax"}},
        {"measure": "classifier", "taxonomy": ("attribute:site", "label", "delay:2")},
        {"measure": "auto"},
    ],
    ids=str,
)
def test_step_sizes_and_restarts_give_the_same_bytes_across_fits(settings, monkeypatch):
    monkeypatch.setattr(schedule, "FIRST_COMPARISON", 80)
    events = [*generate_mixed_events(0, 300), EndOfInput()]
    expected = run_engine(settings, events, 4000)
    assert b'"fit":1' in expected["predictions"]
    assert run_engine(settings, events, 7, restart_interval=9) == expected


def test_a_prediction_names_the_fit_that_scored_it_even_within_a_step():
    features, labels = make_blobs(42)
    events = []
    for index, (row, label) in enumerate(zip(features, labels, strict=True)):
        events += [make_object(f"o{index}", row), make_example(f"e{index}", row, label)]
    predictions = make_engine(measure="classifier").step(events).predictions
    expected = [("nearest-neighbour", 0)] * 40 + [("classifier", 1)] * 2
    assert [(each.model, each.fit) for each in predictions] == expected
    assert make_engine().step(events).predictions[-1].model is None


def test_the_config_hash_omits_the_first_default_measure():
    pinned = EngineSettings(ModelSettings(measure="nearest-neighbour"))
    assert pinned.compute_config_hash() == "d8270490"  # as 0.1.1 computes it for its defaults
    assert EngineSettings().compute_config_hash() != "d8270490"


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [([], "nearest-neighbour"), (["model.measure=auto"], "auto")],
)
def test_a_stored_application_keeps_its_measure_unless_one_is_named(assignments, expected):
    engine = make_engine()
    engine.step([make_example("a", [1], "x")])
    settings = load_config(None, assignments).keep_stored_measure(engine.settings).engine
    snapshot = engine.step([Reconfigured(settings)]).snapshot
    assert (snapshot.settings.model.measure, snapshot.sizes.examples) == (expected, 1)


def test_a_nearest_neighbour_key_conflicts_with_a_named_or_stored_auto():
    with pytest.raises(ConfigError, match="remove distance: measure 'auto'"):
        load_config(None, ["model.measure=auto", "model.distance=cosine"])
    engine = make_engine(measure="auto")
    config = load_config(None, ["model.distance=euclidean"]).keep_stored_measure(engine.settings)
    with pytest.raises(StateMismatchError, match=r"model\.measure is 'nearest-neighbour'"):
        engine.check_settings(config.engine)


def test_a_new_named_feature_is_used_from_the_next_fit():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    table = pd.DataFrame({"noise": rng.random(200), "colour": np.array(["red", "blue"])[labels]})
    model = Predictor(measure="classifier")
    model.learn(table[:50][["noise"]], labels[:50])
    assert "colour" not in model.selections[0].importances
    model.learn(table[50:], labels[50:])
    assert next(iter(model.selections[0].importances)) == "colour"


def test_the_terminal_the_summary_and_the_report_say_what_was_chosen(tmp_path):
    path, report = write_file(tmp_path, format_table(*make_blobs(50))), tmp_path / "report.html"
    arguments = path, "--set", "model.measure=classifier"
    (choice,) = run_replay_command(tmp_path, *arguments)[0]["models"]
    assert (choice["model"], choice["reason"], choice["fit"]) == ("classifier", "pinned", 1)
    output = " ".join(run_cli("replay", *arguments, "--report", report).stdout.split())
    assert "Model: classifier (fit 1" in output and "Most important features" in output
    assert f'<th scope="row">{next(iter(choice["importances"]))}</th>' in report.read_text()
