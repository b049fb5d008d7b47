"""Stores a tree of arrays in one NumPy archive, without pickle."""

import collections
import functools
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

import oscilloscope as osc
from oscilloscope.arrays import Array, Tree
from reporters._archive import frameworks
from reporters._archive.classes import restore_into, settings_of
from reporters._archive.limits import TooLarge, check_sizes, read_array

_VERSION = 1
_LAYOUT = "layout"
_MAX_DEPTH = 64
_DAMAGE = (zipfile.BadZipFile, zlib.error, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError)

# One node of a tree, as the archive describes it in JSON.
_Layout = dict[str, Any]


def _describe(node: Tree, path: str, depth: int, arrays: dict[str, Array]) -> _Layout:
    """Returns the layout of a tree, and adds its arrays to `arrays`."""

    def children(pairs: Iterable[tuple[object, Tree]]) -> list[_Layout]:
        return [_describe(child, f"{path}/{key}", depth + 1, arrays) for key, child in pairs]

    if depth > _MAX_DEPTH:
        raise ValueError(f"{path[:80]!r} is nested more than {_MAX_DEPTH} deep, or contains itself.")
    if isinstance(node, np.ndarray) and node.dtype == object:
        return {"type": "objects", "shape": node.shape, "children": children(enumerate(node.flat))}
    if osc.arrays.is_array(node):
        return _describe_array(osc.arrays.leaves(node).get("", node), path, arrays)
    if node is None or isinstance(node, str | float):
        return {"type": "plain", "value": osc.encode_value(float(node) if isinstance(node, float) else node)}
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
    by_path = osc.arrays.leaves(node)
    if "" in by_path:  # Another library's array.
        return _describe(by_path[""], path, depth, arrays)
    if (settings := settings_of(node, path)) is None:
        raise TypeError(f"{path!r} is a {type(node).__name__}, which cannot be saved without pickle.")
    if frameworks.is_module(node):  # Without `like`, a module loads as its arrays alone.
        return _describe(by_path, path, depth, arrays) | {"settings": _describe(settings, path, depth, arrays)}
    return _describe(by_path | settings, path, depth, arrays)


def _describe_array(x: Array, path: str, arrays: dict[str, Array]) -> _Layout:
    dtype = getattr(x, "dtype", "")
    name = str(getattr(dtype, "name", dtype))
    if name.startswith("key<"):
        data, generator = frameworks.unwrap_random_key(x)
        return _describe_array(data, path, arrays) | {"random": generator}
    if np.ma.isMaskedArray(x):
        mask = _describe_array(np.ma.getmaskarray(x), path, arrays)
        return _describe_array(np.asarray(x), path, arrays) | {"mask": mask["key"]}
    array, key = osc.arrays.to_numpy(x), f"array_{len(arrays)}"
    if array.dtype == object:
        raise TypeError(f"{path!r} is not an array of numbers, and cannot be saved.")
    arrays[key] = array
    narrow = name != array.dtype.name and frameworks.NARROW_DTYPE.fullmatch(name)
    return {"type": "array", "key": key, "path": path, "narrow": name if narrow else None}


def _build_array(layout: _Layout, take: Callable[[str], Array]) -> Array:
    array = take(layout["key"])
    if narrow := layout["narrow"]:
        array = frameworks.narrowed(array, narrow)
    if "random" in layout:
        return frameworks.wrap_random_key(array, layout["random"])
    return np.ma.masked_array(array, take(layout["mask"])) if "mask" in layout else array


@functools.lru_cache(256)
def _fields(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Fields", names, rename=True)


def _build(layout: _Layout, take: Callable[[str], Array], settings: bool, depth: int = 0) -> Tree:
    if depth > _MAX_DEPTH:
        raise TooLarge(f"it is nested more than {_MAX_DEPTH} deep")
    children = [_build(child, take, settings, depth + 1) for child in layout.get("children", ())]
    match layout["type"]:
        case "array":
            return _build_array(layout, take)
        case "plain":
            return osc.decode_value(layout["value"])
        case "int":
            return int(layout["hex"], 16)
        case "objects":
            return np.fromiter(children, dtype=object, count=len(children)).reshape(layout["shape"])
        case "dict":
            more = _build(layout["settings"], take, False, depth) if settings and "settings" in layout else {}
            return dict(zip(layout["keys"], children, strict=True)) | more
        case "fields":
            return _fields(tuple(layout["keys"]))(*children)
        case "tuple":
            return tuple(children)
        case "list":
            return children
    raise ValueError("The layout has a part of an unknown type.")


def write_tree(path: Path, tree: Tree) -> None:
    arrays: dict[str, Array] = {}
    layout = orjson.dumps({"format": _VERSION, "tree": _describe(tree, path.stem, 0, arrays)})
    arrays[_LAYOUT] = np.frombuffer(layout, dtype=np.uint8)
    with osc.AtomicFile(path) as file:
        np.savez(file, **arrays)


def read_tree(path: Path, like: Tree = None) -> Tree:
    """Returns the saved tree, in plain containers or else in the classes of `like`."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_sizes(archive, path.stat().st_size, _LAYOUT)
            # Each is handed out once, so that a small layout cannot ask for one array a million times.
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

            def take(key: str) -> Array:
                return read_array(archive, members.pop(key))

            layout = orjson.loads(take(_LAYOUT).tobytes())
            is_known = layout["format"] <= _VERSION
            tree = _build(layout["tree"], take, settings=like is not None) if is_known else None
    except TooLarge as error:
        raise ValueError(f"{path} is not read, because {error}. save_dict writes no such file.") from None
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged, or was not written by save_dict.") from error
    if not is_known:
        raise ValueError(f"{path} is in format {layout['format']}, which needs a later oscilloscope-metrics.")
    return tree if like is None else restore_into(like, tree, path)
