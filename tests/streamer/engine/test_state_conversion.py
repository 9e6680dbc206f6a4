import pytest

from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.engine.state_conversion import convert_state
from streamer.errors import StateMismatchError
from tests.support.events import make_engine, make_example, make_label, make_object, make_retraction
from tests.support.samples import make_blobs

POINTS, LABELS = make_blobs(0, 140)
BY_SITE = {"taxonomy": ("attribute:site", "label"), "smoothed": False}


def get_site(index):
    return {"attributes": {"site": "ns"[index % 2]}}


EXAMPLES = [make_example(i, POINTS[i], LABELS[i], **get_site(i)) for i in range(100)]
OBJECTS = [make_object(i, POINTS[i], **get_site(i)) for i in range(100, 140)]


def convert_engine(old_settings, new_settings):
    old, settings = make_engine(**old_settings), make_engine(**new_settings).settings
    old.step([*EXAMPLES, make_retraction(0), *OBJECTS[:20]])
    engine = Engine.from_state(convert_state(old.get_state(), settings)[0])
    engine.step([Reconfigured(settings)])
    return engine


@pytest.mark.parametrize(
    ("old_settings", "changes"),
    [
        (BY_SITE, {"neighbours": 2}),
        (BY_SITE, {"taxonomy": ("label",), "distance": "cosine"}),
        (BY_SITE, {"taxonomy": ("attribute:site",), "labels": ("2", "1", "0")}),
        (BY_SITE | {"measure": "auto"}, {"neighbours": 3}),
    ],
    ids=str,
)
def test_a_converted_state_equals_a_model_that_learned_the_same_examples(old_settings, changes):
    engine, reference = (
        convert_engine(old_settings, BY_SITE | changes),
        make_engine(**BY_SITE | changes),
    )
    reference.step([*EXAMPLES, make_retraction(0), *OBJECTS[:20]])
    labels = [make_label(index, LABELS[index]) for index in range(100, 120)]
    events = [*EXAMPLES[:5], OBJECTS[0], *labels, make_label(1, 2), *OBJECTS[20:]]
    actual, expected = engine.step(events), reference.step(events)
    assert [p.objects[0].p_values for p in actual.predictions] == [
        p.objects[0].p_values for p in expected.predictions
    ]
    assert actual.counts["duplicates"] == expected.counts["duplicates"] > 0
    assert (actual.snapshot.sizes.examples, actual.outcomes) == (119, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"taxonomy": ("attribute:device",)}, "no values of the attribute 'device'"),
        ({"features": 5}, "its 4 features"),
        ({"labels": ("0", "1")}, "isn't among model.labels"),
    ],
)
def test_settings_that_need_values_the_state_lacks_are_refused(changes, message):
    with pytest.raises(StateMismatchError, match=message):
        convert_engine(BY_SITE, BY_SITE | changes)
