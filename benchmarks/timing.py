"""Interleaved timing, and the table rows that benchmarks report."""

import math
import time
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.tables import format_markdown_table

ROUNDS = 5
_BLAS_SPIN_SECONDS = 0.25


class BenchmarkRow(NamedTuple):
    workload: str
    value: float
    reference: str
    reference_value: float
    max_ratio: float | None = None  # target for value / reference_value
    min_speedup: float | None = None  # target for reference_value / value
    unit: str = "s"


def measure_best_times(*setups, rounds=ROUNDS):
    """Return each setup's minimum time over interleaved rounds. A setup returns its workload."""
    best = [math.inf] * len(setups)
    for _ in range(rounds):
        for index, setup in enumerate(setups):
            workload = setup()
            time.sleep(_BLAS_SPIN_SECONDS)  # spinning BLAS threads would slow this workload
            start = time.perf_counter()
            workload()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def build_matmul_setups(objects, stored=None):
    """Return setups for plain float32 products with two tile sizes. The faster is the baseline.

    Blocks of 256 rows are multiplied by `stored` or, without it, by all rows so far.
    """

    @np.errstate(over="ignore")
    def multiply_tiles(out):
        for start in range(0, len(objects), 256):
            rows = objects[start : start + 256]
            others = objects[: start + 256] if stored is None else stored
            for first in range(0, len(others), len(out) // 256):
                tile = others[first : first + len(out) // 256]
                np.matmul(tile, rows.T, out=out[: len(rows) * len(tile)].reshape(len(tile), -1))

    return [
        lambda tile=tile: partial(multiply_tiles, np.ones(256 * tile, np.float32))
        for tile in (2048, 16_384)
    ]


def make_clusters(size, features, label_count=10, shares=None, seed=0):
    """Return overlapping Gaussian classes, with a similar separation in any dimension."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(label_count, size, p=shares)
    centres = (rng.normal(size=(label_count, features)) * 2 / features**0.25).astype(np.float32)
    return centres[labels] + rng.standard_normal((size, features), np.float32), labels


def _format_value(value, unit):
    for scale, name in [(1e-3, "µs"), (1, "ms")] if unit == "s" else []:
        if value < scale:
            return f"{1000 * value / scale:.3g} {name}"
    return f"{value:.3g} {unit}"


def _format_cells(row):
    target, ratio = "", f"{row.value / row.reference_value:.2f}×"
    if row.max_ratio is not None:
        is_met = row.value <= row.max_ratio * row.reference_value
        target = f"≤ {row.max_ratio}×: {'met' if is_met else '**missed**'}"
    if row.min_speedup is not None:
        speedup = row.reference_value / row.value
        ratio = f"{speedup:,.{0 if speedup > 100 else 1}f}× as fast"
        target = f"≥ {row.min_speedup:,}×: {'met' if speedup >= row.min_speedup else '**missed**'}"
    value, reference_value = (
        _format_value(row.value, row.unit),
        _format_value(row.reference_value, row.unit),
    )
    return row.workload, value, row.reference, reference_value, ratio, target


def format_rows(rows):
    header = ["workload", "ours", "reference", "reference's result", "ratio", "target"]
    return format_markdown_table(header, map(_format_cells, rows))
