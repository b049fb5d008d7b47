"""Marks the output of every Flax module, Linen's and NNX's, while a step is traced for its activations."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from oscilloscope._util.patches import Patch, patched
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._jax_marks import Root, in_layer, mark
from oscilloscope.arrays.backends._jax_tap import current_marking
from oscilloscope.arrays.backends._wrappers import is_nnx_module, is_nnx_param, unwrap


class _Model(NamedTuple):
    """A root, the weight that its marks take, and under NNX the path of each module that it holds, by identity."""

    root: Root
    weight: Array | None
    modules: dict[int, tuple[str, object]]


@dataclasses.dataclass
class _Call:
    """A call of a module that has not yet returned."""

    module: object
    model: _Model
    path: str
    is_marked: bool


class _Thread(threading.local):
    calls: tuple[_Call, ...] = ()


_thread = _Thread()


def _run(call: _Call, method: Callable[[], Tree]) -> Tree:
    outer = _thread.calls
    for same in (x for x in outer if x.model is call.model and x.path == call.path and x.is_marked and call.is_marked):
        if same.module is call.module:  # It called `super().__call__`.
            return method()
        same.is_marked = False  # It is a lifted transform, such as `nn.scan`, and this is the module in its body.
    _thread.calls = (*outer, call)
    try:
        with in_layer(call.model.root, call.path):
            output = method()
    finally:
        _thread.calls = outer
    return mark(call.path, output, call.model.root, call.model.weight) if call.is_marked else output


def _intercept_linen(
    method: Callable[..., Tree], args: tuple[Tree, ...], kwargs: dict[str, Tree], context: Any
) -> Tree:
    module = context.module
    if module.scope is None or current_marking() is None:
        return method(*args, **kwargs)
    outer = next((x for x in reversed(_thread.calls) if not x.model.modules), None)
    # A module without a path was given to `apply`, unless it is a lifted copy of the one that was.
    if outer is None or not (module.path or (not outer.path and isinstance(outer.module, type(module)))):
        top = module
        while isinstance(top.parent, sys.modules["flax.linen"].Module):
            top = top.parent
        model = _Model(Root(type(top).__name__), None, {})
    else:
        model = outer.model
    call = _Call(module, model, "/".join(module.path), context.method_name == "__call__")
    return _run(call, functools.partial(method, *args, **kwargs))


def _nnx_model(module: object, caller: _Call | None) -> _Model:
    nodes = [("/".join(map(str, keys)), node) for keys, node in sys.modules["flax.nnx"].iter_graph(module)]
    weights = ((path, unwrap(node)) for path, node in nodes if is_nnx_param(node))
    path, weight = next(((path, x) for path, x in weights if isinstance(x, jax.Array)), (None, None))
    kind, parent = type(module).__name__, None
    if caller is not None:
        below = f"{caller.path}/".lstrip("/")
        alike = [at for at, x in caller.model.modules.values() if type(x) is type(module) and at.startswith(below)]
        parent = caller.model.root, alike[0] if len(alike) == 1 else below + kind
    return _Model(Root(kind, path, parent), weight, {id(x): (at, x) for at, x in nodes if is_nnx_module(x)})


def _marking_calls(original: Any) -> Callable[..., Tree]:
    @functools.wraps(original, updated=())
    def call(module: object, /, *args: Tree, **kwargs: Tree) -> Tree:
        bound = original.__get__(module, type(module)) if hasattr(original, "__get__") else original
        if current_marking() is None or not is_nnx_module(module):
            return bound(*args, **kwargs)
        # A transform such as `nnx.scan` works on a copy, which no caller holds.
        model = next((x.model for x in _thread.calls if id(module) in x.model.modules), None)
        model = model or _nnx_model(module, _thread.calls[-1] if _thread.calls else None)
        own = _Call(module, model, model.modules[id(module)][0], is_marked=True)
        return _run(own, functools.partial(bound, *args, **kwargs))

    return call


def _nnx_patches() -> Iterator[Patch]:
    """NNX has no hook for calls, so each class of module is changed. Only a thread that is marking notices."""
    classes = [nnx.Module] if (nnx := sys.modules.get("flax.nnx")) else []
    for cls in classes:
        classes += cls.__subclasses__()
        yield from ((base, "__call__", _marking_calls) for base in cls.__mro__ if "__call__" in vars(base))


@contextlib.contextmanager
def modules_marked() -> Iterator[None]:
    linen = sys.modules.get("flax.linen")
    with patched(_nnx_patches()), linen.intercept_methods(_intercept_linen) if linen else contextlib.nullcontext():
        yield
