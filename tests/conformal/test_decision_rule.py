"""The decision rule, through the library's class."""

import numpy as np
import pytest
from scipy.stats import binomtest

from conformal import DecisionRule
from conformal.decisions import (
    BIN,
    BIN_COUNT,
    ERROR_WEIGHT,
    NO_THRESHOLD,
    VARIANCE,
    WEIGHT,
    find_threshold,
)


def make_stream(count, seed=0):
    """Return calibrated probabilities of two labels, and the labels."""
    rng = np.random.default_rng(seed)
    risks = rng.beta(0.4, 0.4, count)
    return np.column_stack([1 - risks, risks]), (rng.random(count) < risks).astype(int)


def compare_labels(decisions, y):
    """Return whether each object was decided, and whether it was decided wrongly."""
    labels = np.array([-1 if label is None else label for label in decisions.labels])
    return labels >= 0, (labels >= 0) & (labels != y)


def assert_within_limit(is_decided, errors, limit):
    test = binomtest(int(errors.sum()), int(is_decided.sum()), limit, alternative="greater")
    assert test.pvalue > 0.001


@pytest.mark.parametrize("limit", [0.01, 0.02, 0.1])
def test_it_keeps_the_limit_and_automates_90_percent_of_the_best_threshold(limit):
    probabilities, y = make_stream(40_000)
    is_decided, errors = compare_labels(DecisionRule([0, 1], limit).run_online(probabilities, y), y)
    assert_within_limit(is_decided, errors, limit)
    ordered = (probabilities.argmax(axis=1) != y)[np.argsort(-probabilities.max(axis=1))]
    best_count = np.flatnonzero(ordered.cumsum() <= limit * np.arange(1, len(y) + 1))[-1] + 1
    assert is_decided.sum() > 0.9 * best_count


def test_it_keeps_the_limit_when_only_reviewed_objects_get_labels():
    decided, wrong, sampled = [], [], []
    for seed in range(5):
        rule, (probabilities, y) = DecisionRule([0, 1], 0.02, seed=seed), make_stream(20_000, seed)
        for rows in np.split(np.arange(len(y)), 100):
            decisions = rule.predict_decisions(probabilities[rows])
            mask = np.array(list(map(bool, decisions.review)))
            rule.update_thresholds(decisions.records[mask], y[rows][mask], decisions.weights[mask])
            is_decided, errors = compare_labels(decisions, y[rows])
            decided, wrong = [*decided, is_decided], [*wrong, errors]
            sampled.append(decisions.review.count("sample"))
    assert_within_limit(np.array(decided), np.array(wrong), 0.02)
    assert np.mean(decided) > 0.3
    assert binomtest(sum(sampled), int(np.sum(decided)), 0.05).pvalue > 0.001


def test_it_decides_nothing_before_enough_correct_labels():
    probabilities = np.tile([0.9, 0.1], (200, 1))
    decisions = DecisionRule([0, 1], 0.01).run_online(probabilities, [0] * 200)
    # 20 objects start the ranking. 1 / (99 + 1) needs 100 labels, as their weights decay.
    assert decisions.reasons == ["no_evidence"] * 120 + ["confident"] * 80


def test_a_label_limit_bounds_its_decisions_and_the_overall_limit_still_holds():
    probabilities, y = make_stream(60_000)
    decisions = DecisionRule([0, 1], 0.05, {1: 0.005}).run_online(probabilities, y)
    (is_decided, errors), is_one = compare_labels(decisions, y), np.array(decisions.labels) == 1
    assert_within_limit(is_decided, errors, 0.05)
    assert_within_limit(is_one, errors & is_one, 0.005)
    assert is_one.mean() > 0.05 and errors.sum() > 0.04 * is_decided.sum()


def test_a_singleton_is_decided_only_if_its_label_has_no_limit():
    rule, probabilities = DecisionRule("ab", None, {"b": 0.01}), [[0.9, 0.1]] * 3 + [[0.1, 0.9]]
    decisions = rule.predict_decisions(probabilities, [[1, 0], [1, 1], [0, 1], [0, 1]])
    assert decisions.labels == ["a", None, None, None]
    assert decisions.reasons == ["singleton", "not_singleton", "low_confidence", "no_evidence"]


def test_it_abstains_on_outliers_and_ties():
    rule = DecisionRule([0, 1], 0.1)
    rule.calibrate(*make_stream(2000))
    decisions = rule.predict_decisions([[1, 0], [1, 0], [0.5, 0.5]], None, [0.5, 0.005, 0.5])
    assert decisions.reasons == ["confident", "outlier", "no_proposal"]


@pytest.mark.parametrize("power", [0.1, 10])
def test_a_new_score_scale_changes_neither_the_share_nor_the_error_rate(power):
    rule, (probabilities, y) = DecisionRule([0, 1], 0.02), make_stream(23_000)
    before, _ = compare_labels(rule.run_online(probabilities[:20_000], y[:20_000]), y[:20_000])
    rule.start_score_version()
    after, errors = compare_labels(
        rule.predict_decisions(probabilities[20_000:] ** power), y[20_000:]
    )
    assert after.mean() == pytest.approx(before[-3000:].mean(), abs=0.05)
    assert_within_limit(after, errors, 0.02)


