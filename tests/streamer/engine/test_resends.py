"""Records that are sent again neither double an example nor undo a change."""

from dataclasses import replace as replace_settings

import numpy as np
import pytest
from msgspec.structs import replace

from conformal.archive import pack_state, unpack_state
from streamer.engine.engine import Engine
from streamer.engine.events import Position, Reconfigured
from streamer.engine.generated_ids import format_row_id
from tests.streamer.engine.test_determinism import run_engine
from tests.support.events import make_engine, make_example, make_label, make_object, make_retraction
from tests.support.samples import make_blobs

NEIGHBOURS = {"measure": "nearest-neighbour", "adaptive": False}


def restart_engine(engine):
    return Engine.from_state(unpack_state(pack_state(engine.get_state())))


def upgrade_engine(engine):
    engine.step([Reconfigured(replace_settings(engine.settings, semantics=2))])
    return restart_engine(engine)


def get_reasons(result):
    return [rejection.reason for rejection in result.rejections]


def count_examples(engine):
    snapshot = engine.take_snapshot()
    return {k: v for k, v in zip(snapshot.type_names, snapshot.type_sizes, strict=True) if v}


def make_examples_without_ids(points, labels):
    return [
        replace(make_example(f"examples-0-{n}", x, y), source=Position("examples", 0, n))
        for n, (x, y) in enumerate(zip(points, labels, strict=True))
    ]


def make_objects(points, prefix="o"):
    return [make_object(f"{prefix}{n}", x) for n, x in enumerate(points)]


def make_revised_label(name, revision):
    return replace(make_label("x", name), label_revision=revision)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([make_object("x")], []),
        ([], [make_object("x")]),
        ([make_object("x", batch="p", batch_size=2)], [make_object("y", batch="p", batch_size=2)]),
    ],
    ids=["stored", "unmatched", "open batch"],
)
def test_an_old_label_that_is_sent_again_leaves_its_correction(before, after):
    engine = make_engine(**NEIGHBOURS)
    engine.step([*before, make_label("x", "a"), make_label("x", "b")])
    engine = restart_engine(engine)
    (rejection,) = engine.step([make_label("x", "a"), *after]).rejections
    assert rejection.reason == "stale_label" and "label_revision set to 1" in rejection.message
    assert count_examples(engine) == {"b": 1}


def test_a_revision_returns_to_an_earlier_label_only_once():
    engine = make_engine(**NEIGHBOURS)
    engine.step([make_example("x", [0], "a"), make_label("x", "b"), make_revised_label("a", 1)])
    assert count_examples(engine) == {"a": 1}
    result = engine.step([make_revised_label("b", 2), make_revised_label("a", 1)])
    assert (get_reasons(result), count_examples(engine)) == (["stale_label"], {"b": 1})


@pytest.mark.parametrize(
    "records", [[make_example("x", [1], "a")], [make_object("x", [1]), make_label("x", "a")]]
)
def test_a_retracted_example_stays_out_after_its_id_is_forgotten(records):
    engine = make_engine(limits={"remembered_ids": 2}, **NEIGHBOURS)
    others = [make_example(n, [n], "b") for n in range(5)]
    assert engine.step([*records, make_retraction("x"), *others]).counts["forgotten_ids"] == 1
    engine = restart_engine(engine)
    assert not engine.step(records).predictions
    assert count_examples(engine) == {"b": 5}


def test_a_retracted_example_without_an_id_stays_out():
    engine = make_engine(**NEIGHBOURS)
    first, other, copy = make_examples_without_ids([[1], [2], [1]], "aba")
    engine.step([first, other, make_retraction(first.id), copy])
    assert count_examples(engine) == {"b": 1}


@pytest.mark.parametrize("is_online", [False, True])
@pytest.mark.parametrize("semantics", [1, 2])
def test_rows_that_were_sent_with_file_ids_are_matched_once_each(semantics, is_online):
    def make_records(id_, value, label, extra_features=()):
        features, names = [value, *extra_features], ("a", "text")[: 1 + len(extra_features)]
        if is_online:
            return [make_object(id_, features, names=names), make_label(id_, label)]
        return [make_example(id_, features, label, names=names)]

    rows = [(1, "a"), (1, "a"), (2, "b")]
    engine = make_engine(semantics=semantics, **NEIGHBOURS)
    for number, row in enumerate(rows):
        engine.step(make_records(f"0123456789abcdef-{number}", *row))
    engine = upgrade_engine(engine)
    category = np.array([0x7FC00123], "<u4").view("<f4")  # in a column that 0.1.1 left out
    for _ in range(2):
        for number, row in enumerate([*rows[::-1], (1, "a"), (3, "b")]):
            assert not engine.step(
                make_records(format_row_id(number, 1), *row, category)
            ).rejections
        engine = restart_engine(engine)
        assert count_examples(engine) == {"a": 3, "b": 2}
        assert engine.get_sizes().waiting_labels == 0


@pytest.mark.parametrize("semantics", [1, 2])
def test_examples_without_ids_that_are_replayed_keep_the_level(semantics):
    points, labels = make_blobs(0, 1_400)
    engine = make_engine(semantics=semantics, **NEIGHBOURS)
    engine.step(make_examples_without_ids([*points[:400]] * 2, [*labels[:400]] * 2))
    result = upgrade_engine(engine).step(make_objects(points[400:]))
    assert (result.counts["replayed_examples"], result.snapshot.sizes.examples) == (400, 400)
    regions = [prediction.objects[0].region for prediction in result.predictions]
    assert sum(str(y) not in each for y, each in zip(labels[400:], regions, strict=True)) < 85


@pytest.mark.parametrize("value_count", [3, 300, 3_000])
def test_true_ties_without_ids_all_count(value_count):
    points = np.random.default_rng(0).integers(value_count, size=(3_000, 1))
    examples = make_examples_without_ids(points[:1_000], points[:1_000, 0] % 2)
    result = make_engine(**NEIGHBOURS).step([*examples, *make_objects(points[1_000:])])
    assert result.snapshot.sizes.examples == 1_000


def test_removing_a_replay_does_not_depend_on_steps_or_restarts():
    points, labels = make_blobs(0, 160)
    examples = make_examples_without_ids([*points[:40]] * 3, [*labels[:40]] * 3)
    events = [e for pair in zip(examples, make_objects(points[40:]), strict=True) for e in pair]
    expected = run_engine({"window": 60}, events, 2_000)
    assert b"replayed_examples" in expected["summary"]
    assert run_engine({"window": 60}, events, 1, restart_interval=9) == expected
