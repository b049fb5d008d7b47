"""Finds the part of a tree that a "/"-joined path leads to."""

import inspect
from collections.abc import Mapping

from oscilloscope._util.checks import did_you_mean
from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays._types import Tree
from oscilloscope.arrays.backends._registry import is_array


class NoSuchPath(LookupError):
    """The tree has nothing at the path. The message says what it has instead."""


def subtree(tree: Tree, path: str) -> Tree:
    """Returns what lies at a path of keys, indices and attributes.

    A key may itself hold "/", as a Keras weight's does. A path that ends inside such keys gives a dict of their rests.
    """
    head, _, rest = path.partition("/")
    if not isinstance(tree, Mapping) and not is_array(tree) and not head.startswith("_") and hasattr(tree, head):
        child = getattr(tree, head)
        if not (inspect.ismethod(child) or inspect.isbuiltin(child)):
            return subtree(child, rest) if rest else child
    if isinstance(tree, Mapping):
        keys, read = {str(key): key for key in tree}, tree.__getitem__  # Reading a tapped value asks the step for it.
    elif opened := open_container(tree):
        keys, read = {str(key): index for index, key in enumerate(opened[0])}, list(opened[1]).__getitem__
    else:
        raise NoSuchPath(f"a {type(tree).__name__} has no {head!r}.")
    if path in keys:
        return read(keys[path])
    for key in sorted(keys, key=len, reverse=True):
        if path.startswith(f"{key}/"):
            return subtree(read(keys[key]), path[len(key) + 1 :])
    if below := {key[len(path) + 1 :]: read(own) for key, own in keys.items() if key.startswith(f"{path}/")}:
        return below
    # A step that returns (state, metrics) has its accuracy at "outputs/accuracy" too.
    holders = [x for x in tree if isinstance(x, Mapping) and head in x] if type(tree) in (tuple, list) else []
    if len(holders) == 1:
        return subtree(holders[0], path)
    raise NoSuchPath(f"there is no {path!r}. {did_you_mean(path, keys)}")
