"""Reads the labels and weights that `AdaptiveLevels` and `DecisionRule` take."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.settings import require


def index_labels(labels: Sequence[Hashable]) -> dict[Hashable, int]:
    indices = {label: index for index, label in enumerate(labels)}
    is_valid = 0 < len(indices) == len(labels)
    require(is_valid, f"labels must be distinct and not empty, not {labels!r:.200}")
    return indices


def read_label_indices(y: Any, indices: Mapping[Hashable, int], row_count: int) -> Ints:
    require(len(y) == row_count, f"y has {len(y)} labels for {row_count} rows")
    try:
        # `Predictor.labels` are text, whatever type its examples' labels had.
        return np.array([indices[v if v in indices else str(v)] for v in y], np.int64)
    except KeyError as error:
        raise ValueError(f"y has the label {error}, which is not in labels") from None


def read_weights(weights: Any, row_count: int) -> Floats:
    values = np.asarray(weights, float)
    is_valid = values.shape in ((), (row_count,)) and np.isfinite(values).all()
    require(bool(is_valid and (values >= 0).all()), "weights must be one number ≥ 0 per row")
    return np.full(row_count, values)
