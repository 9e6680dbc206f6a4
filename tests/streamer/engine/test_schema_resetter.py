"""The first example, not the first record, fixes the features."""

from dataclasses import replace

import pytest

from streamer.engine.events import Reconfigured
from streamer.errors import StateMismatchError
from tests.streamer.engine.test_determinism import run_engine
from tests.support.events import make_engine, make_example, make_label, make_object, make_retraction


def get_reasons(result):
    return [(each.event.id, each.reason) for each in result.rejections]


@pytest.mark.parametrize("smoke_names", [None, ("p", "q", "r"), ("a", "q", "r")])
@pytest.mark.parametrize("names", [None, ("a", "b", "c", "d")])
def test_an_earlier_object_does_not_fix_the_features(smoke_names, names):
    examples = [make_example(n, [n, 1, 2, 3], n % 2, names=names) for n in range(20)]
    result = make_engine().step([make_object("smoke", [1, 2, 3], names=smoke_names), *examples])
    assert (result.snapshot.sizes.examples, result.rejections) == (20, [])
    assert result.snapshot.features.base_count == 4


def test_pending_objects_of_the_first_examples_form_are_learned():
    events = [
        make_object("before", [1, 2], names=("a", "b")),
        make_object("smoke", [1, 2, 3]),
        make_object("after", [2, 1], names=("b", "a")),
        make_object("last smoke", [1], batch="p", batch_size=2),
        *(make_label(id_, "y") for id_ in ("before", "smoke", "after")),
    ]
    engine = make_engine(measure="nearest-neighbour")
    assert get_reasons(engine.step(events)) == [("smoke", "wrong_dimension")]
    explanations, probe = (
        engine.watch_object("probe", 2),
        make_object("probe", [1, 2], names=("a", "b")),
    )
    engine.step([probe])
    assert [each.distance for each in explanations[0].labels["y"].nearest] == [0, 0]
    assert run_engine({}, [*events, probe], 1, 1) == run_engine({}, [*events, probe], 100)


def test_retracting_a_wrong_first_example_frees_the_features():
    wrong, right = make_example("wrong", [1], "a"), make_example("right", [1, 2], "a")
    result = make_engine().step([wrong, make_object("x"), right, make_retraction("wrong"), right])
    assert get_reasons(result) == [("right", "wrong_dimension")]
    assert result.snapshot.sizes.examples == 1


def test_declared_features_can_be_corrected_until_the_first_example():
    engine = make_engine(features=3)
    original = engine.settings
    corrected = replace(original, model=replace(original.model, features=2))
    events = [make_object("x", [1, 2, 3]), Reconfigured(corrected), make_example("e", [1, 2], "a")]
    assert engine.step(events).snapshot.sizes.examples == 1
    with pytest.raises(StateMismatchError, match=r"model\.features is 3"):
        engine.check_settings(original)
