import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from conformal import ConformalClassifier, Predictor
from tests.support.samples import is_within_noise, make_blobs

POINTS, LABELS = make_blobs(0, 300)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [None, LogisticRegression()], ids=["own", "wrapped"])
def test_scikit_learns_checks_pass(estimator):
    check_estimator(ConformalClassifier(estimator))


@pytest.mark.parametrize("estimator", [None, LogisticRegression(), LinearSVC()], ids=repr)
def test_each_class_is_missed_at_the_level_even_if_the_rows_are_sorted(estimator):
    errors, labels = [], []
    for seed in range(25):
        points, y = make_blobs(seed, 440)
        order = np.argsort(y[:400])
        model = ConformalClassifier(estimator, random_state=seed).fit(points[order], y[order])
        errors += list(~model.predict_set(points[400:], significance=0.2)[range(40), y[400:]])
        labels += list(y[400:])
    for label in range(3):
        of_class = np.array(errors)[np.array(labels) == label]
        assert is_within_noise(of_class.sum(), len(of_class), 0.2, types=3)


@pytest.mark.parametrize("classes", [[30, 10, 20], ["NA", "b", "a"], [True, False, True]], ids=str)
def test_labels_keep_their_type_and_columns_follow_classes(classes):
    y = np.array(classes)[LABELS]
    points = POINTS + 20 * LABELS[:, None]
    model = ConformalClassifier().fit(points[:250], y[:250])
    assert model.predict(points[250:]).dtype == y.dtype
    assert np.array_equal(model.predict(points[250:]), y[250:])
    sets = model.predict_set(points[250:], significance=0.01)
    assert sets.dtype == bool
    assert sets[model.classes_ == y[250:, None]].mean() > 0.9


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_sparse_frames_and_arrow_data_give_the_same_p_values():
    def compute_p_values(X, y, query):
        return ConformalClassifier().fit(X, y).predict_p(query)

    expected = compute_p_values(POINTS, LABELS, POINTS[:9] + 1)
    frame = pd.DataFrame(POINTS, columns=list("abcd"))
    query = frame[list("dcba")][:9] + 1
    for arguments in [
        (sparse.coo_array(POINTS), LABELS[:, None], sparse.csc_array(POINTS[:9] + 1)),
        (frame, pd.DataFrame({"y": LABELS}), query),
        (pa.table(frame), pa.chunked_array([LABELS]), pa.table(query)),
    ]:
        assert np.array_equal(compute_p_values(*arguments), expected)


def test_a_pipeline_gets_raw_text():
    texts, y = ["cheap pills", "team meeting"] * 100, ["spam", "ham"] * 100
    model = ConformalClassifier(make_pipeline(CountVectorizer(), LogisticRegression()))
    assert model.fit(texts, y).predict(["pills"]).tolist() == ["spam"]
    assert model.predictor_.type_sizes == {"0": 25, "1": 25}


def test_a_frozen_estimator_is_calibrated_on_every_row():
    frozen = FrozenEstimator(LogisticRegression().fit(POINTS[:100], LABELS[:100]))
    model = ConformalClassifier(frozen).fit(POINTS[100:200], LABELS[100:200])
    assert model.partial_fit(POINTS[200:], LABELS[200:]).predictor_.examples_seen == 200
    assert np.array_equal(model.predict(POINTS), frozen.predict(POINTS))


def test_partial_fit_adds_declared_classes_and_refuses_others():
    model = ConformalClassifier().partial_fit([[0], [1]], ["a", "a"], classes=["a", "b"])
    assert model.partial_fit([[9]], ["b"]).predict([[8]]).tolist() == ["b"]
    with pytest.raises(ValueError, match=r"y has .*'c'.*, which isn't among classes"):
        model.partial_fit([[5]], ["c"])


def test_levels_are_set_by_class():
    settings = {"significance_by_type": {"rare": 0.001}, "smoothed": False}
    y = np.array(["common", "common", "rare"])[LABELS]
    assert ConformalClassifier(settings=settings).fit(POINTS, y).predict_set(POINTS)[:, 1].all()


def test_the_predictors_sets_are_its_p_values_above_each_level():
    model = Predictor(labels=[0, 1, 2], significance_by_type={2: 0.3})
    model.learn(POINTS[:200], LABELS[:200])
    p_values = model.p_values(POINTS[200:], first_trial=0)
    assert np.array_equal(
        model.predict_set(POINTS[200:], first_trial=0), p_values > [0.05, 0.05, 0.3]
    )
    assert np.array_equal(model.predict_set(POINTS[200:], 0.1, first_trial=0), p_values > 0.1)
