"""Selects training examples. Only counts of types decide, so each type's calibration examples
stay exchangeable with its next example."""

import numpy as np

from conformal.arrays import Bools, Ints
from conformal.kernels.groups import enumerate_within_groups

TARGET_SIZE = 1000  # calibration examples; above it, a type gains more from a larger reference set
# A metric trains on few examples of a small type: if Euclidean distance wins, they are wasted.
METRIC_TRAINING_SIZE, METRIC_CALIBRATION_SIZE = 40, 300


def count_later_in_group(groups: Ints) -> Ints:
    """For each item, count the later items of its group."""
    later = np.empty(len(groups), np.int64)
    counts = np.zeros(groups.max(initial=0) + 1, np.int64)
    enumerate_within_groups(groups[::-1].copy(), counts, later)
    return later[::-1]


def halve_sizes(sizes: Ints) -> Ints:
    """Rounds up, so that a type's only example calibrates."""
    return (sizes + 1) // 2


def compute_calibration_sizes(sizes: Ints) -> Ints:
    """Count the examples that calibrate after a renewal, in types of these sizes."""
    limits = TARGET_SIZE + (sizes - 2 * TARGET_SIZE).clip(0) // 10
    return np.asarray(np.minimum(halve_sizes(sizes), limits))


def compute_metric_calibration_sizes(sizes: Ints) -> Ints:
    """Count the examples withheld from a metric's fit, in types of these sizes."""
    targets = np.minimum(sizes - METRIC_TRAINING_SIZE, METRIC_CALIBRATION_SIZE)
    return np.asarray(np.maximum(halve_sizes(sizes), targets))


def select_training_mask(types: Ints, calibration_sizes: Ints) -> Bools:
    """Of examples ordered by age, select all but the newest `calibration_sizes[type]`."""
    return count_later_in_group(types) >= calibration_sizes[types]
