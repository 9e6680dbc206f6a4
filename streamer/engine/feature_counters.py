"""Counts, for each named feature, the accepted records in which it is a number or a category."""

import numpy as np
from msgspec import Struct

from conformal.arrays import Ints, State, Vectors
from conformal.encoding.cells import MISSING_BYTES, MISSING_CODE, get_codes
from conformal.encoding.schema import FeatureSchema, Names


class FeatureSnapshot(Struct, frozen=True):
    """Counts are by name, over the shard's lifetime. Lists of features have no names."""

    names: Names
    base_count: int  # the later names arrived after the first record
    ignored_columns: Ints  # identifiers, which the base encoding ignores
    record_count: int
    number_counts: Ints
    category_counts: Ints

    @property
    def missing_counts(self) -> Ints:
        return self.record_count - self.number_counts - self.category_counts


class FeatureCounters:
    def __init__(self, schema: FeatureSchema) -> None:
        self._schema = schema
        self.reset()

    def reset(self) -> None:
        self._record_count, self._counts = 0, np.zeros((2, 0), np.int64)
        self._uncounted_rows: list[bytes] = []

    def add_row(self, features: bytes) -> None:
        if self._schema.names:
            self._uncounted_rows.append(features)

    def take_snapshot(self) -> FeatureSnapshot:
        self._count_rows()
        names, base = self._schema.names or (), self._schema.base_encoder
        return FeatureSnapshot(
            names, base.column_count, base.ignored_columns, self._record_count, *self._counts
        )

    def get_state(self) -> State:
        self._count_rows()
        return {"records": np.array(self._record_count), "counts": self._counts}

    def load_state(self, state: State) -> None:
        if state:
            self._record_count, self._counts = int(state["records"]), state["counts"]

    def _count_rows(self) -> None:
        width = len(self._schema.names or ())
        if self._uncounted_rows or width != self._counts.shape[1]:
            counts = np.zeros((2, width), np.int64)  # a new array: snapshots share the last
            counts[:, : self._counts.shape[1]] = self._counts[:, :width]
            if self._uncounted_rows:
                rows = stack_features(self._uncounted_rows)[:, :width]
                is_coded = np.isnan(rows)
                counts[0, : rows.shape[1]] += len(rows) - is_coded.sum(axis=0)
                if is_coded.any():
                    is_category = is_coded & (get_codes(rows) != MISSING_CODE)
                    counts[1, : rows.shape[1]] += is_category.sum(axis=0)
            self._record_count += len(self._uncounted_rows)
            self._counts, self._uncounted_rows = counts, []


def stack_features(features: list[bytes]) -> Vectors:
    """Return raw rows. Shorter rows lack the newest features, and are padded as missing."""
    sizes = set(map(len, features))
    if len(sizes) > 1:
        size = max(sizes)
        features = [each + MISSING_BYTES * ((size - len(each)) // 4) for each in features]
    return np.frombuffer(bytearray().join(features), np.float32).reshape(len(features), -1)
