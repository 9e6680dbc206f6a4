import pytest

from streamer.config.load import load_config
from streamer.errors import ConfigError


def test_flags_override_the_environment_which_overrides_the_file(tmp_path, monkeypatch):
    file = tmp_path / "streamer.toml"
    file.write_bytes(b"\xef\xbb\xbf[model]\r\nseed = 1\r\nwindow = 10\r\nsmoothed = false\r\n")
    monkeypatch.setenv("STREAMER_MODEL__SEED", "2")
    monkeypatch.setenv("STREAMER_MODEL__WINDOW", "20")
    monkeypatch.setenv("STREAMER_PORT", "set by Kubernetes")
    config = load_config(file, ["model.seed=3"])
    assert (config.model.seed, config.model.window, config.model.smoothed) == (3, 20, False)
    assert config.get_explicit_keys("model") == {"seed", "window", "smoothed"}


def test_values_are_converted_to_the_type_of_their_key():
    model = load_config(
        None,
        [
            'model.labels=[7, "x.y"]',
            "model.significance_by_type.x.y=0.01",
            "model.taxonomy=['label']",
        ],
    ).model
    assert (model.labels, model.significance_by_type) == (("7", "x.y"), {"x.y": 0.01})
    assert load_config(None, ["kafka.application=007"]).kafka.application == "007"


def test_the_hash_covers_the_model_and_the_batch_only():
    hashes = [
        load_config(None, [change]).engine.compute_config_hash()
        for change in (
            "batch.timeout_seconds=5",
            "labels.max_delay_seconds=1",
            "model.seed=1",
            "batch.size=2",
        )
    ]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["model.sede=1"], "model.sede is not a setting"),
        (["modle.seed=1"], "modle is not a setting"),
        (["seed"], "TABLE.KEY=VALUE"),
        (["model.significance=5"], "significance must lie strictly between 0 and 1"),
        (["model.taxonomy=label"], "model.taxonomy must be a list"),
        (["batch.timeout_seconds=nan"], "timeout_seconds must be above 0"),
        (["batch.method=rankmax", "model.significance_by_type.a=0.01"], "can't keep a level"),
        (["batch.method=ranksum", "batch.size=300"], "at most 256"),
    ],
)
def test_an_invalid_assignment_is_refused_with_the_cause(assignments, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, assignments)


def test_a_toml_syntax_error_names_the_file_and_line(tmp_path):
    (tmp_path / "bad.toml").write_text("[model]\nseed = \n")
    with pytest.raises(ConfigError, match=r"bad\.toml.*line 2"):
        load_config(tmp_path / "bad.toml")
