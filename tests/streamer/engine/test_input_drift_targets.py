"""Small forms of benchmarks/input_drift.py, on data that needs no download."""

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.data import shuffle_examples
from benchmarks.input_drift import build_engine, count_false_alarms, measure_change


def test_permuted_pixels_raise_the_alarm_within_100_objects():
    objects, labels = shuffle_examples(load_digits(return_X_y=True))
    engine = build_engine(objects[:1400], labels[:1400])
    permuted = objects[1600:, np.random.default_rng(0).permutation(64)]
    has_false_alarm, delay, auroc = measure_change(engine, objects[1400:1600], permuted)
    assert not has_false_alarm and delay <= 100 and auroc >= 0.99


def test_a_less_confident_classifier_raises_the_alarm_under_lac():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=2000)
    odds = np.exp(3 * (3 * np.eye(3)[labels] + rng.normal(size=(2000, 3))))
    original, retrained = (x / x.sum(axis=1, keepdims=True) for x in (odds, odds**0.3))
    engine = build_engine(original[:1500], labels[:1500], measure="lac", labels=("0", "1", "2"))
    has_false_alarm, delay, _ = measure_change(engine, original[1500:1800], retrained[1800:])
    assert not has_false_alarm and delay <= 100


def test_exchangeable_objects_with_late_labels_raise_no_alarm():
    assert count_false_alarms(0, 10_000, 0.1, 1000, "nearest-neighbour") == 0
