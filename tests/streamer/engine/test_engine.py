import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from conformal import Predictor
from conformal.archive import pack_state
from streamer.engine.events import EndOfInput, Reconfigured, UnreadableArrived
from streamer.errors import StateMismatchError
from tests.support.events import (
    make_engine,
    make_example,
    make_label,
    make_object,
    make_retraction,
    make_tick,
)
from tests.support.samples import is_within_noise, make_blobs

HISTORY = [make_example(f"e{i}", [i % 2 * 10 + i / 100], "ab"[i % 2]) for i in range(200)]


def make_trained_engine(**settings):
    engine = make_engine(**{"smoothed": False} | settings)
    assert not engine.step(HISTORY).rejections
    return engine


def get_batch_ids(result):
    return [[member.id for member in prediction.objects] for prediction in result.predictions]


def get_reasons(result):
    return [(rejection.event.id, rejection.reason) for rejection in result.rejections]


def test_a_prediction_has_the_region_and_its_statistics():
    (prediction,) = (
        make_trained_engine().step([make_object("x", [0.5], attributes={"site": "n"})]).predictions
    )
    (member,) = prediction.objects
    assert (prediction.batch, prediction.complete, prediction.outcome) == ("x", True, "singleton")
    assert (prediction.examples_seen, prediction.method) == (200, "bonferroni")
    assert (member.region, member.best, member.attributes) == (["a"], "a", {"site": "n"})
    assert member.p_values == {"a": 1, "b": 1 / 101}
    assert (member.confidence, member.credibility, member.warming_up) == (100 / 101, 1, False)


def test_before_any_label_the_region_is_empty_and_warming_up():
    (member,) = make_engine().step([make_object("x")]).predictions[0].objects
    assert (member.region, member.p_values, member.best, member.warming_up) == ([], {}, None, True)


@pytest.mark.parametrize(("size", "warming_up"), [(5, False), (6, True)])
def test_warming_up_depends_on_the_batch_size(size, warming_up):
    result = make_trained_engine(batch={"size": size}).step(
        [make_object(i, [0.5]) for i in range(size)]
    )
    (member, *_) = result.predictions[0].objects
    assert (member.warming_up, "b" in member.region) == (warming_up, warming_up)


def test_named_and_running_batches_interleave():
    named = [make_object(f"{name}{i}", batch=name, batch_size=2) for i in range(2) for name in "pq"]
    result = make_trained_engine(batch={"size": 2}).step(
        [named[0], make_object("r0"), *named[1:], make_object("r1")]
    )
    assert get_batch_ids(result) == [["p0", "p1"], ["q0", "q1"], ["r0", "r1"]]
    assert [prediction.batch for prediction in result.predictions] == ["p", "q", "r0"]


def test_a_timed_out_batch_is_published_in_pieces_at_its_declared_level():
    engine, members = (
        make_trained_engine(),
        [
            make_object(i, [0.5], seconds, batch="p", batch_size=6)
            for i, seconds in enumerate([0, 1, 9, 9, 9, 9])
        ],
    )
    assert not engine.step([*members[:2], make_tick(4.999)]).predictions
    assert engine.needs_tick(5000)
    assert not engine.needs_tick(4999)
    result = engine.step([make_tick(5), *members[2:]])
    assert get_batch_ids(result) == [["0", "1"], ["2", "3", "4", "5"]]
    assert [(p.complete, p.piece) for p in result.predictions] == [(False, 1), (False, 2)]
    assert result.predictions[0].objects[0].region == ["a", "b"]  # 1/101 is above 5% / 6


def test_a_batch_sees_none_of_its_own_labels_and_all_see_the_same_examples():
    members = [make_object(i, [5], batch="p", batch_size=3) for i in range(3)]
    expected, other = (
        make_trained_engine().step([make_example("e", [5.1], "b"), *members]),
        make_example("e", [5.1], "b"),
    )
    events = [
        make_label(2, "new"),
        members[0],
        make_label(0, "a"),
        other,
        members[1],
        make_example(1, [5], "a"),
        members[2],
    ]
    result = make_trained_engine().step(events)
    assert result.predictions == expected.predictions
    assert [outcome.label for outcome in result.outcomes] == ["a", "a", "new"]


