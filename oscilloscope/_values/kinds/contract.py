"""The contract between the library and one kind of recorded value."""

import abc
import math
import os
from collections.abc import Callable
from types import UnionType
from typing import Any, ClassVar, TypeAlias

from oscilloscope.arrays._transfer import copy_each, to_numpy
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array
from oscilloscope.arrays.backends._registry import backend_of

# One recorded value, whose arrays may still be on a device.
Value: TypeAlias = Any
# What strict JSON can hold.
Json: TypeAlias = Any
# Takes a file's name and content, and returns the path that it will have, from the log's folder.
Save: TypeAlias = Callable[[str, bytes], str]

MAX_DEPTH = 32
MAX_SIZE = 2**20


class Kind(abc.ABC):
    """How values of one kind are checked, carried to the host, and stored.

    The defaults suit a dataclass whose fields are arrays, numbers and text.

    Attributes:
        host_type: The class of such a value on the host.
        tag: The key that marks its JSON form, unless JSON has the kind itself.
    """

    host_type: ClassVar[type | UnionType]
    tag: ClassVar[str | None] = None

    def recognizes(self, value: object) -> bool:
        """Whether something that a measurement returned is meant as this kind."""
        return isinstance(value, self.host_type)

    @abc.abstractmethod
    def check(self, name: str, value: Value) -> Value:
        """Returns the value in a form that only donation can change, or raises if it cannot be stored."""

    def arrays(self, value: Value) -> list[Array]:
        """Returns the arrays in a checked value."""
        return split(value)[0]

    def snapshot(self, values: list[Value]) -> list[Value]:
        """Returns checked values that a later donation cannot delete, in one dispatch and without waiting."""
        arrays, skeleton = split(values, may_be_donated)
        return list(skeleton.fill(copy_each(arrays)))

    def to_host(self, value: Value) -> Value:
        """Returns the value with NumPy arrays and Python numbers, waiting for the device."""
        arrays, skeleton = split(value)
        return skeleton.fill(list(map(fetch, arrays)))

    def size(self, value: Value) -> int:
        """Returns roughly how many bytes a checked value holds."""
        return sum(8 * math.prod(x.shape) for x in self.arrays(value))

    def encode(self, value: Value) -> Json:
        """Returns the JSON form of a host value: itself, or a dict with the key `tag`."""
        return value

    def decode(self, data: dict[str, Json]) -> Value:
        """Undoes `encode`, for a dict with the key `tag`. It raises for what `encode` cannot have written."""
        raise ValueError(f"{type(self).__name__} has no tag.")

    def encode_to_file(self, value: Value, save: Save) -> Json:
        """Like `encode`, for a store that keeps files too. A kind that is large puts its content in one."""
        return self.encode(value)

    def decode_from_folder(self, data: dict[str, Json], folder: str | os.PathLike[str]) -> Value:
        """Undoes `encode` and `encode_to_file`, without reading any file yet."""
        return self.decode(data)

    def summarize(self, value: Value) -> dict[str, float]:
        """Returns numbers that stand for a host value in stores that hold nothing else. The key "" is the value."""
        return {}


def may_be_donated(x: object) -> bool:
    return (backend := backend_of(x)) is not None and backend.donates


def fetch(x: Array) -> Value:
    """Returns an array on the host, as a Python number if it is a scalar."""
    array = to_numpy(x)
    if array.dtype.itemsize > 8:
        array = array.astype(float)
    # A copy, so that a reporter that keeps or changes the array affects no one else.
    return array.copy() if array.ndim else array.item()


def check_size(name: str, size: int, limit: int = MAX_SIZE, unit: str = "elements") -> None:
    if size > limit:
        raise ValueError(
            f"The value of {name!r} has {size:,} {unit}, and the limit is {limit:,}. Record a part, a norm or a "
            "histogram of it, or save it as a file."
        )


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"The value of {name!r} is nested more than {MAX_DEPTH} deep, or contains itself.")
