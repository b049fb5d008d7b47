"""Selects names by prefix or glob."""

import fnmatch
from collections.abc import Iterable, Sequence

import oscilloscope as osc


def selects(pattern: str, name: str) -> bool:
    """Returns whether a name is `pattern`, lies under it, or matches it as a glob."""
    return name == pattern or name.startswith(pattern.rstrip("/") + "/") or fnmatch.fnmatchcase(name, pattern)


def select(patterns: Iterable[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Returns the names that each pattern selects, and raises KeyError for a pattern that selects none."""
    selected = {}
    for pattern in patterns:
        selected[pattern] = [pattern] if pattern in names else [name for name in names if selects(pattern, name)]
        if not selected[pattern]:
            raise KeyError(f"No values are named {pattern!r}. {osc.did_you_mean(pattern, names)}")
    return selected


def chosen(patterns: Iterable[str] | None, names: Sequence[str]) -> list[str]:
    """Returns the names that any of the patterns selects, or without patterns all."""
    selected = [names] if patterns is None else select(patterns, names).values()
    return list(dict.fromkeys(name for some in selected for name in some))


def as_patterns(names: str | Iterable[str]) -> list[str]:
    patterns = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"names must be strings, not {patterns!r}.")
    return patterns