def test_an_error_is_evaluated_against_the_published_region():
    engine = make_trained_engine()
    engine.step([make_object("x", [0.5])])
    engine.step([make_example(f"n{i}", [0.5], "b") for i in range(50)])
    result = engine.step([make_label("x", "b", time_seconds=30)])
    assert [(o.id, o.type, o.region, o.error) for o in result.outcomes] == [("x", "b", ["a"], True)]
    assert result.prediction_trials.delays_ms.tolist() == [30_000]
    assert result.example_trials.errors.tolist() == [False]


def test_a_batch_is_evaluated_once_all_its_labels_have_arrived():
    engine = make_trained_engine(batch={"size": 2})
    assert not engine.step(
        [make_object(0, [0.5]), make_object(1, [10.5]), make_label(0, "b")]
    ).batch_trials
    (trial,) = engine.step([make_label(1, "b")]).batch_trials
    assert (trial.error, trial.outcome, trial.level) == (True, "singleton", 0.05)
    assert engine.counters.build_summary()["batches"] == {
        "trials": 1,
        "errors": 1,
        "multiple": 0,
        "empty": 0,
    }


def test_an_exact_batch_is_evaluated_by_its_labellings_and_not_their_product():
    engine = make_engine(batch={"size": 2, "method": "rankmax"}, smoothed=False, taxonomy=())
    duplicates = [make_object(0, [5.9]), make_object(1, [5.9])]
    result = engine.step([*HISTORY, *duplicates, make_label(0, "a"), make_label(1, "b")])
    assert sorted(item.labels for item in result.predictions[0].labellings) == [
        ["a", "a"],
        ["b", "b"],
    ]
    assert [outcome.error for outcome in result.outcomes] == [False, False]
    assert [trial.error for trial in result.batch_trials] == [True]
    assert result.prediction_trials.bounded.all()


def test_a_new_label_is_an_error_of_an_inactive_label():
    result = make_trained_engine().step([make_object("x"), make_label("x", "c"), make_object("y")])
    assert (result.prediction_trials.errors[0], result.prediction_trials.active[0]) == (
        True,
        False,
    )
    assert [list(p.objects[0].p_values) for p in result.predictions] == [
        ["a", "b"],
        ["a", "b", "c"],
    ]


def test_an_object_first_seen_as_an_example_is_marked_and_not_counted():
    result = make_trained_engine().step(
        [make_object("e0", [0]), make_object("e0", [0]), make_label("e0", "a")]
    )
    assert [p.objects[0].seen for p in result.predictions] == [True]
    assert (len(result.prediction_trials), result.counts) == (0, {"duplicates": 2})


def test_history_is_learned_without_being_published():
    result = make_trained_engine().step([make_object("x", learn_only=True), make_label("x", "a")])
    assert (result.predictions, result.outcomes, len(result.example_trials)) == ([], [], 1)


NORTH = {"attributes": {"site": "north"}}


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (UnreadableArrived("x", 10**9, "test", "tombstone", "no value"), "tombstone"),
        (make_object("x", [1, 2, 3], 50, **NORTH), "wrong_dimension"),
        (make_object("x", [1, 2], 50, names=("u", "v"), **NORTH), "wrong_dimension"),
        (make_object("x", [0, 0], 50, **NORTH), "bad_features"),
        (make_object("x", [1, 2], 50), "missing_attribute"),
        (make_example("x", [1, 2], "z", 50, attributes={"site": "east"}), "undeclared_label"),
        (make_label("open", "z", 50), "undeclared_label"),
        (make_object("x", [1, 2], 50, batch="p", batch_size=3, **NORTH), "batch_size_conflict"),
        (make_object("x", [1, 2], 50, batch="q", batch_size=300, **NORTH), "too_large"),
        (make_object("open", [2, 2], 50, batch="p", batch_size=2, **NORTH), "id_conflict"),
        (make_object("open", [1, 2], 50, **NORTH), "id_conflict"),
        (make_example("open", [2, 2], "a", 50, **NORTH), "id_conflict"),
    ],
)
def test_bad_input_is_rejected_by_name_and_changes_nothing(event, reason):
    engine = make_engine(
        labels=("a", "b"),
        taxonomy=("attribute:site",),
        distance="cosine",
        batch={"method": "rankmax"},
    )
    engine.step([make_example("stored", [2, 1], "a", **NORTH)])
    engine.step([make_tick(0), make_object("open", [1, 2], batch="p", batch_size=2, **NORTH)])

    def pack_engine_state():
        return pack_state(
            {name: array for name, array in engine.get_state().items() if "tallies" not in name}
        )

    before = pack_engine_state()
    assert get_reasons(engine.step([event])) == [(event.id, reason)]
    assert pack_engine_state() == before


