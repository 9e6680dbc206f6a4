"""The fitted encoding of raw rows, for models that are trained on examples of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conformal.arrays import Bools, Floats, Ints, State, Vectors
from conformal.encoding.cells import CODE_BITS, MISSING_CODE, get_codes, resize_rows
from conformal.encoding.identifiers import is_numeric_identifier

MAX_COLUMN_INDICATORS = 16  # a column with more categories also gets statistics
MAX_INDICATORS = 512
MIN_INDICATOR_COUNT = 3
MAX_COLUMN_CATEGORIES = 4096  # with statistics
MAX_STATISTIC_COLUMNS = 64
MAX_STATISTIC_LABELS = 8

_PRIOR_WEIGHT = 10  # in examples
_FOLD_COUNT = 5
_MAX_STANDARD_SCORE = 1e6


@dataclass(frozen=True)
class FeatureEncoder:
    """Outputs standardised numbers, then indicators, then statistics of categories.

    An indicator marks a frequent category or a missing value. A category's statistics are its
    frequency and its shrunken label shares (Micci-Barreca 2001). An unseen category encodes as
    zeros, and a missing number as its column's mean. Constant columns and identifiers are dropped.

    A key is `column << CODE_BITS | code`. `transform` only looks keys up, subtracts and divides,
    so its result is the same on every processor.
    """

    number_columns: Ints
    means: Floats
    scales: Floats
    indicator_keys: Ints  # ascending
    statistic_columns: Ints  # ascending
    statistic_keys: Ints  # ascending
    statistics: Vectors  # [key, statistic]

    @classmethod
    def fit(
        cls, rows: Vectors, labels: Ints | None = None, names: Sequence[str] | None = None
    ) -> Self:
        """`names` help to recognise identifiers. Without `labels`, there are no label shares."""
        numbers, means, scales = _fit_numbers(rows, names)
        indicator_keys, columns = _select_categories(rows)
        keys, statistics = _fit_statistics(rows, columns, _build_targets(labels, len(rows)))
        return cls(numbers, means, scales, indicator_keys, columns, keys, statistics)

    @classmethod
    def fit_transform(
        cls, rows: Vectors, labels: Ints, names: Sequence[str] | None = None
    ) -> tuple[Self, Vectors]:
        """Also encode `rows` for training: no row's statistics depend on its own label."""
        encoder = cls.fit(rows, labels, names)
        vectors, columns = encoder.transform(rows), encoder.statistic_columns
        if len(columns):
            targets, folds = _build_targets(labels, len(rows)), np.arange(len(rows)) % _FOLD_COUNT
            for held_out in folds == np.arange(_FOLD_COUNT)[:, None]:
                keys, statistics = _fit_statistics(rows[~held_out], columns, targets[~held_out])
                fold_encoder = replace(encoder, statistic_keys=keys, statistics=statistics)
                vectors[held_out] = fold_encoder.transform(rows[held_out])
        return encoder, vectors

    @property
    def source_columns(self) -> Ints:
        """The raw column behind each output."""
        statistics = self.statistic_columns.repeat(self.statistics.shape[1])
        columns = np.concatenate(
            [self.number_columns, self.indicator_keys >> CODE_BITS, statistics]
        )
        return columns if len(columns) else np.zeros(1, np.int64)  # one constant output

    @property
    def width(self) -> int:
        return len(self.source_columns)

    def transform(self, rows: Vectors) -> Vectors:
        """`rows` may have fewer or more columns than those of the fit."""
        sources, number_count = self.source_columns, len(self.number_columns)
        rows = resize_rows(rows, max(rows.shape[1], int(sources.max()) + 1))
        vectors = np.zeros((len(rows), len(sources)), np.float32)
        scores = (rows[:, self.number_columns] - self.means) / self.scales
        scores[np.isnan(scores)] = 0
        vectors[:, :number_count] = scores.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)

        row_indices, columns = np.nonzero(np.isnan(rows))
        keys = columns << CODE_BITS | get_codes(rows[row_indices, columns])
        found, indices = _find_keys(self.indicator_keys, keys)
        vectors[row_indices[found], number_count + indices] = 1
        found, indices = _find_keys(self.statistic_keys, keys)
        size, start = self.statistics.shape[1], number_count + len(self.indicator_keys)
        starts = start + size * np.searchsorted(self.statistic_columns, columns[found])
        outputs = starts[:, None] + np.arange(size)
        vectors[row_indices[found, None], outputs] = self.statistics[indices]
        return vectors

    def get_state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _find_keys(sorted_keys: Ints, keys: Ints) -> tuple[Bools, Ints]:
    """Return which of `keys` are present, and the indices of those."""
    indices = np.searchsorted(sorted_keys, keys)
    found = indices < len(sorted_keys)
    found[found] = sorted_keys[indices[found]] == keys[found]
    return found, indices[found]


