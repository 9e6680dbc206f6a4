import numpy as np
import pytest

from conformal.label_rates import COHORT_SIZE, LabelRates, LabelSelection

COUNT = 20_000


def simulate_selections(seed, get_rates, get_delays=None, class_shares=(0.9, 0.1), decided=0.7):
    """Return the selection after each cohort. Functions take indices, labels and `is_decided`."""
    rng, indices = np.random.default_rng(seed), np.arange(COUNT)
    labels = rng.choice(len(class_shares), COUNT, p=class_shares)
    shares = np.broadcast_to(decided, len(class_shares))[labels]
    is_decided = rng.random(COUNT) < shares * np.minimum(1, indices / 500)
    guesses = np.where(rng.random(COUNT) < 0.05, rng.permutation(labels), labels)
    decisions = np.where(is_decided, guesses, -1)
    delays = np.zeros(COUNT, int) + (get_delays(indices, labels, is_decided) if get_delays else 0)
    is_labelled = rng.random(COUNT) < get_rates(indices, labels, is_decided)
    cohorts = np.where(is_labelled, (indices + delays) // COHORT_SIZE, -1)
    rates, selections = LabelRates(), [LabelSelection()]
    for cohort in range(COUNT // COHORT_SIZE):
        new, due = indices[indices // COHORT_SIZE == cohort], np.flatnonzero(cohorts == cohort)
        rates.add_predictions(new, decisions[new])
        rates.add_labels(due, decisions[due], labels[due], delays[due])
        rates.start_cohort(int(new[-1]) + 1)
        selections.append(rates.estimate_selection("auto", selections[-1]))
    assert len(rates.get_state()["counts"]) < 70
    return selections


INDEPENDENT_OF_DECISION = {
    "complete": {"get_rates": lambda i, y, d: 1},
    "random tenth": {"get_rates": lambda i, y, d: 0.1},
    "labels stop after warm-up": {"get_rates": lambda i, y, d: i < 300},
    "frauds and 1% of the rest": {
        "get_rates": lambda i, y, d: np.where(y, 1, 0.01),
        "decided": (0.9, 0.5),
    },
    "frauds are never decided": {
        "get_rates": lambda i, y, d: np.where(y, 1, 0.01),
        "decided": (0.9, 0),
    },
    "only frauds": {"get_rates": lambda i, y, d: y, "decided": (0.9, 0.1)},
    "slow majority class": {
        "get_rates": lambda i, y, d: 1,
        "get_delays": lambda i, y, d: np.where(y, 0, 3000),
        "decided": (0.9, 0.3),
    },
    "slow minority class": {"get_rates": lambda i, y, d: 1, "get_delays": lambda i, y, d: 3000 * y},
    "slow review queue": {"get_rates": lambda i, y, d: 1, "get_delays": lambda i, y, d: 2000 * ~d},
    "easy classes are seldom labelled": {
        "get_rates": lambda i, y, d: np.linspace(1, 0.02, 10)[y],
        "class_shares": [0.1] * 10,
        "decided": np.linspace(0.1, 0.95, 10),
    },
}


@pytest.mark.parametrize("name", INDEPENDENT_OF_DECISION)
@pytest.mark.parametrize("seed", range(3))
def test_labels_that_depend_on_class_or_time_are_never_selective(name, seed):
    assert set(simulate_selections(seed, **INDEPENDENT_OF_DECISION[name])) == {LabelSelection()}


@pytest.mark.parametrize("class_shares", [(0.9, 0.1), [1 / 26] * 26])
@pytest.mark.parametrize("undecided_rate", [1, 0.5])
@pytest.mark.parametrize(("decided_delay", "undecided_delay"), [(0, 0), (1500, 50), (50, 1500)])
def test_the_rate_ratio_is_estimated_whatever_the_delays(
    class_shares, undecided_rate, decided_delay, undecided_delay
):
    selections = simulate_selections(
        0,
        lambda i, y, d: np.where(d, 0.05, undecided_rate),
        lambda i, y, d: np.where(d, decided_delay, undecided_delay),
        class_shares,
    )
    assert all(each.is_selective and each.has_estimate for each in selections[100:])
    assert selections[-1].rate_ratio == pytest.approx(0.05 / undecided_rate, rel=0.2)
    assert selections[-1].decided_weight == pytest.approx(undecided_rate / 0.05, rel=0.2)


def test_complete_but_slower_labels_of_decided_objects_end_the_selection_when_they_start():
    selections = simulate_selections(0, lambda i, y, d: 1, lambda i, y, d: 3000 * d)
    assert not selections[30].has_estimate
    assert set(selections[3800 // COHORT_SIZE :]) == {LabelSelection()}


def test_a_change_of_policy_is_followed_within_a_few_cohorts():
    def get_rates(indices, labels, is_decided):
        return np.where(is_decided, np.array([1, 0, 0.2, 1])[indices // (80 * COHORT_SIZE)], 1)

    selections = simulate_selections(0, get_rates)
    assert not any(each.is_selective for each in selections[:81] + selections[243:])
    assert not any(each.has_estimate for each in selections[83:161])
    assert all(0.1 < each.rate_ratio < 0.35 for each in selections[166:241])
