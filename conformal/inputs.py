"""Converts a caller's arrays, lists and data frames to the model's types."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from conformal.arrays import Vectors
from conformal.encoding.tables import read_table
from conformal.settings import require
from conformal.text import convert_to_text, match_spelling
from conformal.validation import InputValidator, Names

Attributes = Mapping[str, Any]


def read_objects(validator: InputValidator, table: Any) -> tuple[Vectors, Names | None]:
    """Return raw rows in the model's feature order, and their names if the table has any."""
    names = get_column_names(table)
    if names:
        objects, names = _match_columns(validator, read_table(table, names), names)
    else:
        objects = _read_array(table)
    if not (names and validator.get_feature_names()):
        validator.check_feature_count(objects.shape[1])
    validator.check_objects(objects, "X[{}]")
    return objects, names


def _read_array(table: Any) -> Vectors:
    try:
        values = np.asarray(table)
        require(values.dtype.kind not in "cmM", f"its dtype is {values.dtype}")
        with np.errstate(over="ignore"):
            objects = np.require(values, np.float32, ["C", "W", "E"])
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"X must be a table of numbers, or a data frame: {error}") from None
    require(
        objects.ndim == 2,
        f"X must have a row for each object, but has shape {objects.shape}; for one, pass [x]",
    )
    if objects.size and not (np.isfinite(objects.min()) and np.isfinite(objects.max())):
        row, column = np.argwhere(~np.isfinite(objects))[0]
        raise ValueError(f"X[{row}, {column}] is missing, infinite or beyond float32")
    return objects


def get_column_names(table: Any) -> Names | None:
    """Name the columns of a frame, an Arrow table or a structured array. Levels join with dots."""
    names = getattr(getattr(table, "dtype", None), "names", None)
    if names is None:
        names = table.schema.names if _is_arrow_table(table) else getattr(table, "columns", ())
    texts = tuple(".".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in names)
    require(len(set(texts)) == len(texts), "X has two columns with the same name")
    return texts or None


def _is_arrow_table(table: Any) -> bool:
    return hasattr(type(table), "column_names")


def _match_columns(
    validator: InputValidator, objects: Vectors, names: Names
) -> tuple[Vectors, Names | None]:
    """The names 0, 1, ... are also positions, where the model has no such names."""
    positions, expected = tuple(map(str, range(len(names)))), validator.get_feature_names()
    if expected is None and set(names) == set(positions):
        return objects.take(np.argsort([int(name) for name in names]), axis=1), positions
    if expected is not None and names == positions and set(expected).isdisjoint(names):
        return objects, None
    validator.check_base_features(names)
    return validator.align_features(objects, names)


def read_texts(argument: str, values: Any, row_count: int | None = None) -> list[str]:
    require(
        isinstance(values, Iterable) and not isinstance(values, str | bytes),
        f"{argument} must be a list, not {type(values).__name__}",
    )
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1:
        texts = list(map(str, values.tolist()))  # the usual case, at a third of the cost
    else:
        values = values.to_pylist() if hasattr(values, "to_pylist") else values
        items = values.tolist() if hasattr(values, "tolist") else values
        texts = [_read_text(argument, index, value) for index, value in enumerate(items)]
    message = f"{argument} has {len(texts)} values for {row_count} rows"
    require(row_count in (None, len(texts)), message)
    return texts


def _read_text(argument: str, index: int, value: Any) -> str:
    try:
        return convert_to_text(value.item() if isinstance(value, np.generic) else value)
    except ValueError as error:
        raise ValueError(f"{argument}[{index}] {error}") from None


def read_labels(validator: InputValidator, values: Any, row_count: int) -> list[str]:
    # A frame iterates over its column names.
    values = np.asarray(values) if hasattr(values, "columns") else values
    labels, index = read_texts("y", values, row_count), 0
    resolved: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        index = labels.index(label, index)
        name = validator.resolve_label(label, f"y[{index}]")
        is_known = validator.has_label(name)
        resolved[label] = name if is_known else match_spelling(name, resolved.values())
    return list(map(resolved.__getitem__, labels))


def read_attributes(
    validator: InputValidator, attributes: Any, row_count: int
) -> list[tuple[str, ...]]:
    """Return each row's values of the taxonomy's attributes, or [] if it uses none."""
    if _is_arrow_table(attributes):
        attributes = {name: attributes[name] for name in attributes.column_names}
    columns = validator.select_attributes({} if attributes is None else attributes)
    texts = [
        read_texts(f"attributes[{name!r}]", column, row_count)
        for name, column in zip(validator.attribute_names, columns, strict=True)
    ]
    return list(zip(*texts, strict=True))
