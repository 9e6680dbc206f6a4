"""The experiments of "Transductive conformal predictors" (Vovk 2013), extended to zip codes."""

import numpy as np

from benchmarks.tables import format_markdown_table
from conformal import Predictor
from conformal.model import Model
from conformal.settings import ModelSettings

PINNED = {"measure": "nearest-neighbour"}
TANGENT = {"distance": "tangent", "image_shape": (16, 16)}


def measure_nearest_neighbour_error(train, train_labels, test, test_labels, tangent):
    model = Model(ModelSettings(tuple("0123456789"), 256, **TANGENT if tangent else PINNED))
    model.run(train.copy(), np.zeros_like(train_labels), np.arange(len(train)), train_labels, False)
    predictions = [model.find_nearest(image.copy(), 0, 1)[1].argmin() for image in test]
    return float((predictions != test_labels).mean())


def run_online_batches(objects, labels, size, methods, taxonomy):
    """Return each method's masks of erroneous, multiple, empty and over-budget batches."""
    model = Predictor(
        labels=range(10), adaptive=False, taxonomy=taxonomy, smoothed=False, **TANGENT
    )
    outcomes = {method: [] for method in methods}
    for start in range(0, len(objects) - size + 1, size):
        batch, true_labels = objects[start : start + size], labels[start : start + size]
        for method in methods:
            region = model.predict_batch(batch, method)
            covered = region.members[np.arange(size), true_labels].all()
            if region.listed is not None:
                covered = (region.listed[0] == true_labels).all(axis=1).any()
            outcome = region.outcome
            outcomes[method].append(
                (not covered, outcome == "multiple", outcome == "empty", region.over_budget)
            )
        model.learn(batch, true_labels)
    return {method: np.array(rows).T for method, rows in outcomes.items()}


def format_batch_table(outcomes):
    rows = [
        [
            method,
            rows.shape[1],
            f"{rows[0].sum()} ({100 * rows[0].mean():.2f}%)",
            *rows[1:].sum(axis=1),
        ]
        for method, rows in outcomes.items()
    ]
    return format_markdown_table(
        ["method", "batches", "errors", "multiple", "empty", "over budget"], rows
    )


def compute_p_value_pairs(objects, labels, stored_count=1000, batch_count=300):
    """Rankmax and semi-Bonferroni p-values of the same labellings, at k = 2."""
    model = Predictor(labels=range(10), adaptive=False, taxonomy=[], smoothed=False, **TANGENT)
    model.learn(objects[:stored_count], labels[:stored_count])
    pairs = []
    for batch in np.split(objects[stored_count : stored_count + 2 * batch_count], batch_count):
        rankmax, semi = (
            model.predict_batch(batch, method, significance=1e-9).labellings
            for method in ("rankmax", "semi-bonferroni")
        )
        pairs += [(rankmax[labelling], semi[labelling]) for labelling in rankmax]
    return np.array(pairs)
