"""Seeded data, including edge cases for nearest-neighbour code."""

import numpy as np
from scipy.stats import binomtest

LABELS = ["a", "b", "c", "d"]
KINDS = ["smooth", "ties", "duplicates", "offset", "outlier", "huge", "tiny", "apart", "hub"]


def make_edge_cases(kind, seed, size, features=3):
    """Labels: "c" is rare and "d" never occurs, so classes of one and of none occur."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    labels = rng.choice(3, size, p=[0.6, 0.35, 0.05])
    points = rng.normal(size=(size, features)) + labels[:, None]
    if kind == "ties":
        points = rng.integers(0, 3, (size, features))
    elif kind == "duplicates":  # with conflicting labels
        points = points[rng.integers(0, size // 3 + 1, size)]
    elif kind == "outlier":
        points[size // 3] = 1e30
    elif kind == "apart":
        points += 50 * labels[:, None]
        labels[size * 3 // 4] = 2
    elif kind == "hub":
        points = rng.normal(size=(size, 40))
        points[size * 3 // 4 :: 5] *= 0.01
    else:
        points = points * {"huge": 1e36, "tiny": 1e-30}.get(kind, 1) + 1e6 * (kind == "offset")
    return points.astype(np.float32), [LABELS[label] for label in labels]


def make_blobs(seed, size, features=4, shares=(0.6, 0.3, 0.1), spread=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(shares), size, p=shares)
    centres = rng.normal(size=(len(shares), features))
    return (centres[labels] + spread * rng.normal(size=(size, features))).astype(np.float32), labels


def is_within_noise(errors, trials, level, types=1):
    return binomtest(int(errors), int(trials), level).pvalue > 0.001 / types