def test_an_unknown_retraction_is_rejected_and_removes_no_example():
    """It does schedule a refit, because a fit may outlive the record of an id."""
    engine = make_engine()
    engine.step([make_example("stored", [2, 1], "a")])
    result = engine.step([make_retraction("x", 50)])
    assert get_reasons(result) == [("x", "unknown_example")]
    assert result.snapshot.sizes.examples == 1


def test_named_features_match_lists_only_through_declared_names():
    named, listed = make_object("n", [1, 2], names=("u", "v")), make_object("l", [2, 1])
    engine = make_engine()
    assert get_reasons(engine.step([named, make_label("n", "a"), listed])) == [
        ("l", "wrong_dimension")
    ]
    declared = replace(engine.settings, model=replace(engine.settings.model, features=("v", "u")))
    engine.step([Reconfigured(declared)])
    explanations = engine.watch_object("l", 1)
    engine.step([listed])
    assert [(each.id, each.distance) for each in explanations[0].labels["a"].nearest] == [("n", 0)]
    (rejection,) = engine.step([make_object("m", [1, 2], names=("w", "x"))]).rejections
    assert rejection.message == "the record has no value for any known feature, such as 'u', 'v'"


def test_exact_duplicates_are_skipped_and_counted():
    events = [
        make_object("x"),
        make_label("x", "a"),
        make_label("early", "a"),
        make_example("e", [1], "b"),
    ]
    engine = make_engine()
    engine.step([*events, make_label("e", "a")])
    result = engine.step(events)
    assert (result.counts, result.predictions) == ({"duplicates": 3}, [])
    assert get_reasons(result) == [("e", "stale_label")]
    assert engine.take_snapshot().type_sizes.tolist() == [2, 0]  # the correction stands


def test_labels_are_rejected_at_their_timeout():
    engine = make_engine(max_delay_seconds=10)
    assert not engine.step([make_object("x"), make_label("lost", "a"), make_tick(9.9)]).rejections
    result = engine.step(
        [
            make_tick(10),
            make_label("x", "a", 10),
            make_example("x", [0], "a", 10),
            make_label("end", "a", 10),
            EndOfInput(),
        ]
    )
    assert get_reasons(result) == [
        ("lost", "orphaned_label"),
        ("x", "late_label"),
        ("end", "orphaned_label"),
    ]
    assert (result.outcomes, engine.get_sizes().examples) == ([], 1)


@pytest.mark.parametrize("index", [0, 1, 3])
def test_one_far_future_timestamp_expires_nothing(index):
    events = [
        make_object("x"),
        make_object("p0", batch="p", batch_size=2),
        make_label("early", "a"),
        make_object("y", time_seconds=1),
    ]
    events[index:index] = [
        make_object("spike", time_seconds=10**10, batch="s", batch_size=2),
        make_label("spike", "a", 10**10),
    ]
    events += [
        make_object("p1", time_seconds=2, batch="p", batch_size=2),
        make_label("x", "a", 2),
        make_object("early", time_seconds=2),
        make_object("z", time_seconds=8),
    ]
    result = make_engine().step(events)
    assert get_batch_ids(result) == [["x"], ["y"], ["p0", "p1"], ["early"], ["spike"], ["z"]]
    assert ([o.id for o in result.outcomes], result.rejections) == (["x", "early", "spike"], [])


def test_a_real_gap_expires_old_items_and_splits_no_new_batch():
    week = 700_000
    old = [make_object("x"), make_object("p0", batch="p", batch_size=2)]
    new = [make_object(f"q{i}", time_seconds=week + i, batch="q", batch_size=2) for i in range(2)]
    result = make_engine().step([*old, *new, make_label("q0", "a", week + 2), make_tick(week + 2)])
    assert get_batch_ids(result) == [["x"], ["p0"], ["q0", "q1"]]
    assert (result.counts["expired_predictions"], len(result.outcomes)) == (1, 1)


