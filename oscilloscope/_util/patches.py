"""Changes attributes of other libraries' classes and objects for a while."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A class or an object, the name of an attribute, and a function from that attribute to its stand-in.
Patch = tuple[object, str, Callable[[Any], object]]

_ABSENT = object()
_lock = threading.Lock()
# For each attribute that is changed, how many blocks need it, and what puts it back.
_installed: dict[tuple[int, str], tuple[int, contextlib.ExitStack]] = {}


@contextlib.contextmanager
def shadowed(target: object, **attributes: object) -> Iterator[None]:
    """Sets an object's attributes past its `__setattr__`, through which Keras would save them with the model."""
    own = vars(target)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    try:
        own.update(attributes)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Keeps attributes changed while any thread needs them: the first to come changes one, and the last restores it."""
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in patches:
            key = (id(owner), name)
            with _lock:
                users, undo = _installed.get(key) or (0, _install(owner, name, wrap))
                _installed[key] = (users + 1, undo)
                stack.callback(_release, key)
        yield


def _install(owner: object, name: str, wrap: Callable[[Any], object]) -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    if not isinstance(owner, type):
        undo.enter_context(shadowed(owner, **{name: wrap(getattr(owner, name))}))
    elif (own := vars(owner).get(name, _ABSENT)) is _ABSENT:
        setattr(owner, name, wrap(getattr(owner, name)))
        undo.callback(delattr, owner, name)
    else:
        setattr(owner, name, wrap(own))
        undo.callback(setattr, owner, name, own)
    return undo


def _release(key: tuple[int, str]) -> None:
    with _lock:
        users, undo = _installed.pop(key)
        if users > 1:
            _installed[key] = (users - 1, undo)
        else:
            undo.close()
