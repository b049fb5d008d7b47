"""Checks of the small arguments that many calls share."""

import math
import numbers
from collections.abc import Iterable

MAX_NAME_LENGTH = 1000
_MAX_LISTED = 20


def as_real(number: object, what: str, above: float = -math.inf) -> float:
    """Returns `number` as a float, and raises unless it is finite and greater than `above`."""
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"The {what} must be a number, not {number!r}.")
    if not above < float(number) < math.inf:
        bound = f" and greater than {above:g}" if above > -math.inf else ""
        raise ValueError(f"The {what} must be finite{bound}, not {number}.")
    return float(number)


def as_text(text: str, what: str) -> str:
    """Returns `text` as a plain `str`, and raises unless UTF-8 can hold it."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{what} is not valid Unicode: {error}.") from None
    return str.__str__(text)


def as_name(name: object, what: str = "name") -> str:
    if not isinstance(name, str):
        raise TypeError(f"A {what} must be a string, not {name!r}.")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"A {what} must have 1 to {MAX_NAME_LENGTH} characters, but {name[:40]!r} has {len(name)}.")
    return name if type(name) is str and name.isascii() else as_text(name, f"The {what} {name!r}")


def did_you_mean(unknown: object, known: Iterable[object]) -> str:
    """Returns the end of a message about an unknown name: the nearest known one, if any is near, and the choices."""
    import difflib

    names = [str(name) for name in known]
    nearest = difflib.get_close_matches(str(unknown), names, n=1, cutoff=0.4)
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Known: {names[:_MAX_LISTED]}{more}."
