"""Stores a tree of arrays in one NumPy archive, without pickle."""

import collections
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

import oscilloscope as osc
from reporters._files import replacing
from reporters._format import decode, encode

_VERSION = 1
_LAYOUT = "layout"
_MAX_DEPTH = 64


def _describe(node: Any, path: str, depth: int, arrays: dict[str, Any]) -> dict[str, Any]:
    """The layout of a tree. Its arrays are added to `arrays`."""

    def children(pairs: Any) -> list[Any]:
        return [_describe(child, f"{path}/{key}", depth + 1, arrays) for key, child in pairs]

    if depth > _MAX_DEPTH:
        raise ValueError(f"{path[:80]!r} is nested more than {_MAX_DEPTH} deep, or contains itself.")
    if isinstance(node, np.ndarray) and node.dtype == object:
        return {"type": "objects", "shape": node.shape, "children": children(enumerate(node.flat))}
    if osc.arrays.is_array(node):
        array, key = osc.arrays.to_numpy(node), f"array_{len(arrays)}"
        if array.dtype == object:
            raise TypeError(f"{path!r} is not an array of numbers, and cannot be saved.")
        arrays[key] = array
        dtype = getattr(node, "dtype", array.dtype)
        name = str(getattr(dtype, "name", dtype))
        narrow = name != array.dtype.name and name.startswith(("bfloat", "float", "int", "uint"))
        return {"type": "array", "key": key, "path": path, "narrow": name if narrow else None}
    if node is None or isinstance(node, str | float):
        return {"type": "plain", "value": encode(float(node) if isinstance(node, float) else node)}
    if isinstance(node, int):
        return {"type": "plain", "value": node} if isinstance(node, bool) else {"type": "int", "hex": hex(node)}
    if isinstance(node, Mapping):
        if wrong := [key for key in node if not isinstance(key, str | int)]:
            raise TypeError(f"{path!r} has the key {wrong[0]!r}; only strings and integers can be saved.")
        return {"type": "dict", "keys": list(node), "children": children(node.items())}
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        fields = list(node._fields)
        return {"type": "fields", "keys": fields, "children": children(zip(fields, node, strict=True))}
    if isinstance(node, list | tuple):
        return {"type": "list" if isinstance(node, list) else "tuple", "children": children(enumerate(node))}
    if by_path := osc.arrays.leaves(node):  # A dataclass, or a module of Flax or Equinox.
        return _describe(by_path, path, depth, arrays)
    raise TypeError(f"{path!r} is a {type(node).__name__}, which cannot be saved without pickle.")


def _build(layout: dict[str, Any], arrays: Any) -> Any:
    children = [_build(child, arrays) for child in layout.get("children", ())]
    match layout["type"]:
        case "array" if layout["narrow"]:
            dtypes = osc.require("ml_dtypes", "jax", f"Loading {layout['narrow']} arrays")
            return arrays[layout["key"]].astype(getattr(dtypes, layout["narrow"], layout["narrow"]))
        case "array":
            return arrays[layout["key"]]
        case "plain":
            return decode(layout["value"])
        case "int":
            return int(layout["hex"], 16)
        case "objects":
            return np.fromiter(children, dtype=object, count=len(children)).reshape(layout["shape"])
        case "dict":
            return dict(zip(layout["keys"], children, strict=True))
        case "fields":
            return collections.namedtuple("Fields", layout["keys"], rename=True)(*children)
        case "tuple":
            return tuple(children)
    return children


def write_tree(path: Path, tree: Any) -> None:
    arrays: dict[str, Any] = {}
    layout = orjson.dumps({"format": _VERSION, "tree": _describe(tree, path.stem, 0, arrays)})
    arrays[_LAYOUT] = np.frombuffer(layout, dtype=np.uint8)
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_tree(path: Path) -> Any:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            layout = orjson.loads(arrays[_LAYOUT].tobytes())
            if layout["format"] <= _VERSION:
                return _build(layout["tree"], arrays)
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or was not written by save_dict.") from error
    raise ValueError(f"{path} is in format {layout['format']}, which needs a later oscilloscope-metrics.")


def shaped_like(like: Any, tree: Any, path: Path) -> Any:
    """`like`, with the arrays that `tree` has at the same paths."""
    saved, wanted = osc.arrays.leaves(tree), osc.arrays.leaves(like)
    if odd := sorted(saved.keys() ^ wanted.keys()):
        raise ValueError(f"{path} and `like` have different leaves: only one of them has {odd[0]!r}.")
    for key, array in wanted.items():
        if tuple(array.shape) != saved[key].shape:
            raise ValueError(f"{key!r} has shape {saved[key].shape} in {path}, but {tuple(array.shape)} in `like`.")
    in_order = (saved[key] for key in wanted)
    return osc.arrays.map_arrays(lambda _: next(in_order), like)
