"""Fits the candidates on training examples, and decides which one serves next."""

from typing import NamedTuple

import numpy as np

from conformal.arrays import Floats, Ints, Vectors
from conformal.training.classifier.stacking import FittedClassifier
from conformal.training.metric import apply_metric, to_unit_vectors
from conformal.training.selection.neighbour_scores import score_leave_one_out
from conformal.training.selection.region_size import RegionSizeEstimator
from conformal.training.selection.schema import CLASSIFIER, Candidate, Reason

NEIGHBOUR_COUNTS = (1, 3, 8)
MAX_QUERIES = 1500
# Clear evidence is a gain of this fraction, and of this many standard errors. The best of several
# estimates is biased downwards.
MIN_GAIN, MIN_STANDARD_ERRORS = 0.15, 2.0
# A fitted model has used up its training examples already, so less evidence replaces it.
MIN_GAIN_OVER_FITTED, MIN_STANDARD_ERRORS_OVER_FITTED = 0.03, 0.5
# Neighbours go on learning from every example, whereas a classifier learns only from its training
# set. That matters where labels barely overlap, and not where false labels are this frequent.
NEIGHBOUR_DISCOUNT, OVERLAPPING_SHARE = 0.35, 0.2


class ComparisonData(NamedTuple):
    base_vectors: Vectors
    encoded_vectors: Vectors
    weights: Floats  # of the encoded features, in the learned metric
    labels: Ints  # numbered from 0
    # By example: the size that its type would have under an unfitted model, and a fitted one.
    calibration_sizes: Ints
    by_label: bool
    significance: float


def list_neighbour_candidates() -> list[Candidate]:
    return [
        Candidate("nearest-neighbour", distance, count)
        for distance in ("euclidean", "cosine", "learned")
        for count in NEIGHBOUR_COUNTS
    ]


def estimate_candidates(
    data: ComparisonData,
    candidates: list[Candidate],
    classifier: FittedClassifier | None,
    rng: np.random.Generator,
) -> dict[Candidate, Floats]:
    """Return each one's false labels per region, followed by their bootstrap resamples."""
    queries = classifier.validation_rows if classifier else np.arange(len(data.labels))
    sample = rng.permutation(len(queries))[:MAX_QUERIES]
    queries = queries[sample]
    estimator = RegionSizeEstimator(data.labels[queries], data.by_label, data.significance, rng)
    sizes, estimates = data.calibration_sizes[:, queries], {}
    for distance in dict.fromkeys(each.distance for each in candidates):
        group = [each for each in candidates if each.distance == distance]
        counts = tuple(each.neighbours for each in group)
        all_scores = score_leave_one_out(_get_vectors(data, distance), data.labels, queries, counts)
        for candidate, scores in zip(group, all_scores, strict=True):
            estimate = estimator.estimate_false_labels(scores, sizes[int(candidate.is_fitted)])
            overlap = min(1, estimate[0] / data.labels.max() / OVERLAPPING_SHARE)
            estimates[candidate] = estimate * (1 - NEIGHBOUR_DISCOUNT * (1 - overlap))
    if classifier:
        scores = classifier.validation_scores[sample]
        estimates[CLASSIFIER] = estimator.estimate_false_labels(scores, sizes[1])
    return dict(sorted(estimates.items(), key=lambda item: item[1][0]))


def choose_candidate(
    estimates: dict[Candidate, Floats], incumbent: Candidate | None
) -> tuple[Candidate, Reason]:
    """`estimates` are in ascending order. A fitted candidate must clearly beat the unfitted."""
    if incumbent is None or incumbent not in estimates:
        return next(iter(estimates)), "best"

    def beats(challenger: Candidate, other: Candidate) -> bool:
        gain, errors = MIN_GAIN, MIN_STANDARD_ERRORS
        if other.is_fitted:
            gain, errors = MIN_GAIN_OVER_FITTED, MIN_STANDARD_ERRORS_OVER_FITTED
        differences = estimates[other] - estimates[challenger]
        threshold = max(gain * estimates[other][0], errors * differences[1:].std())
        return bool(differences[0] > threshold)

    chosen = next((each for each in estimates if beats(each, incumbent)), incumbent)
    unfitted = next((each for each in estimates if not each.is_fitted), None)
    # An unfitted model calibrates on more examples from then on, so it wins a near tie.
    if incumbent.is_fitted and unfitted and estimates[chosen][0] > 0.9 * estimates[unfitted][0]:
        return unfitted, "best"
    return chosen, "no_clear_gain" if chosen == incumbent else "clear_gain"


def _get_vectors(data: ComparisonData, distance: str) -> Vectors:
    if distance == "learned":
        return apply_metric({"centre": np.zeros(1), "weights": data.weights}, data.encoded_vectors)
    return to_unit_vectors(data.base_vectors) if distance == "cosine" else data.base_vectors
