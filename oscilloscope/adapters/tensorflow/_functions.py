"""Takes a user's `tf.function` apart, to trace its Python function with more outputs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from oscilloscope.arrays import Array, Tree


def is_tf_function(function: object) -> bool:
    return isinstance(function, tf.types.experimental.PolymorphicFunction)


def unwrapped(function: Any, **options: object) -> tuple[Callable[..., Tree], dict[str, Any]]:
    """Returns the Python function and its options, of which those that are given and not None take precedence."""
    if not is_tf_function(function):
        return function, options
    names = ("jit_compile", "reduce_retracing", "autograph", "experimental_autograph_options")
    own = {name: getattr(function, f"_{name}") for name in names} | {"input_signature": function.input_signature}
    return function.python_function, own | {name: value for name, value in options.items() if value is not None}


def step_tensor(step: int) -> Array:
    return tf.constant(step, tf.int64)
