"""Converts data frames, Arrow tables and structured arrays to raw rows."""

from typing import Any

import numpy as np

from conformal.arrays import Vectors
from conformal.encoding.cells import encode_category, parse_cell
from conformal.encoding.schema import Names


def read_table(table: Any, names: Names) -> Vectors:
    """Raise ValueError, naming the column, for an unsupported or infinite value."""
    is_numeric = all(getattr(each, "kind", "") in tuple("biuf") for each in _get_dtypes(table))
    with np.errstate(over="ignore"):
        if is_numeric:  # one conversion, which matters for wide frames
            rows = np.array(table.to_numpy(na_value=np.nan, dtype=np.float32), order="C")
            rows[np.isnan(rows)] = np.nan
        else:
            rows = np.empty((len(table), len(names)), np.float32)
            for index, name in enumerate(names):
                try:
                    rows[:, index] = _read_column(_get_column(table, index, name))
                except (ValueError, OverflowError) as error:
                    raise ValueError(f"a value in column {name[:60]!r} of X {error}") from None
    for row, column in np.argwhere(np.isinf(rows))[:1]:
        raise ValueError(f"X[{row}, {names[column][:60]!r}] is infinite or beyond float32")
    return rows


def _get_dtypes(table: Any) -> Any:
    return table.dtypes if hasattr(type(table), "iloc") else [None]


def _get_column(table: Any, index: int, name: str) -> Any:
    return table.iloc[:, index] if hasattr(type(table), "iloc") else table[name]


def _read_column(column: Any) -> Any:
    values = np.asarray(column)
    if values.ndim == 1 and values.dtype.kind in "biuf":
        return np.where(np.isnan(values), np.nan, values)  # a NaN's payload must be 0
    if hasattr(column, "isna"):
        items = column.astype(object).where(column.notna(), None).tolist()
    else:
        items = column.to_pylist() if hasattr(column, "to_pylist") else values.tolist()
    return [encode_category(cell) if type(cell) is str else cell for cell in map(parse_cell, items)]
