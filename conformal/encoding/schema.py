"""The columns of a model's raw rows."""

from collections.abc import Sequence

import numpy as np

from conformal.arrays import State, Vectors
from conformal.encoding.base_encoder import BaseEncoder
from conformal.encoding.identifiers import has_identifier_name

MAX_ADDED_FEATURES = 256

Names = tuple[str, ...]


class FeatureSchema:
    """The first rows fix the base columns. Named features that arrive later are appended.

    Only the Model writes it.
    """

    def __init__(self, count: int | None = None, names: Names | None = None) -> None:
        self.reset_columns(count, names)

    def reset_columns(self, count: int | None, names: Names | None) -> None:
        self.count, self.names = count, names
        self.base_encoder = BaseEncoder(count or 0)

    @property
    def base_count(self) -> int:
        return self.base_encoder.column_count

    @property
    def free_count(self) -> int:
        """How many more names can be appended."""
        return self.base_count + MAX_ADDED_FEATURES - (self.count or 0)

    def declare_columns(self, count: int | None, names: Names | None) -> None:
        """Set the count and the names, where they are still unknown."""
        if self.count is None:
            self.count, self.base_encoder = count, BaseEncoder(count or 0)
        self.names = self.names or names

    def set_base_columns(self, rows: Vectors, names: Names | None, ignore_ids: bool) -> None:
        """A column that isn't all numbers in `rows` gets coordinates for categories."""
        self.count, self.names = rows.shape[1], names
        ids = [index for index, name in enumerate(names or ()) if has_identifier_name(name)]
        ignored = ids if ignore_ids and len(ids) < self.count else []
        columns = np.flatnonzero(np.isnan(rows.min(axis=0, initial=0)))
        self.base_encoder = BaseEncoder(
            self.count, np.setdiff1d(columns, ignored).tolist(), ignored
        )

    def append_names(self, names: Sequence[str]) -> None:
        assert self.names is not None
        self.names = (*self.names, *names)
        self.count = len(self.names)

    def get_state(self) -> State:
        """`count` and `names` are stored in the model's scalars."""
        return {
            "base_count": np.array(self.base_count),
            "category_columns": self.base_encoder.category_columns,
            "ignored_columns": self.base_encoder.ignored_columns,
        }

    def load_state(self, state: State) -> None:
        if state:
            keys = "base_count", "category_columns", "ignored_columns"
            self.base_encoder = BaseEncoder(*(state[key].tolist() for key in keys))
