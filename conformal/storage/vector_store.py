"""Vectors at fixed addresses, so that neither growth, renewal nor eviction copies them."""

import math

import numpy as np

from conformal.arrays import Ints, Vectors
from conformal.kernels.inductive.rows import copy_rows

PAGE_BYTES = 2**23


def get_addresses(vectors: Vectors) -> Ints:
    """Return the row addresses of a C-contiguous array. They are valid while it lives."""
    start, stride = vectors.ctypes.data, 4 * vectors.shape[1]
    return np.arange(start, start + stride * len(vectors), stride)


def allocate_aligned(*shape: int, zeroed: bool = False) -> Vectors:
    """The array starts on a cache line: a load that spans two lines costs double."""
    size = math.prod(shape)
    memory = (np.zeros if zeroed else np.empty)(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)


def copy_aligned(vectors: Vectors) -> Vectors:
    copy = allocate_aligned(*vectors.shape)
    copy[:] = vectors
    return copy


def read_rows(addresses: Ints, width: int) -> Vectors:
    vectors = allocate_aligned(len(addresses), width)
    copy_rows(addresses, get_addresses(vectors), width)
    return vectors


class PagedVectorStore:
    def __init__(self, width: int) -> None:
        self.width, self.nbytes = width, 0
        self._pages: list[Vectors] = []
        self._free = np.empty(0, np.int64)

    def add(self, vectors: Vectors) -> Ints:
        """Store copies, and return their addresses."""
        if (missing := len(vectors) - len(self._free)) > 0:
            row_count = max(missing, min(self.nbytes // 2, PAGE_BYTES) // (4 * self.width))
            page = allocate_aligned(row_count, self.width)
            self._pages.append(page)
            self.nbytes += page.nbytes
            self.free_rows(get_addresses(page))
        addresses, self._free = self._free[: len(vectors)], self._free[len(vectors) :]
        self.write(addresses, vectors)
        return addresses

    def free_rows(self, addresses: Ints) -> None:
        self._free = np.concatenate([self._free, addresses])

    def write(self, addresses: Ints, vectors: Vectors) -> None:
        rows = np.ascontiguousarray(vectors, np.float32)
        copy_rows(get_addresses(rows), addresses, self.width)
