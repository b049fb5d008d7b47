"""Answers questions about arrays of any backend."""

import functools
from collections.abc import Iterable

from oscilloscope.arrays._types import Array, DType
from oscilloscope.arrays.backends._contract import Backend
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of
from oscilloscope.arrays.backends._wrappers import unwrap


def common_backend(arrays: Iterable[Array]) -> Backend:
    """Returns the backend in which these arrays can be combined. NumPy arrays go along with any other."""
    found = [backend for backend in set(map(backend_of, arrays)) if backend is not None and backend is not NUMPY]
    if len(found) > 1:
        names = " and ".join(sorted(backend.name for backend in found))
        raise TypeError(f"The tree mixes arrays of {names}. Convert them to one framework.")
    return found[0] if found else NUMPY


@functools.cache
def holds_numbers(dtype: DType) -> bool:
    name = str(getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype))
    return name.startswith(("float", "bfloat", "int", "uint", "bool", "complex")) and not name.endswith("float0")


def is_numeric(x: Array) -> bool:
    """Returns whether `x` is an array of numbers or booleans, and not one of strings or random keys."""
    return (backend_of(x) is not None or backend_of(x := unwrap(x)) is not None) and holds_numbers(x.dtype)


def is_traced(x: object) -> bool:
    """Returns whether `x` stands for a value inside a function that is being compiled."""
    return (backend := backend_of(x)) is not None and backend.is_traced(x)
