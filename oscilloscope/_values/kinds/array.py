"""Arrays of any framework, and lists of numbers. One with no axes reaches the host as a number."""

import itertools
import math

import numpy as np

from oscilloscope._values.kinds.contract import MAX_SIZE, Json, Kind, Value, check_depth, check_size, fetch
from oscilloscope._values.kinds.number import spell_nonfinite
from oscilloscope._values.kinds.text import TEXT
from oscilloscope.arrays._types import Array, HostArray
from oscilloscope.arrays.backends._foreign import converted, is_foreign, unmasked
from oscilloscope.arrays.backends._registry import backend_of, is_array
from oscilloscope.arrays.backends._wrappers import unwrap

# Enough for the layers of a deep model or a hundred classes, and few enough for a dashboard.
MAX_SERIES = 128


class ArrayKind(Kind):
    host_type = np.ndarray
    tag = "$array"

    def recognizes(self, value: object) -> bool:
        if isinstance(value, list | tuple):
            return not value or isinstance(value[0], int | float | list | tuple) or self._is_array(value[0])
        return self._is_array(value)

    def _is_array(self, value: object) -> bool:
        # A table or an image converts too, but has no dtype, and is more than its numbers.
        return not isinstance(value, str) and (is_array(value) or (is_foreign(value) and hasattr(value, "dtype")))

    def check(self, name: str, value: Value) -> Value:
        return checked_array(name, _from_list(name, value) if isinstance(value, list | tuple) else value, MAX_SIZE)

    def arrays(self, value: Array) -> list[Array]:
        return [value]

    def to_host(self, value: Array) -> Value:
        return fetch(value)

    def encode(self, value: HostArray) -> Json:
        elements = value.ravel().tolist()
        if not np.isfinite(value).all():
            elements = [x if math.isfinite(x) else spell_nonfinite(x) for x in elements]
        return {self.tag: elements, "dtype": value.dtype.name, "shape": value.shape}

    def decode(self, data: dict[str, Json]) -> HostArray:
        """The array takes memory in proportion to its text, whatever its dtype and shape claim."""
        dtype, shape = data["dtype"], data["shape"]
        if type(dtype) is not str or np.dtype(dtype).kind not in "fiub":
            raise ValueError(f"{dtype!r} is not a type of number.")
        array = np.array(data[self.tag], dtype=dtype).reshape(shape)
        if not array.size and math.prod(itertools.takewhile(bool, array.shape)) > MAX_SIZE:
            raise ValueError(f"An empty array has the shape {shape}.")
        return array

    def summarize(self, value: HostArray) -> dict[str, float]:
        if value.size == 1:
            return {"": float(value.item())}
        if value.size > MAX_SERIES or value.size not in value.shape:
            return {}
        return {str(index): float(x) for index, x in enumerate(value.ravel().tolist())}


def checked_array(name: str, value: Value, limit: int) -> Array | str:
    """Returns an array of any library as one that is held, or as text if it is one string."""
    array = converted(unwrap(value), name)
    if (backend := backend_of(array)) is None:
        raise TypeError(f"The value of {name!r} is a {type(array).__name__}, which cannot be stored.")
    array = backend.check_value(array, name)
    if isinstance(array, str):
        return TEXT.check(name, array)
    check_size(name, math.prod(array.shape), limit)
    return backend.hold(array)


def _from_list(name: str, items: Value) -> HostArray:
    size = 0

    def plain(item: Value, depth: int) -> Value:
        nonlocal size
        if isinstance(item, list | tuple):
            check_depth(name, depth)
            return [plain(child, depth + 1) for child in item]
        if not isinstance(item, int | float | np.ndarray | np.generic):
            raise TypeError(
                f"The value of {name!r} is a list holding a {type(item).__name__}. A list may hold only "
                "numbers on the host, only strings or only dicts; use a mapping or one array."
            )
        size += int(np.size(item))
        check_size(name, size)
        return unmasked(item)

    items = plain(items, 1)
    try:
        return np.asarray(items)
    except ValueError as error:
        raise ValueError(f"The value of {name!r} is a ragged list. Use a mapping.") from error


ARRAY = ArrayKind()
