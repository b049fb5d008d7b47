"""Flattens and merges nested params."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.credentials import without_passwords

# Nested settings as plain data.
Params = dict[str, Any]
KeyPath = tuple[str, ...]


def _entries(mapping: Mapping[str, object], above: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, (*above, key))
        else:
            yield (*above, key), value


def _with_distinct_names(params: Params, separator: str) -> Params:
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


def flatten(mapping: object, separator: str = "/") -> Params:
    """Returns a nested config as one dict: `{"optim": {"lr": 0.1}}` gives `{"optim/lr": 0.1}`.

    It takes whatever `oscilloscope.plain_data` takes. Of two entries that would get one name, the later has " (2)"
    added to it, with a warning.
    """
    params = _with_distinct_names(osc.plain_data(mapping), separator)
    return {separator.join(keys): value for keys, value in _entries(params)}


def storable_params(params: object) -> Params:
    """Returns params as plain data that flattens to distinct names, without the passwords of any URIs in them."""
    return _with_distinct_names(without_passwords(osc.plain_data(params)), "/")


def merged(old: Params, new: Params) -> Params:
    """Returns `new` merged over `old`, at every depth. Of two entries that flatten to one name, the new one stays.

    It walks only `new`, and shares with `old` the parts that stay, since params may be reported on every step.
    """
    for keys, _ in _entries(new):
        for other in list(_paths_named(old, "/".join(keys))):
            if other != keys:
                old = _without(old, other)
    return _overlaid(old, new)


def _paths_named(params: Params, name: str) -> Iterator[KeyPath]:
    """Yields the keys of the entries that flatten to `name`."""
    if name in params and not (isinstance(params[name], Mapping) and params[name]):
        yield (name,)
    for slash in re.finditer("/", name):
        if isinstance(inner := params.get(key := name[: slash.start()]), dict):
            yield from ((key, *rest) for rest in _paths_named(inner, name[slash.end() :]))


def _without(params: Params, keys: KeyPath) -> Params:
    rest = dict(params)
    if len(keys) > 1 and (inner := _without(params[keys[0]], keys[1:])):
        rest[keys[0]] = inner
    else:
        del rest[keys[0]]
    return rest


def _overlaid(old: object, new: Params) -> Params:
    both = dict(old) if isinstance(old, Mapping) else {}
    for key, value in new.items():
        both[key] = _overlaid(both.get(key), value) if isinstance(value, dict) and value else value
    return both