def test_it_stops_when_the_labels_swap_and_recovers_by_itself():
    probabilities, y = make_stream(40_000)
    y[10_000:12_000] ^= 1
    is_decided, errors = compare_labels(DecisionRule([0, 1], 0.05).run_online(probabilities, y), y)
    assert errors[10_000:12_000].sum() < 0.05 * is_decided[10_000:12_000].sum() + 51
    assert not is_decided[11_000:12_000].any()
    assert is_decided[30_000:].mean() > 0.9 * is_decided[5000:10_000].mean()


@pytest.mark.parametrize("seed", range(24))
def test_the_bound_holds_against_an_adversary_that_sees_each_decision(seed):
    rng = np.random.default_rng(seed)
    limit, budget = float(rng.choice([0.02, 0.1, 0.3])), int(rng.choice([1, 3, 10]))
    limits = (None, {0: limit, 1: limit}) if seed % 2 else (limit, None)
    rule = DecisionRule([0, 1], *limits, error_budget=budget)
    # Each phase has a length, a label delay, and the error rates of decided and other objects.
    options = range(20, 150), [0, 0, 3, 40], [0.2, 0.5, 1], [0, 0, 0.1]
    phases = [[rng.choice(each) for each in options] for _ in range(4)]
    # So much evidence that only the budget, and not the threshold, can stop the errors.
    risks = rng.random(3000) / 2
    rule.calibrate(np.column_stack([1 - risks, risks]), [0] * 3000)
    pending, excess, decision_count, allowed_pending = [], 0.0, 0, 0
    for length, delay, decided_rate, other_rate in phases:
        for risk in rng.random(length) / 2:
            decisions = rule.predict_decisions([[1 - risk, risk]])
            is_decided = decisions.labels == [0]
            label = int(rng.random() < (decided_rate if is_decided else other_rate))
            if is_decided:
                decision_count += 1
                allowed_pending = sum(is_error for *_, is_error in pending)
            pending.append((decisions, label, is_decided and label == 1))
            while len(pending) > delay:
                earlier, label, is_error = pending.pop(rng.integers(len(pending)))
                rule.update_thresholds(earlier.records, [label])
                is_judged = earlier.reasons[0] in ("confident", "withheld")
                # The maximum over all runs that end here, of errors minus their allowance.
                excess = max(0.0, excess + is_error - limit * is_judged)
                assert excess < budget + 1 + allowed_pending
    assert decision_count > 0


def test_bins_are_ranks_in_the_reference_of_earlier_confidences():
    confidences = 0.5 + np.random.default_rng(0).integers(1, 400, 4000) / 800
    rule, reference, expected = DecisionRule([0, 1], 0.1), [], []
    for count, confidence in enumerate(confidences, start=1):
        rank = np.count_nonzero(np.array(reference) < confidence)
        expected.append(1 + 200 * rank // (len(reference) + 1) if len(reference) >= 20 else 0)
        if count <= 1024 or count % 16 == 0:
            reference = [*reference[-1023:], confidence]
    decisions = rule.predict_decisions(np.column_stack([confidences, 1 - confidences]))
    assert decisions.records[:, BIN].tolist() == expected


def test_sampled_labels_need_a_margin_that_complete_labels_do_not():
    histogram = np.zeros((BIN_COUNT, 3))
    histogram[100, [WEIGHT, ERROR_WEIGHT]] = 2000, 38
    assert find_threshold(histogram, 0.02) == 100
    histogram[100, VARIANCE] = 100 * 20 * 19
    assert find_threshold(histogram, 0.02) == NO_THRESHOLD


def test_calls_of_any_size_and_a_restored_state_give_the_same_decisions():
    probabilities, y = make_stream(3000)
    expected = DecisionRule([0, 1], 0.05).run_online(probabilities, y)
    rule, review = DecisionRule([0, 1], 0.05), []
    for rows in np.array_split(np.arange(3000), 70):
        review += rule.run_online(probabilities[rows], y[rows]).review
        state, rule = rule.get_state(), DecisionRule([0, 1], 0.05)
        rule.load_state(state)
    assert review == expected.review and set(review) == {"undecided", "sample", None}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DecisionRule("ab", 2.0), "max_error_rate must lie"),
        (lambda: DecisionRule("ab", 0.1, {"c": 0.1}), "unknown label 'c'"),
        (lambda: DecisionRule("ab", 0.1, sample_rate=5), "sample_rate must lie"),
        (lambda: DecisionRule("ab").predict_decisions([[1, 0]]), "pass members"),
        (lambda: DecisionRule("ab", 0.1).predict_decisions([[1, 0, 0]]), "must have the shape"),
        (lambda: DecisionRule("ab", 0.1).predict_decisions([[np.nan, 0]]), "NaN"),
        (lambda: DecisionRule("ab", 0.1).calibrate([[1, 0]], ["c"]), "not in labels"),
        (lambda: DecisionRule("ab", 0.1).update_thresholds([[0, 2, 0, 2, 0]], "a"), "records"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
