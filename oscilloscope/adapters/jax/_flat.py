"""Takes a JAX call apart into flat inputs and results, cheaply enough for every step, and puts it together again."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from oscilloscope._util.classes import cached_by_type, is_a
from oscilloscope.adapters.jax._jitted import Args, Compiler, Kwargs
from oscilloscope.arrays import Array, Tree, is_array
from oscilloscope.arrays._skeleton import Static
from oscilloscope.arrays.backends._wrappers import is_nnx_object

_is_nnx = cached_by_type(is_nnx_object)
_flatten = jax.tree_util.default_registry.flatten


def _is_variable(node: object) -> bool:
    return is_a(node, "flax.nnx", "Variable") or type(node).__name__ == "VariableState"  # In an older Flax's states.


def _nodes(objects: Tree) -> list[Any]:
    return [node for _, node in sys.modules["flax.nnx"].iter_graph(objects)]


def _child(node: Any, key: Any) -> Any:
    return node[key.key] if isinstance(key.key, int) or isinstance(node, Mapping) else getattr(node, key.key)


def _is_unchanged(old: Any, new: Any) -> bool:
    """Arrays are inputs, and so may differ. Flax makes containers and its own bookkeeping anew in each call."""
    if type(old) is not type(new):
        return is_array(old) and is_array(new) and not (_is_variable(old) or _is_variable(new))
    if is_a(old, "flax.nnx", "State"):
        old, new = old.raw_mapping, new.raw_mapping
    if isinstance(old, dict):
        return list(old) == list(new) and _is_unchanged(list(old.values()), list(new.values()))
    if isinstance(old, tuple | list):
        return len(old) == len(new) and all(a is b or _is_unchanged(a, b) for a, b in zip(old, new, strict=True))
    if isinstance(old, int | float | str):
        return bool(old == new)
    return type(old).__name__ in ("PytreeState", "ObjectState") or (is_array(old) and not _is_variable(old))


def _values(variables: Sequence[Any]) -> list[Array]:
    if variables and hasattr(variables[0], "get_raw_value"):
        return [variable.get_raw_value() for variable in variables]
    return [variable.raw_value for variable in variables]


def _set_values(variables: Sequence[Any], values: Sequence[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        if hasattr(variable, "set_raw_value"):
            variable.set_raw_value(value)
        else:
            variable.raw_value = value


class _Objects:
    """The NNX objects among a step's arguments, which it changes in place.

    Their values are those of their variables, and then the arrays that they hold as plain attributes.
    """

    def __init__(self, objects: list[Tree]) -> None:
        nodes = _nodes(objects)
        self.objects, self._variables = objects, list(filter(_is_variable, nodes))
        self._graph, state = sys.modules["flax.nnx"].split(objects)
        leaves, self._treedef = jax.tree_util.tree_flatten_with_path(state, _is_variable)
        self._plain = {index: path for index, (path, x) in enumerate(leaves) if not _is_variable(x)}
        self._leaves = jax.tree.map(lambda _: 0, [x for _, x in leaves])  # It must not keep these weights alive.
        self._holders = [vars(node).values() for node in nodes if _is_nnx(node) and not _is_variable(node)]
        self._attributes = [x for own in self._holders for x in own]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Objects) and (other is self or other._graph == self._graph)

    __hash__ = None  # type: ignore[assignment]

    def is_current(self, objects: list[Tree]) -> bool:
        """Returns whether these are its objects, and no flag or part of them has been set since, as by `eval()`."""
        old, self._attributes = self._attributes, [x for own in self._holders for x in own]
        return list(map(id, objects)) == list(map(id, self.objects)) and _is_unchanged(old, self._attributes)

    def values(self) -> list[Tree]:
        return self._values_of(self.objects, self._variables)

    def _values_of(self, objects: list[Tree], variables: Sequence[Any]) -> list[Tree]:
        return _values(variables) + [functools.reduce(_child, path, objects) for path in self._plain.values()]

    def copies(self, values: Sequence[Array]) -> tuple[list[Tree], Callable[[], list[Tree]]]:
        """Returns new objects that hold these values, and what reads their values."""
        count, leaves = len(self._variables), jax.tree.map(lambda x: x, self._leaves)
        for index, x in zip(self._plain, values[count:], strict=True):
            leaves[index] = x
        objects = sys.modules["flax.nnx"].merge(self._graph, self._treedef.unflatten(leaves))
        _set_values(variables := list(filter(_is_variable, _nodes(objects))), values[:count])
        return objects, functools.partial(self._values_of, objects, variables)


class Structure(NamedTuple):
    """A call without its inputs, which are the leaves of its arguments, and then the values in its NNX objects.

    Attributes:
        fixed: The static arguments, by position or name.
        places: The leaves that stand for NNX objects.
        traces_numbers: Whether a Python number is an array to the step, and no constant.
    """

    treedef: Any
    fixed: tuple[tuple[int | str, Static], ...]
    places: tuple[int, ...]
    objects: _Objects | None
    of_values: Any
    traces_numbers: bool

    def is_traced(self, x: object) -> bool:
        return is_array(x) or (self.traces_numbers and type(x) in (int, float, complex))

    def arguments(self, inputs: Sequence[object]) -> tuple[Args, Kwargs, Callable[[], list[Tree]]]:
        """Returns the arguments, and what reads the values in the copies of NNX objects among them."""
        leaves = list(inputs[: self.treedef.num_leaves])
        read: Callable[[], list[Tree]] = list
        if self.objects is not None:
            objects, read = self.objects.copies(self.of_values.unflatten(inputs[len(leaves) :]))
            for place, own in zip(self.places, objects, strict=True):
                leaves[place] = own
        args, kwargs = self.treedef.unflatten(leaves)
        fixed = {key: x.value for key, x in self.fixed}
        return (
            tuple(fixed.get(i, x) for i, x in enumerate(args)),
            {k: fixed.get(k, x) for k, x in kwargs.items()},
            read,
        )


def results_of(outputs: Tree, values: list[Tree]) -> list[object]:
    """Returns the leaves of what a step returned, and then the values that it left in NNX objects."""
    leaves: list[object] = _flatten(outputs)[0]
    return leaves + _flatten(values)[0] if values else leaves


class Flattener:
    """Flattens the calls of one step. An NNX object is opened only when it is new or changed, since that takes long."""

    def __init__(self, compiler: Compiler | None) -> None:
        self._static = frozenset(() if compiler is None else compiler.static)
        self._traces_numbers = compiler is None or not compiler.is_filtered
        self._has_objects = True
        self._objects: _Objects | None = None

    def inputs(self, args: Args, kwargs: Kwargs, afresh: bool) -> tuple[list[object], Structure]:
        fixed: tuple[tuple[int | str, Static], ...] = ()
        if static := self._static:
            static |= {len(args) + key for key in static if isinstance(key, int) and key < 0}
            fixed = tuple((key, Static(x)) for key, x in (*enumerate(args), *kwargs.items()) if key in static)
            args = tuple(None if key in static else x for key, x in enumerate(args))
            kwargs = {key: None if key in static else x for key, x in kwargs.items()}
        if not (self._has_objects or afresh):
            leaves, treedef = _flatten((args, kwargs))
            return leaves, Structure(treedef, fixed, (), None, None, self._traces_numbers)
        leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx)
        places = tuple(index for index, x in enumerate(leaves) if _is_nnx(x))
        objects, self._has_objects, of_values = [leaves[place] for place in places], bool(places), None
        if not places:
            self._objects = None
        elif afresh or self._objects is None or not self._objects.is_current(objects):
            self._objects = _Objects(objects)
        if self._objects is not None:
            values, of_values = _flatten(self._objects.values())
            leaves = [None if index in places else x for index, x in enumerate(leaves)] + values
        return leaves, Structure(treedef, fixed, places, self._objects, of_values, self._traces_numbers)

    def results(self, outputs: Tree) -> list[object]:
        return results_of(outputs, [] if self._objects is None else self._objects.values())
