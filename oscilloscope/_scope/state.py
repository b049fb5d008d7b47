"""The state that a measurement reads."""

import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from oscilloscope._util.checks import did_you_mean
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._paths import NoSuchPath, subtree

# Static or dynamic state, as a user or an adapter gives it.
Entries = Mapping[str, Any]

NO_STATE: Entries = MappingProxyType({})


class Members(dict[str, Any]):
    """One state, or one result, for each member of a population."""


class Deferred(Mapping[str, Any]):
    """A dynamic state of which a part is costly to put together, and is made only once another key is looked for."""

    def __init__(self, ready: Entries, make_rest: Callable[[], Entries]) -> None:
        self.ready, self._make_rest = ready, make_rest

    @functools.cached_property
    def _whole(self) -> Entries:
        return {**self.ready, **self._make_rest()}

    def __getitem__(self, key: str) -> Tree:
        return self.ready[key] if key in self.ready else self._whole[key]

    def __contains__(self, key: object) -> bool:
        return key in self.ready or key in self._whole

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)


class Lazy:
    """A state entry that is computed when it is read. One that is not listed is left out of a loop over the state."""

    __slots__ = ("compute", "is_listed")

    def __init__(self, compute: Callable[[], Tree], is_listed: bool = True) -> None:
        self.compute, self.is_listed = compute, is_listed


def lazy(function: Callable[[], Tree]) -> Tree:
    """Marks a state entry as `function()`, computed only if a measurement reads it, and once a call."""
    if not callable(function):
        raise TypeError(f"lazy takes a function of no arguments, not {function!r}.")
    return Lazy(function)


def raising(error: BaseException, is_listed: bool = True) -> Lazy:
    """Returns a state entry that raises the error when it is read."""

    def fail() -> Tree:
        raise error

    return Lazy(fail, is_listed)


class Unavailable:
    """Stands for an entry that an adapter cannot supply. Reading it gives the reason.

    With `is_required`, so does asking for it with `get` or `in`, since the step had it and a default would hide that.
    """

    __slots__ = ("is_required", "reason")

    def __init__(self, reason: str, is_required: bool = False) -> None:
        self.reason, self.is_required = reason, is_required


class MissingState(KeyError):
    """A measurement read a key that the state lacks. `cause` says so without naming the measurement or the step."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or message

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the message in quotes, escaped.


def _describe_missing(key: str, found: Unavailable | None) -> str:
    return f"{key!r}, which " + (f"is not available: {found.reason}" if found else "is not in the state.")


def available(key: str, entry: Tree) -> Tree:
    """Returns the value of an entry, or raises why it has none. It is for a lazy entry that stands for another."""
    if type(entry) is Unavailable:
        raise MissingState(f"A measurement read {_describe_missing(key, entry)}", entry.reason)
    return entry.compute() if type(entry) is Lazy else entry


class State(Mapping[str, Any]):
    """What a measurement function receives: dynamic state over static state, plus "step". It is read-only.

    A key may reach into an entry, as `state["outputs/accuracy"]` does.

    Attributes:
        costs: The seconds that each measurement has so far taken on the training thread.
    """

    # Where to note, for each measurement, the last key that it looked for and did not find, with the reason.
    _missing: dict[str, str] | None = None

    def __init__(self, step: int | Array, *layers: Entries, costs: Mapping[str, float] = NO_STATE) -> None:
        self.costs = costs
        self._step = step
        self._layers = layers
        self._computed: dict[str, Tree] = {}
        self._reader = ""

    def _entry(self, key: str) -> tuple[Tree] | Unavailable | None:
        """Returns the entry in a tuple of one, or else an `Unavailable`, or None if no layer has the key."""
        missing = None
        for layer in self._layers:
            if key in layer:
                entry = layer[key]
                if type(entry) is not Unavailable:
                    return (entry,)
                missing = missing or entry
        return missing

    def _find(self, key: str) -> tuple[Tree] | Unavailable | None:
        """Like `_entry`, but a key that no layer has may be a path into an entry."""
        found, head = self._entry(key), key
        while found is None and "/" in head:
            found = self._entry(head := head.rpartition("/")[0])
        if head == key or not isinstance(found, tuple):
            return found
        try:
            return (subtree(self[head], key[len(head) + 1 :]),)
        except NoSuchPath as error:
            return Unavailable(f"in {head!r}, {error}")

    def __getitem__(self, key: str) -> Tree:
        if key == "step":
            return self._step
        top = self._layers[0] if self._layers else NO_STATE
        if key in top and type(entry := top[key]) is not Lazy and type(entry) is not Unavailable:
            return entry
        found = self._find(key) if isinstance(key, str) else self._entry(key)
        if not isinstance(found, tuple):
            at = f" at step {self._step}" if isinstance(self._step, int) else ""
            hint, missing = "" if found else f" {did_you_mean(key, self)}", _describe_missing(key, found)
            cause = found.reason if found else f"{key!r} is not in the state."
            raise MissingState(f"Measurement {self._reader!r}{at} read {missing}{hint}", cause)
        [entry] = found
        if type(entry) is not Lazy:
            return entry
        if key not in self._computed:
            self._computed[key] = entry.compute()
        return self._computed[key]

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, str):
            return False
        if key == "step" or isinstance(found := self._find(key), tuple):
            return True
        if found is not None and found.is_required:
            self[key]  # It raises the reason.
        if self._missing is not None:
            self._missing[self._reader] = _describe_missing(key, found)
        return False

    def get(self, key: str, default: Tree = None) -> Tree:
        # Mapping.get would also swallow a KeyError raised inside a lazy entry.
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        keys = dict.fromkeys(key for layer in (*self._layers, ("step",)) for key in layer)
        return (key for key in keys if key == "step" or self._is_listed(key))

    def _is_listed(self, key: str) -> bool:
        found = self._entry(key)
        return isinstance(found, tuple) and (type(found[0]) is not Lazy or found[0].is_listed)

    def __len__(self) -> int:
        return sum(1 for _ in self)
