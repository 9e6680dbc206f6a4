"""Recognises columns that identify rows. As features, they would only add noise to distances."""

import re

import numpy as np

from conformal.arrays import Floats

MIN_ROW_COUNT = 20

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(unnamed: \d+|index|(row|serial)[\W_]?(no|number))$)"
    r"|[a-z](Id|ID)$"
)
_POSSIBLE_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(key|idx|serial|no|nr|number)$)|[a-z](Key|No|Number)$"
)


def has_identifier_name(name: str) -> bool:
    """Whether the name alone shows that differences between the values mean nothing.

    >>> [has_identifier_name(name) for name in ("customer_id", "RowNumber", "paid", "mass_index")]
    [True, True, False, False]
    """
    return _ID_NAME.search(name) is not None


def is_numeric_identifier(name: str, values: Floats) -> bool:
    """Whether `values` are mostly distinct integers under an id's name, or number the rows.

    Distinct integers alone are no evidence: amounts in cents are distinct too.
    """
    if len(values) < MIN_ROW_COUNT or (values != np.floor(values)).any():
        return False
    if has_identifier_name(name) or _POSSIBLE_ID_NAME.search(name):
        return len(np.unique(values)) > len(values) / 2
    return bool((np.diff(values) == 1).mean() > 0.9)
