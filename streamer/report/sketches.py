"""Fixed-size summaries of a stream, for the charts."""

import numpy as np

from conformal.arrays import Floats

MAX_POINTS = 400
LEVEL_BINS = 200


class CumulativeCurve:
    """Running totals of some columns, at evenly spaced rows. The spacing doubles as needed."""

    def __init__(self, column_count: int) -> None:
        self.row_count = 0
        self._totals = np.zeros(column_count)
        self._stride = 1
        self._points = np.zeros(
            (1, column_count)
        )  # the totals after 0, stride, 2 × stride, ... rows

    def add(self, rows: Floats) -> None:
        while (self.row_count + len(rows)) // self._stride > MAX_POINTS:
            self._stride *= 2
            self._points = self._points[::2]
        totals = np.cumsum(np.vstack([self._totals, rows]), axis=0)
        first = self._stride - self.row_count % self._stride
        self._points = np.vstack([self._points, totals[first :: self._stride]])
        self._totals = totals[-1].copy()
        self.row_count += len(rows)

    def get_points(self) -> tuple[Floats, Floats]:
        """Return row counts, and each column's total at them."""
        x = np.arange(len(self._points), dtype=np.float64) * self._stride
        if x[-1] == self.row_count:
            return x, self._points
        return np.append(x, self.row_count), np.vstack([self._points, self._totals])

    def compute_means(self, window_count: int) -> tuple[Floats, Floats]:
        """Return the edges of nearly equal windows, and the column means in each."""
        x, totals = self.get_points()
        edges = np.unique(np.linspace(0, len(x) - 1, window_count + 1).round().astype(int))
        return x[edges], np.diff(totals[edges], axis=0) / np.diff(x[edges])[:, None]


class PeakSampler:
    """Downsamples series: at MAX_POINTS, each pair of samples is merged into its maximum."""

    def __init__(self) -> None:
        self._samples: list[Floats] = []
        self._stride = 1  # samples merged into each point
        self._last_count = 1

    def add(self, x: float, values: list[float]) -> None:
        sample = np.array([x, *values])
        if self._last_count < self._stride:
            self._samples[-1] = np.maximum(self._samples[-1], sample)
            self._last_count += 1
            return
        if len(self._samples) == MAX_POINTS:
            self._samples = list(np.maximum(self._samples[::2], self._samples[1::2]))
            self._stride *= 2
        self._samples.append(sample)
        self._last_count = 1

    def get_points(self) -> tuple[Floats, Floats]:
        samples = np.array(self._samples)
        return samples[:, 0], samples[:, 1:]


class PValueHistogram:
    """Counts the trials that would be errors at each significance level."""

    levels = np.linspace(0, 1, LEVEL_BINS + 1)

    def __init__(self) -> None:
        self._counts = np.zeros(LEVEL_BINS + 1, np.int64)

    def add(self, p_values: Floats) -> None:
        # A region includes a label if p > level, so p == level is an error.
        bins = np.searchsorted(self.levels, p_values).clip(max=LEVEL_BINS)
        self._counts += np.bincount(bins, minlength=LEVEL_BINS + 1)

    def compute_error_rates(self) -> Floats:
        return np.cumsum(self._counts) / max(int(self._counts.sum()), 1)
