"""State that a TensorFlow `ClusterCoordinator` is still computing."""

import functools
from collections.abc import Mapping
from typing import Any


@functools.lru_cache(256)
def _is_remote_type(cls: type) -> bool:
    return any(base.__name__ == "RemoteValue" and base.__module__.startswith("tensorflow") for base in cls.__mro__)


def is_remote(x: Any) -> bool:
    return _is_remote_type(x.__class__)


def holds_remote(state: Any) -> bool:
    return is_remote(state) or (type(state) is dict and any(map(_is_remote_type, map(type, state.values()))))


def fetched(state: Any) -> Mapping[str, Any]:
    """The state once the workers have computed it."""
    if is_remote(state):
        state = state.get()
    if not isinstance(state, Mapping):
        raise TypeError(f"The scheduled function must return a mapping of state, not a {type(state).__name__}.")
    return {key: entry.get() if is_remote(entry) else entry for key, entry in state.items()}
