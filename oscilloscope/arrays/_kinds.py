"""Tells which framework an object belongs to, without importing any."""

import functools
import sys
from typing import Any, Literal

import numpy as np

Framework = Literal["numpy", "jax", "tensorflow"]
Kind = Literal["numpy", "jax", "tensorflow", "variable"]

# isinstance on jax.Array runs Python code, which is too slow to repeat for every leaf of every step.
_KINDS: dict[type, Kind | None] = {}


def kind(x: Any) -> Kind | None:
    """The framework of an array, "variable" for a Keras or Flax box around one, or None."""
    try:
        return _KINDS[type(x)]
    except KeyError:
        found = _KINDS[type(x)] = _classify(x)
        return found


def _classify(x: Any) -> Kind | None:
    if isinstance(x, np.ndarray | np.generic):
        return "numpy"
    # Before Flax 0.11, a State holds a VariableState in place of each variable. Later, asking for that name warns.
    is_state = type(x).__name__ == "VariableState" and type(x).__module__.startswith("flax")
    if is_state or is_a(x, "keras", "Variable") or is_a(x, "flax.nnx", "Variable"):
        return "variable"
    if is_a(x, "jax", "Array") or is_a(x, "jax.core", "Tracer"):
        return "jax"
    if any(is_a(x, "tensorflow", name) for name in ("Tensor", "Variable", "IndexedSlices", "SparseTensor")):
        return "tensorflow"
    return None


def is_a(x: Any, module: str, name: str) -> bool:
    """isinstance for a class in a module that may not be loaded; `name` may be dotted."""
    cls: Any = sys.modules.get(module)
    for part in name.split("."):
        cls = getattr(cls, part, None)
    return cls is not None and isinstance(x, cls)


def is_nnx_object(x: Any) -> bool:
    """Whether `x` is an NNX module, optimizer, metric or set of random streams."""
    return is_a(x, "flax.nnx", "Pytree") or is_a(x, "flax.nnx", "Object")


def is_nnx_variable(x: Any, name: str) -> bool:
    """Whether `x` is an NNX variable of the class so named, such as "Param", or the state of one."""
    wanted = getattr(sys.modules.get("flax.nnx"), name, None)
    if wanted is None or kind(x) != "variable":
        return False
    return issubclass(x.type if type(x).__name__ == "VariableState" else type(x), wanted)


def is_array(x: Any) -> bool:
    """Whether `x` is an array, tensor or variable of NumPy, JAX, TensorFlow or Keras."""
    return kind(x) is not None


@functools.cache
def _holds_numbers(dtype: Any) -> bool:
    name = str(getattr(dtype, "name", dtype))
    return name.startswith(("float", "bfloat", "int", "uint", "bool", "complex")) and not name.endswith("float0")


def is_numeric(x: Any) -> bool:
    """Whether `x` is an array of numbers or booleans, and not one of strings or random keys."""
    found = kind(x)
    if found == "variable":
        return is_numeric(unwrap(x))
    return found is not None and _holds_numbers(x.dtype)


def unwrap(x: Any) -> Any:
    """The framework's own array or variable inside a Keras or Flax variable; anything else as it is."""
    while kind(x) == "variable":
        x = x.get_value() if hasattr(x, "get_value") else x.value
    return x


@functools.lru_cache(1024)
def is_concrete_jax(cls: Any) -> bool:
    """Whether this is the class of JAX's arrays on a device, which tracers and random keys are not."""
    return bool(cls.__name__ == "ArrayImpl" and cls.__module__.startswith("jax"))


def is_traced(x: Any) -> bool:
    """Whether `x` stands for a value inside a function that is being compiled."""
    found = kind(x)
    if found == "jax":
        return isinstance(x, sys.modules["jax"].core.Tracer)
    if found == "tensorflow":
        return bool(sys.modules["tensorflow"].is_symbolic_tensor(x))
    return False
