"""Ids, labels and attribute values are text, whatever their type in the input."""

import math
from collections.abc import Container
from enum import Enum

# The markers of pandas, Weka and SQL dumps. "none" and "-" are plausible classes.
MISSING_LABELS = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "?", "\\N"}
)
_BOOLEAN_SPELLINGS = {
    spelling: spellings
    for spellings in (("true", "True", "TRUE"), ("false", "False", "FALSE"))
    for spelling in spellings
}
SPECIAL_LABELS = MISSING_LABELS.union(_BOOLEAN_SPELLINGS)


def convert_to_text(value: object) -> str:
    """Return the canonical text of `value`.

    >>> [convert_to_text(value) for value in (7, 7.0, "7", "007", True)]
    ['7', '7', '7', '007', 'true']
    """
    if isinstance(value, Enum):
        return convert_to_text(value.value)
    if isinstance(value, str):
        return str(value)  # NumPy's subclass can't be stored
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return str(int(value)) if value.is_integer() else repr(value)
    raise ValueError(f"must be text, a finite number or a boolean, not {value!r:.60}")


def is_missing_label(label: object, declared_labels: Container[str] | None) -> bool:
    """Whether `label` is a marker of a missing value. A declared label never is."""
    return (
        isinstance(label, str) and label in MISSING_LABELS and label not in (declared_labels or ())
    )


def match_spelling(label: str, known_labels: Container[str]) -> str:
    """Return a boolean label as `known_labels` spells it.

    >>> match_spelling("true", ["False", "True"])
    'True'
    """
    if label in _BOOLEAN_SPELLINGS and label not in known_labels:
        return next((each for each in _BOOLEAN_SPELLINGS[label] if each in known_labels), label)
    return label
