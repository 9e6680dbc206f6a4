"""The Engine keeps each type's error budget under every kind of model and batch."""

from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from streamer.audit.explain import Explanation
from streamer.cli.explanation_output import print_explanation
from streamer.engine.events import Position, Reconfigured
from streamer.report.formatting import format_percent
from tests.support.events import make_engine, make_label, make_object

LEVEL, BUDGET = 0.1, 3


def make_drifting_events(count=480, delay=0):
    """Each object lies on the other label's latest example, so nearest neighbours always err."""
    events = []
    for index in range(count + delay):
        if index < count:
            position = index // 2 + index % 2 / 100 if index >= 100 else -10 - index % 2 * 10
            noise = index % 7 / 1000 + index / 1e5
            events.append(make_object(index, [position + noise], attributes={"site": "north"}))
        if index >= delay:
            events.append(make_label(index - delay, (index - delay) % 2))
    return events


def make_adaptive_engine(**settings):
    defaults = {"labels": ("0", "1"), "measure": "nearest-neighbour", "error_budget": BUDGET}
    return make_engine(significance=LEVEL, **defaults | settings)


def compute_max_excess(trials):
    """Return the largest sum of errors minus levels over any run of one type's trials."""
    excesses = []
    for type_ in np.unique(trials.types):
        sums = np.cumsum(np.append(0, (trials.errors - trials.levels)[trials.types == type_]))
        excesses.append((sums - np.minimum.accumulate(sums)).max())
    return max(excesses)


def list_objects(result):
    return [each for prediction in result.predictions for each in prediction.objects]


@pytest.mark.parametrize(
    ("settings", "delay", "bound"),
    [
        ({}, 0, BUDGET + 1),
        ({}, 6, BUDGET + 1 + 3),
        ({"mode": "inductive"}, 0, BUDGET + 1),
        ({"distance": "learned", "fit_after": 50}, 0, BUDGET + 1),
        ({"taxonomy": ("delay:3", "label")}, 0, BUDGET + 1),
        ({"taxonomy": ()}, 0, BUDGET + 1),
        ({"taxonomy": ("attribute:site", "label")}, 0, BUDGET + 1),
        ({"batch": {"size": 2}}, 0, BUDGET + 1),
        *(
            ({"batch": {"size": 2, "method": method}}, 0, 2 * BUDGET + 1)
            for method in ("rankmax", "semi-bonferroni", "ranksum")
        ),
    ],
    ids=str,
)
def test_errors_stay_within_the_bound_that_fixed_levels_break(settings, delay, bound):
    events = make_drifting_events(delay=delay)
    adaptive = make_adaptive_engine(**settings).step(events)
    fixed = make_adaptive_engine(**settings, adaptive=False).step(events)
    assert compute_max_excess(adaptive.prediction_trials) < bound
    if "method" not in settings.get("batch", {}):
        expected = compute_max_excess(adaptive.prediction_trials)
        assert adaptive.snapshot.peak_excess_errors.max() == pytest.approx(expected)
    assert compute_max_excess(fixed.prediction_trials) > bound
    for ours, theirs in zip(list_objects(adaptive), list_objects(fixed), strict=True):
        assert ours.p_values == theirs.p_values
        assert set(ours.region) >= set(theirs.region)
        assert theirs.adjusted_levels is None


def test_adjusted_levels_explain_each_region_and_match_the_snapshot():
    engine, lowered_count = make_adaptive_engine(), 0
    for event in make_drifting_events(200):
        levels = dict(zip("01", engine.take_snapshot().effective_levels, strict=True))
        for each in list_objects(engine.step([event])):
            lowered = {label: level for label, level in levels.items() if level < LEVEL}
            assert each.adjusted_levels == (lowered or None)
            assert set(each.region) == {k for k, p in each.p_values.items() if p > levels[k]}
            lowered_count += bool(lowered)
    assert lowered_count > 50


def test_budgets_start_unspent_at_the_upgrade_and_end_when_turned_off():
    engine, events = make_adaptive_engine(semantics=1), make_drifting_events()
    assert not any(each.adjusted_levels for each in list_objects(engine.step(events[:501])))
    upgraded = replace(engine.settings, semantics=2)
    assert not engine.step([Reconfigured(upgraded)]).snapshot.excess_errors.any()
    result = engine.step(events[501:600])
    assert result.snapshot.peak_excess_errors.max() > 0
    assert any(each.adjusted_levels for each in list_objects(result))
    fixed = replace(upgraded, model=replace(upgraded.model, adaptive=False))
    result = engine.step([Reconfigured(fixed), *events[600:]])
    assert not any(each.adjusted_levels for each in list_objects(result))
    assert result.snapshot.effective_levels.tolist() == [LEVEL, LEVEL]


def test_explain_shows_the_lowered_level_and_the_excess_at_the_prediction():
    engine, events = make_adaptive_engine(), make_drifting_events(150)
    expected = make_adaptive_engine().step(events[:-2]).snapshot
    captured = engine.watch_object("149", 1)
    prediction = engine.step(events).predictions[-1]
    excess = [candidate.excess_errors for candidate in captured[0].labels.values()]
    assert excess == expected.excess_errors.tolist()

    console, position = Console(record=True, width=200), Position("predictions", 0, 0)
    explanation = Explanation(0, 0, position, prediction, prediction.objects[0], captured[0])
    print_explanation(console, explanation)
    level, text = format_percent(expected.effective_levels[1]), console.export_text()
    assert f"lowered from 10.00% to {level}, and its type had {excess[1]:.1f} excess" in text


def test_lowered_levels_add_no_evidence_for_the_calibration_alarm():
    events = make_drifting_events(130)
    adaptive, fixed = (
        make_adaptive_engine(adaptive=adaptive).step(events).snapshot.alarms.evidence
        for adaptive in (True, False)
    )
    assert (adaptive["calibration"] <= fixed["calibration"]).all()
    assert adaptive["calibration"].max() < fixed["calibration"].max()
    assert adaptive["drift"].tolist() == fixed["drift"].tolist()
