"""Moves JAX arrays between devices, memories and processes."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from oscilloscope.arrays._types import Array, Tree

_NO_GUARD = contextlib.nullcontext()
_ALLOWING = (None, "allow")
_device_count = functools.cache(jax.device_count)


@functools.lru_cache(1024)
def is_concrete(cls: type) -> bool:
    """Returns whether this is the class of JAX's arrays on a device, which tracers and random keys are not."""
    return cls.__name__ == "ArrayImpl" and cls.__module__.startswith("jax")


def is_guarded() -> bool:
    """Returns whether `jax.transfer_guard` is on. Asking costs a twentieth of lifting it."""
    config = jax.config
    return not (
        config.jax_transfer_guard_host_to_device in _ALLOWING
        and config.jax_transfer_guard_device_to_device in _ALLOWING
        and config.jax_transfer_guard_device_to_host in _ALLOWING
    )


def transfers_allowed() -> contextlib.AbstractContextManager[object]:
    """Returns a context that lifts `jax.transfer_guard`."""
    return jax.transfer_guard("allow") if is_guarded() else _NO_GUARD


@functools.cache
def copier(sharding: object = None) -> Callable[[list[Array]], list[Array]]:
    """Returns a compiled function that copies arrays, to `sharding` if one is given."""

    def snapshot(arrays: list[Array]) -> list[Array]:
        return [jax.numpy.copy(x) for x in arrays]

    return jax.jit(snapshot, out_shardings=sharding)  # type: ignore[no-any-return]


def replicated_on(mesh: jax.sharding.Mesh) -> jax.sharding.NamedSharding:
    """Returns the sharding that puts a whole copy on each device of a mesh."""
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def gathered(x: Array) -> Array:
    """Returns an array that this process can read whole. Every process must ask, since it may be a collective."""
    if x.is_fully_replicated or x.is_fully_addressable:
        return x
    return copier(replicated_on(x.sharding.mesh))([x])[0]


def on_several_devices(tree: Tree) -> Iterator[Array]:
    """Yields the arrays in plain containers that span several devices."""
    for x in tree.values() if type(tree) is dict else tree if type(tree) in (list, tuple) else [tree]:
        if is_concrete(x.__class__):
            if _device_count() == 1:
                return
            if x.sharding.num_devices > 1:
                yield x
        elif type(x) in (dict, list, tuple):
            yield from on_several_devices(x)


def has_row_per_device(x: Array) -> bool:
    if type(x.sharding).__name__ == "PmapSharding":
        return True
    mesh = getattr(x.sharding, "mesh", None)
    return mesh is not None and x.shape[:1] == (mesh.size,) and tuple(x.sharding.spec[:1]) == mesh.axis_names


def _devices(x: Array) -> tuple[object, ...]:
    """Returns them in the order of the mesh, on which the arguments of one computation must also agree."""
    mesh = getattr(x.sharding, "mesh", None)
    return tuple(sorted(x.devices(), key=lambda device: device.id) if mesh is None else mesh.devices.flat)


def _in_device_memory(x: Array) -> Array:
    default = next(iter(x.sharding.addressable_devices)).default_memory().kind
    return x if x.sharding.memory_kind in (None, default) else jax.device_put(x, x.sharding.with_memory_kind(default))


def _colocated(leaves: list[Array]) -> list[Array]:
    """Puts each JAX array in device memory, on the devices of the most widely spread or largest one."""
    placed = {i: _in_device_memory(x) for i, x in enumerate(leaves) if is_concrete(x.__class__) and x.committed}
    if placed:
        anchor = max(placed.values(), key=lambda x: (len(x.devices()), x.nbytes))
        devices = _devices(anchor)
        target = replicated_on(getattr(anchor.sharding, "mesh", None) or jax.sharding.Mesh(devices, "devices"))
        placed = {i: x if _devices(x) == devices else jax.device_put(x, target) for i, x in placed.items()}
    return [placed.get(index, x) for index, x in enumerate(leaves)]


def call_anywhere(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Calls a jitted function, first bringing its arguments together if they are on different devices or memories."""
    with transfers_allowed():
        try:
            return function(*args)  # Looking at every array beforehand would cost about as much as the call.
        except (ValueError, TypeError):
            leaves, treedef = jax.tree.flatten(args)
            moved = _colocated(leaves)
            if all(new is old for new, old in zip(moved, leaves, strict=True)):
                raise
        return function(*treedef.unflatten(moved))
