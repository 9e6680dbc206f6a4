import math

import numpy as np
import pytest

from conformal import Predictor, general
from conformal.general import GeneralPredictor, nearest_neighbour
from tests.support.samples import make_edge_cases

LABELS = ["a", "b", "c"]
MEASURE = nearest_neighbour(lambda a, b: float(((a - b) ** 2).sum()))


@pytest.mark.parametrize(
    ("taxonomy", "kappa"), [([], lambda n, z: 0), (["label"], lambda n, z: z.label)]
)
def test_the_general_definition_gives_the_fast_p_values(taxonomy, kappa):
    points, labels = make_edge_cases("ties", 0, 30)
    reference, fast = (
        GeneralPredictor(LABELS, measure=MEASURE, taxonomy=kappa),
        Predictor(labels=LABELS, taxonomy=taxonomy),
    )
    for model in (reference, fast):
        model.learn(points[:25], labels[:25])
    assert np.array_equal(reference.p_values(points[25:]), fast.p_values(points[25:]))


@pytest.mark.parametrize("method", ["rankmax", "ranksum"])
def test_aggregators_give_the_fast_regions(method):
    points, labels = make_edge_cases("ties", 1, 14)
    reference = GeneralPredictor(
        LABELS, measure=MEASURE, aggregator=getattr(general, method), significance=0.2
    )
    fast = Predictor(labels=LABELS, taxonomy=[], significance=0.2)
    for model in (reference, fast):
        model.learn(points[:12], labels[:12])
    assert reference.predict_batch(points[12:]) == pytest.approx(
        fast.predict_batch(points[12:], method).labellings
    )


def test_a_batch_measure_sees_ordered_subsets():
    model = GeneralPredictor(
        [0], batch_measure=lambda rest, batch: batch[0].object - batch[1].object, smoothed=False
    )
    model.learn([1, 2], [0, 0])
    assert model.predict_batch([4, 0]) == {(0, 0): 1 / math.perm(4, 2)}


def test_a_taxonomy_may_use_the_trial_index_and_have_its_own_levels():
    model = GeneralPredictor(
        [0],
        measure=lambda others, example: example.object,
        taxonomy=lambda n, example: n % 2,
        significance_by_type={1: 0.4},
        smoothed=False,
    )
    model.learn([1, 9, 2, 9], [0] * 4)
    assert model.p_values([5]).tolist() == [[1 / 3]]
    assert model.predict_batch([5]) == {}


def test_a_batch_over_the_evaluation_limit_is_refused():
    model = GeneralPredictor(range(10), measure=MEASURE)
    with pytest.raises(ValueError, match="evaluations"):
        model.predict_batch(range(9))
