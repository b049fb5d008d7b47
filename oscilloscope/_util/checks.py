"""Checks of the small arguments that many calls share."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

MAX_NAME_LENGTH = 1000


def as_real(number: Any, what: str, above: float = -math.inf) -> float:
    """A finite number greater than `above`."""
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"The {what} must be a number, not {number!r}.")
    if not above < float(number) < math.inf:
        bound = f" and greater than {above:g}" if above > -math.inf else ""
        raise ValueError(f"The {what} must be finite{bound}, not {number}.")
    return float(number)


def as_text(text: str, what: str) -> str:
    """Text that UTF-8 can hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{what} is not valid Unicode: {error}.") from None
    return str.__str__(text)


def as_name(name: Any, what: str = "name") -> str:
    if not isinstance(name, str):
        raise TypeError(f"A {what} must be a string, not {name!r}.")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"A {what} must have 1 to {MAX_NAME_LENGTH} characters, but {name[:40]!r} has {len(name)}.")
    return name if type(name) is str and name.isascii() else as_text(name, f"The {what} {name!r}")


def suggestion(wrong: Any, known: Iterable[Any]) -> str:
    """The end of a message about an unknown name: the nearest known one, and the choices."""
    import difflib

    names = [str(name) for name in known]
    nearest = difflib.get_close_matches(str(wrong), names, n=1, cutoff=0.5)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Known: {names}."
