"""The taxonomy κ: the type of each example, and each type's significance level.

A group is all that a type depends on apart from the label: the attribute values, and the trial
index modulo the delay. Labels, groups and types are indexed in order of first appearance.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from conformal.archive import decode_from_array, encode_as_array
from conformal.arrays import Bools, Floats, Ints, State
from conformal.errors import InvalidInputError
from conformal.settings import MAX_LABELS, MAX_TYPES, ModelSettings
from conformal.storage.array_capacity import ensure_capacity
from conformal.type_levels import find_level

Group = tuple[tuple[str, ...], int]  # the attribute values, and the residue
Names = tuple[tuple[str, ...], tuple[str, ...], tuple[int | None, ...]]


class Taxonomy:
    def __init__(self, settings: ModelSettings) -> None:
        self.labels: list[str] = []
        # One byte for each label. It is immutable, so a reference to it is a snapshot.
        self.active_label_mask = b""
        self.label_indices: dict[str, int] = {}
        self.group_indices: dict[Group, int] = {}
        self.type_names: list[str] = []
        self.type_labels: list[int | None] = []
        self._settings = settings
        self._released_group_count = 0  # indexed, but not counted against MAX_TYPES
        self._released_label_count = 0  # likewise, against MAX_LABELS
        self._history: list[str | Group] = []
        self._table = np.zeros((0, 0), np.int64)
        self._residues = np.zeros(0, np.int64)
        self._levels = np.zeros(0)
        self._names: Names = (), (), ()

    @property
    def type_table(self) -> Ints:
        """The type of each `[group, label]`."""
        return self._table[: len(self.group_indices), : len(self.labels)]

    @property
    def residues(self) -> Ints:
        """By group."""
        return self._residues[: len(self.group_indices)]

    @property
    def levels(self) -> Floats:
        """By type."""
        return self._levels[: len(self.type_names)]

    def get_names(self) -> Names:
        """Return immutable copies of `labels`, `type_names` and `type_labels`."""
        if (len(self._names[0]), len(self._names[1])) != (len(self.labels), len(self.type_names)):
            self._names = tuple(self.labels), tuple(self.type_names), tuple(self.type_labels)
        return self._names

    def register_names(self, labels: Sequence[str], groups: Sequence[Group]) -> None:
        """Index new `labels` and `groups` and activate `labels`, or raise and change nothing."""
        groups = [group for group in dict.fromkeys(groups) if group not in self.group_indices]
        self.check_capacity(labels, len(groups))
        for group in groups:
            self._add_group(group)
        for label in dict.fromkeys(labels):
            if label not in self.label_indices:
                self._add_label(label)
            self.set_label_active(self.label_indices[label], True)

    def check_capacity(self, labels: Sequence[str], new_group_count: int = 0) -> None:
        indexed_count = len(self.labels) + len(set(labels) - self.label_indices.keys())
        label_count = indexed_count - min(self._released_label_count, MAX_LABELS)
        if label_count > MAX_LABELS:
            message = f"a model takes at most {MAX_LABELS:,} labels, not {label_count:,}"
            raise InvalidInputError("too_many_labels", message)
        group_count = len(self.group_indices) + new_group_count
        used_count = max(label_count, 1) * (group_count - self._released_group_count)
        # Released types keep their indices, so at most MAX_TYPES of them are left uncounted.
        if (count := max(used_count, indexed_count * group_count - MAX_TYPES)) > MAX_TYPES:
            raise InvalidInputError(
                "too_many_types",
                f"a model takes at most {MAX_TYPES:,} combinations of label, attributes and delay, "
                f"not {count:,}",
            )

    @contextmanager
    def index_temporarily(self, groups: Sequence[Group]) -> Iterator[None]:
        """Index new `groups` until the block ends. It must register no names."""
        groups = [group for group in dict.fromkeys(groups) if group not in self.group_indices]
        history_length, type_count = len(self._history), len(self.type_names)
        try:
            for group in groups:
                self._add_group(group)
            yield
        finally:
            for group in groups:
                self.group_indices.pop(group, None)
            del self._history[history_length:]
            del self.type_names[type_count:], self.type_labels[type_count:]

    def release_unused_groups(self, used_types: Ints) -> None:
        """Stop counting the groups that have none of `used_types` against MAX_TYPES."""
        if self._settings.attributes:
            is_used = np.isin(self.type_table, used_types).any(axis=1)
            self._released_group_count = int(np.count_nonzero(~is_used))

    def release_labels(self, unused_count: int) -> None:
        """Stop counting `unused_count` labels against the limits. They keep their indices.

        The count never falls, so that `from_state` can always register the labels again.
        """
        self._released_label_count = max(self._released_label_count, unused_count)

    def set_label_active(self, label: int, active: bool) -> None:
        """An inactive label keeps its index, but is in no region."""
        mask = self.active_label_mask
        self.active_label_mask = mask[:label] + bytes([active]) + mask[label + 1 :]

    def stack_label_masks(self, masks: Sequence[bytes]) -> Bools:
        """Return a row for each past `active_label_mask`, and a column for each current label."""
        width = len(self.labels)
        padded = b"".join([mask.ljust(width, b"\0") for mask in masks])
        return np.frombuffer(padded, bool).reshape(len(masks), width)

    def copy(self) -> "Taxonomy":
        taxonomy = copy.copy(self)
        vars(taxonomy).update({name: copy.copy(value) for name, value in vars(self).items()})
        return taxonomy

    def apply_settings(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.levels[:] = [self._get_level(name) for name in self.type_names]
        if settings.labels is not None:
            self.active_label_mask = bytes(len(self.labels))
            self.register_names(settings.labels, [])

    def get_state(self) -> State:
        active = np.frombuffer(self.active_label_mask, bool)
        state: State = {"history": encode_as_array(self._history), "offered": active}
        if self._released_group_count:
            state["released_group_count"] = np.array(self._released_group_count)
        if self._released_label_count:
            state["released_label_count"] = np.array(self._released_label_count)
        return state

    @classmethod
    def from_state(cls, settings: ModelSettings, state: State) -> "Taxonomy":
        taxonomy = cls(settings)
        taxonomy._released_group_count = int(state.get("released_group_count", 0))
        taxonomy._released_label_count = int(state.get("released_label_count", 0))
        for entry in decode_from_array(state["history"], list[str | Group]):
            taxonomy.register_names(*(([entry], []) if isinstance(entry, str) else ([], [entry])))
        taxonomy.active_label_mask = state["offered"].tobytes()
        return taxonomy

    def _add_label(self, label: str) -> None:
        index = self.label_indices[label] = len(self.labels)
        self.labels.append(label)
        self._history.append(label)
        self._table = ensure_capacity(self._table.T, index + 1).T
        for group, row in self.group_indices.items():
            self._assign_type(group, row, index)

    def _add_group(self, group: Group) -> None:
        row = self.group_indices[group] = len(self.group_indices)
        self._history.append(group)
        self._table = ensure_capacity(self._table, row + 1)
        self._residues = ensure_capacity(self._residues, row + 1)
        self._residues[row] = group[1]
        for label in range(len(self.labels)):
            self._assign_type(group, row, label)

    def _assign_type(self, group: Group, row: int, label: int) -> None:
        by_label = "label" in self._settings.taxonomy
        if label > 0 and not by_label:
            self._table[row, label] = self._table[row, 0]
            return
        values = iter(group[0])
        fixed = {"label": self.labels[label], f"delay:{self._settings.delay}": str(group[1])}
        parts = [fixed[part] if part in fixed else next(values) for part in self._settings.taxonomy]
        name = "/".join(map(self._settings.escape_type_part, parts)) if parts else "all"
        index = self._table[row, label] = len(self.type_names)
        self.type_names.append(name)
        self.type_labels.append(label if by_label else None)
        self._levels = ensure_capacity(self._levels, index + 1)
        self._levels[index] = self._get_level(name)

    def _get_level(self, type_name: str) -> float:
        settings = self._settings
        level = find_level(settings.significance_by_type, type_name, len(settings.taxonomy))
        return level or settings.significance
