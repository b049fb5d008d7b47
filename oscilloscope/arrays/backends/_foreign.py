"""Arrays that the frameworks cannot take as they are: masked ones, and those of other libraries, such as PyTorch."""

import array
import collections
import copy
import functools
import numbers
import types
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView

import numpy as np

from oscilloscope._util.classes import is_a
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._objects import is_per_replica, is_ragged
from oscilloscope.arrays.backends._registry import is_array

_PROTOCOLS = ("__jax_array__", "__array__", "__array_interface__", "__array_struct__", "__dlpack__")
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList, ValuesView, ItemsView)
_MAX_DEPTH = 6


@functools.lru_cache(1024)
def _converts(cls: type) -> bool:
    return issubclass(cls, array.array | memoryview) or any(hasattr(cls, name) for name in _PROTOCOLS)


def is_foreign(x: Array) -> bool:
    """Returns whether `x` is another library's array, which offers to be converted."""
    return not is_array(x) and _converts(x.__class__) and not is_ragged(x)


def is_array_like(x: object) -> bool:
    """Returns whether `x` is a framework's array or a foreign one."""
    return is_array(x) or is_foreign(x)


def converted(x: Array, path: str = "") -> Array:
    """Returns a foreign array as one of NumPy or JAX, which may share its memory. Anything else comes back as it is."""
    if not is_foreign(x):
        return x
    try:
        return _convert(x)
    except Exception as error:
        at = f" at {path!r}" if path else ""
        raise TypeError(f"The {type(x).__name__}{at} cannot be read ({error}). Convert it to a NumPy array.") from error


def _convert(x: Array) -> Array:
    if hasattr(x, "__jax_array__"):
        return x.__jax_array__()
    if is_a(x, "torch", "Tensor"):
        lacking = x.is_floating_point() and x.element_size() < 4  # NumPy has no bfloat16 or float8.
        return (x.float() if lacking else x).numpy(force=True)
    offered = [name for name in _PROTOCOLS if hasattr(x, name)]
    found = np.from_dlpack(x) if offered == ["__dlpack__"] else np.asanyarray(x)
    # A data frame whose columns differ in type gives objects.
    if found.dtype == object and all(isinstance(entry, numbers.Real | np.bool_) for entry in found.flat):
        return found.astype(float)
    return found


def copy_foreign(x: Array) -> Array:
    """Returns a copy of a foreign array, and anything else as it is."""
    if not is_foreign(x):
        return x
    return copy.deepcopy(x.detach() if hasattr(x, "detach") else x)  # PyTorch copies no tensor that is in a graph.


def unmasked(x: Array) -> Array:
    """Returns a masked array as a plain one, with NaN for the masked entries. Anything else comes back as it is."""
    if type(x) is np.ndarray or not isinstance(x, np.ndarray) or not np.ma.isMaskedArray(x):
        return x
    data = np.asarray(x)
    return np.where(np.ma.getmaskarray(x), np.nan, data) if data.dtype.kind in "fiubc" and np.ma.is_masked(x) else data


def hides_arrays(x: Tree, seen: frozenset[int] = frozenset()) -> bool:
    """Returns whether a leaf that cannot be read as an array looks like one, or holds some."""
    if x is None or isinstance(x, str | bytes | numbers.Number | type | types.ModuleType) or id(x) in seen:
        return False
    if is_array_like(x) or is_per_replica(x):
        return True
    is_model = hasattr(type(x), "trainable_variables") or hasattr(type(x), "state_dict")
    if is_model or isinstance(x, Iterator) or (hasattr(x, "shape") and hasattr(x, "dtype")):
        return True
    if not seen and isinstance(x, range | collections.deque | collections.UserList | ValuesView):
        return any(isinstance(child, numbers.Number) or hides_arrays(child, frozenset([id(x)])) for child in x)
    if callable(x) or len(seen) > _MAX_DEPTH:
        return False
    if isinstance(x, Mapping):
        inside: Iterable[object] = x.values()
    else:
        inside = x if isinstance(x, _COLLECTIONS) else [object.__getstate__(x)]
    return any(hides_arrays(child, seen | {id(x)}) for child in inside)
