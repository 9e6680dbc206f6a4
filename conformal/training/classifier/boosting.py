"""Gradient boosting of the multinomial log loss, on histograms (Friedman 2001; Ke et al. 2017).

A round grows one tree for all classes, and chooses its splits on a sample of the classes and of
the features (Iosipoi and Vakhrushev 2022). Its cost is therefore bounded. scikit-learn and LightGBM
grow a tree for each class, which is too slow for a model that is refitted on a stream.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformal.alarms.compiled import compiled
from conformal.arrays import Floats, Ints, Vectors
from conformal.training.classifier.trees import LEAF, Trees, concatenate_trees

MAX_BINS = 128
MAX_SPLIT_CLASSES, MAX_SPLIT_FEATURES = 8, 32  # of one tree
MIN_LEAF_SIZE = 5
L2_PENALTY = 3.0
MAX_ROUNDS, EARLY_STOPPING_ROUNDS = 300, 15
LEARNING_RATE = 0.15


class BinnedFeatures(NamedTuple):
    bins: NDArray[np.uint8]  # [feature, example]: how many of the feature's edges are below it
    edges: Vectors  # [feature, bin]
    edge_counts: Ints


class BoostedTrees(NamedTuple):
    trees: Trees
    validation_logits: Floats
    gains: Floats  # by feature: the loss that its splits removed


def bin_features(objects: Vectors) -> BinnedFeatures:
    """Put the edges halfway between values, at quantiles if there are too many."""
    bins = np.empty(objects.shape[::-1], np.uint8)
    edges, edge_counts = np.zeros((len(bins), MAX_BINS), np.float32), np.zeros(len(bins), np.int64)
    for feature, column in enumerate(objects.T):
        values, counts = np.unique(column, return_counts=True)
        lower = np.arange(len(values) - 1)
        if len(values) > MAX_BINS:
            # The square root stops a frequent value, such as 0, from using up the quantiles.
            mass = np.sqrt(counts[:-1]).cumsum()
            lower = np.unique(np.searchsorted(mass, np.linspace(0, mass[-1], MAX_BINS)[1:]))
        middles = values[lower] / 2 + values[lower + 1] / 2
        edges[feature, : len(lower)], edge_counts[feature] = middles, len(lower)
        bins[feature] = np.searchsorted(middles, column)
    return BinnedFeatures(bins, edges, edge_counts)


def fit_boosted_trees(
    binned: BinnedFeatures,
    labels: Ints,
    training: Ints,
    validation: Ints,
    max_rounds: int,
    rng: np.random.Generator,
) -> BoostedTrees:
    """Train on the rows `training`, until the loss on the rows `validation` stops falling."""
    class_count, feature_count = int(labels.max()) + 1, len(binned.bins)
    log_priors = np.log(np.bincount(labels) / len(labels)).astype(np.float32)
    # Single precision, by [class, example]: NumPy's exponential is then cheap.
    logits = np.repeat(log_priors[:, None], len(labels), axis=1)
    depth, gains = 4 if class_count == 2 else 6, np.zeros(feature_count)
    # The two classes' steps add up, and the features that were useful are sampled more often.
    rate = LEARNING_RATE / 2 if class_count == 2 else LEARNING_RATE
    sample_size = min(MAX_SPLIT_FEATURES, -(-feature_count * 2 // 3))
    split_class_count = 1 if class_count == 2 else min(class_count, MAX_SPLIT_CLASSES)
    trees: list[Trees] = []
    best_loss, best_count, best_logits, best_gains = np.inf, 0, logits[:, validation], gains.copy()
    while True:
        probabilities = np.exp(logits - logits.max(axis=0))
        probabilities /= probabilities.sum(axis=0)
        loss = -np.log(probabilities[labels[validation], validation] + 1e-9).sum()
        if loss < best_loss * 0.9995:
            best_loss, best_count = loss, len(trees)
            best_logits, best_gains = logits[:, validation], gains.copy()
        if len(trees) >= min(max_rounds, best_count + EARLY_STOPPING_ROUNDS):
            break
        keys = rng.exponential(size=feature_count) / (gains + gains.mean() + 1e-9)
        features = np.argsort(keys)[:sample_size]
        classes = rng.permutation(class_count)[:split_class_count]
        rows = training[rng.random(len(training)) < 0.6]
        derivatives = _compute_derivatives(probabilities, labels, rows, classes)
        splits = _grow_tree(binned.bins, binned.edge_counts, derivatives, rows, features, depth)
        node_features, node_bins, children, node_gains = splits
        np.add.at(gains, node_features, node_gains)
        values = _fit_leaves(
            binned.bins, *splits[:3], probabilities, labels, training, rate, logits
        )
        thresholds = binned.edges[node_features, node_bins]
        trees.append(Trees(np.zeros(1, np.int32), node_features, thresholds, children, values))
    kept = concatenate_trees(trees[:best_count], class_count)
    return BoostedTrees(kept, (best_logits.T - log_priors).astype(np.float64), best_gains)


@compiled
def _compute_derivatives(
    probabilities: Vectors, labels: Ints, rows: Ints, classes: Ints
) -> Vectors:
    """Return by example: 1, and then the gradient and the Hessian of each of `classes`."""
    derivatives = np.empty((len(labels), 1 + 2 * len(classes)), np.float32)
    for row in rows:
        derivatives[row, 0] = 1
        for index, class_ in enumerate(classes):
            probability = probabilities[class_, row]
            derivatives[row, 1 + 2 * index] = probability - (labels[row] == class_)
            derivatives[row, 2 + 2 * index] = probability * (1 - probability)
    return derivatives


@compiled
def _find_split(
    bins: NDArray[np.uint8], derivatives: Vectors, rows: Ints, sums: Vectors, used_bins: Ints
) -> tuple[float, int]:
    """Return the gain and the bin of one feature's best split.

    `sums` has a row of zeros for each bin, before and after. `used_bins` is scratch space.
    """
    width = derivatives.shape[1]
    for row in rows:
        example = np.uint64(row)
        bin_ = bins[example]
        if width == 3:  # Unrolled for two classes.
            sums[bin_, 0] += derivatives[example, 0]
            sums[bin_, 1] += derivatives[example, 1]
            sums[bin_, 2] += derivatives[example, 2]
        else:
            for column in range(width):
                sums[bin_, column] += derivatives[example, column]
    # A small node leaves most bins empty, so only the others are accumulated, tried and cleared.
    used_count = 0
    for index in range(len(sums)):
        used_bins[used_count] = index
        used_count += sums[index, 0] > 0
    for index in range(1, used_count):
        current, previous = used_bins[index], used_bins[index - 1]
        for column in range(width):
            sums[current, column] += sums[previous, column]
    last, penalty, parent_score = used_bins[used_count - 1], np.float32(L2_PENALTY), 0.0
    for column in range(1, width, 2):
        parent_score += sums[last, column] ** 2 / (sums[last, column + 1] + penalty)
    best_gain, best_bin = 0.0, 0
    for index in used_bins[:used_count]:
        if MIN_LEAF_SIZE <= sums[index, 0] <= len(rows) - MIN_LEAF_SIZE:
            gain = -parent_score
            for column in range(1, width, 2):
                gradient, hessian = sums[index, column], sums[index, column + 1]
                gain += gradient**2 / (hessian + penalty)
                gradient, hessian = sums[last, column] - gradient, sums[last, column + 1] - hessian
                gain += gradient**2 / (hessian + penalty)
            if gain > best_gain:
                best_gain, best_bin = gain, index
        for column in range(width):
            sums[index, column] = 0
    return best_gain, best_bin


@compiled
def _grow_tree(
    bins: NDArray[np.uint8],
    edge_counts: Ints,
    derivatives: Vectors,
    rows: Ints,
    features: Ints,
    depth: int,
) -> tuple[NDArray[np.int32], Ints, NDArray[np.int32], Floats]:
    """Return each node's feature, bin, children and gain. Reorders `rows`."""
    capacity = 2 ** (depth + 1)
    node_features, node_bins = np.full(capacity, LEAF, np.int32), np.zeros(capacity, np.int64)
    children, gains = np.zeros((capacity, 2), np.int32), np.zeros(capacity)
    starts, stops, depths = np.zeros((3, capacity), np.int64)
    sums = np.zeros((MAX_BINS, derivatives.shape[1]), np.float32)
    used_bins = np.empty(MAX_BINS, np.int64)
    stops[0], node, node_count, leaf_count = len(rows), 0, 1, 0
    while node < node_count:
        members = rows[starts[node] : stops[node]]
        if depths[node] < depth and len(members) >= 2 * MIN_LEAF_SIZE:
            for feature in features:
                feature_sums = sums[: edge_counts[feature] + 1]
                gain, bin_ = _find_split(
                    bins[feature], derivatives, members, feature_sums, used_bins
                )
                if gain > gains[node]:
                    gains[node], node_features[node], node_bins[node] = gain, feature, bin_
        if node_features[node] == LEAF:
            children[node, 0], leaf_count = leaf_count, leaf_count + 1
        else:
            left_count = 0
            for index in range(len(members)):
                row = members[index]
                members[index], members[left_count] = members[left_count], row
                left_count += bins[node_features[node], row] <= node_bins[node]
            left, right, node_count = node_count, node_count + 1, node_count + 2
            children[node, 0], children[node, 1] = left, right
            starts[left], stops[right] = starts[node], stops[node]
            stops[left] = starts[right] = starts[node] + left_count
            depths[left] = depths[right] = depths[node] + 1
        node += 1
    return node_features[:node], node_bins[:node], children[:node], gains[:node]


