"""The encoding that needs no fit, and so treats all examples alike."""

from collections.abc import Sequence

import numpy as np

from conformal.arrays import Vectors
from conformal.encoding.cells import CODE_MASK, build_cells, get_codes, resize_rows

_DIGIT_COUNT = 8
_SHIFTS = 3 * np.arange(_DIGIT_COUNT)


class BaseEncoder:
    """The identity on rows of `column_count` numbers. Further columns are ignored.

    Each of `category_columns` has eight more coordinates, which hold the centred octal digits of
    a category's code. Equal categories coincide, and others are about 1 apart. In any other column,
    a category is a number from 0 to 1, and a missing value is 0. `ignored_columns` are always 0.
    """

    def __init__(
        self,
        column_count: int,
        category_columns: Sequence[int] = (),
        ignored_columns: Sequence[int] = (),
    ) -> None:
        self.column_count = column_count
        self.category_columns = np.array(category_columns, np.int64)
        self.ignored_columns = np.array(ignored_columns, np.int64)
        self.width = column_count + _DIGIT_COUNT * len(category_columns)

    def transform(self, rows: Vectors) -> Vectors:
        rows, columns = resize_rows(rows, self.column_count), self.category_columns
        is_coded = np.isnan(rows)
        if not len(columns) and not len(self.ignored_columns) and not is_coded.any():
            return rows
        codes = get_codes(rows)
        numbers = np.where(is_coded, (codes / (CODE_MASK + 1)).astype(np.float32), rows)
        numbers[:, columns] = np.where(is_coded[:, columns], 0, numbers[:, columns])
        numbers[:, self.ignored_columns] = 0
        digits = ((codes[:, columns, None] >> _SHIFTS & 7) - 3.5) / 8
        points = np.where(is_coded[:, columns, None], digits, 0)
        points = points.reshape(len(rows), self.width - self.column_count)
        return np.ascontiguousarray(np.hstack([numbers, points], dtype=np.float32))

    def inverse_transform(self, vectors: Vectors) -> Vectors:
        """Return raw rows that encode to `vectors`. Only `category_columns` regain their codes."""
        rows, columns = vectors[:, : self.column_count].copy(), self.category_columns
        points = vectors[:, self.column_count :].reshape(len(rows), len(columns), _DIGIT_COUNT)
        codes = ((points * 8 + 3.5).astype(np.int64) << _SHIFTS).sum(axis=2)
        rows[:, columns] = np.where(points[:, :, 0] != 0, build_cells(codes), rows[:, columns])
        rows[:, self.ignored_columns] = np.nan
        return rows
