"""Lists the backends, and loads each once the program has imported its framework."""

import importlib
import sys

from oscilloscope._util.classes import cached_by_type
from oscilloscope.arrays.backends._contract import Backend
from oscilloscope.arrays.backends._wrappers import is_wrapper

# The package of each framework, and the module that has its `BACKEND`.
REGISTRY = {
    "numpy": "oscilloscope.arrays.backends._numpy",
    "jax": "oscilloscope.arrays.backends._jax",
    "tensorflow": "oscilloscope.arrays.backends._tensorflow",
}

# The backends in use, and the packages that have none yet. One tuple, so that threads see the two change together.
_state: tuple[tuple[Backend, ...], tuple[str, ...]] = ((), tuple(REGISTRY))


def _is_imported(package: str) -> bool:
    """A package is in `sys.modules` from the start of its import, and None there bars it."""
    module = sys.modules.get(package)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def loaded_backends() -> tuple[Backend, ...]:
    """Returns the backends of the frameworks that have been imported. NumPy's, which declines most, is last."""
    global _state
    backends, waiting = _state
    for package in waiting:
        if package in sys.modules and _is_imported(package):
            backends = (importlib.import_module(REGISTRY[package]).BACKEND, *backends)
            waiting = tuple(other for other in waiting if other != package)
            _state = backends, waiting
    return backends


@cached_by_type
def backend_of(x: object) -> Backend | None:
    """Returns the backend of an array, and None for all else. A Keras or Flax variable must be unwrapped first."""
    return None if is_wrapper(x) else next((backend for backend in loaded_backends() if backend.owns(x)), None)


@cached_by_type
def is_array(x: object) -> bool:
    """Returns whether `x` is an array, tensor or variable of NumPy, JAX, TensorFlow or Keras."""
    return backend_of(x) is not None or is_wrapper(x)
