import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from conformal import Predictor, archive
from conformal.archive import ArchiveError
from tests.support.estimators import make_predictor
from tests.support.samples import is_within_noise, make_blobs


@pytest.fixture
def model():
    model = make_predictor(labels=[0, 1, 2], taxonomy=["attribute:site", "label"])
    model.learn(*make_blobs(0, 50, features=2), attributes={"site": ["north", "south"] * 25})
    return model


@pytest.mark.parametrize("window", [100_000, 300])
def test_every_type_errs_at_its_own_level(window):
    points, labels = make_blobs(1, 12_000, spread=1.5)
    sites = np.random.default_rng(99).choice(["north", "south"], len(points), p=[0.8, 0.2])
    model = make_predictor(labels=[0, 1, 2], taxonomy=["attribute:site", "label"], window=window)
    true_p_values = model.run_online(points, labels, {"site": sites})[
        np.arange(len(points)), labels
    ]
    for site in ("north", "south"):
        for label in range(3):
            of_type = true_p_values[(sites == site) & (labels == label)]
            for level in (0.01, 0.05, 0.3):
                assert is_within_noise((of_type <= level).sum(), len(of_type), level, types=6)


@pytest.mark.parametrize("taxonomy", [["label"], ["delay:5"]], ids=str)
def test_errors_are_independent(taxonomy):
    """Theorem 1 of the Mondrian paper."""
    points, labels = make_blobs(2, 10_000)
    p_values = make_predictor(labels=[0, 1, 2], taxonomy=taxonomy).run_online(points, labels)
    errors = p_values[np.arange(len(points)), labels] <= 0.2
    for lag in (1, 2, 5):
        after_an_error = errors[lag:][errors[:-lag]]
        assert is_within_noise(after_an_error.sum(), len(after_an_error), 0.2, types=3)


def test_a_delay_taxonomy_changes_nothing_within_its_delay():
    points, labels = make_blobs(3, 60)
    prompt = make_predictor(labels=[0, 1, 2], taxonomy=["delay:4"]).run_online(points, labels)
    slow, rows = make_predictor(labels=[0, 1, 2], taxonomy=["delay:4"]), []
    for start in range(0, 60, 4):
        rows.append(slow.p_values(points[start : start + 4]))
        slow.learn(points[start : start + 4], labels[start : start + 4])
    assert np.array_equal(np.concatenate(rows), prompt)


def test_the_window_keeps_rare_types():
    points, labels = make_blobs(4, 3000, shares=(0.99, 0.01))
    model = make_predictor(window=200)
    model.learn(points, labels)
    assert model.type_sizes["1"] == (labels == 1).sum()
    assert 190 < sum(model.type_sizes.values()) <= 200


def test_the_window_keeps_the_newest_example_as_a_neighbour():
    points, labels = make_blobs(5, 200)
    model, expected = (
        make_predictor(labels=[0, 1, 2], window=150, smoothed=False) for _ in range(2)
    )
    model.learn(points, labels)
    sizes = model.type_sizes.values()
    kept = np.concatenate([np.flatnonzero(labels == i)[-n:] for i, n in enumerate(sizes)])
    expected.learn(points[kept], labels[kept])
    assert np.array_equal(model.p_values(points[-20:]), expected.p_values(points[-20:]))


def test_the_seed_and_the_trial_index_determine_the_smoothing():
    points, _ = make_blobs(6, 5)
    first, second = (make_predictor(labels=["a"], seed=seed) for seed in (0, 1))
    assert np.array_equal(first.p_values(points)[3:], first.p_values(points[3:], first_trial=3))
    p_values = [each.p_values(points, first_trial=0)[:, 0] for each in (first, second)]
    assert len(set(np.concatenate(p_values))) == 10


def test_labels_are_text_however_they_are_written():
    model = make_predictor()
    model.learn(np.zeros((6, 1)), [7, 7.0, "7", "007", True, np.int8(7)])
    assert model.type_sizes == {"7": 4, "007": 1, "true": 1}


def test_lists_arrays_and_frames_agree_and_columns_match_by_name():
    points, labels = make_blobs(7, 40, features=3)
    frame = pd.DataFrame(points, columns=["u", "v", "w"]).assign(site="north", label=labels)
    expected = make_predictor().run_online(points, labels)
    assert np.array_equal(make_predictor().run_online(points.tolist(), labels.tolist()), expected)
    assert np.array_equal(
        make_predictor().run_online(np.asfortranarray(points, float), labels), expected
    )
    model = make_predictor(taxonomy=["label", "attribute:site"])
    head = model.run_online(frame[["u", "v", "w"]][:30], frame["label"][:30], frame[:30])
    tail = model.run_online(frame[["w", "u", "v"]][30:], frame["label"][30:], frame[30:])
    assert np.array_equal(np.concatenate([head, tail]), expected)
    with pytest.raises(ValueError, match="the feature 'w' is missing from X"):
        model.p_values(frame[["u", "v", "label"]], frame)


