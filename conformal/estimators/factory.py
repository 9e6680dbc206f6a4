"""Builds the estimator that the settings select, and states which objects it accepts."""

from collections.abc import Callable

import numpy as np

from conformal.arrays import Bools, Vectors
from conformal.estimators.base import ConformalEstimator, EstimatorContext
from conformal.estimators.inductive import InductiveEstimator
from conformal.estimators.learned_metric import LearnedMetricEstimator
from conformal.estimators.split import ProbabilityEstimator
from conformal.estimators.transductive import TransductiveEstimator
from conformal.scorers.probabilities import ApsScorer, LacScorer, has_invalid_entry, has_invalid_sum
from conformal.settings import AUTOMATIC_MEASURES, ModelSettings

# An error message, and a predicate that marks the rows it applies to.
ObjectRule = tuple[str, Callable[[Vectors], Bools]]

_PROBABILITY_SCORERS = {"lac": LacScorer(), "aps": ApsScorer()}
_MAX_PIXEL = 1e30


def build_pinned_estimator(context: EstimatorContext) -> ConformalEstimator:
    """Build the estimator of any measure but `auto` and `classifier`."""
    settings = context.settings
    if settings.measure in _PROBABILITY_SCORERS:
        scorer = _PROBABILITY_SCORERS[settings.measure]
        return ProbabilityEstimator(scorer, context.sorted_scores, context.feature_count)
    if settings.distance == "learned":
        return LearnedMetricEstimator(context)
    if settings.mode == "inductive":
        return InductiveEstimator(context)
    return TransductiveEstimator(context)


def takes_raw_features(settings: ModelSettings) -> bool:
    """Whether the estimator encodes raw rows itself. The others get the base encoding."""
    return settings.measure in AUTOMATIC_MEASURES


def requires_numbers(settings: ModelSettings) -> bool:
    """Whether the features are probabilities or pixels, so that each must be a number."""
    return settings.measure in _PROBABILITY_SCORERS or settings.distance == "tangent"


def get_feature_count(settings: ModelSettings) -> int | None:
    """Return the number of features, if the settings fix it."""
    if settings.image_shape is not None:
        return settings.image_shape[0] * settings.image_shape[1]
    if (names := get_feature_names(settings)) is not None:
        return len(names)
    return settings.features if isinstance(settings.features, int) else None


def get_feature_names(settings: ModelSettings) -> tuple[str, ...] | None:
    """Return the names of the features, if the settings fix them."""
    if isinstance(settings.features, tuple):
        return settings.features
    return settings.labels if settings.measure in _PROBABILITY_SCORERS else None


def get_object_rules(settings: ModelSettings) -> list[ObjectRule]:
    """Return the rules that raw rows must satisfy."""
    if settings.measure in _PROBABILITY_SCORERS:
        reason = f"but measure {settings.measure!r} requires class probabilities"
        return [
            (f"has a missing value or a category, {reason}", _has_coded_cell),
            (f"has a value outside 0 to 1, {reason}", has_invalid_entry),
            (f"doesn't sum to 1, {reason}", has_invalid_sum),
        ]
    if settings.distance == "cosine":
        return [("is all zeros, so distance 'cosine' is undefined", lambda x: ~x.any(axis=1))]
    if settings.distance == "tangent":
        message = f"has a pixel beyond ±{_MAX_PIXEL:g}, the limit of distance 'tangent'"
        return [
            ("has a missing value or a category, but pixels must be numbers", _has_coded_cell),
            (message, lambda x: np.abs(x).max(axis=1) > _MAX_PIXEL),
        ]
    return []


def _has_coded_cell(rows: Vectors) -> Bools:
    return np.asarray(np.isnan(rows).any(axis=1))
