"""Names for what no one static type can describe without importing every framework."""

from typing import Any, TypeAlias

import numpy as np

# An array, tensor or variable of NumPy, JAX, TensorFlow or Keras.
Array: TypeAlias = Any
# A data type of one of those frameworks, or its name.
DType: TypeAlias = Any
# Arrays in nested dicts, lists, tuples, dataclasses or modules.
Tree: TypeAlias = Any
# An array in the host's memory.
HostArray: TypeAlias = np.ndarray[Any, Any]
