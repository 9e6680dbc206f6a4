"""A fitted classifier as arrays, and its nonconformity scores.

Scoring uses only correctly rounded operations, in a fixed order. That excludes BLAS and the C
library's `exp` and `log`, whose last bits depend on the processor.
"""

import math
from typing import NamedTuple

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Floats, State, Vectors
from conformal.training.classifier.trees import Trees

PROBABILITY_FLOOR = 0.005  # added to the forest's probabilities, which can be 0
_LOG_2 = 0.6931471805599453


class Ensemble(NamedTuple):
    """A class's logit is linear + boosted + forest_weight × log(forest's probability)."""

    coefficients: Floats  # [feature, class]; no rows if the linear part has no weight
    intercepts: Floats
    forest_weight: Floats  # a scalar
    boosted: Trees
    forest: Trees

    def compute_scores(self, objects: Vectors) -> Floats:
        """Return the odds against each class, by `[object, class]`."""
        objects = np.ascontiguousarray(objects)
        scores, probabilities = self.boosted.sum_values(objects), self.forest.sum_values(objects)
        weight = float(self.forest_weight)
        _add_logits(objects, self.coefficients, self.intercepts, weight, probabilities, scores)
        convert_logits_to_odds(scores)
        return scores

    def get_state(self) -> State:
        state = dict(zip(self._fields[:3], self[:3], strict=True))
        state |= add_prefix("boosted", self.boosted._asdict())
        return state | add_prefix("forest", self.forest._asdict())

    @classmethod
    def from_state(cls, state: State) -> "Ensemble":
        boosted, forest = (Trees(**select_prefix(name, state)) for name in ("boosted", "forest"))
        return cls(
            state["coefficients"], state["intercepts"], state["forest_weight"], boosted, forest
        )


@compiled
def compute_log(value: float) -> float:
    """The natural logarithm of a positive value, from the series of artanh."""
    mantissa, exponent = math.frexp(value)
    ratio, series = (mantissa - 1) / (mantissa + 1), 0.0
    for power in range(21, 0, -2):
        series = series * (ratio * ratio) + 1 / power
    return 2 * ratio * series + exponent * _LOG_2


@compiled
def compute_exp(value: float) -> float:
    """The exponential of a value between -600 and 0, from its Taylor series."""
    exponent = math.floor(value / _LOG_2 + 0.5)
    remainder, series = value - exponent * _LOG_2, 1.0
    for power in range(10, 0, -1):
        series = 1 + series * remainder * (1 / power)
    return math.ldexp(series, exponent)


@compiled
def _add_logits(
    objects: Vectors,
    coefficients: Floats,
    intercepts: Floats,
    forest_weight: float,
    probabilities: Floats,
    logits: Floats,
) -> None:
    for row in range(len(objects)):
        for feature in range(len(coefficients)):
            value = np.float64(objects[row, feature])
            for class_ in range(len(intercepts)):
                logits[row, class_] += value * coefficients[feature, class_]
        for class_ in range(len(intercepts)):
            log_probability = compute_log(probabilities[row, class_] + PROBABILITY_FLOOR)
            logits[row, class_] += intercepts[class_] + forest_weight * log_probability


@compiled
def convert_logits_to_odds(values: Floats) -> None:
    """Replace each logit by (1 - p) / p. Unlike 1 - p, that has no ties at either extreme."""
    for row in values:
        best = np.argmax(row)
        highest, rest = row[best], 0.0
        for class_ in range(len(row)):
            row[class_] = compute_exp(max(row[class_] - highest, -600.0))
            rest += row[class_] if class_ != best else 0.0
        for class_ in range(len(row)):
            row[class_] = rest if class_ == best else (rest - row[class_] + 1) / row[class_]
