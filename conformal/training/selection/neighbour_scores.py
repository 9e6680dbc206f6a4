"""Leave-one-out nearest-neighbour scores for several neighbour counts, to compare candidates.

They come from BLAS, so they are approximate, and never reach a p-value.
"""

import numpy as np

from conformal.arrays import Floats, Ints, Vectors


def score_leave_one_out(
    vectors: Vectors, labels: Ints, queries: Ints, neighbour_counts: tuple[int, ...]
) -> Floats:
    """Return the scores of the examples `queries`, by `[neighbour count, query, label]`."""
    order, k = np.argsort(labels, kind="stable"), max(neighbour_counts)
    points = vectors[order].astype(np.float64) - np.median(vectors[:256], axis=0)
    norms, positions = np.einsum("ij,ij->i", points, points), np.argsort(order)[queries]
    bounds = np.searchsorted(labels[order], np.arange(labels.max() + 2))
    nearest = np.full((len(queries), len(bounds) - 1, k), np.inf)
    for start in range(0, len(queries), 128):
        block = positions[start : start + 128]
        squared = (-2 * points[block]) @ points.T
        squared += norms
        squared[np.arange(len(block)), block] = np.inf
        for label in range(len(bounds) - 1):
            part = squared[:, bounds[label] : bounds[label + 1]]
            part = np.partition(part, k - 1, axis=1)[:, :k] if part.shape[1] > k else part
            nearest[start : start + 128, label, : part.shape[1]] = part + norms[block, None]
    nearest = np.sqrt(np.sort(nearest, axis=2).clip(0))
    return np.array([_divide_distances(nearest[:, :, :count]) for count in neighbour_counts])


def _divide_distances(nearest: Floats) -> Floats:
    """From distances by `[query, label, k]`, return the papers' ratio by `[query, label]`."""
    query_count, label_count, k = nearest.shape
    # No label has more than k of the pool, so its smallest 2k suffice for every label.
    pool = nearest.reshape(query_count, -1)
    indices = np.argsort(pool, axis=1)[:, : 2 * k]
    pool, same = np.take_along_axis(pool, indices, axis=1), nearest.sum(axis=2)
    other = np.empty_like(same)
    for label in range(label_count):
        others = np.sort(np.where(indices // k == label, np.inf, pool), axis=1)
        other[:, label] = others[:, :k].sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(same == other, 1, same / other)
