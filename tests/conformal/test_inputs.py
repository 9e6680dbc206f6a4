import enum

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from conformal import Predictor
from tests.support.samples import is_within_noise, make_blobs

POINTS, LABELS = make_blobs(0, 80, features=3)
ORDER = [2, 0, 1]


def make_frame(columns):
    return lambda points, order: pd.DataFrame(points, columns=columns).iloc[:, order]


def make_arrow_table(points, order):
    return pa.table({"uvw"[index]: points[:, index] for index in order})


def make_structured_array(points, order):
    return make_frame(list("uvw"))(points, order).to_records(index=False)


@pytest.mark.parametrize(
    "make_table",
    [
        make_frame(None),
        make_frame([10, 20, 30]),
        make_frame(["u", 1, 2.5]),
        make_frame(pd.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "x")])),
        make_arrow_table,
        make_structured_array,
    ],
    ids=["default", "integer", "mixed", "two-level", "arrow", "structured"],
)
def test_reordered_columns_are_matched_by_name(make_table):
    model, reference = Predictor(), Predictor()
    model.learn(make_table(POINTS[:60], [0, 1, 2]), LABELS[:60])
    reference.learn(POINTS[:60], LABELS[:60])
    expected = reference.p_values(POINTS[60:])
    assert np.array_equal(model.p_values(make_table(POINTS[60:], ORDER)), expected)


def test_numbered_columns_match_the_positions_of_an_array():
    model = Predictor(smoothed=False)
    model.learn(POINTS[:60], LABELS[:60])
    reordered = make_frame(None)(POINTS[60:], ORDER)
    assert np.array_equal(model.p_values(reordered), model.p_values(POINTS[60:]))


def test_a_frame_without_names_is_in_the_order_of_the_declared_features():
    model = Predictor(features=list("uvw"), smoothed=False)
    model.learn(pd.DataFrame(POINTS), LABELS)
    assert np.array_equal(model.p_values(pd.DataFrame(POINTS)), model.p_values(POINTS))
    with pytest.raises(ValueError, match="'u'"):
        model.p_values(make_frame(None)(POINTS, ORDER))


def test_arrow_labels_and_attributes_are_read():
    table = pa.table({"label": ["a", "b"], "site": ["north", "south"]})
    model = Predictor(taxonomy=["attribute:site", "label"])
    model.learn([[0], [1]], table["label"], table)
    assert [name for name, size in model.type_sizes.items() if size] == ["north/a", "south/b"]


@pytest.mark.parametrize("method", ["p_values", "predict_batch"])
def test_successive_calls_keep_the_level_on_tied_scores(method):
    model = Predictor(labels=["a"], seed=3)
    model.learn(np.zeros((50, 1)), ["a"] * 50)
    results = [getattr(model, method)([[0]]) for _ in range(1000)]
    p_values = np.array([getattr(result, "p_values", result)[0, 0] for result in results])
    assert len(set(p_values)) == 1000
    assert is_within_noise((p_values <= 0.2).sum(), 1000, 0.2)


def test_first_trial_reproduces_a_call_and_a_saved_model_continues(tmp_path):
    model = Predictor()
    model.learn(POINTS[:60], LABELS[:60])
    model.p_values(POINTS[60:])
    first_trial, expected = model.next_trial, model.p_values(POINTS[60:])
    assert np.array_equal(model.p_values(POINTS[60:], first_trial=first_trial), expected)
    assert (first_trial, model.next_trial) == (80, 100)
    model.save(tmp_path / "model.npz")
    assert Predictor.load(tmp_path / "model.npz").next_trial == 100


class Verdict(str, enum.Enum):  # noqa: UP042
    FRAUD = "fraud"


class Digit(enum.Enum):
    SEVEN = 7


def test_an_enum_is_its_value():
    model = Predictor()
    model.learn(np.zeros((4, 1)), [Verdict.FRAUD, "fraud", Digit.SEVEN, "7"])
    assert model.type_sizes == {"fraud": 2, "7": 2}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [(None, {"True": 3, "false": 2}), (["TRUE", "FALSE"], {"TRUE": 3, "FALSE": 2})],
)
def test_a_boolean_label_keeps_its_declared_or_first_spelling(declared, expected):
    model = Predictor(labels=declared)
    model.learn(np.zeros((3, 1)), ["True", True, False])
    model.learn(np.zeros((2, 1)), [np.True_, "False"])
    assert model.type_sizes == expected


@pytest.mark.parametrize("marker", ["NA", "?", "nan", "None"])
def test_a_missing_value_is_a_label_only_if_it_is_declared(marker):
    with pytest.raises(ValueError, match=r"y\[1\] is .* a missing value: declare it"):
        Predictor().learn([[0], [1]], ["EU", marker])
    model = Predictor(labels=["EU", marker])
    model.learn([[0], [1]], ["EU", marker])
    assert model.type_sizes == {"EU": 1, marker: 1}
