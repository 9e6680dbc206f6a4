"""When the automatic model is fitted, and on which examples.

Only counts of types and example ids decide. Each type's other examples therefore stay exchangeable
with its next one.
"""

import numpy as np

from conformal.arrays import Bools, Ints
from conformal.calibration.splits import count_later_in_group, select_training_mask

FIRST_COMPARISON, FIRST_CLASSIFIER = 300, 40  # examples
MAX_FIT_INTERVAL = 25_000
MIN_SCREENING_SIZE, MAX_SCREENING_SIZE = 400, 2000
MAX_TRAINING_ROWS, MIN_TRAINING_ROWS, MAX_TRAINING_CELLS = 16_000, 500, 4 * 10**6
# Another distance or neighbour count needs all pairs of examples to be compared again.
MAX_REBUILD_ROWS, MAX_REBUILD_WORK = 20_000, 5 * 10**10


def get_fit_interval(stored_count: int, window: int, is_fitted: bool) -> int:
    """Return the number of examples between two fits."""
    interval = stored_count // 2 if is_fitted and stored_count < 10_000 else stored_count
    interval = min(interval, MAX_FIT_INTERVAL, max(window // 4, FIRST_COMPARISON))
    return max(interval, FIRST_CLASSIFIER if is_fitted else FIRST_COMPARISON)


def get_check_interval(stored_count: int) -> int:
    """Return the number of examples between two checks for a label that needs an early fit."""
    return min(max(stored_count // 8, 100), 2000)


def can_rebuild(stored_count: int, width: int) -> bool:
    return stored_count <= MAX_REBUILD_ROWS and stored_count**2 * width <= MAX_REBUILD_WORK


def compute_fitted_calibration_sizes(sizes: Ints, significance: float) -> Ints:
    """Count the examples that calibrate a fitted model, in types of these sizes."""
    # With fewer than 1 / significance, a type can't always exclude its label.
    required = np.minimum(np.ceil(0.7 * sizes), np.ceil(1 / significance))
    preferred = np.minimum(sizes // 2, np.ceil(2 / significance))
    share = np.minimum(sizes // 6, np.ceil(50 / significance))
    return np.asarray(np.maximum.reduce([required, preferred, share]), np.int64)


def select_training_examples(types: Ints, is_seen: Bools, significance: float) -> Bools:
    """Select all but each type's newest unseen examples."""
    sizes, mask = compute_fitted_calibration_sizes(np.bincount(types), significance), is_seen.copy()
    mask[~is_seen] = select_training_mask(types[~is_seen], sizes)
    return mask


def select_screening_examples(types: Ints, ids: Ints, is_seen: Bools, significance: float) -> Bools:
    """Select a sample of each type that is spread over the window, and small enough to spare."""
    size = min(len(ids) // 2, max(MIN_SCREENING_SIZE, len(ids) // 5), MAX_SCREENING_SIZE)
    sizes = np.bincount(types)
    spare = sizes - compute_fitted_calibration_sizes(sizes, significance)
    sample_sizes = np.minimum(-(-sizes * size // max(len(ids), 1)), spare)
    # Multiplicative hashing: successive samples overlap, whatever the stream's period.
    order, mask = np.argsort(ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)), is_seen.copy()
    mask[order] |= count_later_in_group(types[order]) < sample_sizes[types[order]]
    return mask


def select_newest_rows(types: Ints, limit: int) -> Ints:
    """Select at most `limit` rows, dropping the oldest of the largest types first."""
    later_counts = count_later_in_group(types)
    return np.sort(np.argsort(later_counts, kind="stable")[:limit])


def get_training_limit(width: int, is_screening: bool) -> int:
    limit = MAX_SCREENING_SIZE if is_screening else MAX_TRAINING_ROWS
    return max(MIN_TRAINING_ROWS, min(limit, MAX_TRAINING_CELLS // width))
