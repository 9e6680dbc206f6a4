from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Array = TypeVar("Array", bound=NDArray[Any])


def ensure_capacity(array: Array, length: int) -> Array:
    """Return `array` if it has `length` rows, or else a larger, zero-padded copy."""
    if len(array) >= length:
        return array
    grown = np.zeros_like(array, shape=(max(length, len(array) * 3 // 2), *array.shape[1:]))
    grown[: len(array)] = array
    return cast(Array, grown)
