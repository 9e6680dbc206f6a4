"""The papers' general definitions, for a measure, an aggregator or a taxonomy of your own.

Everything is computed as it is defined, by calling your functions, so this suits small data and
experiments. Objects can be any Python values.

>>> def distance(a, b): return abs(a - b)
>>> model = GeneralPredictor(["low", "high"], measure=nearest_neighbour(distance), smoothed=False)
>>> model.learn([0, 1, 10, 11], ["low", "low", "high", "high"])
>>> model.p_values([0.5])
array([[0.8, 0.2]])
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from conformal.arrays import Floats
from conformal.p_values import draw_tau
from conformal.settings import require, require_level

MAX_EVALUATIONS = 10_000_000


class Example(NamedTuple):
    object: Any
    label: Hashable


Measure = Callable[[Sequence[Example], Example], float]  # A(the others, z)
BatchMeasure = Callable[[Sequence[Example], Sequence[Example]], float]  # A(ζ1, ζ2)
Aggregator = Callable[[Sequence[float], Sequence[float]], float]  # M(other scores, batch scores)
Taxonomy = Callable[[int, Example], Hashable]  # κ(n, z), with n counted from 1


def nearest_neighbour(distance: Callable[[Any, Any], float]) -> Measure:
    """Formula (4) of Vovk (2013), for any distance."""

    def compute_score(others: Sequence[Example], example: Example) -> float:
        nearest = {True: math.inf, False: math.inf}
        for other in others:
            same = other.label == example.label
            nearest[same] = min(nearest[same], distance(other.object, example.object))
        if nearest[True] == nearest[False]:
            return 1.0
        return nearest[True] / nearest[False] if nearest[False] else math.inf

    return compute_score


def rankmax(rest: Sequence[float], batch: Sequence[float]) -> float:
    return max(batch)


def ranksum(rest: Sequence[float], batch: Sequence[float]) -> float:
    return sum(1 + sum(other < score for other in (*rest, *batch)) for score in batch)


class GeneralPredictor:
    """Give either `measure`, with an `aggregator` for batches, or else `batch_measure`.

    The guarantee needs your functions to ignore the order of their first argument, and each type
    to be a rectangle: a set of numbers n times a set of examples z.
    """

    def __init__(
        self,
        labels: Sequence[Hashable],
        *,
        measure: Measure | None = None,
        aggregator: Aggregator = rankmax,
        batch_measure: BatchMeasure | None = None,
        taxonomy: Taxonomy = lambda n, example: "all",
        significance: float = 0.05,
        significance_by_type: Mapping[Hashable, float] | None = None,
        smoothed: bool = True,
        seed: int = 0,
    ) -> None:
        require((measure is None) != (batch_measure is None), "give measure or batch_measure")
        self.labels = list(labels)
        self.examples: list[Example] = []
        self._measure, self._aggregator, self._batch_measure = measure, aggregator, batch_measure
        self._taxonomy, self._smoothed, self._seed = taxonomy, smoothed, seed
        self._level, self._levels = significance, dict(significance_by_type or {})
        for level in (significance, *self._levels.values()):
            require_level("significance", level)

    def learn(self, X: Sequence[Any], y: Sequence[Hashable]) -> None:
        require(len(X) == len(y), f"y has {len(y)} values for {len(X)} objects")
        for index, label in enumerate(y):
            require(label in self.labels, f"y[{index}] is {label!r}, which isn't among the labels")
        self.examples += map(Example, X, y)

    def p_values(self, X: Sequence[Any]) -> Floats:
        """Formula (9) of Vovk et al. (2003), for each object as if it came next."""
        rows = [
            [self._compute_p_value([Example(object_, label)], tau) for label in self.labels]
            for object_, tau in zip(X, self._draw_tau(len(X)), strict=True)
        ]
        return np.array(rows).reshape(len(X), len(self.labels))

    def predict_batch(self, X: Sequence[Any]) -> dict[tuple[Hashable, ...], float]:
        """The labellings in region (2) of Vovk (2013), with their p-values."""
        size, total = len(X), len(self.examples) + len(X)
        require(size > 0, "X has no objects")
        require(
            size == 1 or not self._levels,
            "a batch has one p-value, so it can't keep a level for each type",
        )
        require(
            size < 64 and len(self.labels) ** size * math.perm(total, size) <= MAX_EVALUATIONS,
            f"X: a batch of {size} among {total} examples is over {MAX_EVALUATIONS:,} evaluations",
        )
        region, tau = {}, self._draw_tau(1)[0]
        for labelling in itertools.product(self.labels, repeat=size):
            batch = list(map(Example, X, labelling))
            level = self._levels.get(self._taxonomy(total, batch[-1]), self._level)
            if (p_value := self._compute_p_value(batch, tau)) > level:
                region[labelling] = p_value
        return region

    def _draw_tau(self, count: int) -> list[float]:
        trial_indices = np.arange(len(self.examples), len(self.examples) + count)
        tau = draw_tau(self._seed, 0, trial_indices) if self._smoothed else np.ones(count)
        return list(map(float, tau))

    def _compute_p_value(self, batch: list[Example], tau: float) -> float:
        examples = self.examples + batch
        score_subset = self._build_subset_scorer(examples)
        batch_score = score_subset(tuple(range(len(self.examples), len(examples))))
        scores = [score_subset(subset) for subset in self._enumerate_subsets(examples, len(batch))]
        require(not any(map(math.isnan, scores)), "the measure or the aggregator returned NaN")
        greater_count = sum(score > batch_score for score in scores)
        return (greater_count + tau * scores.count(batch_score)) / len(scores)

    def _enumerate_subsets(self, examples: list[Example], size: int) -> Iterator[tuple[int, ...]]:
        """The ordered subsets with the batch's types. With one type there are (l + k)! / l!."""
        types = [self._taxonomy(n, example) for n, example in enumerate(examples, 1)]
        choices = [[i for i, each in enumerate(types) if each == last] for last in types[-size:]]
        return (subset for subset in itertools.product(*choices) if len(set(subset)) == size)

    def _build_subset_scorer(self, examples: list[Example]) -> Callable[[tuple[int, ...]], float]:
        items: Sequence[Any] = examples
        combine: Callable[[Any, Any], float] = self._batch_measure or self._aggregator
        if self._measure is not None:
            items = [
                self._measure(examples[:i] + examples[i + 1 :], z) for i, z in enumerate(examples)
            ]

        def score_subset(subset: tuple[int, ...]) -> float:
            rest = [item for index, item in enumerate(items) if index not in subset]
            return combine(rest, [items[index] for index in subset])

        return score_subset