def test_a_retraction_removes_what_is_open_pending_or_stored():
    engine = make_engine()
    engine.step(
        [
            make_object("open", batch="p", batch_size=2),
            make_object("pending"),
            make_example("stored", [0], "a"),
        ]
    )
    names = ["open", "pending", "stored"]
    result = engine.step(
        [
            *map(make_retraction, names),
            make_object("p1", batch="p", batch_size=2),
            *(make_label(name, "b") for name in names),
        ]
    )
    assert (get_batch_ids(result), result.counts["retractions"]) == ([["open", "p1"]], 3)
    assert get_reasons(result) == [(name, "unknown_example") for name in names]
    assert engine.get_sizes().examples == 0


def test_levels_batches_and_the_window_can_change_but_the_distance_cannot():
    engine = make_trained_engine()
    old = engine.settings
    new = replace(
        old,
        model=replace(old.model, significance=0.001, labels=("c", "b", "a")),
        batch=replace(old.batch, size=2),
    )
    before, after = engine.step(
        [make_object(0, [0.5]), Reconfigured(new), make_object(1, [0.5]), make_object(2)]
    ).predictions
    assert (before.objects[0].region, after.objects[0].region) == (["a"], ["a", "c", "b"])
    assert before.config != after.config
    engine.step([Reconfigured(replace(new, model=replace(new.model, window=10)))])
    assert engine.take_snapshot().type_sizes.tolist() == [5, 5, 0]
    for change, message in [
        ({"distance": "cosine"}, r"model.distance is 'cosine' but .* 'euclidean'"),
        ({"labels": ("a",)}, "model.labels"),
    ]:
        with pytest.raises(StateMismatchError, match=message):
            engine.check_settings(replace(new, model=replace(new.model, **change)))


def test_the_library_can_load_a_checkpoint(tmp_path):
    (tmp_path / "checkpoint").write_bytes(pack_state(make_trained_engine().get_state()))
    assert Predictor.load(tmp_path / "checkpoint").p_values([[0.5]]).tolist() == [[1, 1 / 101]]


def generate_late_labels(count, delay):
    points, labels = make_blobs(0, count)
    for index in range(count):
        yield make_object(index, points[index])
        if index >= delay:
            yield make_label(index - delay, labels[index - delay])


def test_late_labels_keep_each_types_error_rate():
    engine = make_engine(labels=("0", "1", "2"), significance=0.1)
    engine.step(generate_late_labels(9000, 100))
    for counts in engine.counters.build_summary()["types"].values():
        assert is_within_noise(counts["errors"], counts["trials"], 0.1, types=3)


def test_with_labels_later_than_the_pending_limit_the_model_still_learns():
    engine = make_engine(limits={"pending_predictions": 400})
    result = engine.step(generate_late_labels(12_000, 3000))
    sizes = engine.get_sizes()
    assert sizes.pending_predictions <= 400
    assert 0.05 < sizes.pending_share < 0.2
    assert sizes.examples + result.counts["unsampled_labels"] == 9000
    assert sizes.examples > 600


def test_prompt_labels_are_never_lost_to_objects_that_get_none():
    engine = make_engine(limits={"pending_predictions": 100})
    engine.step(
        e
        for i in range(3000)
        for e in [make_object(i), *[make_label(i - 10, "a")] * (i % 20 == 10)]
    )
    assert engine.get_sizes().examples == 150


@pytest.mark.chaos
def test_memory_stays_flat_with_labels_that_never_come_and_batches_that_never_close():
    window, rng = 1000, np.random.default_rng(0)
    limits = dict.fromkeys(["open_batches", "pending_predictions", "waiting_labels"], 500)
    engine, sizes = make_engine(window=window, limits=limits | {"remembered_ids": 2000}), []
    tracemalloc.start()
    for start in range(0, 10 * window, window):
        engine.step(
            event
            for i in range(start, start + window)
            for event in (
                make_example(f"e{i}", rng.random(8), i % 3),
                make_object(f"o{i}", rng.random(8), batch=f"b{i // 2}", batch_size=9),
                make_label(f"l{i}", 0),
            )
        )
        sizes.append((tracemalloc.get_traced_memory()[0], len(pack_state(engine.get_state()))))
    tracemalloc.stop()
    assert np.all(np.max(sizes[6:], axis=0) < 1.1 * np.max(sizes[2:6], axis=0))


