import pytest

from conformal import Predictor
from conformal.type_levels import find_level, find_unmatched_keys

LEVELS = {"*/fraud": 0.01, "north/*": 0.02, "south/fraud": 0.2, "*/*": 0.1}


@pytest.mark.parametrize(
    ("type_name", "expected"),
    [
        ("east/fraud", 0.01),
        ("south/fraud", 0.2),
        ("north/fine", 0.02),
        ("north/fraud", 0.01),
        ("east/fine", 0.1),
        (r"a\/b/fraud", 0.01),
        (r"east/a\/fraud", 0.1),
    ],
)
def test_the_most_specific_key_applies_and_then_the_lowest_level(type_name, expected):
    assert find_level(LEVELS, type_name, 2) == expected


def test_unmatched_keys_are_found():
    keys = [*LEVELS, "*/fruad"]
    assert find_unmatched_keys(keys, ["north/fraud"], 2) == ["south/fraud", "*/fruad"]


def test_a_wildcard_sets_the_level_of_regions():
    model = Predictor(
        labels=["fine", "fraud"],
        taxonomy=["attribute:site", "label"],
        significance_by_type={"north/*": 0.5},
        smoothed=False,
    )
    sites = ["north"] * 8 + ["south"] * 8
    model.learn([[0], [10]] * 8, ["fine", "fraud"] * 8, {"site": sites})
    region = model.predict_batch([[0], [0]], "independent", {"site": ["north", "south"]})
    assert region.sets == [["fine"], ["fine", "fraud"]]
