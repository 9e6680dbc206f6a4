import itertools

import numpy as np
import pytest

from conformal.batch.regions import predict_batch
from conformal.model import Model
from conformal.settings import EXACT_METHODS, ModelSettings
from tests.support.estimators import make_predictor
from tests.support.papers import ReferencePredictor
from tests.support.samples import is_within_noise, make_blobs, make_edge_cases

LABELS = ["a", "b", "c"]


def get_tau(seed, trial):
    """With no examples, a smoothed p-value is τ itself."""
    return make_predictor(labels=["a"], seed=seed).p_values([[0]], first_trial=trial)[0, 0]


def fit_model_and_reference(points, labels, stored_count, method, smoothed=False, **settings):
    model = make_predictor(labels=LABELS, smoothed=smoothed, **settings)
    reference = ReferencePredictor(LABELS, **settings)
    model.learn(points[:stored_count], labels[:stored_count])
    for trial_index in range(stored_count):
        reference.learn(points[trial_index], labels[trial_index], (), trial_index)
    objects = [
        (points[trial_index], (), trial_index) for trial_index in range(stored_count, len(points))
    ]
    return model, reference.compute_labelling_p_values(
        objects, method, get_tau(0, stored_count) if smoothed else 1.0
    )


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize(
    "settings", [{"taxonomy": []}, {}, {"taxonomy": ["delay:2"]}, {"neighbours": 2}], ids=str
)
@pytest.mark.parametrize("kind", ["smooth", "ties", "duplicates", "apart"])
def test_regions_equal_the_reference_enumeration(method, settings, kind):
    for seed, (stored_count, size) in enumerate(
        [(0, 2), (1, 3), (11, 1), (14, 3), (38, 2), (30, 2)]
    ):
        points, labels = make_edge_cases(kind, seed, stored_count + size, features=2)
        model, expected = fit_model_and_reference(
            points, labels, stored_count, method, smoothed=seed % 2 == 1, **settings
        )
        for level in (0.001, 0.125, 0.25, 0.5, 0.8):
            region = model.predict_batch(
                points[stored_count:], method, significance=level, first_trial=stored_count
            )
            passing = {labelling: p for labelling, p in expected.items() if p > level}
            assert region.labellings == pytest.approx(passing, rel=1e-12), (seed, level)
            assert list(map(set, region.sets)) == [{row[j] for row in passing} for j in range(size)]
            assert np.array_equal(
                region.p_values, model.p_values(points[stored_count:], first_trial=stored_count)
            )


@pytest.mark.parametrize("method", ["rankmax", "semi-bonferroni"])
@pytest.mark.parametrize("taxonomy", [[], ["label"]], ids=str)
@pytest.mark.parametrize("kind", ["smooth", "ties", "duplicates", "apart", "hub"])
def test_pruning_loses_no_labelling_and_regions_nest(method, taxonomy, kind):
    points, labels = make_edge_cases(kind, 1, 440)
    model = make_predictor(labels=LABELS, taxonomy=taxonomy)
    model.learn(points[:400], labels[:400])
    for batch in np.split(points[400:], 8):
        unpruned = model.predict_batch(batch, method, significance=1e-12, first_trial=0).labellings
        assert len(unpruned) == 3**5
        for level in (0.02, 0.05, 0.2, 0.6):
            region = model.predict_batch(batch, method, significance=level, first_trial=0)
            assert region.labellings == {row: p for row, p in unpruned.items() if p > level + 1e-14}


@pytest.mark.parametrize("seed", range(5))
def test_rankmax_is_never_above_semi_bonferroni_without_ties(seed):
    """Lemma 1."""
    points, labels = make_blobs(seed, 63, shares=(0.4, 0.3, 0.3))
    model = make_predictor(taxonomy=[], smoothed=False)
    model.learn(points[:60], labels[:60])
    rankmax, semi = (
        model.predict_batch(points[60:], method, significance=1e-9, first_trial=60).labellings
        for method in ("rankmax", "semi-bonferroni")
    )
    assert len(rankmax) == 27
    assert all(rankmax[labelling] <= semi[labelling] for labelling in rankmax)


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_a_batch_over_budget_gets_a_superset_and_is_flagged(method):
    points, labels = make_blobs(0, 304, spread=0.6)
    points, groups, indices = points.astype(np.float32), np.zeros(304, np.int64), np.arange(304)
    model = Model(ModelSettings(tuple(LABELS), points.shape[1], taxonomy=()))
    model.run(points[:300], groups[:300], indices[:300], labels[:300])
    exact, superset = (
        predict_batch(model, points[300:], groups[300:], indices[300:], method, 4, budget)
        for budget in (None, 1)
    )
    assert (exact.over_budget, superset.over_budget, superset.labellings) == (False, True, None)
    assert exact.labellings
    assert set(exact.labellings) <= set(itertools.product(*superset.sets))


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_a_large_batch_with_no_examples_gets_every_label(method):
    region = make_predictor(labels=range(10)).predict_batch(
        make_blobs(0, 100)[0], method, significance=1e-9
    )
    assert region.over_budget
    assert region.members.all()


def run_batches(method, size, batch_count, level, **settings):
    """Run the on-line protocol, and return whether each batch's region is an error."""
    points, labels = make_blobs(11, size * batch_count, features=2)
    model, errors = make_predictor(labels=[0, 1, 2], significance=level, **settings), []
    for batch, true_labels in zip(
        np.split(points, batch_count), np.split(labels, batch_count), strict=True
    ):
        region, names = model.predict_batch(batch, method), tuple(map(str, true_labels))
        covered = region.members[np.arange(size), true_labels].all()
        errors.append(
            not covered or (region.labellings is not None and names not in region.labellings)
        )
        model.learn(batch, true_labels)
    return np.array(errors)


@pytest.mark.parametrize(
    ("method", "size", "taxonomy"),
    [("rankmax", 3, []), ("rankmax", 3, ["label"]), ("ranksum", 2, []), ("ranksum", 2, ["label"])],
)
def test_smoothed_batch_errors_are_independent_with_a_rate_equal_to_the_level(
    method, size, taxonomy
):
    """Theorem 1 of the transductive paper."""
    errors = run_batches(method, size, 1000, 0.3, taxonomy=taxonomy)
    assert is_within_noise(errors.sum(), len(errors), 0.3)
    after_an_error = errors[1:][errors[:-1]]
    assert is_within_noise(after_an_error.sum(), len(after_an_error), 0.3)


@pytest.mark.parametrize("method", ["bonferroni", "semi-bonferroni"])
def test_bonferroni_error_rate_is_at_most_the_level(method):
    assert 0.15 < run_batches(method, 3, 800, 0.3).mean() < 0.3


def test_bonferroni_divides_the_level_and_independent_does_not():
    points, labels = make_blobs(3, 520)
    model = make_predictor(labels=[0, 1, 2], significance=0.2, significance_by_type={2: 0.4})
    model.learn(points[:500], labels[:500])
    p_values, levels = model.p_values(points[500:]), np.array([0.2, 0.2, 0.4])
    assert np.array_equal(
        model.predict_batch(points[500:], first_trial=500).members, p_values > levels / 20
    )
    assert np.array_equal(
        model.predict_batch(points[500:], "independent", first_trial=500).members, p_values > levels
    )


def test_rankmax_rejects_levels_by_type():
    model = make_predictor(labels=LABELS, significance_by_type={"a": 0.01})
    with pytest.raises(ValueError, match="can't keep a level for each type"):
        model.predict_batch([[0], [1]], "rankmax")