def _fit_numbers(rows: Vectors, names: Sequence[str] | None) -> tuple[Ints, Floats, Floats]:
    columns, means, scales = [], [], []
    for column, cells in enumerate(rows.T):
        values = cells[~np.isnan(cells)].astype(np.float64)
        is_constant = not len(values) or values.min() == values.max()
        if not is_constant and not is_numeric_identifier(names[column] if names else "", values):
            columns.append(column)
            means.append(values.mean())
            scales.append(values.std())
    return np.array(columns, np.int64), np.array(means), np.array(scales)


def _select_categories(rows: Vectors) -> tuple[Ints, Ints]:
    """Return the keys that get an indicator, and the columns that get statistics."""
    candidates: list[tuple[int, int]] = []  # the negated count, and the key
    statistic_columns = []
    for column in np.flatnonzero(np.isnan(rows).any(axis=0)).tolist():
        cells = rows[:, column]
        codes, counts = np.unique(get_codes(cells[np.isnan(cells)]), return_counts=True)
        is_category = codes != MISSING_CODE
        # In an identifier or in free text, hardly any value occurs twice.
        repeats = counts[is_category & (counts > 1)].sum() > counts[is_category].sum() / 10
        if repeats and is_category.sum() > MAX_COLUMN_INDICATORS:
            statistic_columns.append(column)
        eligible = (counts >= MIN_INDICATOR_COUNT) & (counts < len(rows)) & (repeats | ~is_category)
        keys = column << CODE_BITS | codes[eligible]
        ranked = sorted(zip((-counts[eligible]).tolist(), keys.tolist(), strict=True))
        candidates += ranked[:MAX_COLUMN_INDICATORS]
    indicator_keys = sorted(key for _, key in sorted(candidates)[:MAX_INDICATORS])
    columns = statistic_columns[:MAX_STATISTIC_COLUMNS]
    return np.array(indicator_keys, np.int64), np.array(columns, np.int64)


def _build_targets(labels: Ints | None, row_count: int) -> Floats:
    """Return a standardised indicator for each frequent label. One label is redundant."""
    if labels is None or not row_count:
        return np.empty((row_count, 0))
    values, counts = np.unique(labels, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[: min(len(values) - 1, MAX_STATISTIC_LABELS)]
    indicators = labels[:, None] == values[kept]
    targets: Floats = (indicators - indicators.mean(axis=0)) / indicators.std(axis=0)
    return targets


def _fit_statistics(rows: Vectors, columns: Ints, targets: Floats) -> tuple[Ints, Vectors]:
    keys, statistics = [np.empty(0, np.int64)], [np.empty((0, 1 + targets.shape[1]))]
    for column in columns.tolist():
        is_coded = np.isnan(rows[:, column])
        codes, indices, counts = np.unique(
            get_codes(rows[is_coded, column]), return_inverse=True, return_counts=True
        )
        sums = np.zeros((len(codes), targets.shape[1]))
        np.add.at(sums, indices, targets[is_coded])
        frequencies = np.sqrt(counts / counts.max(initial=1))
        table = np.column_stack([frequencies, sums / (counts[:, None] + _PRIOR_WEIGHT)])
        kept = np.sort(np.argsort(-counts, kind="stable")[:MAX_COLUMN_CATEGORIES])
        keys.append(column << CODE_BITS | codes[kept])
        statistics.append(table[kept])
    return np.concatenate(keys), np.concatenate(statistics, dtype=np.float32)
