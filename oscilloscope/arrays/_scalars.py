"""Many named JAX scalars in one array."""

from collections.abc import Iterator, Mapping

import numpy as np

from oscilloscope.arrays._devices import transfers_allowed
from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._skeleton import Compact, Opened
from oscilloscope.arrays._types import Array


class Scalars(Mapping[str, Array], Compact):
    """A read-only mapping from `names` to the entries of one `vector`, as per-layer measurements give in JAX.

    Making, copying and fetching a JAX array costs some microseconds whatever its size, which for a value per layer
    is more than computing them all. Outside compiled code, reading an entry waits for the device. The vector is
    recorded without a copy, so it must be one that no step will be given to donate.
    """

    __slots__ = ("_entries", "names", "vector")

    def __init__(self, names: tuple[str, ...], vector: Array) -> None:
        self.names = names
        self.vector = vector
        self._entries: dict[str, Array] | None = None

    def __getitem__(self, name: str) -> Array:
        if self._entries is None:
            if is_traced(self.vector):
                return self.vector[{known: index for index, known in enumerate(self.names)}[name]]
            with transfers_allowed():
                self._entries = dict(zip(self.names, np.asarray(self.vector), strict=True))
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _open(self) -> Opened:
        return (0,), (self.vector,), (_rebuilt, self.names)


def _rebuilt(names: tuple[str, ...], children: list[Array]) -> Scalars:
    return Scalars(names, *children)
