"""The contract between the library and an array framework."""

import abc
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from oscilloscope.arrays._skeleton import Opened, Skeleton
from oscilloscope.arrays._types import Array, DType, HostArray, Tree

# A function of trees, called with the skeleton and the arrays of the tuple of its arguments.
Compiled = Callable[[Skeleton, list[Array]], Tree]
# One vector for each dtype, under the positions of the scalars that it holds.
Stacks = dict[tuple[int, ...], Array]
# How many programs a compiled function keeps.
MAX_PROGRAMS = 16


@functools.cache
def is_real(dtype: DType) -> bool:
    """Returns whether this is a NumPy dtype of floats, integers or booleans. Narrow ones such as bfloat16 count."""
    if not isinstance(dtype, np.dtype):
        return False
    narrow = dtype.kind == "V" and dtype.type.__module__.startswith("ml_dtypes") and "complex" not in dtype.name
    return dtype.kind in "fiub" or narrow


def stack_by_dtype(arrays: Sequence[Array], stack: Callable[[list[Array]], Array]) -> Stacks:
    """Returns the scalars among NumPy-like arrays as vectors. Those wider than 64 bits are left out."""
    positions: dict[DType, list[int]] = {}
    for position, x in enumerate(arrays):
        if not x.shape and x.dtype.itemsize <= 8:
            positions.setdefault(x.dtype, []).append(position)
    return {tuple(alike): stack([arrays[position] for position in alike]) for alike in positions.values()}


class Backend(abc.ABC):
    """What the library needs from one array framework. Unless it says otherwise, a method gets only its own arrays.

    The defaults suit a framework that computes at once, on one device, with dense arrays.

    Attributes:
        name: The framework's name in messages.
        ops: Its `Ops`.
        donates: Whether a later step may delete an array, so that a recorded one must be copied.
    """

    name: str
    ops: Any  # `Ops` converts its arguments by way of the registry, so naming it here would make a circle.
    donates = False

    @abc.abstractmethod
    def owns(self, x: object) -> bool:
        """Returns whether any object is an array of this framework. It is asked once for each type."""

    @abc.abstractmethod
    def copy(self, arrays: list[Array]) -> list[Array]:
        """Returns copies that later assignment or donation cannot change, in one dispatch and without waiting."""

    @abc.abstractmethod
    def to_host(self, x: Array, gather: bool = False) -> HostArray:
        """Returns a dense NumPy array, waiting for the device. `gather` fetches other processes' parts too."""

    @abc.abstractmethod
    def concatenate(self, parts: Sequence[Array]) -> Array:
        """Joins arrays along their first axis. Some may be NumPy's. Masked or ragged ones stay so."""

    def is_ready(self, x: Array) -> bool | None:
        """Returns whether the device has computed `x`, or None if the framework cannot tell."""
        return True

    def wait(self, arrays: list[Array]) -> None:  # noqa: B027
        """Returns once the device has computed the arrays."""

    # Keeping arrays for a replay.

    def size_in_bytes(self, x: Array) -> int:
        return int(x.size * x.dtype.itemsize)

    def is_on_accelerator(self, x: Array) -> bool:
        return False

    def park(self, arrays: list[Array]) -> list[Callable[[], Array]]:
        """Copies arrays to the host's memory, and returns for each a function that puts it back where it was."""
        return [functools.partial(lambda x: x, x) for x in self.copy(arrays)]

    def like(self, host: HostArray, x: Array) -> Array:
        """Returns a NumPy array as one of this framework's, with the dtype and the placement of `x`."""
        return host.astype(x.dtype)

    # Compiling.

    def is_traced(self, x: Array) -> bool:
        """Returns whether `x` stands for a value inside a function that is being compiled."""
        return False

    def jit(self, function: Callable[..., Tree]) -> Compiled:
        """Compiles a pure function of trees. Its result may be any tree."""
        return lambda skeleton, arrays: function(*skeleton.fill(arrays))

    def is_plain_tree(self, tree: Tree, nested: bool) -> bool:
        """Returns whether `jit_plain` takes this tree, which may be anything. Without `nested`, it must be flat."""
        return False

    def jit_plain(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Compiles a function of trees that the framework takes apart itself, which is quicker."""
        return function

    def tap(self, name: str, x: Tree) -> Tree:
        """Returns `x`, a tree of this framework's arrays or of host values, and shows it to a step that is watched."""
        return x

    # Recording.

    @abc.abstractmethod
    def is_plain_scalar(self, x: Array) -> bool:
        """Returns, cheaply, whether `x` is a real scalar that `check_value` and `hold` would return as it is."""

    def check_value(self, x: Array, name: str) -> Array | str:
        """Returns the present value of `x`, as text if it is one string, or raises if it cannot be recorded."""
        if self.is_traced(x):
            raise TypeError(
                f"The value of {name!r} is a tracer or symbolic tensor, which has no number yet. Record outside "
                "the compiled function, or use oscilloscope.adapters.jax or oscilloscope.adapters.tensorflow."
            )
        if not self.is_real(x.dtype):
            raise TypeError(f"The value of {name!r} has dtype {x.dtype}; only floats, integers and booleans fit.")
        return x

    def is_real(self, dtype: DType) -> bool:
        """Returns whether a dtype is of floats, integers or booleans."""
        return is_real(dtype)

    def hold(self, x: Array) -> Array:
        """Returns a checked array in a form that another thread can read later, unless it is donated."""
        return x

    def stack_scalars(self, arrays: list[Array], copy_all: bool) -> tuple[Stacks, list[Array | None]] | None:
        """Puts the scalars among some held arrays in one vector for each dtype, in one dispatch and without waiting.

        It also returns each other array, or with `copy_all` each array, in a form that is safe from donation. Where
        stacking would save no time it returns None.
        """
        return None

    def decode(self, x: Array) -> Array:
        """Returns random keys as their integers and byte strings as text, for a config. Other arrays stay."""
        return x

    # Sparse gradients.

    def map_values(self, function: Callable[[Array], Array], x: Array) -> Array:
        """Applies a function that keeps zeros zero, such as a scaling. A sparse gradient stays sparse."""
        return function(x)

    def add(self, terms: Sequence[Array]) -> Array:
        """Returns the sum of arrays, of which some may be NumPy's. It is sparse if they all are."""
        return sum(terms[1:], terms[0])

    # What is asked of every loaded backend, about objects that may be anything.

    def open_container(self, node: object) -> Opened | None:
        """Opens a container whose class is registered with the framework."""
        return None

    def allow_transfers(self) -> AbstractContextManager[object] | None:
        """Returns a context that lifts the framework's guard against transfers, or None if none is on."""
        return None

    def stacked_by_device(self, tree: Tree) -> list[Array]:
        """Returns the arrays that span several devices, if each of them has one row on each device."""
        return []

    def process(self) -> tuple[int, int] | None:
        """Returns this process's rank and the number of processes, if the framework has joined a job."""
        return None