@compiled
def _fit_leaves(
    bins: NDArray[np.uint8],
    features: NDArray[np.int32],
    split_bins: Ints,
    children: NDArray[np.int32],
    probabilities: Vectors,
    labels: Ints,
    training: Ints,
    rate: float,
    logits: Vectors,
) -> Vectors:
    """Return a Newton step for each leaf and class, and add it to every example's logits."""
    leaves, leaf_count = np.empty(len(labels), np.uint32), (len(features) + 1) // 2
    for row in range(len(labels)):
        node = 0
        while features[node] != LEAF:
            node = children[node, np.uint32(bins[features[node], row] > split_bins[node])]
        leaves[row] = children[node, 0]
    values = np.empty((leaf_count, len(logits)), np.float32)
    for class_ in range(len(logits)):
        gradients, hessians = np.zeros((2, leaf_count))
        for row in training:
            probability = probabilities[class_, row]
            gradients[leaves[row]] += probability - (labels[row] == class_)
            hessians[leaves[row]] += probability * (1 - probability)
        for leaf in range(leaf_count):
            step = -gradients[leaf] / (hessians[leaf] + L2_PENALTY)
            values[leaf, class_] = rate * min(max(step, -4.0), 4.0)
        for row in range(len(labels)):
            logits[class_, row] += values[leaves[row], class_]
    return values
