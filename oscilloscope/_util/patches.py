"""Changes attributes of other libraries' classes for a while."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A class, the name of one of its own attributes, and a function from that attribute to its stand-in.
Patch = tuple[type, str, Callable[[Any], object]]


class Patches:
    """Keeps some attributes changed for as long as any thread needs them changed."""

    def __init__(self, wanted: Callable[[], Iterable[Patch]]) -> None:
        self._wanted = wanted
        self._lock = threading.Lock()
        self._users = 0
        self._originals: dict[tuple[type, str], object] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                for owner, name, wrap in self._wanted():
                    if (owner, name) not in self._originals:
                        self._originals[owner, name] = vars(owner)[name]
                        setattr(owner, name, wrap(vars(owner)[name]))
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._originals and not self._users:
                    (owner, name), original = self._originals.popitem()
                    setattr(owner, name, original)
