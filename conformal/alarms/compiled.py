from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from conformal.jit import compile_with_cache

P = ParamSpec("P")
R = TypeVar("R")


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Compile and cache. The cache watches only the function's file: keep its callees there."""
    return cast(Callable[P, R], compile_with_cache(function, nogil=True))
