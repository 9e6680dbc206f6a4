"""A slow reference implementation of the two papers, to test the fast code against."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist


def compute_squared_distances(points):
    return cdist(points, points, "sqeuclidean")


def compute_squared_chords(points):
    """Twice the cosine distance between each pair of points."""
    products = np.array([[math.fsum(a * b) for b in points] for a in points])
    return np.maximum(2 - 2 * products / np.sqrt(np.outer(*[np.diag(products)] * 2)), 0)


def compute_distance_ratios(squared, same_label, neighbours):
    """The nearest-neighbour measure of each row of `squared` distances against its columns."""

    def sum_nearest(mask):
        padding = np.full((len(squared), neighbours), np.inf)
        nearest = np.sort(np.hstack([np.where(mask, squared, np.inf), padding]))[:, :neighbours]
        return nearest[:, 0] if neighbours == 1 else sum(np.sqrt(nearest).T)

    same, other = sum_nearest(same_label), sum_nearest(~same_label)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(same == other, 1.0, same / other)


def compute_scores(squared, labels, neighbours=1):
    """The nearest-neighbour measure of every example against all the others."""
    labels = np.asarray(labels)
    squared = np.where(np.eye(len(labels), dtype=bool), np.inf, squared)
    return compute_distance_ratios(squared, labels[:, None] == labels, neighbours)


class Example(NamedTuple):
    features: object
    label: object
    attributes: tuple
    trial_index: int


class ReferencePredictor:
    def __init__(
        self,
        labels,
        taxonomy=("label",),
        window=10**9,
        neighbours=1,
        metric=compute_squared_distances,
    ):
        self.labels, self.by_label = list(labels), "label" in taxonomy
        self.delay = next((int(part[6:]) for part in taxonomy if part.startswith("delay:")), 1)
        self.window, self.neighbours, self.metric = window // self.delay, neighbours, metric
        self.examples = []

    def get_type(self, example):
        label = example.label if self.by_label else None
        return label, example.attributes, example.trial_index % self.delay

    def learn(self, features, label, attributes=(), trial_index=0):
        self.examples.append(Example(features, label, attributes, trial_index))
        window = [e for e in self.examples if (e.trial_index - trial_index) % self.delay == 0]
        if len(window) > self.window:
            while len(window) > self.window - self.window // 32:
                types = [self.get_type(example) for example in window]
                oldest = window.pop(types.index(max(types, key=types.count)))
                self.examples = [example for example in self.examples if example is not oldest]

    def score_examples(self, batch):
        """Return the scores and types of the stored examples followed by `batch`."""
        examples = self.examples + batch
        points = np.array([example.features for example in examples], np.float32).astype(np.float64)
        residues = np.array([example.trial_index % self.delay for example in examples])
        squared = np.where(residues[:, None] == residues, self.metric(points), np.inf)
        scores = compute_scores(squared, [example.label for example in examples], self.neighbours)
        return scores, [self.get_type(example) for example in examples]

    def compute_p_values(self, features, attributes=(), trial_index=0, tau=1.0):
        """Formula (9) of the Mondrian paper."""
        p_values = []
        for label in self.labels:
            scores, types = self.score_examples([Example(features, label, attributes, trial_index)])
            type_scores = scores[[type_ == types[-1] for type_ in types]]
            greater, equal = (type_scores > scores[-1]).sum(), (type_scores == scores[-1]).sum()
            p_values.append((greater + tau * equal) / len(type_scores))
        return p_values

    def compute_labelling_p_values(self, objects, method, tau=1.0):
        """The p-value of every labelling of (features, attributes, trial_index) triples."""
        p_values = {}
        for labels in itertools.product(self.labels, repeat=len(objects)):
            batch = [Example(x, y, *rest) for (x, *rest), y in zip(objects, labels, strict=True)]
            scores, types = self.score_examples(batch)
            p_values[labels] = compute_batch_p_value(scores, types, len(batch), method, tau)
        return p_values


def compute_batch_p_value(scores, types, size, method, tau):
    """The p-value of the last `size` examples, by enumerating every subset with the same types."""
    batch, stored = range(len(scores) - size, len(scores)), range(len(scores) - size)
    groups = {t: [i for i, other in enumerate(types) if other == t] for t in types[-size:]}
    if method == "semi-bonferroni":  # formulas (13) and (15)
        rows = [[scores[i] >= scores[j] for i in stored if types[i] == types[j]] for j in batch]
        return min(1.0, *(size * ((sum(row) + 1) / (len(row) + 1)) for row in rows))
    if method == "ranksum":  # formula (8)
        ranks = {
            i: 1 + sum(scores[j] < scores[i] for j in group)
            for group in groups.values()
            for i in group
        }
        aggregate = sum
    else:  # the fraction of the type that scores as high, negated; with one type, formula (5)
        ranks = {
            i: -Fraction(int(sum(scores[j] >= scores[i] for j in group)), len(group))
            for group in groups.values()
            for i in group
        }
        aggregate = max
    subsets = [itertools.combinations(group, types[-size:].count(t)) for t, group in groups.items()]
    statistics = [
        aggregate(ranks[i] for part in parts for i in part) for parts in itertools.product(*subsets)
    ]
    observed = aggregate(ranks[i] for i in batch)
    greater = sum(statistic > observed for statistic in statistics)
    return (greater + tau * statistics.count(observed)) / len(statistics)
