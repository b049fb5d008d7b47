"""Picks the arrays of a tree by path, and applies a formula to all of them or to each."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from measurements._copies import CopyCheck
from measurements._define import Prepare, check_flag, jit_formula
from measurements._formulas import check_shapes
from measurements._parts import by_path
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree

Paths = str | Sequence[str] | re.Pattern[str] | Callable[[str], bool] | None


def _predicate(paths: Paths, what: str) -> Callable[[str], object]:
    if isinstance(paths, re.Pattern):
        return paths.search
    if callable(paths):
        return paths
    patterns = [paths] if isinstance(paths, str) else paths
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{what}` must be a glob, a list of globs, a compiled regex or a function, not {paths!r}.")
    return functools.cache(lambda path: any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns))


def abbreviated(paths: Iterable[str]) -> str:
    """Returns the first few paths, for a message."""
    paths = list(paths)
    return f"{paths[:12]}" + (f" and {len(paths) - 12} more" if len(paths) > 12 else "")


def is_float(x: Array) -> bool:
    return any(name in x.dtype.name for name in ("float", "complex"))


def numeric_leaves(tree: Tree) -> Mapping[str, Array]:
    """Returns the arrays of numbers in a tree, by path."""
    if isinstance(tree, arrays.Taps):
        return tree  # Only those that are then read are kept.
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


def _stack(ops: arrays.Ops, xs: Sequence[Array]) -> Array:
    return ops.stack(xs if len({x.dtype for x in xs}) == 1 else ops.floats(xs))


class Layers:
    """The `per_layer`, `paths` and `stacked` arguments of a built-in.

    `relative` says that its value is the same for several copies of a tree as for one, as a mean or a ratio is.
    """

    def __init__(self, per_layer: bool, paths: Paths, relative: bool = False, stacked: Paths = None) -> None:
        check_flag(per_layer, "per_layer")
        self.per_layer = per_layer
        # A function may change its answers, as when layers thaw, so it is not compiled.
        self.may_change = callable(paths)
        self._paths, self._stacked = paths, stacked
        self._accepts = None if paths is None else _predicate(paths, "paths")
        self.is_stacked = (lambda _: False) if stacked is None else _predicate(stacked, "stacked")
        self.refuse_copies = CopyCheck(needed=not relative)

    def _choose(self, known: Collection[str], key: str, other_name: Callable[[str], str] = str) -> list[str]:
        """Choosing none is an error, since a zero would pass for a result."""
        accepts = self._accepts
        if chosen := [path for path in known if accepts is None or any(map(accepts, {path, other_name(path)}))]:
            return chosen
        raise ValueError(f"paths={self._paths!r} matches nothing in {key!r}, whose paths are {abbreviated(known)}.")

    def choose_taps(self, taps: arrays.Taps, paths: Mapping[str, str], key: str) -> list[str]:
        """Chooses among some tapped paths, which are given by name. A glob for a tap's name takes all its repeats."""
        if not paths:
            raise ValueError(f"{key!r} is empty. Mark the values to measure with osc.tap(name, x).")
        if self._stacked is not None:
            raise ValueError(f"Leave out `stacked` for {key!r}: a tap inside a scan gives each layer by itself.")
        if not isinstance(self._paths, str | list | tuple):
            return self._choose(paths, key)
        return self._choose(paths, key, lambda name: name.rpartition("/")[0] if taps.is_repeat(paths[name]) else name)

    def select(self, tree: Tree, key: str) -> dict[str, Array]:
        """Returns the chosen arrays by path."""
        if isinstance(tree, arrays.Taps):
            return {path: tree[path] for path in self.choose_taps(tree, {path: path for path in tree}, key)}
        found = dict(numeric_leaves(tree))
        if not found:
            raise ValueError(
                f"{key!r} holds no arrays of numbers: it is a {type(tree).__name__}. "
                "Give a tree of arrays, such as a model's list of variables."
            )
        self.refuse_copies(found, key)
        if self._stacked is not None and not any(map(self.is_stacked, found)):
            raise ValueError(
                f"stacked={self._stacked!r} matches nothing in {key!r}, whose paths are {abbreviated(found)}."
            )
        return found if self._accepts is None else {path: found[path] for path in self._choose(found, key)}

    def split(self, found: Mapping[str, Array]) -> list[str]:
        """Returns the paths, with one for each layer in place of a stacked array's."""
        names: list[str] = []
        for path, x in found.items():
            if not self.is_stacked(path):
                names.append(path)
            elif len(x.shape) and x.shape[0]:
                names += [f"{path}/{row}" if path else str(row) for row in range(x.shape[0])]
            else:
                raise ValueError(
                    f"stacked={self._stacked!r} matches {path!r}, whose shape {tuple(x.shape)} has no first axis that "
                    "counts layers. Narrow the filter."
                )
        return names

    def splits(self, path: str) -> bool:
        """Returns whether an array gives a value for each of its rows."""
        return self.per_layer and bool(self.is_stacked(path))

    def without_masked(self, found: dict[str, Array]) -> dict[str, Array]:
        """Leaves out the masked entries. If none would be left for a value, they stay, and so count as NaN."""
        left = {path: x.compressed() for path, x in found.items() if is_masked(x) and not self.splits(path)}
        if self.per_layer or (len(left) == len(found) and not any(x.size for x in left.values())):
            left = {path: x for path, x in left.items() if x.size}
        return found | left if left else found

    def apply(self, formula: Callable[..., Tree], found: Mapping[str, Array], *others: Mapping[str, Array]) -> Tree:
        """Calls `formula` with a list of arrays from each mapping: once for all paths, or once for each."""
        trees = (found, *others)
        if self._stacked is not None and any(map(self.splits, found)):
            return self._apply_to_rows(formula, trees)
        if self.per_layer and list(found) != [""]:
            ops, columns = arrays.ops_for(found), [[tree[path] for path in found] for tree in trees]
            values = ops.each(lambda *row: formula(*([x] for x in row)), *columns)
            return ops.by_name(dict(zip(found, values, strict=True)))
        # Sorted, so that sums round alike whether or not JAX has reordered a dict.
        return formula(*([tree[path] for path in sorted(found)] for tree in trees))

    def _apply_to_rows(self, formula: Callable[..., Tree], trees: Sequence[Mapping[str, Array]]) -> Tree:
        ops, found = arrays.ops_for(trees), trees[0]
        order, single = self.split(found), [path for path in found if not self.is_stacked(path)]

        def of_one(*row: Array) -> Tree:
            return formula(*([x] for x in row))

        values = ops.each(of_one, *([tree[path] for path in single] for tree in trees))
        rows = [(single, arrays.map_arrays(lambda *xs: _stack(ops, xs), *values))] if single else []
        for path in filter(self.is_stacked, found):
            stacks = [ops.asarray(tree[path]) for tree in trees]
            check_shapes(stacks[:1] * len(stacks), stacks, "the other tree")
            rows.append((self.split({path: found[path]}), ops.map_rows(of_one, *stacks)))
        return by_path(ops, rows, order)

    def jit(self, formula: Callable[..., Tree], prepare: Prepare = None) -> Callable[..., Tree]:
        """Compiles `apply` into one dispatch, for a `formula(ops, *lists)`."""
        return jit_formula(lambda ops, *trees: self.apply(functools.partial(formula, ops), *trees), prepare)
