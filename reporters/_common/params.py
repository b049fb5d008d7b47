"""Flattens and merges nested params."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.credentials import without_passwords

KeyPath = tuple[str, ...]


def _entries(mapping: Mapping[str, Any], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, (*above, key))
        else:
            yield (*above, key), value


def _with_distinct_names(params: dict[str, Any], separator: str) -> dict[str, Any]:
    """Renames, in place, each entry that flattens to the name of an earlier one."""
    entries = [(keys, separator.join(keys)) for keys, _ in _entries(params)]
    given, taken, numbers = {name for _, name in entries}, set(), itertools.count(2)
    for keys, name in entries:
        if name in taken:
            level = params
            for key in keys[:-1]:
                level = level[key]
            ending = ""
            while name + ending in given or keys[-1] + ending in level:
                ending = f" ({next(numbers)})"
            level[keys[-1] + ending] = level.pop(keys[-1])
            logging.warning("Two settings flatten to %r, so %s is stored as %r.", name, list(keys), name + ending)
        taken.add(name)
    return params


def flatten(mapping: Any, separator: str = "/") -> dict[str, Any]:
    """A nested config as one dict: `{"optim": {"lr": 0.1}}` gives `{"optim/lr": 0.1}`.

    It takes whatever `oscilloscope.plain_data` takes. Of two entries that would get one name, the later has " (2)"
    added to it, with a warning.
    """
    params = _with_distinct_names(osc.plain_data(mapping), separator)
    return {separator.join(keys): value for keys, value in _entries(params)}


def storable(params: Any) -> dict[str, Any]:
    """Params as plain data that flattens to distinct names, without the passwords of any URIs among them."""
    return _with_distinct_names(without_passwords(osc.plain_data(params)), "/")


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Both, at every depth. Where two entries flatten to one name, the new one stands.

    It walks only `new`, and shares with `old` the parts that stay, since params may be reported on every step.
    """
    for keys, _ in _entries(new):
        for other in list(_spellings(old, "/".join(keys))):
            if other != keys:
                old = _without(old, other)
    return _overlaid(old, new)


def _spellings(params: Mapping[str, Any], name: str) -> Iterator[KeyPath]:
    """The keys of the entries that flatten to `name`."""
    if name in params and not (isinstance(params[name], Mapping) and params[name]):
        yield (name,)
    for slash in re.finditer("/", name):
        if isinstance(inner := params.get(key := name[: slash.start()]), Mapping):
            yield from ((key, *rest) for rest in _spellings(inner, name[slash.end() :]))


def _without(params: Mapping[str, Any], keys: KeyPath) -> dict[str, Any]:
    rest = dict(params)
    if len(keys) > 1 and (inner := _without(params[keys[0]], keys[1:])):
        rest[keys[0]] = inner
    else:
        del rest[keys[0]]
    return rest


def _overlaid(old: Any, new: Mapping[str, Any]) -> dict[str, Any]:
    both = dict(old) if isinstance(old, Mapping) else {}
    for key, value in new.items():
        both[key] = _overlaid(both.get(key), value) if isinstance(value, Mapping) and value else value
    return both
