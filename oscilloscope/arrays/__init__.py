"""Trees and array operations that work alike on NumPy, JAX, TensorFlow and Keras, and import none of the last three."""

from oscilloscope.arrays._arithmetic import ops_for
from oscilloscope.arrays._batches import example_arrays
from oscilloscope.arrays._compile_clock import compile_seconds
from oscilloscope.arrays._conditional import Conditional
from oscilloscope.arrays._devices import stacked_by_device, transfers_allowed
from oscilloscope.arrays._inspect import is_numeric
from oscilloscope.arrays._jit import jit
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays._taps import Taps
from oscilloscope.arrays._transfer import is_ready, snapshot, to_numpy, wait
from oscilloscope.arrays._trees import leaves, map_arrays, with_leaves
from oscilloscope.arrays._types import Array, DType, Tree
from oscilloscope.arrays.backends._ops import Ops
from oscilloscope.arrays.backends._registry import is_array

__all__ = [
    "Array",
    "Conditional",
    "DType",
    "Ops",
    "Scalars",
    "Taps",
    "Tree",
    "compile_seconds",
    "example_arrays",
    "is_array",
    "is_numeric",
    "is_ready",
    "jit",
    "leaves",
    "map_arrays",
    "ops_for",
    "snapshot",
    "stacked_by_device",
    "to_numpy",
    "transfers_allowed",
    "wait",
    "with_leaves",
]
