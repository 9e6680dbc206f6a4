"""Decorators that compile and cache the kernels."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import numba

from conformal.jit import compile_with_cache

P = ParamSpec("P")
R = TypeVar("R")

# Numba validates a cached function against its own file only, and so misses a changed callee.
# Each cache's name therefore includes a hash of this directory's source.
_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

# Without reference counts, passing a tuple of arrays from kernel to kernel costs nothing.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls, and cache it on disk."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return cast(Callable[P, R], compile_with_cache(function, **_OPTIONS))


def inner(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that only kernels call."""
    return cast(Callable[P, R], numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Like `inner`, but inlined by LLVM: for small or hot functions."""
    compile_ = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    return cast(Callable[P, R], compile_(function))


def ir_inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Inline in Numba's IR: without reference counts, a real call cannot return an array."""
    return cast(Callable[P, R], numba.njit(inline="always", **_OPTIONS)(function))
