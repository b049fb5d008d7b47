"""Takes the numbers and strings out of dataclasses and modules for an archive, and puts saved values back in."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

import oscilloscope as osc
from oscilloscope import logging
from oscilloscope.arrays import Tree
from reporters._archive import frameworks

_Key = Any  # An attribute's name, an index or a mapping's key.
# A container's children by key, and a function that makes a copy of it with other children.
_Children = tuple[dict[_Key, Tree], Callable[[dict[_Key, Tree]], Tree]]


def _with_attributes(node: Tree, children: dict[str, Tree]) -> Tree:
    made = object.__new__(type(node))
    for name, child in (getattr(node, "__dict__", {}) | children).items():
        object.__setattr__(made, name, child)
    return made


def _with_items(node: Tree, children: dict[_Key, Tree]) -> Tree:
    if not isinstance(node, dict):
        return type(node)(children)
    made = copy.copy(node)
    made.update(children)
    return made


def _children(node: Tree) -> _Children | None:
    """Opens a container, or returns None. Unlike `osc.arrays`, it also reaches fields that are not in the pytree."""
    if isinstance(node, np.ndarray) and node.dtype == object:
        return dict(enumerate(node.flat)), lambda new: list(new.values())
    if osc.arrays.is_array(node):
        return None
    if isinstance(node, Mapping):
        return dict(node.items()), lambda new: _with_items(node, new)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True)), lambda new: type(node)(*new.values())
    if isinstance(node, list | tuple):
        return dict(enumerate(node)), lambda new: type(node)(new.values())
    if dataclasses.is_dataclass(type(node)):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        return {name: getattr(node, name) for name in names}, lambda new: _with_attributes(node, new)
    if (attributes := frameworks.module_attributes(node)) is not None:
        return attributes, lambda new: _with_attributes(node, new)
    if (registered := frameworks.pytree_children(node)) is not None:
        return registered[0], lambda new: registered[1](new.values())
    return None


def _is_data(node: Tree) -> bool:
    """Returns whether this is numbers and strings in plain containers, which are saved and restored as one value."""
    if type(node) is dict:
        return all(type(key) in (str, int) and _is_data(child) for key, child in node.items())
    if type(node) in (list, tuple):
        return all(map(_is_data, node))
    return node is None or type(node) in (str, int, float, bool)


def _join(path: str, key: _Key) -> str:
    return f"{path}/{key}" if path else str(key)


def _nodes(
    node: Tree, path: str, whole: Callable[[Tree], bool], above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tree]]:
    """Yields every node with its path, without looking into those to be taken `whole`."""
    if id(node) not in above:  # A module may refer back to its parent.
        yield path, node
        if not whole(node) and (found := _children(node)):
            for key, child in found[0].items():
                yield from _nodes(child, _join(path, key), whole, (*above, id(node)))


def _settings(tree: Tree) -> dict[str, Tree]:
    """Returns the leaves, by path, that are neither arrays nor code."""
    found = {path: x for path, x in _nodes(tree, "", _is_data) if _is_data(x) or _children(x) is None}
    return {
        path: x
        for path, x in found.items()
        if not osc.arrays.leaves(x) and not isinstance(x, np.dtype) and (osc.arrays.is_array(x) or not callable(x))
    }


def _as_data(leaf: Tree) -> Tree:
    if osc.arrays.is_array(leaf):  # A Flax variable around a Python number.
        return osc.arrays.to_numpy(leaf).tolist()
    return leaf.value if isinstance(leaf, enum.Enum) else str(leaf) if isinstance(leaf, PurePath) else leaf


def settings_of(node: Tree, name: str) -> dict[str, Tree] | None:
    """Returns what a dataclass or a module holds beside its arrays, by path, or None if it is no container."""
    if _children(node) is None:
        return None
    for path, leaf in _nodes(node, "", _is_data):
        # A history or a data loader is no reason to lose a checkpoint, and gets the warning below.
        if _children(leaf) is None and not osc.arrays.is_array(leaf) and not isinstance(leaf, Iterator | Sequence):
            osc.arrays.leaves({f"{name}/{path}": leaf}, strict=True)  # Refuses one whose arrays would be missed.
    settings = {path: _as_data(leaf) for path, leaf in _settings(node).items()}
    if unsaved := [path for path, value in settings.items() if not _is_data(value)]:
        logging.warning("%r is saved without %s, which would need pickle.", name, unsaved)
    return {path: value for path, value in settings.items() if path not in unsaved}


def _with_settings(node: Tree, path: str, new: Mapping[str, Tree], done: dict[int, Tree]) -> Tree:
    if path in new:
        value = new[path]
        return type(node)(value) if isinstance(node, enum.Enum | PurePath) and value is not None else value
    if id(node) in done:  # A layer that is used twice stays one layer.
        return done[id(node)]
    if (found := _children(node)) is None:
        return node
    if frameworks.is_module(node):
        done[id(node)] = node
    children = {key: _with_settings(child, _join(path, key), new, done) for key, child in found[0].items()}
    made = node if all(children[key] is child for key, child in found[0].items()) else found[1](children)
    if id(node) in done:
        done[id(node)] = made
    return made


def _arrays_for(
    like: Tree, tree: Tree, saved: Mapping[str, Tree], others: Mapping[str, Tree], file: Path
) -> dict[str, Tree]:
    """Returns the saved values that `with_leaves` is to put into `like`."""
    arrays, wanted = osc.arrays.leaves(tree), osc.arrays.leaves(like)
    # A counter is often a Python number before the first step, and an array after it.
    numbers = {path: _as_data(x) for path, x in others.items() if isinstance(_as_data(x), int | float)}
    arrays |= {path: np.asarray(saved[path]) for path in wanted if isinstance(saved.get(path), int | float)}
    # Tied weights were once saved under each of their paths.
    held = {path: x for path, x in _nodes(like, "", _is_data) if osc.arrays.is_array(x)}
    tied = held.keys() - wanted.keys() - others.keys()
    if unmatched := sorted((wanted.keys() - arrays.keys()) | (arrays.keys() - wanted.keys() - numbers.keys() - tied)):
        raise ValueError(f"{file} and `like` have different leaves: only one of them has {unmatched[0]!r}.")
    arrays = {path: x for path, x in arrays.items() if path not in tied}
    for path, array in arrays.items():
        shape = tuple(wanted[path].shape) if path in wanted else ()
        # The bytes that a scope's `state_dict` gives grow with what it remembers.
        if shape != array.shape and path.rpartition("/")[2] != "packed_scope":
            raise ValueError(f"{path!r} has shape {array.shape} in {file}, but {shape} in `like`.")
        arrays[path] = frameworks.array_for(held.get(path), array)
    boxed = {path: saved[path] for path in numbers if osc.arrays.is_array(others[path]) and path in saved}
    return boxed | arrays


def restore_into(like: Tree, tree: Tree, file: Path) -> Tree:
    """Returns `like` with the arrays and other values that `tree` has at the same paths."""
    saved, others = dict(_nodes(tree, "", lambda _: False)), _settings(like)
    arrays = _arrays_for(like, tree, saved, others, file)
    settings = {path: saved[path] for path in others if path in saved and path not in arrays}
    if kept := [path for path, x in others.items() if path not in saved and x is not None]:
        logging.warning("%s does not hold %s, so they keep the values that they have in `like`.", file, kept[:12])
    return _with_settings(osc.arrays.with_leaves(like, arrays), "", settings, {})
