"""Intercepts calls of methods and functions, on one thread and for a while."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import keras

from oscilloscope.adapters.keras import _internals
from oscilloscope.arrays import Tree

# Makes the real call: with the arguments that it is given, or without any, with those of the caller.
Call = Callable[..., Tree]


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
def hooked(hooks: Iterable[Hook] = ()) -> Iterator[None]:
    """Makes these the only hooks that this thread's calls reach."""
    handlers = {}
    with contextlib.ExitStack() as stack:
        for owner, name, handler in hooks:
            if hasattr(owner, name):
                stack.enter_context(_patched(owner, name))
                handlers[id(owner), name] = handler
        stack.callback(setattr, _local, "handlers", getattr(_local, "handlers", {}))
        _local.handlers = handlers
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
        handler = getattr(_local, "handlers", {}).get((id(owner), name))
        if handler is None:
            return original(*args, **kwargs)

        def call(*others: object, **named: object) -> Tree:
            return original(*others, **named) if others else original(*args, **kwargs)

        return handler(call, *args, **kwargs)

    undo = contextlib.ExitStack()
    if isinstance(owner, type):
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, _unconverted(patch))
    else:
        undo.enter_context(_internals.shadowed(owner, **{name: _unconverted(patch)}))
    return undo


def _unconverted(function: Callable[..., Tree]) -> object:
    """Keeps AutoGraph, which a `train_step` under `tf.function` turns on, out of the handlers."""
    if keras.config.backend() != "tensorflow":
        return function
    import tensorflow as tf

    return tf.autograph.experimental.do_not_convert(function)
