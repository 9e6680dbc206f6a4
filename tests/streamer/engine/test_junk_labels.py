"""Junk labels neither use up the limit on labels for good, nor shrink the pending buffer."""

import pytest

from conformal import taxonomy
from streamer.engine.engine import Engine
from streamer.engine.events import RetractionArrived
from streamer.engine.state_conversion import convert_state
from tests.streamer.engine.test_provisional_labels import make_examples, restart_engine
from tests.support.events import make_engine, make_example, make_label, make_object


def make_junk(count, prefix="j"):
    return [make_example(f"{prefix}{i}", [i, 9], f"{prefix}{i}") for i in range(count)]


def retract_examples(examples):
    return [RetractionArrived(each.id, each.time_ms, each.source) for each in examples]


def list_rejections(engine, events):
    return [(each.event.id, each.reason) for each in engine.step(events).rejections]


@pytest.fixture
def limit_of_six_labels(monkeypatch):
    monkeypatch.setattr(taxonomy, "MAX_LABELS", 6)


@pytest.mark.usefixtures("limit_of_six_labels")
@pytest.mark.parametrize(
    "events",
    [
        [make_example("x", [20, 20], "new")],
        [make_object("x", [20, 20]), make_label("x", "new")],
        [make_example("x", [20, 20], 0), make_label("x", "new")],
    ],
    ids=["example", "label", "correction"],
)
def test_retracting_junk_makes_room_for_a_new_label(events):
    engine, junk = make_engine(), make_junk(5)
    assert list_rejections(engine, make_examples(100) + junk) == [("j4", "too_many_labels")]
    assert not list_rejections(engine, retract_examples(junk[:1]) + events)
    engine = restart_engine(engine)
    assert "new" in engine.take_snapshot().provisional_labels
    assert list_rejections(engine, junk[4:]) == [("j4", "too_many_labels")]


@pytest.mark.usefixtures("limit_of_six_labels")
def test_junk_that_has_left_the_window_makes_room_in_the_same_step():
    examples = make_examples(300)
    events = [*examples[:100], *make_junk(4), *examples[100:], make_example("x", [20, 20], "new")]
    result = make_engine(window=100).step(events)
    assert (result.rejections, result.snapshot.provisional_labels) == ([], {"new": 1})


@pytest.mark.usefixtures("limit_of_six_labels")
@pytest.mark.parametrize(("semantics", "label_count"), [(1, 6), (2, 12)])
def test_the_number_of_label_indices_is_bounded(semantics, label_count):
    engine = make_engine(semantics=semantics)
    engine.step(make_examples(100))
    for example in make_junk(20):
        engine.step([example, *retract_examples([example])])
    assert len(engine.labels) == label_count
    state, _ = convert_state(engine.get_state(), make_engine(seed=1).settings)
    assert Engine.from_state(state).labels == ["0", "1"]


def test_junk_labels_do_not_shrink_the_pending_buffer():
    objects = [make_object(i, [i, 0]) for i in range(100)]
    established = [make_example(f"n{i}", [20, i], "new") for i in range(19)]

    def count_pending(examples, step_size):
        engine = make_engine(limits={"buffer_bytes": 4000})
        events = [*make_examples(100), *objects[:10], *examples, *objects[10:]]
        for start in range(0, len(events), step_size):
            engine.step(events[start : start + step_size])
        return engine.get_sizes().pending_predictions

    expected = count_pending([], 1000)
    assert count_pending(make_junk(30), 1000) == count_pending(make_junk(30), 1) == expected
    assert count_pending(established, 1000) == count_pending(established, 1) < expected
