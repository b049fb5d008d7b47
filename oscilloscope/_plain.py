"""Converts params and event details to data that JSON can hold."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from oscilloscope._checks import as_name
from oscilloscope._storable import MAX_DEPTH, points_of
from oscilloscope._values import on_host
from oscilloscope.arrays._kinds import is_a


class Plain(dict[str, Any]):
    """Converted params or details, which remember the stores they have reached."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._receivers: list[int] = []

    def claim(self, receiver: object) -> bool:
        """False if this has reached `receiver` already, by another route."""
        first = id(receiver) not in self._receivers
        self._receivers.append(id(receiver))
        return first


def plain_data(config: Any) -> dict[str, Any]:
    """A deep copy of a config as dicts, lists, strings, numbers, booleans and None.

    It takes mappings, dataclasses, `argparse` namespaces and objects with `to_dict()`. Inside them, tuples and
    arrays become lists, and paths, enums and dtypes become their names. Any other object is refused.
    """
    converted = _convert(config, "", 0)
    if not isinstance(converted, dict):
        raise TypeError(f"Expected a mapping, not a {type(config).__name__}.")
    return converted


def as_plain(config: Any) -> Plain:
    return config if type(config) is Plain else Plain(plain_data({} if config is None else config))


def _convert(item: Any, path: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path[:80]!r} is nested more than {MAX_DEPTH} deep, or contains itself.")
    if item is None:
        return None
    if isinstance(item, enum.Enum | np.dtype):
        return item.name
    if isinstance(item, os.PathLike):
        item = os.fspath(item)
    elif isinstance(item, type):
        if isinstance(getattr(item, "dtype", None), np.dtype) or issubclass(item, np.generic):
            return np.dtype(item).name
    elif is_a(item, "argparse", "Namespace"):
        item = vars(item)
    elif dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    elif hasattr(item, "to_dict"):
        item = item.to_dict()
    if isinstance(item, Mapping):
        converted = {}
        for key, child in item.items():
            name = as_name(str(key) if isinstance(key, int) else key, "key")
            if name in converted:
                raise ValueError(f"Two keys of {path or 'the mapping'!r} are both spelled {name!r}.")
            converted[name] = _convert(child, f"{path}/{name}" if path else name, depth + 1)
        return converted
    if isinstance(item, list | tuple):
        return [_convert(child, f"{path}/{index}", depth + 1) for index, child in enumerate(item)]
    [(_, _, value)] = on_host(points_of(path, item))
    return value.tolist() if isinstance(value, np.ndarray) else value
