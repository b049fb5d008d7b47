"""Trees and array operations that work alike on NumPy, JAX, TensorFlow and Keras, and import none of the last three."""

from oscilloscope.arrays._compile_clock import compile_seconds
from oscilloscope.arrays._jit import jit
from oscilloscope.arrays._kinds import is_array
from oscilloscope.arrays._transfer import snapshot, to_numpy
from oscilloscope.arrays._trees import leaves, map_arrays

__all__ = ["compile_seconds", "is_array", "jit", "leaves", "map_arrays", "snapshot", "to_numpy"]
