"""State that a TensorFlow `ClusterCoordinator` is still computing."""

from collections.abc import Mapping
from typing import Any

from oscilloscope.arrays.backends._objects import is_remote_type


def is_remote(x: Any) -> bool:
    return is_remote_type(x.__class__)


def holds_remote(state: Any) -> bool:
    return is_remote(state) or (type(state) is dict and any(map(is_remote_type, map(type, state.values()))))


def fetched(state: Any) -> Mapping[str, Any]:
    """The state once the workers have computed it."""
    if is_remote(state):
        state = state.get()
    if not isinstance(state, Mapping):
        raise TypeError(f"The scheduled function must return a mapping of state, not a {type(state).__name__}.")
    return {key: entry.get() if is_remote(entry) else entry for key, entry in state.items()}
