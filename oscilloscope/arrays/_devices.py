"""Moves JAX arrays between devices and memories, where one computation needs them together."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from oscilloscope.arrays._kinds import is_concrete_jax

_NO_GUARD = contextlib.nullcontext()
_ALLOWING = (None, "allow")


def transfers_allowed() -> contextlib.AbstractContextManager[Any]:
    """A context that lifts `jax.transfer_guard`, which is meant for accidents in training, not for measuring."""
    config = getattr(sys.modules.get("jax"), "config", None)
    if config is None or (
        config.jax_transfer_guard_host_to_device in _ALLOWING
        and config.jax_transfer_guard_device_to_device in _ALLOWING
        and config.jax_transfer_guard_device_to_host in _ALLOWING
    ):
        return _NO_GUARD  # Asking costs a twentieth of lifting.
    return sys.modules["jax"].transfer_guard("allow")  # type: ignore[no-any-return]


def _devices(x: Any) -> tuple[Any, ...]:
    """In the order of the mesh, on which the arguments of one computation must also agree."""
    mesh = getattr(x.sharding, "mesh", None)
    return tuple(sorted(x.devices(), key=lambda device: device.id) if mesh is None else mesh.devices.flat)


def _in_device_memory(x: Any) -> Any:
    default = next(iter(x.sharding.addressable_devices)).default_memory().kind
    if x.sharding.memory_kind in (None, default):
        return x
    return sys.modules["jax"].device_put(x, x.sharding.with_memory_kind(default))


def _together(leaves: list[Any]) -> list[Any]:
    """The leaves, with each JAX array in main memory, and on the devices of the most widely spread or largest."""
    jax = sys.modules["jax"]
    placed = {i: _in_device_memory(x) for i, x in enumerate(leaves) if is_concrete_jax(x.__class__) and x.committed}
    if placed:
        anchor = max(placed.values(), key=lambda x: (len(x.devices()), x.nbytes))
        devices = _devices(anchor)
        mesh = getattr(anchor.sharding, "mesh", None) or jax.sharding.Mesh(devices, "devices")
        target = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        placed = {i: x if _devices(x) == devices else jax.device_put(x, target) for i, x in placed.items()}
    return [placed.get(index, x) for index, x in enumerate(leaves)]


def call_anywhere(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a jitted function, first bringing its arguments together if they are on different devices or memories."""
    with transfers_allowed():
        try:
            return function(*args)  # Looking at every array beforehand would cost about as much as the call.
        except (ValueError, TypeError):
            leaves, treedef = sys.modules["jax"].tree.flatten(args)
            moved = _together(leaves)
            if all(new is old for new, old in zip(moved, leaves, strict=True)):
                raise
        return function(*treedef.unflatten(moved))
