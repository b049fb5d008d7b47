"""Asks what class an object has, cheaply and without importing the library that defines it."""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

_Answer = TypeVar("_Answer")


def is_a(x: object, module: str, name: str) -> bool:
    """Returns `isinstance(x, module.name)`, or False if the module is not loaded. `name` may be dotted."""
    cls = sys.modules.get(module)
    for part in name.split("."):
        cls = getattr(cls, part, None)
    return cls is not None and isinstance(x, cls)  # type: ignore[arg-type]


def cached_by_type(function: Callable[[object], _Answer]) -> Callable[[object], _Answer]:
    """Calls `function` once for each type of argument, since `isinstance` can be too slow to repeat for every leaf."""
    answers: dict[type, _Answer] = {}

    @functools.wraps(function)
    def cached(x: object) -> _Answer:
        try:
            return answers[type(x)]
        except KeyError:
            answer = answers[type(x)] = function(x)
            return answer

    return cached
