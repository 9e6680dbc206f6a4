"""The output depends on the order of events alone."""

import msgspec
import numpy as np
import pytest

from conformal.archive import pack_state, unpack_state
from streamer.engine.engine import Engine
from streamer.engine.events import EndOfInput
from streamer.engine.outputs import COUNTER_DESCRIPTIONS, REJECTION_REASONS, Trials
from tests.support.estimators import make_predictor
from tests.support.events import (
    generate_mixed_events,
    make_engine,
    make_example,
    make_label,
    make_object,
    make_retraction,
)
from tests.support.samples import make_blobs

SMALL_LIMITS = {
    "open_batches": 3,
    "open_objects": 5,
    "pending_predictions": 12,
    "waiting_labels": 4,
    "remembered_ids": 25,
}
SETTINGS = [
    {"mode": "inductive", "index": "IVF2,Flat", "probes": 1, "window": 300},
    {},
    {"decision": {"max_error_rate": 0.3}, "error_budget": 1, "significance": 0.3},
    {"decision": {"max_error_rate_by_label": {"0": 0.4}}, "batch": {"method": "rankmax"}},
    {"taxonomy": ("label", "delay:2"), "significance": 0.1, "window": 120},  # provisional labels
    {"error_budget": 2, "significance": 0.2, "batch": {"method": "independent"}},
    {"error_budget": 1, "significance": 0.3, "batch": {"method": "semi-bonferroni"}},
    {"window": 40, "limits": SMALL_LIMITS, "max_delay_seconds": 20},
    {"taxonomy": ("attribute:site", "label"), "batch": {"size": 4}, "window": 70},
    {"taxonomy": ("delay:3",), "smoothed": False, "neighbours": 2, "window": 90},
    {"batch": {"method": "rankmax", "size": 2}, "significance": 0.3, "limits": SMALL_LIMITS},
    {"batch": {"method": "independent"}, "limits": {"remembered_ids": 1}, "window": 5},
]


def run_engine(settings, events, step_size, restart_interval=None):
    engine, results = make_engine(**settings), []
    for index, start in enumerate(range(0, len(events), step_size)):
        results.append(engine.step(events[start : start + step_size]))
        if restart_interval and index % restart_interval == 0:
            engine = Engine.from_state(unpack_state(pack_state(engine.get_state())))
    output = {
        name: [item for result in results for item in getattr(result, name)]
        for name in ("predictions", "rejections", "outcomes", "batch_trials")
    }
    for name in ("prediction_trials", "example_trials"):
        trials = Trials.concatenate([getattr(result, name) for result in results])
        output[name] = {key: column.tolist() for key, column in vars(trials).items()}
    snapshot = results[-1].snapshot
    output["decisions"] = snapshot.decisions.histogram.tolist()
    output["summary"] = engine.counters.build_summary()
    output["alarms"] = snapshot.alarms.build_summary(snapshot.type_names, snapshot.labels)
    return {name: msgspec.json.encode(value) for name, value in output.items()}


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.chaos)])
def test_steps_of_1_7_and_2000_and_restarts_give_the_same_bytes(settings, seed):
    events = [*generate_mixed_events(seed, 450), EndOfInput()]
    expected = run_engine(settings, events, 2000)
    assert run_engine(settings, events, 1) == expected
    assert run_engine(settings, events, 7) == expected
    assert run_engine(settings, events, 13, restart_interval=3) == expected


def test_the_mixed_stream_reaches_every_limit_and_uses_only_known_names():
    engine = make_engine(window=40, limits=SMALL_LIMITS, max_delay_seconds=20, sample_rate=1)
    engine.step(generate_mixed_events(0, 900))
    summary = engine.counters.build_summary()
    assert set(summary["counts"]) == set(COUNTER_DESCRIPTIONS) - {
        "replayed_examples",
        "skipped_changes",
        "over_budget_batches",
        "activated_fits",
        "failed_fits",
    }
    assert (
        {"id_conflict", "orphaned_label"}
        < set(summary["rejected_by_reason"])
        < set(REJECTION_REASONS)
    )


def test_the_engine_publishes_the_librarys_p_values():
    points, labels = make_blobs(0, 400)
    events = [e for i in range(400) for e in (make_object(i, points[i]), make_label(i, labels[i]))]
    predictions = make_engine(labels=None, seed=5).step(events).predictions
    model = make_predictor(seed=5)
    expected = [
        dict(zip(model.labels, row, strict=True)) for row in model.run_online(points, labels)
    ]
    assert [p.objects[0].p_values for p in predictions[50:]] == expected[50:]


@pytest.mark.parametrize(
    "settings",
    [{}, {"taxonomy": ()}, {"neighbours": 3}, {"distance": "tangent", "image_shape": (3, 3)}],
    ids=str,
)
@pytest.mark.parametrize("seed", range(3))
def test_corrections_and_retractions_leave_the_model_of_the_survivors(settings, seed):
    rng, (points, labels) = np.random.default_rng(seed), make_blobs(seed, 230, features=9)
    points, survivors, events = np.round(points), {}, []
    for index in range(200):
        events += (
            [make_example(index, points[index], labels[index])]
            if index % 2
            else [
                make_object(index, points[index]),
                make_label(index, labels[index]),
            ]
        )
        survivors[index] = labels[index]
        if (draw := rng.random()) < 0.4:
            target = rng.choice(list(survivors))
            survivors[target] = rng.choice([0, 1, 2, 100 + index])
            events.append(
                make_retraction(target)
                if draw < 0.15
                else msgspec.structs.replace(
                    make_label(target, survivors[target]), label_revision=index + 1
                )
            )
            if draw < 0.15:
                del survivors[target]
    settings = settings | {"significance": 0.001}  # so that no label is provisional
    engine = make_engine(smoothed=False, **settings)
    assert not engine.step(events).rejections
    probes = engine.step([make_object(f"probe{i}", points[i]) for i in range(200, 230)]).predictions
    reference = make_predictor(smoothed=False, **settings)
    reference.learn(points[list(survivors)], list(survivors.values()))
    expected = [
        dict(zip(reference.labels, row, strict=True)) for row in reference.p_values(points[200:])
    ]
    assert [p.objects[0].p_values for p in probes] == expected
