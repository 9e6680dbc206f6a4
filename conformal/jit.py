"""Compiles with Numba's disk cache, also on a read-only file system."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching


def compile_with_cache(function: Callable[..., Any], **options: Any) -> Any:
    """If no cache directory is writable, load what is cached and compile the rest in memory."""
    dispatcher = numba.njit(**options)(function)
    if not numba.config.DISABLE_JIT:
        try:
            dispatcher.enable_caching()
        except RuntimeError:  # Numba found no writable directory.
            dispatcher._cache = _ReadOnlyCache(function)
    return dispatcher


class _ReadOnlyUserLocator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Skip the base class's write test."""


class _ReadOnlyInTreeLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Skip the base class's write test."""


class _ReadOnlyCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_ReadOnlyUserLocator, _ReadOnlyInTreeLocator)


class _ReadOnlyCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _ReadOnlyCacheImpl

    def save_overload(self, signature: Any, data: Any) -> None:
        """Keep the compiled code in memory only."""
