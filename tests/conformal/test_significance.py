"""The error budget's bound on any data, and its cost on exchangeable data."""

import numpy as np
import pytest

from conformal import AdaptiveLevels, Predictor
from tests.support.samples import make_blobs

LABELS = [0, 1, 2]


def compute_max_excess(errors, allowances):
    """Return the largest sum of errors minus allowances over all runs, by definition."""
    sums = np.concatenate([[0], np.cumsum(np.subtract(errors, allowances))])
    return (sums - np.minimum.accumulate(sums)).max()


def run_reference(p_values, labels, delay, level, budget):
    """The rule as docs/method.md states it."""
    excess, deficit, rate = np.zeros((3, p_values.shape[1]))
    empty_excess, levels = 0.0, np.empty_like(p_values)
    for row, values in enumerate(p_values):
        spent = np.maximum(np.maximum(excess, deficit), empty_excess)
        levels[row] = level * np.clip((budget - spent) / (0.9 * budget), 0, 1) ** 3
        members = values > levels[row]
        empty_excess = max(0, empty_excess + (not members.any()) - level)
        deficit = np.clip(deficit + rate * (0.79 + 0.2 * rate) - members, 0, budget)
        rate += max(0.0005, 10 / (row + 10)) * ((values > level) - rate)
        if row >= delay:
            cell = row - delay, labels[row - delay]
            excess[cell[1]] = max(0, excess[cell[1]] + (p_values[cell] <= levels[cell]) - level)
    return levels


@pytest.mark.parametrize("delay", [0, 40])
def test_levels_equal_the_plain_reference(delay):
    rng = np.random.default_rng(0)
    p_values = rng.random((1500, 3)) ** np.repeat([1, 30, 2], 500)[:, None]
    labels = rng.integers(3, size=1500)
    expected = run_reference(p_values, labels, delay, 0.1, 20)
    regions = AdaptiveLevels(LABELS, 0.1, 20).run_online(p_values, labels, delay)
    assert expected.min() < 0.01
    np.testing.assert_allclose(regions.levels, expected, atol=1e-9)
    assert (regions.members == (p_values > regions.levels)).all()


@pytest.mark.parametrize("seed", range(24))
def test_the_bound_holds_against_an_adversary_that_sees_the_levels(seed):
    """The adversary chooses the p-values, each label, its weight, and when it arrives."""
    rng = np.random.default_rng(seed)
    level, budget = rng.choice([0.01, 0.05, 0.3]), rng.choice([1, 5, 20])
    max_pending, max_weight = [0, 3, 40][seed % 3], [1, 4][seed % 2]
    model, pending, history = AdaptiveLevels(LABELS, level, budget), [], []
    for step in range(500):
        if step % 100 == 0:
            attack_probability = 1.0 if step == 100 else rng.choice([0.0, 0.3, 1.0])
        label, p_values = int(rng.choice(3, p=[0.8, 0.1, 0.1])), np.ones(3)
        if rng.random() < attack_probability:
            p_values[label] = rng.choice([0.0, model.effective_levels[label]])
        elif seed % 4 < 2:
            p_values = rng.random(3)
        regions = model.predict_regions([p_values])
        assert (regions.levels <= level).all()
        pending.append((regions.members, label, rng.uniform(1, max_weight)))
        while len(pending) > max_pending or (pending and step == 499):
            members, label, weight = pending.pop(rng.integers(len(pending)))
            model.update_levels(members, [label], [weight])
            history.append((label, weight * (not members[0, label]), weight * level))
    for label in LABELS:
        errors, allowances = np.array([row[1:] for row in history if row[0] == label]).T
        assert compute_max_excess(errors, allowances) < budget + max_weight * (1 + max_pending)


def test_a_spent_budget_includes_the_label_until_it_recovers():
    model = AdaptiveLevels(["a", "b"], 0.1, 5)
    model.update_levels([[False, True]] * 6, ["a"] * 6)
    assert model.effective_levels == {"a": 0, "b": 0.1}
    assert model.excess_errors == {"a": pytest.approx(5.4), "b": 0}
    assert model.predict_regions([[0, 0.05]]).members.tolist() == [[True, False]]
    model.update_levels([[True, False]] * 50, ["a"] * 50)
    assert model.effective_levels["a"] > 0.09


def test_empty_regions_lower_every_level_without_labels():
    regions = AdaptiveLevels(LABELS).predict_regions(np.full((2000, 3), 1e-6))
    assert 0 < (~regions.members.any(axis=1)).sum() < 0.05 * 2000 + 51


def test_a_label_that_leaves_the_regions_is_lowered_before_its_labels_arrive():
    rng = np.random.default_rng(0)
    p_values, labels = rng.random((6200, 3)), rng.integers(3, size=6200)
    p_values[6000:, 0] /= 100  # A fixed level would exclude it from every region.
    members, levels = AdaptiveLevels(LABELS).run_online(p_values, labels, delay=500)
    assert members[6000:, 0].mean() > 0.5
    assert levels[-1, 0] < 0.01 < levels[-1, 1]


@pytest.mark.parametrize("delay", [0, 500])
def test_exchangeable_p_values_lose_under_0_7_points(delay):
    rng, rows = np.random.default_rng(0), np.arange(100_000)
    p_values, labels = rng.random((len(rows), 3)) ** 8, rng.integers(3, size=len(rows))
    p_values[rows, labels] = rng.random(len(rows))
    members = AdaptiveLevels(LABELS).run_online(p_values, labels, delay).members
    assert (members >= (p_values > 0.05)).all()
    assert 0.043 < 1 - members[rows, labels].mean() <= 0.05
    assert members.sum() < 1.03 * (p_values > 0.05).sum()


def test_it_takes_a_predictors_labels_and_p_values():
    points, labels = make_blobs(0, 300)
    predictor = Predictor(measure="nearest-neighbour")
    p_values = predictor.run_online(points, labels)
    levels = dict.fromkeys(predictor.labels, 0.1) | {"0": 0.2}
    regions = AdaptiveLevels(predictor.labels, levels).run_online(p_values, labels)
    assert regions.levels[0].tolist() == list(levels.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AdaptiveLevels(["a", "a"]), "labels must be distinct"),
        (lambda: AdaptiveLevels(LABELS, {0: 0.1}), "significance of 1"),
        (lambda: AdaptiveLevels(LABELS, error_budget=0), "error_budget must be from 1"),
        (lambda: AdaptiveLevels(LABELS).predict_regions([0.5] * 3), r"shape \(objects, 3\)"),
        (lambda: AdaptiveLevels(LABELS).predict_regions([[np.nan] * 3]), "from 0 to 1"),
        (lambda: AdaptiveLevels(LABELS).update_levels([[1, 1, 1]], [7]), "label '7'"),
        (lambda: AdaptiveLevels(LABELS).update_levels([[1, 1, 1]], [0, 1]), "2 labels for 1"),
        (lambda: AdaptiveLevels(LABELS).update_levels([[1, 1, 1]], [0], -1), "weights"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
