"""Selects names by prefix or glob."""

import fnmatch
from collections.abc import Iterable


def selects(pattern: str, name: str) -> bool:
    """Whether a name is `pattern`, lies under it, or matches it as a glob."""
    return name == pattern or name.startswith(pattern.rstrip("/") + "/") or fnmatch.fnmatchcase(name, pattern)


def as_patterns(names: str | Iterable[str]) -> list[str]:
    patterns = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"names must be strings, not {patterns!r}.")
    return patterns
