"""Picks the arrays of a tree by path, and applies a formula to all of them or to each."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

import oscilloscope as osc
from measurements._copies import CopyCheck
from measurements._define import Measurement, Prepare, check_key, compiled, jit_formula
from measurements._parts import Mergeable, merge_taps
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree

Paths = str | Sequence[str] | re.Pattern[str] | Callable[[str], bool] | None


def _predicate(paths: Paths) -> Callable[[str], object]:
    if isinstance(paths, re.Pattern):
        return paths.search
    if callable(paths):
        return paths
    patterns = [paths] if isinstance(paths, str) else paths
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`paths` must be a glob, a list of globs, a compiled regex or a function, not {paths!r}.")
    return functools.cache(lambda path: any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns))


def abbreviated(paths: Iterable[str]) -> str:
    """Returns the first few paths, for a message."""
    paths = list(paths)
    return f"{paths[:12]}" + (f" and {len(paths) - 12} more" if len(paths) > 12 else "")


def numeric_leaves(tree: Tree) -> dict[str, Array]:
    """Returns the arrays of numbers in a tree, by path."""
    found = arrays.leaves(tree, strict=True)
    samples = {x.dtype: x for x in found.values()}.values()
    if all(arrays.is_numeric(x) and not _is_wide_integer(x) for x in samples):
        return found
    return {path: _safe_from_wrapping(x) for path, x in found.items() if arrays.is_numeric(x)}


def _is_wide_integer(x: Array) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.dtype.itemsize == 8


def _safe_from_wrapping(x: Array) -> Array:
    """Turns large integers into floats, since beside JAX arrays NumPy's are cut to 32 bits."""
    return x.astype(float) if _is_wide_integer(x) and np.any((x >= 2**31) | (x < -(2**31))) else x


def as_numbers(result: Tree) -> Array:
    """Returns a number, a list of numbers or any library's array as one array of numbers; else None."""
    if arrays.is_numeric(result):
        return result
    if isinstance(result, int | float):
        return np.float64(result)
    if isinstance(result, list | tuple):
        items = [as_numbers(item) for item in result]
        if any(item is None for item in items):
            return None
        if any(map(is_masked, items)):
            return np.ma.stack(items).astype(np.float64)
        return np.array([arrays.to_numpy(item) for item in items], np.float64)
    return numeric_leaves(result).get("")


def is_masked(x: Array) -> bool:
    """Returns whether `x` is a NumPy masked array, even one with no entry masked."""
    return isinstance(x, np.ndarray) and hasattr(x, "mask")


def at_same_paths(paths: Iterable[str], found: Mapping[str, Array], ours: str, theirs: str) -> dict[str, Array]:
    """Returns the arrays of another tree at the same paths."""
    try:
        return {path: found[path] for path in paths}
    except KeyError as error:
        raise ValueError(
            f"There is an array at {error} in {ours}, but {theirs} has only {abbreviated(found)}."
        ) from None


class Layers:
    """The `per_layer` and `paths` arguments of a built-in.

    `relative` says that its value is the same for several copies of a tree as for one, as a mean or a ratio is.
    """

    def __init__(self, per_layer: bool, paths: Paths, relative: bool = False) -> None:
        if not isinstance(per_layer, bool):
            raise TypeError(f"`per_layer` must be True or False, not {per_layer!r}.")
        self.per_layer = per_layer
        self._paths = paths
        self._accepts = None if paths is None else _predicate(paths)
        self.refuse_copies = CopyCheck(needed=not relative)

    def choose(self, known: Collection[str], key: str) -> list[str]:
        """Returns the chosen paths. Choosing none is an error, since a zero would pass for a result."""
        if not known:
            raise ValueError(f"{key!r} is empty. Mark the values to measure with osc.tap(name, x).")
        if chosen := [path for path in known if self._accepts is None or self._accepts(path)]:
            return chosen
        raise ValueError(f"paths={self._paths!r} matches nothing in {key!r}, whose paths are {abbreviated(known)}.")

    def select(self, tree: Tree, key: str) -> dict[str, Array]:
        """Returns the chosen arrays by path."""
        if isinstance(tree, arrays.Taps):
            return {path: tree[path] for path in self.choose(tree, key)}
        found = numeric_leaves(tree)
        if not found:
            raise ValueError(
                f"{key!r} holds no arrays of numbers: it is a {type(tree).__name__}. "
                "Give a tree of arrays, such as a model's list of variables."
            )
        self.refuse_copies(found, key)
        return found if self._accepts is None else {path: found[path] for path in self.choose(found, key)}

    def without_masked(self, found: dict[str, Array]) -> dict[str, Array]:
        """Leaves out the masked entries. If none would be left for a value, they stay, and so count as NaN."""
        left = {path: x.compressed() for path, x in found.items() if is_masked(x)}
        if self.per_layer or (len(left) == len(found) and not any(x.size for x in left.values())):
            left = {path: x for path, x in left.items() if x.size}
        return found | left if left else found

    def apply(self, formula: Callable[..., Tree], found: Mapping[str, Array], *others: Mapping[str, Array]) -> Tree:
        """Calls `formula` with a list of arrays from each mapping: once for all paths, or once for each."""
        trees = (found, *others)
        if self.per_layer and list(found) != [""]:
            ops, columns = arrays.ops_for(found), [[tree[path] for path in found] for tree in trees]
            values = ops.each(lambda *row: formula(*([x] for x in row)), *columns)
            return ops.by_name(dict(zip(found, values, strict=True)))
        # Sorted, so that sums round alike whether or not JAX has reordered a dict.
        return formula(*([tree[path] for path in sorted(found)] for tree in trees))

    def jit(self, formula: Callable[..., Tree], prepare: Prepare = None) -> Callable[..., Tree]:
        """Compiles `apply` into one dispatch, for a `formula(ops, *lists)`."""
        return jit_formula(lambda ops, *trees: self.apply(functools.partial(formula, ops), *trees), prepare)


def reduction(
    key: str,
    per_layer: bool,
    paths: Paths,
    formula: Callable[[arrays.Ops, list[Array]], Tree],
    relative: bool = False,
    by_parts: Mergeable | None = None,
) -> Measurement:
    """Returns the measurement that applies `formula` to the arrays of one state entry, or `by_parts` to its taps."""
    check_key(key)
    layers = Layers(per_layer, paths, relative)

    def select(tree: Tree) -> dict[str, Array]:
        return layers.without_masked(layers.select(tree, key))

    of_chosen, of_tree = layers.jit(formula), layers.jit(formula, select)

    @compiled
    def measure(state: osc.State) -> Tree:
        tree = state[key]
        if by_parts is not None and isinstance(tree, arrays.Taps):
            return merge_taps(by_parts, tree, layers.choose(tree, key), per_layer)
        if callable(paths):  # It may change its answers, as when layers thaw, so it is not compiled.
            return of_chosen(select(tree))
        layers.refuse_copies(tree, key)  # A `select` that is compiled does not see the devices.
        return of_tree(tree)

    return measure
