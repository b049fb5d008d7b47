"""Packs a tree into one array of bytes, without pickle, so that any checkpoint library can carry it."""

import collections
import dataclasses
import functools
import struct
import sys
import zlib

import numpy as np
import orjson

from oscilloscope._values.kinds import decode_value, encode_value
from oscilloscope._values.kinds.contract import MAX_DEPTH, Json
from oscilloscope.arrays import Scalars, Tree, is_array, is_numeric, to_numpy
from oscilloscope.arrays._types import HostArray

VERSION = 1
_MAGIC = b"OSCS"
# The magic, the version, the length of the JSON that follows, and the CRC-32 of it and of the arrays after it.
_HEADER = struct.Struct("<4sIQI")
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Packer:
    """Describes trees as JSON, and collects the bytes of their arrays. It waits for the device."""

    def __init__(self) -> None:
        self._data = bytearray()

    def describe(self, node: Tree, depth: int = 0) -> Json:
        """Returns the JSON for a tree, or raises TypeError for one that cannot be built again."""
        if depth > MAX_DEPTH:
            raise TypeError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        inner, cls = functools.partial(self.describe, depth=depth + 1), type(node)
        if is_array(node) and is_numeric(node):
            array, start = to_numpy(node, gather=True), len(self._data)
            self._data += array.tobytes()
            return ["array", array.dtype.str, array.shape, start, len(self._data)]
        if cls is int:
            return ["int", hex(node)]
        if node is None or cls in (bool, float, str):
            return ["plain", encode_value(node)]
        if cls is Scalars:
            return ["scalars", node.names, inner(node.vector)]
        if cls is dict:
            return ["dict", [[inner(key), inner(child)] for key, child in node.items()]]
        if cls in _SEQUENCES.values():
            return [cls.__name__, list(map(inner, node))]
        if cls is collections.deque:
            return ["deque", list(map(inner, node)), node.maxlen]
        # A public class goes by its public name, which stays when its module moves.
        module = "oscilloscope" if cls.__module__.startswith("oscilloscope.") else cls.__module__
        if (fields := _fields_of(cls)) is not None and _find_class(module, cls.__qualname__) is cls:
            return ["object", module, cls.__qualname__, {name: inner(getattr(node, name)) for name in fields}]
        raise TypeError(f"it holds a {cls.__name__}")

    def pack(self, layout: Json) -> HostArray:
        """Returns some JSON that holds the descriptions, and their arrays, as bytes."""
        text = orjson.dumps(layout)
        header = _HEADER.pack(_MAGIC, VERSION, len(text), zlib.crc32(self._data, zlib.crc32(text)))
        return np.frombuffer(bytearray(header + text) + self._data, np.uint8)


class Unpacker:
    """Reads what a `Packer` packed.

    Attributes:
        layout: The JSON that it was given.
    """

    def __init__(self, packed: HostArray) -> None:
        data = memoryview(packed.tobytes())
        if packed.dtype != np.uint8 or len(data) < _HEADER.size or data[:4] != _MAGIC:
            raise ValueError("it was not made by state_dict")
        _, version, length, checksum = _HEADER.unpack(data[: _HEADER.size])
        if version > VERSION:
            raise ValueError(f"it is in format {version}, which needs a later oscilloscope-metrics")
        if zlib.crc32(body := data[_HEADER.size :]) != checksum:
            raise ValueError("it is damaged or cut short")
        self.layout: Json = orjson.loads(body[:length])
        self._data = body[length:]

    def build(self, description: Json) -> Tree:
        """Undoes `Packer.describe`. Arrays come back as NumPy's."""
        match description:
            case ["array", dtype, shape, start, end]:
                return np.frombuffer(self._data[start:end], dtype).reshape(shape).copy()
            case ["int", digits]:
                return int(digits, 16)
            case ["plain", value]:
                return decode_value(value)
            case ["scalars", names, vector]:
                return Scalars(tuple(names), self.build(vector))
            case ["dict", pairs]:
                return {self.build(key): self.build(child) for key, child in pairs}
            case ["deque", children, longest]:
                return collections.deque(map(self.build, children), longest)
            case ["object", module, name, fields]:
                return _make(module, name, {field: self.build(child) for field, child in fields.items()})
            case [sequence, children] if sequence in _SEQUENCES:
                return _SEQUENCES[sequence](map(self.build, children))
        raise ValueError("it has a part of an unknown type")


def _fields_of(cls: Tree) -> list[str] | None:
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def _find_class(module: str, name: str) -> Tree:
    """Looks only in modules that are loaded, so that a checkpoint can run no code."""
    found: Tree = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _make(module: str, name: str, fields: dict[str, Tree]) -> Tree:
    cls = _find_class(module, name)
    if _fields_of(cls) != list(fields):
        raise ValueError(f"it holds a {module}.{name} with the fields {list(fields)}, and this program has none")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    made = object.__new__(cls)
    for field, child in fields.items():
        object.__setattr__(made, field, child)
    return made
