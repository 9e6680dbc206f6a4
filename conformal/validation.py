"""Checks input against a model, for the library and the service alike. It changes no state."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

import numpy as np

from conformal.arrays import Ints, Vectors
from conformal.encoding.cells import resize_rows
from conformal.errors import InvalidInputError
from conformal.estimators.factory import get_feature_count, get_object_rules, requires_numbers
from conformal.model import Model
from conformal.settings import MAX_FEATURES
from conformal.text import is_missing_label, match_spelling

Names = tuple[str, ...]
T = TypeVar("T")


class InputValidator:
    """Valid for the model's current settings. `subject` names the input in error messages."""

    def __init__(self, model: Model, subject: str) -> None:
        self._model, self._subject, settings = model, subject, model.settings
        self._declared_labels = None if settings.labels is None else frozenset(settings.labels)
        self.attribute_names = settings.attributes
        self.object_rules = get_object_rules(settings)
        self.requires_numbers = requires_numbers(settings)
        self._accepts_new_features = get_feature_count(settings) is None

    def get_feature_names(self) -> Names | None:
        return self._model.feature_names

    def check_feature_count(self, count: int) -> None:
        expected = self._model.feature_count
        if count != expected and (expected is not None or not 1 <= count <= MAX_FEATURES):
            allowed = f"{expected:,}" if expected else f"takes 1 to {MAX_FEATURES:,}"
            message = f"{self._subject} has {count:,} features, and the model {allowed}"
            raise InvalidInputError("wrong_dimension", message)

    def reorder_features(self, objects: Vectors, names: Names) -> Vectors:
        """Return `objects`, whose last axis has `names`, in the model's feature order."""
        expected = self._model.feature_names
        if expected is None or names == expected:
            return objects
        return objects.take(_find_feature_indices(names, expected, self._subject), axis=-1)

    def align_features(self, rows: Vectors, names: Names) -> tuple[Vectors, Names]:
        """Return `rows` in the model's feature order, and their names, which may end in new ones.

        An absent feature is missing. A new one is ignored if the schema is declared or full.
        """
        schema = self._model.schema
        if schema.names is None or names == schema.names:
            return rows, names
        if self.requires_numbers:
            return self.reorder_features(rows, names), schema.names
        free_count = schema.free_count if self._accepts_new_features else 0
        indices, aligned_names = _align_names(names, schema.names, free_count)
        return resize_rows(rows, len(names) + 1).take(indices, axis=1), aligned_names

    def check_base_features(self, names: Names) -> None:
        """A table that lacks a whole column is more likely a mistake than missing data."""
        schema = self._model.schema
        for name in sorted(set((schema.names or ())[: schema.base_count]) - set(names))[:1]:
            message = f"the feature {name[:60]!r} is missing from {self._subject}"
            raise InvalidInputError("wrong_dimension", message)

    def check_objects(self, objects: Vectors, subject: str) -> None:
        """Apply the measure's rules to raw rows. "{}" in `subject` becomes the row index."""
        if self.object_rules and not self.requires_numbers and self._model.schema.base_count:
            objects = self._model.schema.base_encoder.transform(objects)
        for description, find_violations in self.object_rules:
            if (violations := find_violations(objects)).any():
                message = f"{subject.format(violations.argmax())} {description}"
                raise InvalidInputError("bad_features", message)

    def resolve_label(self, label: str, subject: str = "the label") -> str:
        """Check `label`, and return it in the spelling that the model has."""
        declared = self._declared_labels
        if is_missing_label(label, declared):
            message = f"{subject} is {label!r}, a missing value: declare it in model.labels"
            raise InvalidInputError("bad_field", f"{message} if it is a class")
        label = match_spelling(label, declared or self._model.taxonomy.label_indices)
        self.check_label(label, subject)
        return label

    def has_label(self, label: str) -> bool:
        return label in self._model.taxonomy.label_indices

    def check_label(self, label: str, subject: str = "the label") -> None:
        if self._declared_labels is not None and label not in self._declared_labels:
            message = f"{subject} is {label!r:.60}, which isn't among model.labels"
            raise InvalidInputError("undeclared_label", message)

    def select_attributes(self, attributes: Mapping[str, T]) -> tuple[T, ...]:
        """Return the value of each attribute that the taxonomy uses."""
        for name in self.attribute_names:
            if name not in attributes:
                message = f"attributes must have {name!r}, which the taxonomy uses"
                raise InvalidInputError("missing_attribute", message)
        return tuple([attributes[name] for name in self.attribute_names])


@lru_cache(maxsize=64)
def _align_names(names: Names, known: Names, free_count: int) -> tuple[Ints, Names]:
    """The index of an absent name is `len(names)`."""
    indices, known_set = {name: index for index, name in enumerate(names)}, set(known)
    aligned = (*known, *sorted(name for name in names if name not in known_set)[:free_count])
    return np.array([indices.get(name, len(names)) for name in aligned]), aligned


@lru_cache(maxsize=8)
def _find_feature_indices(names: Names, expected: Names, subject: str) -> Ints:
    indices = {name: index for index, name in enumerate(names)}
    for name in expected:
        if name not in indices:
            message = f"the feature {name[:60]!r} is missing from {subject}"
            raise InvalidInputError("wrong_dimension", message)
    if len(names) > len(expected):
        extra = min(set(names) - set(expected))
        raise InvalidInputError("wrong_dimension", f"the model has no feature {extra[:60]!r}")
    return np.array([indices[name] for name in expected])
