"""Turns an integer of any framework into a step or a count."""

import numbers

from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._transfer import to_numpy
from oscilloscope.arrays._types import Array
from oscilloscope.arrays.backends._registry import is_array

MAX_STEP = 2**63 - 1


def as_step(step: int | Array, what: str = "step") -> int:
    """Returns a step as a Python int, from an integer of Python, NumPy, JAX, TensorFlow or Keras."""
    if type(step) is not int:
        if is_traced(step):
            raise TypeError(
                f"The {what} is traced, so this call is inside a compiled function. Make it outside, or use "
                "oscilloscope.adapters.jax or oscilloscope.adapters.tensorflow."
            )
        number = to_numpy(step)[()] if is_array(step) else step
        if isinstance(number, bool) or not isinstance(number, numbers.Integral):
            raise TypeError(f"The {what} must be an integer, not {step!r}.")
        step = int(number)
    if not 0 <= step <= MAX_STEP:
        raise ValueError(f"The {what} must be between 0 and 2**63 - 1, not {step}.")
    return int(step)


def as_count(count: int | Array, what: str) -> int:
    """Returns a count as a Python int, which must be 1 or more."""
    if isinstance(count, numbers.Integral) and int(count) < 1:
        raise ValueError(f"The {what} must be 1 or more, not {count}.")
    return as_step(count, what)
