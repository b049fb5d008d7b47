"""Walks trees of arrays, giving a leaf the same path in every framework."""

import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from oscilloscope.arrays._containers import open_container, open_wrapper
from oscilloscope.arrays._skeleton import Compact, Node, Skeleton, Static
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._foreign import converted, hides_arrays, is_array_like, is_foreign
from oscilloscope.arrays.backends._objects import is_sparse_matrix
from oscilloscope.arrays.backends._registry import backend_of, is_array
from oscilloscope.arrays.backends._wrappers import (
    is_equinox_module,
    is_nnx_module,
    is_nnx_param,
    is_random_state,
    is_wrapper,
    unwrap,
)

# By name, since that backend's operations walk trees.
_NUMPY = "NumPy"


def _walk(node: Tree, path: str, found: dict[str, Array], strict: bool, in_module: bool = False) -> None:
    """Adds a tree's arrays to `found`. With `in_module`, Python numbers are settings, as in an Equinox module."""
    # This runs for every leaf of every measurement, so the usual cases come first.
    if type(node) is dict:
        pairs: Iterable[tuple[Hashable, Tree]] = node.items()
    elif (backend := backend_of(node)) and (backend.name != _NUMPY or node.dtype != object):
        if strict and backend.name == _NUMPY and node.dtype.names:
            raise _unmeasurable(node, path)
        _add(found, path, node)
        return
    elif is_wrapper(node):
        if not (strict and is_random_state(node)):
            _walk(unwrap(node), path, found, strict)
        return
    elif strict and is_sparse_matrix(node):
        raise _unmeasurable(node, path)
    elif not (strict and is_foreign(node)) and (opened := open_container(node)):
        pairs = zip(opened[0], opened[1], strict=True)
        if strict and is_nnx_module(node):
            pairs = [(key, child) for key, child in pairs if is_nnx_param(child)]
        in_module = in_module or is_equinox_module(node)
        if strict and not in_module and isinstance(node, list | np.ndarray):
            pairs = [(key, _from_integer(child)) for key, child in pairs]
    else:
        if (array := _as_array(node, path, strict, in_module)) is not None:
            _add(found, path, array)
        return
    for key, child in pairs:
        _walk(child, f"{path}/{key}" if path else str(key), found, strict, in_module)


def _add(found: dict[str, Array], path: str, array: Array) -> None:
    if path in found:
        raise ValueError(f"Two leaves of the tree have the path {path!r}. Rename one of them.")
    found[path] = array


def _from_integer(x: Tree) -> Tree:
    if not isinstance(x, int):
        return x
    return np.int64(x) if abs(x) < 2**31 else np.float64(x)  # JAX would wrap a larger one round.


def _as_array(leaf: Tree, path: str, strict: bool, in_module: bool) -> Array:
    """Returns the array for a leaf that is no framework's, or None if it is to be left out."""
    if is_foreign(leaf):
        array = converted(leaf, path)
        if strict and array.dtype == object:
            raise _unmeasurable(leaf, path)
        return array
    # A lone integer is a counter or a setting, unless it is all there is.
    if strict and isinstance(leaf, numbers.Number) and not in_module and not (path and isinstance(leaf, int)):
        return np.complex128(leaf) if isinstance(leaf, complex) else np.float64(leaf)  # type: ignore[arg-type]
    if strict and hides_arrays(leaf):
        raise _unmeasurable(leaf, path)
    return None


def _unmeasurable(leaf: object, path: str) -> TypeError:
    return TypeError(
        f"The {type(leaf).__name__} at {path!r} is not supported here. Give its numbers as dense arrays, in dicts, "
        "lists or dataclasses (for a model, its variables; for a value on each replica, their reduction)."
    )


def leaves(tree: Tree, *, strict: bool = False) -> dict[str, Array]:
    """Returns the arrays of a tree by "/"-joined path. None and other leaves are left out; a lone array has path "".

    An array of another library, such as a PyTorch tensor, is converted.

    With `strict`, the result is what the built-in measurements see. Python floats count, and integers in a list,
    except in a module. An NNX module gives only its `Param` variables, and random state never counts. A leaf that
    looks like an array or holds some, and cannot be read as one, is an error.
    """
    found: dict[str, Array] = {}
    _walk(tree, "", found, strict)
    return found


def _replace(node: Tree, path: str, new: Mapping[str, Array], used: set[str]) -> Tree:
    opened = None if path in new and is_foreign(node) else open_container(node)
    if opened is not None:
        keys, children, (build, argument) = opened
        paths = [f"{path}/{key}" if path else str(key) for key in keys]
        return build(argument, [_replace(child, at, new, used) for child, at in zip(children, paths, strict=True)])
    if is_wrapper(node) and (opened := open_wrapper(node)):
        _, children, (build, argument) = opened
        return build(argument, [_replace(child, path, new, used) for child in children])
    if path in new and (is_array_like(node) or isinstance(node, numbers.Number)):
        used.add(path)
        return new[path]
    return unwrap(node)


def with_leaves(tree: Tree, new: Mapping[str, Array]) -> Tree:
    """Returns a copy of a tree with other arrays at some of the paths that `leaves` gives."""
    used: set[str] = set()
    copy = _replace(tree, "", new, used)
    if unknown := new.keys() - used:
        raise KeyError(f"The tree has no arrays at {sorted(unknown)}.")
    return copy


def _holds_only_tensors(node: dict[Hashable, Tree]) -> bool:
    """Asks once for each type of value, since a model's weights by path are hundreds of one type."""
    one_of_each = dict(zip(map(type, node.values()), node.values(), strict=True)).values()
    return all((backend := backend_of(x)) and backend.name != _NUMPY for x in one_of_each)


def _strip(node: Tree, take: Callable[[Tree], bool], taken: list[Array], compact: bool) -> Node:
    if (backend := backend_of(node)) and backend.name != _NUMPY and take(node):
        taken.append(node)
        return None
    opened = node._open() if compact and isinstance(node, Compact) else open_container(node)
    if opened is None and is_wrapper(node):
        opened = open_wrapper(node)
    if opened is not None:
        if type(node) is dict and take in (is_array, is_array_like) and _holds_only_tensors(node):
            taken += opened[1]
            return opened[2], (None,) * len(node)
        return opened[2], tuple([_strip(child, take, taken, compact) for child in opened[1]])
    if take(node):
        taken.append(unwrap(node))
        return None
    return Static(node)


def split(tree: Tree, take: Callable[[Tree], bool] = is_array) -> tuple[list[Array], Skeleton]:
    """Separates a tree into its arrays (or the leaves that `take` accepts) and the rest."""
    taken: list[Array] = []
    return taken, Skeleton(_strip(tree, take, taken, compact=True))


def _in_order_of(tree: Tree, other: Tree) -> list[Array]:
    """Returns the arrays of `other`, matched by path: JAX sorts the keys of a dict, and others do not."""
    ours, theirs = leaves(tree), leaves(other)
    if unmatched := ours.keys() ^ theirs.keys():
        raise ValueError(f"The trees have different paths: only one has arrays at {sorted(unmatched)}.")
    return [theirs[path] for path in ours]


def map_arrays(function: Callable[..., Tree], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each array of `tree` and its counterparts in `others`; other leaves stay."""
    first: list[Array] = []
    skeleton = Skeleton(_strip(tree, is_array_like, first, compact=False))
    rest = [_in_order_of(tree, other) for other in others]
    return skeleton.fill([function(*group) for group in zip(map(converted, first), *rest, strict=True)])
