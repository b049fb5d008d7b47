"""The variables and modules in which Keras, Flax and Equinox wrap a backend's arrays."""

import sys
from typing import Any

from oscilloscope._util.classes import cached_by_type, is_a
from oscilloscope.arrays._skeleton import Opened
from oscilloscope.arrays._types import Array, Tree


def _is_variable_state(x: object) -> bool:
    # Before Flax 0.11, a State holds a VariableState in place of each variable. Later, asking for that name warns.
    return type(x).__name__ == "VariableState" and type(x).__module__.startswith("flax")


@cached_by_type
def is_wrapper(x: object) -> bool:
    """Returns whether `x` is a Keras or Flax variable."""
    return _is_variable_state(x) or is_a(x, "keras", "Variable") or is_a(x, "flax.nnx", "Variable")


def unwrap(x: Array) -> Array:
    """Returns the backend's own array or variable inside a Keras or Flax variable, and anything else as it is."""
    while is_wrapper(x):
        x = x.get_value() if hasattr(x, "get_value") else x.value
    return x


def _is_nnx_variable(x: Array, name: str) -> bool:
    wanted = getattr(sys.modules.get("flax.nnx"), name, None)
    return wanted is not None and is_wrapper(x) and issubclass(x.type if _is_variable_state(x) else type(x), wanted)


def is_random_state(x: object) -> bool:
    return _is_nnx_variable(x, "RngState")


def is_nnx_param(x: object) -> bool:
    return _is_nnx_variable(x, "Param")


def is_nnx_module(x: object) -> bool:
    return is_a(x, "flax.nnx", "Module")


def is_nnx_object(x: object) -> bool:
    """Returns whether `x` is an NNX module, optimizer, metric or set of random streams."""
    return is_a(x, "flax.nnx", "Pytree") or is_a(x, "flax.nnx", "Object")


def is_equinox_module(x: object) -> bool:
    return is_a(x, "equinox", "Module")


def _merge(treedef: Any, children: list[Tree]) -> Tree:
    return sys.modules["flax.nnx"].merge(*treedef.unflatten(children))


def open_nnx_object(node: Tree) -> Opened | None:
    """Opens an NNX object by Flax's own split, which lists tied weights once, and needs no pytree."""
    if not is_nnx_object(node):
        return None
    util = sys.modules["jax"].tree_util
    pairs, treedef = util.tree_flatten_with_path(sys.modules["flax.nnx"].split(node), is_leaf=is_wrapper)
    keys = [util.keystr(path[1:], simple=True, separator="/") for path, _ in pairs]
    return keys, [child for _, child in pairs], (_merge, treedef)


def _to_variable(treedef: Any, children: list[Tree]) -> Tree:
    return treedef.unflatten(children).to_variable()


def open_old_nnx_variable(node: Tree) -> Opened | None:
    """Opens a variable of Flax before 0.11, where only its state is a pytree."""
    if not is_a(node, "flax.nnx", "Variable"):
        return None
    values, treedef = sys.modules["jax"].tree.flatten(node.to_state())
    return range(len(values)), values, (_to_variable, treedef)
