"""Matches the keys of `significance_by_type` to type names. `*` stands for any value of a part."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

WILDCARD = "*"

_PART = re.compile(r"((?:\\.|[^/\\])*)/", re.DOTALL)


def split_parts(name: str, part_count: int) -> list[str]:
    """Split a type name at its unescaped slashes. A name of one part has no escapes."""
    return _PART.findall(f"{name}/") if part_count > 1 else [name]


def find_level(levels: Mapping[str, float], type_name: str, part_count: int) -> float | None:
    """The key with the fewest wildcards applies, and between such keys the lowest level."""
    if type_name in levels or not levels:
        return levels.get(type_name)
    parts = split_parts(type_name, part_count)
    matches = [
        (pattern.count(WILDCARD), levels[key])
        for key, pattern in _parse_patterns(tuple(levels), part_count)
        if _is_match(pattern, parts)
    ]
    return min(matches)[1] if matches else None


def find_unmatched_keys(
    keys: Iterable[str], type_names: Iterable[str], part_count: int
) -> list[str]:
    names = set(type_names)
    unmatched = [key for key in keys if key not in names]
    for key, pattern in _parse_patterns(tuple(unmatched), part_count):
        if any(_is_match(pattern, split_parts(name, part_count)) for name in names):
            unmatched.remove(key)
    return unmatched


@lru_cache(maxsize=8)
def _parse_patterns(keys: tuple[str, ...], part_count: int) -> list[tuple[str, list[str]]]:
    return [(key, parts) for key in keys if WILDCARD in (parts := split_parts(key, part_count))]


def _is_match(pattern: list[str], parts: list[str]) -> bool:
    pairs = zip(pattern, parts, strict=False)
    return len(pattern) == len(parts) and all(key in (WILDCARD, part) for key, part in pairs)
