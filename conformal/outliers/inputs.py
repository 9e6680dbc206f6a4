"""Prepares a model's rows for its outlier detector."""

from conformal.arrays import Vectors
from conformal.encoding.cells import resize_rows
from conformal.encoding.schema import FeatureSchema


def align_rows(schema: FeatureSchema, rows: Vectors) -> Vectors:
    """Pad raw `rows` to the schema's width, and zero its id columns, which always drift."""
    rows, ignored_columns = (
        resize_rows(rows, schema.count or 0),
        schema.base_encoder.ignored_columns,
    )
    if len(ignored_columns):
        rows = rows.copy()
        rows[:, ignored_columns] = 0
    return rows
