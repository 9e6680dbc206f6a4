"""Factories for Engines and events, and a seeded stream with every kind of event."""

import msgspec
import numpy as np

from conformal.decision_settings import DecisionSettings, ReviewSettings
from conformal.limits import DEFAULT_LIMITS
from conformal.settings import ModelSettings
from streamer.engine import SEMANTICS
from streamer.engine import events as ev
from streamer.engine.engine import Engine
from streamer.engine.settings import BatchSettings, EngineSettings, LabelSettings, Limits


def make_engine(
    batch=None,
    max_delay_seconds=604_800,
    limits=None,
    model_limits=DEFAULT_LIMITS,
    semantics=SEMANTICS,
    decision=None,
    sample_rate=0.05,
    **model,
):
    return Engine(
        EngineSettings(
            ModelSettings(**{"measure": "nearest-neighbour"} | model),
            BatchSettings(**batch or {}),
            LabelSettings(max_delay_seconds),
            Limits(**limits or {}),
            decision=DecisionSettings(**decision or {}),
            review=ReviewSettings(sample_rate),
            semantics=semantics,
        ),
        limits=model_limits,
    )


def pack_features(features):
    return np.asarray(features, "<f4").tobytes()


def make_object(object_id, features=(0,), time_seconds=0, **fields):
    return ev.ObjectArrived(
        str(object_id), round(time_seconds * 1000), "test", pack_features(features), **fields
    )


def make_label(object_id, name, time_seconds=0):
    return ev.LabelArrived(str(object_id), round(time_seconds * 1000), "test", str(name))


def make_example(object_id, features, name, time_seconds=0, **fields):
    return ev.ExampleArrived(
        str(object_id),
        round(time_seconds * 1000),
        "test",
        str(name),
        pack_features(features),
        **fields,
    )


def make_retraction(object_id, time_seconds=0):
    return ev.RetractionArrived(str(object_id), round(time_seconds * 1000), "test")


def make_tick(time_seconds):
    return ev.Tick(round(time_seconds * 1000))


def generate_mixed_events(seed, objects):
    """Interleaved batches, labels early, late and never, duplicates, conflicts and corrections."""
    rng, timed = np.random.default_rng(seed), []
    for index in range(objects):
        seconds, name = (
            index * 0.2 + 200 * (index // 150),
            int(rng.choice(4, p=[0.5, 0.3, 0.19, 0.01])),
        )
        features = np.round(rng.normal(size=2) + name, 1)
        attributes = {"site": str(rng.choice(["north", "south"]))}
        batch = (
            {"batch": f"b{rng.integers(4)}-{index // 40}", "batch_size": 3}
            if rng.random() < 0.5
            else {}
        )
        object_event = make_object(
            index, features, seconds, attributes=attributes, learn_only=rng.random() < 0.02, **batch
        )
        example = make_example(index, features, name, seconds, attributes=attributes)
        candidates = [
            (0.9, 0, object_event),
            (0.7, rng.choice([0.01, -2, 3, 40]), make_label(index, name)),
            (0.2, rng.choice([-1, 0.02, 50]), example),
            (0.08, 8, object_event),
            (0.08, rng.choice([0.03, 9]), make_label(index, rng.integers(3))),
            (0.01, 0.5, make_label(index, "typo")),
            (0.05, rng.choice([0.04, 10]), make_retraction(index)),
            (0.03, 1, make_object(index, features + 1, attributes=attributes)),
            (0.03, 0, make_object(f"x{index}", [1, 2, 3], attributes=attributes)),
            (
                0.03,
                0,
                make_object(
                    f"y{index}", features, attributes=attributes, **batch | {"batch_size": 2}
                ),
            ),
            (0.05, 0, make_tick(0)),
        ]
        timed += [
            (seconds + delay, event)
            for probability, delay, event in candidates
            if rng.random() < probability
        ]
    timed.sort(key=lambda pair: pair[0])
    return [
        msgspec.structs.replace(
            event,
            time_ms=round(1000 * seconds)
            + 10**11 * (position % 97 == 96 and not isinstance(event, ev.Tick)),
        )
        for position, (seconds, event) in enumerate(timed)
    ]