SITE = {"site": ["east"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, np.nan]], [0], SITE), r"X\[0, 1\] is missing"),
        (([[1e39, 0]], [0], SITE), r"X\[0, 0\] .* beyond float32"),
        (([[0, None]], [0], SITE), r"X\[0, 1\] is missing"),
        (([[0, 0, 0]], [0], SITE), "X has 3 features, and the model 2"),
        (([0, 0], [0], SITE), "X must have a row for each object"),
        (([[0, "north"]], [0], SITE), "X must be a table of numbers"),
        (([[0, 0], [0]], [0, 0], SITE), "X must be a table of numbers"),
        (([[0, 1j]], [0], SITE), "X must be a table of numbers"),
        (([[0, 0]], [0, 1], SITE), "y has 2 values for 1 rows"),
        (([[0, 0]], [9], SITE), r"y\[0\] is '9', which isn't among model.labels"),
        (([[0, 0]], [float("nan")], SITE), r"y\[0\] must be text"),
        (([[0, 0]], "0", SITE), "y must be a list"),
        (([[0, 0]], None, SITE), "y must be a list"),
        (([[0, 0]], [0], None), "attributes must have 'site'"),
        (([[0, 0]], [0], {"site": [None]}), r"attributes\['site'\]\[0\] must be text"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(model, arguments, message):
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.learn(*arguments)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"significance": 5}, "significance must lie strictly between"),
        ({"taxonomy": "label"}, "taxonomy must be a list"),
        ({"taxonomy": ["lable"]}, "taxonomy takes"),
        ({"labels": ["a"], "significance_by_type": {"b": 0.1}}, "no type of this taxonomy"),
        ({"labels": [7, "7"]}, "repeated"),
        ({"window": 0}, "window must be"),
        ({"smoothed": "false"}, "smoothed: Expected `bool`"),
        ({"taxonomy": None}, "taxonomy: Expected `array`"),
        ({"distance": "manhattan"}, "distance must be one of"),
        ({"distance": "tangent"}, "image_shape"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        make_predictor(**settings)


def test_too_many_labels_are_refused_before_any_is_learned():
    model = make_predictor()
    with pytest.raises(ValueError, match="at most 10,000 labels"):
        model.learn(np.zeros((10_001, 1)), range(10_001))
    assert model.labels == []


def test_an_empty_model_and_empty_input_give_empty_answers(model):
    assert make_predictor().p_values([[1.0]]).shape == (1, 0)
    assert make_predictor().predict_batch([[1.0]], "rankmax").outcome == "empty"
    assert model.run_online(np.empty((0, 2)), [], {"site": []}).shape == (0, 3)


def test_a_zero_vector_has_no_cosine_distance():
    with pytest.raises(ValueError, match=r"X\[1\] is all zeros"):
        make_predictor(distance="cosine").learn([[1, 0], [0, 0]], [0, 0])


def test_type_names_with_slashes_stay_apart():
    model = make_predictor(taxonomy=["attribute:site", "label"])
    model.learn([[0], [0]], ["c", "b/c"], {"site": ["a/b", "a"]})
    assert [name for name, size in model.type_sizes.items() if size] == [r"a\/b/c", r"a/b\/c"]


def test_saved_and_copied_models_continue_like_the_original(model, tmp_path):
    model.save(tmp_path / "model.npz")
    copies = [Predictor.load(tmp_path / "model.npz"), copy.deepcopy(model)]
    more = (*make_blobs(8, 30, features=2), {"site": ["north", "east"] * 15})
    expected = model.run_online(*more)
    assert all(np.array_equal(each.run_online(*more), expected) for each in copies)


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-40], lambda data: data[:400] + b"?" + data[401:], lambda data: b""],
)
def test_a_corrupt_file_is_refused(model, tmp_path, corrupt):
    path = tmp_path / "model.npz"
    model.save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ArchiveError):
        Predictor.load(path)


def test_an_older_format_is_read_and_a_newer_one_refused(model, tmp_path, monkeypatch):
    model.save(tmp_path / "model.npz")
    monkeypatch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
    assert Predictor.load(tmp_path / "model.npz").type_sizes == model.type_sizes
    model.save(tmp_path / "model.npz")
    monkeypatch.undo()
    with pytest.raises(ArchiveError, match="upgrade"):
        Predictor.load(tmp_path / "model.npz")


def test_the_library_imports_nothing_of_the_service():
    code = "import sys; from conformal import Predictor; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"streamer", "kafka", "prometheus_client"} & set(loaded.stdout.split())


def test_a_query_changes_no_state(model):
    before, frame = pickle.dumps(model), pd.DataFrame({"v": [1], "u": [0]})
    assert model.p_values(frame, {"site": ["unheard of"]}, first_trial=0).shape == (1, 3)
    model.predict_batch(frame, "rankmax", {"site": ["north"]}, significance=0.5, first_trial=0)
    assert pickle.dumps(model) == before
    empty = make_predictor(labels=["a"])
    empty.p_values([[1, 2, 3]])
    empty.learn([[1, 2]], ["a"])
    assert empty.type_sizes == {"a": 1}


def test_numpys_own_types_can_be_saved(tmp_path):
    names = list(np.array(["u", "v"]))
    model = make_predictor(
        labels=np.arange(2), features=names, seed=np.int64(3), smoothed=np.False_
    )
    model.learn(pd.DataFrame([[0, 1]], columns=names), np.array(["1"]))
    model.save(tmp_path / "model")
    assert Predictor.load(tmp_path / "model").settings == model.settings
