"""Undoes what tracing a plain Python step does to the objects around it, such as a counter or a list of losses."""

import collections
import contextlib
import dis
import functools
import inspect
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from oscilloscope._replay.contract import CannotReplay
from oscilloscope._util.closures import cells_of
from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._trees import split

AS_THEY_ARE_NOW = (
    "The step is plain Python, and was replayed with its Python values as they are now. Pass those that change as "
    "arguments."
)

_DEPTH = 5
# A longer one is a data set, which a step does not change.
_MAX_OPENED = 256
_ABSENT = object()
# Their objects and functions are meant to be traced.
_FRAMEWORKS = ("jax", "jaxlib", "flax", "optax", "tensorflow", "keras", "tf_keras", "oscilloscope", "reporters")

# Puts something back as it was, and gives the values that had taken the place of others.
Restore = Callable[[], Iterable[object]]


def _package(node: object) -> str:
    owner = node if inspect.isfunction(node) or isinstance(node, type) else type(node)
    return str(owner.__module__).partition(".")[0]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)


class _Surroundings:
    """What a step can reach. An attribute counts only if code mentions it, since the rest may be another thread's.

    Attributes:
        iterators: The names of the iterators and files that its code mentions. They cannot be put back.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.restores: list[Restore] = []
        self._mentioned: set[object] = {*roots, "__call__"}
        self._objects: list[object] = []
        seen: dict[int, object] = {}
        met: list[tuple[object, object]] = []
        level: list[tuple[object, object]] = list(roots.items())
        for _ in range(_DEPTH):
            met += level
            fresh = {id(x): x for _, x in level if id(x) not in seen and _package(x) not in _FRAMEWORKS}
            seen |= fresh
            level = [child for x in fresh.values() for child in self._open(x)]
            level += self._attributes()
        self.restores += [_saved_dict(vars(x), self._mentioned) for x in self._objects]
        drawn = (name for name, x in met if isinstance(x, Iterator) and _package(x) not in _FRAMEWORKS)
        self.iterators = [name for name in drawn if isinstance(name, str) and name in self._mentioned]

    def _attributes(self) -> list[tuple[object, object]]:
        """Returns the attributes and methods of the objects so far that the code so far mentions."""
        owners = (owner for x in self._objects for owner in (x, *type(x).__mro__))
        return [pair for owner in owners for pair in list(vars(owner).items()) if pair[0] in self._mentioned]

    def _open(self, node: Any) -> Iterable[tuple[object, object]]:
        """Notes how to put one object back, and returns what it holds, by name."""
        if isinstance(node, types.MethodType):
            return [] if _package(node.__func__) in _FRAMEWORKS else [*self._open(node.__func__), (None, node.__self__)]
        if isinstance(node, functools.partial):
            return [(None, node.func), *enumerate(node.args), *node.keywords.items()]
        if inspect.isfunction(node):
            return self._open_function(node)
        if isinstance(node, dict):
            self.restores.append(_saved_dict(node, None))
            return list(node.items())[:_MAX_OPENED]
        if isinstance(node, list | collections.deque | set | tuple):
            self.restores += [] if isinstance(node, tuple) else [_saved_items(node)]
            return enumerate(list(node)[:_MAX_OPENED])
        if isinstance(node, random.Random | np.random.Generator | np.random.RandomState):
            self.restores.append(_saved_generator(node))
        elif hasattr(node, "__dict__") and not isinstance(node, type | types.ModuleType):
            is_layer = any(_package(cls) in _FRAMEWORKS for cls in type(node).__mro__)
            if not is_layer and _package(node) not in sys.stdlib_module_names - {"argparse", "types"}:
                self._objects.append(node)
        return ()

    def _open_function(self, function: types.FunctionType) -> list[tuple[object, object]]:
        codes = list(_codes(function.__code__))
        names = {x.argval for code in codes for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
        cells = cells_of(function)
        self._mentioned.update(
            cells, (x for code in codes for x in (*code.co_names, *code.co_consts) if type(x) is str)
        )
        self.restores += [_saved_dict(function.__globals__, names), *map(_saved_cell, cells.values())]
        return [*((x, function.__globals__.get(x)) for x in names), *((x, cells[x].cell_contents) for x in cells)]


def _saved_cell(cell: types.CellType) -> Restore:
    old = cell.cell_contents

    def restore() -> list[object]:
        new, cell.cell_contents = cell.cell_contents, old
        return [] if new is old else [new]

    return restore


def _saved_items(place: Any) -> Restore:
    items = list(place)

    def restore() -> list[object]:
        if len(place) != len(items) or not all(map(operator.is_, list(place), items)):
            place.clear()
            (place.update if isinstance(place, set) else place.extend)(items)
        return []

    return restore


def _saved_generator(generator: Any) -> Restore:
    if isinstance(generator, np.random.Generator):
        put = functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    elif isinstance(generator, random.Random):
        put = functools.partial(generator.setstate, generator.getstate())
    else:
        put = functools.partial(generator.set_state, generator.get_state())
    return lambda: put() or ()


def _saved_dict(place: dict[Any, Any], keys: Iterable[Any] | None) -> Restore:
    """`keys` are those that matter, or None for all."""
    before = dict(place) if keys is None else {key: place.get(key, _ABSENT) for key in keys}

    def restore() -> list[object]:
        replaced = []
        for key in [*(place if keys is None else ()), *before]:
            if (new := place.get(key, _ABSENT)) is (old := before.get(key, _ABSENT)):
                continue
            if old is _ABSENT:
                del place[key]
            else:
                place[key] = old
                replaced.append(new)
        return replaced

    return restore


@contextlib.contextmanager
def python_state_kept(
    function: Callable[..., object], arguments: Mapping[str, object], may_keep_arrays: bool
) -> Iterator[None]:
    """Puts back the globals, closures, attributes and containers near a step, and their random generators.

    Without `may_keep_arrays`, a step that has stored its arrays there is refused, since it has state that is not seen.
    """
    generators = {"random": random.random.__self__, "np.random": np.random.rand.__self__}  # type: ignore[attr-defined]
    near = _Surroundings({"the step": function, **arguments, **generators})
    if near.iterators:
        raise CannotReplay(
            f"the step is plain Python and uses the iterator or file {near.iterators[0]!r}, which another call would "
            "move on. Use it outside the step."
        )
    try:
        yield
    finally:
        replaced = [x for restore in near.restores for x in restore()]
    if not may_keep_arrays and split(replaced, is_traced)[0]:
        raise CannotReplay(
            "the step is plain Python, and keeps arrays outside its arguments and results. Watch the jitted function "
            "that it calls."
        )
