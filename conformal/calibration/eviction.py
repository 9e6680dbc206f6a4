"""Selects the examples that leave a full window. Only counts decide, so validity is unaffected."""

import numpy as np

from conformal.arrays import Ints
from conformal.kernels.groups import enumerate_within_groups


def select_evictions(types: Ints, window: int) -> Ints:
    """Return the indices to evict, given the type of each example from oldest to newest.

    Each is the oldest of the type that is then largest; between equal types, the older example.
    A thirty-second of `window` is freed at a time, so that the neighbour repairs share their scans.
    """
    excess = len(types) - (window - window // 32)
    newer_counts = np.empty_like(types)
    enumerate_within_groups(types[::-1].copy(), np.zeros(types.max() + 1, np.int64), newer_counts)
    priorities = newer_counts * len(types) + np.arange(len(types))
    return np.sort(len(types) - 1 - np.argpartition(priorities, -excess)[-excess:])
