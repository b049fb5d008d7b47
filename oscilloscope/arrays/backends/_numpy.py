"""The NumPy backend."""

from collections.abc import Sequence

import numpy as np

from oscilloscope.arrays._types import Array, HostArray
from oscilloscope.arrays.backends._contract import Backend, Stacks, is_real, stack_by_dtype
from oscilloscope.arrays.backends._foreign import unmasked
from oscilloscope.arrays.backends._ops import Ops


class NumPyBackend(Backend):
    name = "NumPy"
    ops = Ops()

    def owns(self, x: object) -> bool:
        return isinstance(x, np.ndarray | np.generic)

    def copy(self, arrays: list[Array]) -> list[Array]:
        return [x.copy() for x in arrays]

    def to_host(self, x: Array, gather: bool = False) -> HostArray:
        return np.asarray(unmasked(x))

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)

    def is_plain_scalar(self, x: Array) -> bool:
        return isinstance(x, np.generic) and is_real(x.dtype)

    def stack_scalars(self, arrays: list[Array], copy_all: bool) -> tuple[Stacks, list[Array | None]]:
        return stack_by_dtype(arrays, np.array), arrays

    def hold(self, x: Array) -> Array:
        if isinstance(x, np.ndarray):
            x = np.array(unmasked(x))
            x.flags.writeable = False  # The caller gets the same array as the queue.
        return x


def host_numbers(x: object) -> HostArray | None:
    """Returns a NumPy array of numbers, or a Python number, as a plain array. None for anything else."""
    if not isinstance(x, np.ndarray | np.generic | int | float | complex):
        return None
    array = np.array(float(x) if isinstance(x, int) and abs(x) >= 2**63 else unmasked(x))
    return array if is_real(array.dtype) or array.dtype.kind == "c" else None


BACKEND = NUMPY = NumPyBackend()
