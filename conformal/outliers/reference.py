"""The outlier score: the squared distance from a row to the nearest of a few reference rows.

Each number is standardised and clipped. A NaN cell, which is a category or a missing value, is
hashed to two coordinates. Wide rows are folded to 128 coordinates with pseudo-random signs, as in
feature hashing (Weinberger et al. 2009), which bounds the cost of the search.
All sums have a fixed order, so scores do not depend on the processor.
"""

from typing import NamedTuple

import numpy as np

from conformal.alarms.compiled import compiled
from conformal.arrays import Floats, Vectors
from conformal.encoding.cells import resize_rows
from conformal.kernels.simd import get_address, load_lanes, splat, store_lanes, where_less

REFERENCE_CAPACITY = 128

_MAX_DEVIATIONS = np.float32(12)
_MAX_SCALE = 1e30  # for a constant feature: any other value is clipped
_CATEGORY_WEIGHT = np.float32(1.25)
_MIN_HASH_COORDINATES = 16
_LANES = 64  # reference rows measured at once


class Reference(NamedTuple):
    means: Vectors  # by feature
    scales: Vectors  # by feature, with the sign that folding uses
    sketches: Vectors  # by `[coordinate, reference row]`; an unused column is infinite


def fit_reference(rows: Vectors) -> Reference:
    means, scales = _compute_standardisation(rows)
    sketch_size = next((size for size in (32, 64) if rows.shape[1] <= size), 128)
    sketches = np.full((sketch_size, REFERENCE_CAPACITY), np.inf, np.float32)
    sketches[:, : len(rows)] = _compute_sketches(rows, means, scales, sketch_size).T
    return Reference(means, scales, sketches)


def compute_scores(reference: Reference, rows: Vectors, leave_one_out: bool = False) -> Floats:
    """With `leave_one_out`, `rows` are the reference rows, and none is compared with itself."""
    means, scales, sketches = reference
    queries = _compute_sketches(resize_columns(rows, len(means)), means, scales, len(sketches))
    return _measure_nearest(queries, sketches, leave_one_out)


def resize_columns(rows: Vectors, column_count: int) -> Vectors:
    """Truncate `rows`, or pad them with missing values, in the layout that the kernels take."""
    return np.ascontiguousarray(resize_rows(rows, column_count))


@compiled
def _hash_cell(column: int, cell_bits: int) -> int:
    """Return 32 pseudo-random bits."""
    bits = (np.uint64(column + 1) << np.uint64(32)) | np.uint64(cell_bits)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64(bits >> np.uint64(32))  # type: ignore[return-value]


@compiled
def _compute_standardisation(rows: Vectors) -> tuple[Vectors, Vectors]:
    column_count = rows.shape[1]
    means, scales = np.zeros(column_count, np.float32), np.zeros(column_count, np.float32)
    for column in range(column_count):
        count, total, squares = 0, 0.0, 0.0
        for value in rows[:, column]:
            if not np.isnan(value):
                count, total = count + 1, total + value
        mean = total / max(count, 1)
        for value in rows[:, column]:
            if not np.isnan(value):
                squares += (value - mean) * (value - mean)
        scale = 1 / max(np.sqrt(squares / max(count, 1)), 1 / _MAX_SCALE)
        means[column], scales[column] = mean, scale if _hash_cell(column, 0) & 1 else -scale
    return means, scales


@compiled
def _compute_sketches(rows: Vectors, means: Vectors, scales: Vectors, size: int) -> Vectors:
    sketches, column_count = np.zeros((len(rows), size), np.float32), rows.shape[1]
    cell_bits = rows.view(np.uint32)
    # In a narrow row, a NaN cell hashed to a number's coordinate would pass for an ordinary value.
    hash_start = column_count if size - column_count >= _MIN_HASH_COORDINATES else 0
    hash_count = size - hash_start
    for row in range(len(rows)):
        nan_count = 0
        for start in range(0, column_count, size):
            # Unsigned indices need no check for negative values, so the loop is vectorised.
            for offset in range(np.uint64(min(size, column_count - start))):
                column = np.uint64(start) + np.uint64(offset)
                value = (rows[row, column] - means[column]) * scales[column]
                nan_count += value != value
                value = value if value == value else np.float32(0)
                value = value if value < _MAX_DEVIATIONS else _MAX_DEVIATIONS
                sketches[row, offset] += value if value > -_MAX_DEVIATIONS else -_MAX_DEVIATIONS
        for index in range(column_count if nan_count else 0):
            if np.isnan(rows[row, index]):
                bits = _hash_cell(index, cell_bits[row, index] & 0x3FFFFF)
                first = ((bits & 0xFFFF) >> 1) * hash_count >> 15
                second = first + 1 + ((bits >> 17) * (hash_count - 1) >> 15)  # never `first`
                second -= hash_count * (second >= hash_count)
                for coordinate, sign in ((first, bits & 1), (second, bits >> 16 & 1)):
                    weight = _CATEGORY_WEIGHT if sign else -_CATEGORY_WEIGHT
                    sketches[row, hash_start + coordinate] += weight
    return sketches


@compiled
def _measure_nearest(queries: Vectors, sketches: Vectors, leave_one_out: bool) -> Floats:
    scores, distances = np.empty(len(queries)), np.empty(REFERENCE_CAPACITY, np.float32)
    for row in range(len(queries)):
        for start in range(0, REFERENCE_CAPACITY, _LANES):
            sums, address = splat(np.float32(0), _LANES), get_address(sketches) + 4 * start
            for coordinate in range(queries.shape[1]):
                lanes = load_lanes(address + 4 * REFERENCE_CAPACITY * coordinate, _LANES)
                difference = lanes - splat(queries[row, coordinate], _LANES)
                sums = sums + difference * difference
            store_lanes(get_address(distances) + 4 * start, sums)
        if leave_one_out:
            distances[row] = np.inf
        nearest = load_lanes(get_address(distances), 8)
        for start in range(8, REFERENCE_CAPACITY, 8):
            lanes = load_lanes(get_address(distances) + 4 * start, 8)
            nearest = where_less(lanes, nearest, lanes, nearest)
        store_lanes(get_address(distances), nearest)
        score = distances[0]
        for lane in range(1, 8):
            score = min(score, distances[lane])
        scores[row] = score
    return scores
