"""Intercepts calls of methods and functions, on one thread and for a while."""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from oscilloscope.adapters.keras import _internals
from oscilloscope.arrays import Tree

# Makes the real call: with the arguments that it is given, or without any, with those of the caller.
Call = Callable[..., Tree]
_Function = TypeVar("_Function", bound=Callable[..., Tree])
# Two sets of hooks that do not displace each other. A call that both intercept reaches the first one first.
STEP, TAPS = 0, 1


class Hook(NamedTuple):
    """`handler` runs in place of `owner.name`. It gets a function that makes the real call, and then the arguments."""

    owner: object
    name: str
    handler: Callable[..., Tree]


_local = threading.local()
_lock = threading.Lock()
# Replicas and other models trace on threads of their own. The first user installs a patch, and the last removes it.
_patches: dict[tuple[int, str], tuple[int, contextlib.ExitStack]] = {}


@contextlib.contextmanager
def hooked(hooks: Iterable[Hook] = (), kind: int = STEP) -> Iterator[None]:
    """Makes these the only hooks of their kind that this thread's calls reach."""
    before: tuple[object, ...] = getattr(_local, "handlers", ({}, {}))
    handlers = {}
    with contextlib.ExitStack() as stack:
        for owner, name, handler in hooks:
            if hasattr(owner, name):
                stack.enter_context(_patched(owner, name))
                handlers[id(owner), name] = handler
        stack.callback(setattr, _local, "handlers", before)
        _local.handlers = (*before[:kind], handlers, *before[kind + 1 :])
        yield


@contextlib.contextmanager
def _patched(owner: object, name: str) -> Iterator[None]:
    key = (id(owner), name)
    with _lock:
        users, undo = _patches.get(key) or (0, _install(owner, name))
        _patches[key] = (users + 1, undo)
    try:
        yield
    finally:
        with _lock:
            users, undo = _patches.pop(key)
            if users > 1:
                _patches[key] = (users - 1, undo)
            else:
                undo.close()


def _install(owner: object, name: str) -> contextlib.ExitStack:
    original = getattr(owner, name)

    def patch(*args: object, **kwargs: object) -> Tree:
        function = original
        for handlers in reversed(getattr(_local, "handlers", ())):
            if (handler := handlers.get((id(owner), name))) is not None:
                function = functools.partial(_handle, handler, function)
        return function(*args, **kwargs)

    undo = contextlib.ExitStack()
    if isinstance(owner, type):
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, unconverted(patch))
    else:
        undo.enter_context(_internals.shadowed(owner, **{name: unconverted(patch)}))
    return undo


def _handle(handler: Callable[..., Tree], real: Call, /, *args: object, **kwargs: object) -> Tree:
    def call(*others: object, **named: object) -> Tree:
        return real(*others, **named) if others else real(*args, **kwargs)

    return handler(call, *args, **kwargs)


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out of a function and what it calls, yet leaves it on for any `tf.function` among that."""
    vars(function)["autograph_info__"] = None
    return function


def refusing_draws() -> Iterator[Hook]:
    """Returns hooks that end a further trace of a step before it draws a number that would become a constant in it."""

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError("It draws from Python's or NumPy's random numbers, so a second trace would not be the same.")

    for module in (random, np.random):
        for name in module.__all__:
            if isinstance(getattr(getattr(module, name), "__self__", None), random.Random | np.random.RandomState):
                yield Hook(module, name, refuse)
