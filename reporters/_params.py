"""Flattens and merges nested params."""

from collections.abc import Iterator, Mapping
from typing import Any

import oscilloscope as osc
from reporters._credentials import without_passwords

Keys = tuple[str, ...]


def _entries(mapping: Mapping[str, Any], above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, (*above, key))
        else:
            yield (*above, key), value


def flatten(mapping: Any, separator: str = "/") -> dict[str, Any]:
    """A nested config as one dict: `{"optim": {"lr": 0.1}}` gives `{"optim/lr": 0.1}`.

    It takes whatever `oscilloscope.plain_data` takes. Two entries that would get one name are refused.
    """
    flat: dict[str, Any] = {}
    for keys, value in _entries(osc.plain_data(mapping)):
        name = separator.join(keys)
        if name in flat:
            raise ValueError(f"{list(keys)} and an earlier entry both flatten to {name!r}. Rename one.")
        flat[name] = value
    return flat


def storable(params: Any) -> dict[str, Any]:
    """Checked params as plain data, without the passwords of any URIs among them."""
    flatten(params)
    return dict(without_passwords(osc.plain_data(params)))


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Both, at every depth. Where two entries flatten to one name, the new one stands."""
    by_name = {"/".join(keys): (keys, value) for params in (old, new) for keys, value in _entries(params)}
    result: dict[str, Any] = {}
    for keys, value in by_name.values():
        level = result
        for key in keys[:-1]:
            if not isinstance(level.get(key), dict):
                level[key] = {}
            level = level[key]
        level[keys[-1]] = {} if isinstance(value, dict) else value
    return result