def test_a_watched_object_is_explained_just_as_its_batch_is_predicted():
    engine = make_engine(batch={"timeout_seconds": 5})
    explanations = engine.watch_object("second", 5)
    engine.step([make_example("old", [0], "a"), make_object("first", [1], batch="x", batch_size=2)])
    engine.step([make_object("second", [3], batch="y", batch_size=2), make_label("first", "a")])
    engine.step([make_label("second", "a")])
    assert engine.is_in_open_batch("second") and not explanations
    engine.step(
        [make_example("trigger", [3], "a", time_seconds=6)]
    )  # times out both, and then is learned
    (explanation,) = explanations
    nearest = [(each.id, each.distance) for each in explanation.labels["a"].nearest]
    assert nearest == [("first", 2), ("old", 3)]
    assert explanation.type_sizes == {"a": 2} and not engine.is_in_open_batch("second")


@pytest.mark.parametrize("method", ["bonferroni", "rankmax", "ranksum"])
@pytest.mark.parametrize(
    "repair", [make_label("typo", "a"), make_retraction("typo")], ids=["corrected", "retracted"]
)
def test_a_mistyped_label_leaves_with_its_last_example(method, repair):
    engine = make_trained_engine(batch={"method": method})
    result = engine.step(
        [
            make_example("typo", [0], "aa"),
            make_object(0, [0.5]),
            repair,
            make_object(1, [0.5]),
            make_label(1, "aa"),
            make_object(2),
        ]
    )
    affected, repaired, again = (prediction.objects[0] for prediction in result.predictions)
    assert affected.provisional == ["aa"]
    assert (repaired.region, list(repaired.p_values), repaired.warming_up) == (
        ["a"],
        ["a", "b"],
        False,
    )
    assert result.prediction_trials.active.tolist() == [False]
    assert "aa" in again.p_values


def test_labels_without_examples_can_be_undeclared():
    engine = make_trained_engine(labels=("a", "b", "c"))
    fewer = replace(engine.settings, model=replace(engine.settings.model, labels=("a", "b")))
    (prediction,) = engine.step([Reconfigured(fewer), make_object("x", [0.5])]).predictions
    assert list(prediction.objects[0].p_values) == ["a", "b"]


def test_more_labels_than_the_type_limit_allows_are_refused():
    engine = make_engine(taxonomy=("attribute:site",))
    engine.step(make_example(i, [i], 0, attributes={"site": str(i)}) for i in range(101))
    model = replace(engine.settings.model, labels=tuple(map(str, range(1000))))
    with pytest.raises(StateMismatchError, match="at most 100,000 combinations"):
        engine.check_settings(replace(engine.settings, model=model))


def test_an_example_cannot_change_its_type_under_the_same_id():
    duplicates = [
        make_example("e", [1], "a", attributes={"site": site}) for site in ("north", "south")
    ]
    assert get_reasons(make_engine(taxonomy=("attribute:site",)).step(duplicates)) == [
        ("e", "id_conflict")
    ]


def test_a_whole_example_is_learned_even_if_it_expires_its_own_object():
    engine = make_engine(max_delay_seconds=10)
    assert not engine.step(
        [make_tick(0), make_object("x"), make_example("x", [0], "a", 11)]
    ).rejections
    assert engine.get_sizes().examples == 1


def test_waiting_labels_and_open_objects_are_bounded_in_bytes():
    labels = [make_label(f"l{i}", "a") for i in range(5)]
    for each in labels:
        each.size_bytes = 400
    objects = [
        make_object(i, batch=str(i), batch_size=2, attributes={"note": "x" * 400}) for i in range(5)
    ]
    counts = make_engine(limits={"buffer_bytes": 1000}).step([*labels, *objects]).counts
    assert counts == {"orphaned_labels": 3, "crowded_out_batches": 3}
