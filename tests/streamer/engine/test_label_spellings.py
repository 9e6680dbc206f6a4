import pytest

from tests.support.events import make_engine, make_example, make_label, make_object


def test_a_boolean_label_has_one_spelling_even_if_it_arrives_before_its_object():
    events = [make_label("x", "true"), make_example("e", [1], "True"), make_object("x")]
    result = make_engine().step([*events, make_label("e", "TRUE")])
    assert (result.snapshot.labels, result.counts) == (("True",), {"duplicates": 1})
    assert [outcome.label for outcome in result.outcomes] == ["True"]


@pytest.mark.parametrize(("labels", "reasons"), [(None, ["bad_field"]), (("NA", "EU"), [])])
def test_a_missing_value_is_rejected_unless_it_is_declared(labels, reasons):
    result = make_engine(labels=labels).step([make_object("x"), make_label("x", "NA")])
    assert [rejection.reason for rejection in result.rejections] == reasons
    assert result.snapshot.sizes.pending_predictions == len(reasons)


@pytest.mark.parametrize(("semantics", "level"), [(1, 0.05), (2, 0.01)])
def test_wildcard_levels_apply_from_semantics_2(semantics, level):
    engine = make_engine(significance_by_type={"*": 0.01}, semantics=semantics)
    assert engine.step([make_example("e", [1], "a")]).snapshot.levels.tolist() == [level]
