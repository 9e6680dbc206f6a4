"""The fitted models inside the Engine: journaled fits, checkpoints and named probabilities."""

import pytest

from conformal.archive import pack_state, unpack_state
from conformal.limits import Limits
from streamer.engine.engine import Engine
from tests.support.events import generate_mixed_events, make_engine, make_example, make_object

LEARNED = {"distance": "learned", "fit_after": 120}


@pytest.mark.parametrize(
    "settings",
    [
        LEARNED | {"window": 200, "batch": {"method": "rankmax", "size": 2}},
        LEARNED | {"mode": "inductive", "probes": 1, "taxonomy": ("attribute:site", "label")},
        {"mode": "inductive", "index": "IVF2,Flat", "probes": 1, "window": 450},
    ],
    ids=str,
)
def test_the_journaled_fits_give_the_same_predictions_without_fitting(settings):
    limits = Limits(max_exact_search_size=40, landmark_count=4)
    settings, events = settings | {"model_limits": limits}, generate_mixed_events(0, 800)
    served = make_engine(**settings).step(events)
    assert served.fits
    engine, predictions = make_engine(**settings), []
    for start in range(0, len(events), 97):
        result = engine.step([*served.fits, *events[start : start + 97]])
        assert not result.fits
        predictions += result.predictions
        engine = Engine.from_state(unpack_state(pack_state(engine.get_state())), limits)
    assert predictions == served.predictions


def test_probabilities_may_be_named_by_label_and_others_are_rejected():
    engine = make_engine(labels=("ham", "spam"), measure="lac", smoothed=False)
    engine.step([make_example(index, [0.8, 0.2], "ham") for index in range(9)])
    named = make_object("named", [0.9, 0.1], names=("spam", "ham"))
    result = engine.step(
        [named, make_object("listed", [0.9, 0.1]), make_object("logits", [2.2, -1.0])]
    )
    assert [p.objects[0].p_values["ham"] for p in result.predictions] == [0.1, 1.0]
    assert [rejection.event.id for rejection in result.rejections] == ["logits"]
