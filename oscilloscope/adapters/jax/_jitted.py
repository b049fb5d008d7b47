"""Tells how a user's step was compiled, so that a function around it can be compiled the same way."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from oscilloscope._util.classes import is_a
from oscilloscope._util.closures import closure_of
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._jax_internals import jit_options

Function = Callable[..., Any]
Args = tuple[Tree, ...]
Kwargs = dict[str, Tree]


class Compiler(NamedTuple):
    """The kind of `jit` that a step is under.

    Attributes:
        jit: Compiles a function that takes the step's arguments, and further arrays by name.
        donates: Whether a call deletes some of its arguments.
        is_filtered: Whether it is Equinox's, which takes a Python number for a constant, and may donate any array.
        static: The positions and names of its static arguments.
    """

    jit: Callable[[Function], Function]
    donates: bool
    is_filtered: bool = False
    static: tuple[int | str, ...] = ()


def _compiler_of(function: Any) -> Compiler | None:
    if (options := jit_options(function)) is not None:
        return Compiler(functools.partial(jax.jit, **options._asdict()), any(options[2:]), static=options.static)
    kind = type(function)
    if kind.__name__ == "_JitWrapper" and kind.__module__.startswith("equinox"):
        if jit_options(function._cached) is None or jax.tree.leaves(function._dynamic_fun):
            return None
        donate = "none" if not function.donate_rest else "all" if function.donate_first else "all-except-first"
        return Compiler(functools.partial(sys.modules["equinox"].filter_jit, donate=donate), donate != "none", True)
    if kind.__name__ in ("JitWrapped", "SimpleJitWrapped") and kind.__module__.startswith("flax"):
        inner = None if getattr(function, "partial_args", ()) else function.jitted_fn
        mode = {"graph": function.graph, "graph_updates": False} if kind.__name__ == "SimpleJitWrapped" else {}
    elif inspect.isfunction(function) and function.__code__.co_name == "jit_wrapper":  # Flax before 0.11.
        inner, mode = getattr(function, "inner", None), {}
    else:
        return None
    if (options := jit_options(inner)) is None:
        return None
    jit = sys.modules["flax.nnx"].jit
    if not mode and "graph_updates" in inspect.signature(jit).parameters:
        mode = {"graph": True, "graph_updates": True}
    return Compiler(functools.partial(jit, **options._asdict(), **mode), any(options[2:]), static=options.static)


def _cached_partial(function: object) -> Mapping[str, Any] | None:
    """Returns what a function from `nnx.cached_partial` holds. Its arguments share their variables with the user's."""
    if not inspect.isfunction(function) or function.__code__.co_name != "cache_args_wrapper":
        return None
    held = closure_of(function)
    return held if {"f", "cached_args"} <= held.keys() and _compiler_of(held["f"]) else None


class Callee:
    """The function behind a step, which may be a bound method or a partial application of it.

    Attributes:
        compiler: None if the function is plain Python, which may itself call compiled functions.
    """

    def __init__(self, step: Function) -> None:
        self._args: Args = ()
        self._kwargs: Kwargs = {}
        function: Any = step
        while True:
            if isinstance(function, types.MethodType):
                function, self._args = function.__func__, (function.__self__, *self._args)
            elif type(function) in (functools.partial, jax.tree_util.Partial) or is_a(function, "equinox", "Partial"):
                self._args, self._kwargs = (*function.args, *self._args), function.keywords | self._kwargs
                function = function.func
            elif (held := _cached_partial(function)) is not None:
                function, self._args = held["f"], (*held["cached_args"], *self._args)
            else:
                break
        self.function: Function = function
        self.compiler = _compiler_of(function)

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns what the function gets when the step is called with these."""
        args, kwargs = (*self._args, *args), self._kwargs | kwargs
        if kwargs and self.compiler is not None and self.compiler.is_filtered:
            bound = inspect.signature(self.function).bind(*args, **kwargs)  # As Equinox does, to tell the first.
            return bound.args, bound.kwargs
        return args, kwargs
