"""Intercepts calls of methods and functions, on one thread and for a while."""

import contextlib
import functools
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from oscilloscope._util.patches import patched
from oscilloscope.adapters.keras import _tensorflow_internals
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


@contextlib.contextmanager
def hooked(hooks: Iterable[Hook] = (), kind: int = STEP) -> Iterator[None]:
    """Makes these the only hooks of their kind that this thread's calls reach."""
    before: tuple[object, ...] = getattr(_local, "handlers", ({}, {}))
    present = [hook for hook in hooks if hasattr(hook.owner, hook.name)]
    handlers = {(id(owner), name): handler for owner, name, handler in present}
    with patched((owner, name, functools.partial(_dispatching, (id(owner), name))) for owner, name, _ in present):
        try:
            _local.handlers = (*before[:kind], handlers, *before[kind + 1 :])
            yield
        finally:
            _local.handlers = before


def _dispatching(key: tuple[int, str], original: Call) -> Call:
    """Returns a stand-in that goes through the calling thread's hooks. Replicas and other models trace on their own."""

    def patch(*args: object, **kwargs: object) -> Tree:
        function = original
        for handlers in reversed(getattr(_local, "handlers", ())):
            if (handler := handlers.get(key)) is not None:
                function = functools.partial(_handle, handler, function)
        return function(*args, **kwargs)

    return unconverted(patch)


def _handle(handler: Callable[..., Tree], real: Call, /, *args: object, **kwargs: object) -> Tree:
    def call(*others: object, **named: object) -> Tree:
        return real(*others, **named) if others else real(*args, **kwargs)

    return handler(call, *args, **kwargs)


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out of a function and what it calls, yet leaves it on for any `tf.function` among that."""
    vars(function)["autograph_info__"] = None
    return function


def on_each_replica(context_of: Callable[[int], contextlib.AbstractContextManager[object]], kind: int = STEP) -> Hook:
    """Returns a hook that runs each replica of a mirrored strategy, which has a thread of its own, in a context."""

    def run(call: Call, strategy: object, function: Callable[..., Tree], *rest: Tree) -> Tree:
        replicas = itertools.count()  # Their threads start in order.

        def on_replica(*args: Tree, **kwargs: Tree) -> Tree:
            with context_of(next(replicas)):
                return function(*args, **kwargs)

        with hooked((), kind):  # This thread meanwhile merges what the replicas give it.
            return call(strategy, on_replica, *rest)

    module, name = _tensorflow_internals.MIRRORED_RUN
    return Hook(sys.modules.get(module), name, run)


def refusing_draws() -> Iterator[Hook]:
    """Returns hooks that end a further trace of a step before it draws a number that would become a constant in it."""

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError("It draws from Python's or NumPy's random numbers, so a second trace would not be the same.")

    for module in (random, np.random):
        for name in module.__all__:
            if isinstance(getattr(getattr(module, name), "__self__", None), random.Random | np.random.RandomState):
                yield Hook(module, name, refuse)
