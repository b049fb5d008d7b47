"""The array operations in JAX. Imported only once JAX arrays have been seen."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from oscilloscope.arrays._ops import Arrays, Ops


def _replicated(x: Any) -> Any:
    """The output sharding that indexing must be told when `x` is on a mesh with explicit axes, or else None."""
    mesh = jax.typeof(x).sharding.mesh
    explicit = jax.sharding.AxisType.Explicit in mesh.axis_types
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()) if explicit else None


class JaxOps(Ops):
    _xp = jnp

    def _counter(self, xs: Sequence[Any]) -> str:
        if jax.config.jax_enable_x64:
            return "int64"
        return "int32" if sum(x.size for x in xs) < 2**31 else "float32"  # Rounding is better than wrapping round.

    def bincount(self, indices: Sequence[Any], length: int) -> Any:
        zeros = jnp.zeros(length, "int32")
        return sum(zeros.at[x].add(1, out_sharding=_replicated(x)).astype(self._counter(indices)) for x in indices)

    def take(self, x: Any, rows: Any) -> Any:
        x = self.asarray(x)
        return x.at[rows].get(out_sharding=_replicated(x))

    def loop(self, count: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)

    def vmap(self, function: Callable[[Any], Arrays], xs: Any) -> Arrays:
        return list(jax.vmap(function)(xs))

    def grad(self, function: Callable[[Arrays], Any], xs: Arrays) -> Arrays:
        return list(jax.grad(function)(xs))

    def device_memory(self, xs: Sequence[Any]) -> dict[str, dict[str, int]]:
        devices = {device for x in xs if isinstance(x, jax.Array) for device in x.sharding.addressable_devices}
        stats = {f"{device.platform}_{device.id}": device.memory_stats() or {} for device in devices}
        names = {"in_use": "bytes_in_use", "peak": "peak_bytes_in_use"}
        return {
            device: {ours: found[theirs] for ours, theirs in names.items() if theirs in found}
            for device, found in sorted(stats.items())
            if "bytes_in_use" in found
        }
