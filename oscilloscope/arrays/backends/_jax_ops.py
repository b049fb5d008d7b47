"""The array operations in JAX."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays._types import Array, DType, Tree
from oscilloscope.arrays.backends._jax_devices import replicated_on, transfers_allowed
from oscilloscope.arrays.backends._jax_trees import pack
from oscilloscope.arrays.backends._ops import Arrays, Ops


def _replicated(x: Array) -> jax.sharding.NamedSharding | None:
    """Returns the output sharding that indexing must be told when `x` is on a mesh with explicit axes, or else None."""
    mesh = jax.typeof(x).sharding.mesh
    explicit = jax.sharding.AxisType.Explicit in mesh.axis_types
    return replicated_on(mesh) if explicit else None


def _is_vector(x: object) -> bool:
    return isinstance(x, jax.Array) and x.ndim == 1


def _moved(name: str) -> Callable[..., Tree]:
    """Returns a function of `jax.sharding` that older JAX has elsewhere."""
    found: Callable[..., Tree] = getattr(jax.sharding, name, None) or getattr(
        importlib.import_module("jax.experimental.shard"), name
    )
    return found


def _bincount(x: Array, length: int) -> Array:
    def count(x: Array, **options: object) -> Array:
        return jnp.zeros(length, "int32").at[x].add(1, **options)

    sharding = _replicated(x)
    if sharding is None:
        return count(x)
    if "out_sharding" in inspect.signature(x.at[0].add).parameters:
        return count(x, out_sharding=sharding)
    # Older JAX has only this way, which was moved and renamed.
    auto_axes = _moved("auto_axes")
    [keyword] = [name for name in inspect.signature(auto_axes).parameters if name.startswith("out_sharding")]
    with jax._src.mesh.use_abstract_mesh(sharding.mesh):
        return auto_axes(count, **{keyword: sharding.spec})(x)


_eigvalsh = jax.custom_batching.custom_vmap(lambda matrix: jnp.linalg.eigvalsh(matrix))


def _one_by_one(count: int, is_batched: list[bool], matrices: Array) -> tuple[Array, bool]:
    """On a CPU, batched solvers that run at once can each wait for threads that the others hold, for ever."""
    if (sharding := _replicated(matrices)) is not None:
        matrices = _moved("reshard")(matrices, sharding)
    return jax.lax.map(_eigvalsh, matrices), True


_eigvalsh.def_vmap(_one_by_one)


class JaxOps(Ops):
    _xp = jnp

    def asarray(self, x: Array, dtype: DType = None) -> Array:
        with transfers_allowed():
            return super().asarray(x, dtype)

    def _counter(self, xs: Sequence[Array]) -> str:
        if jax.config.jax_enable_x64:
            return "int64"
        return "int32" if sum(x.size for x in xs) < 2**31 else "float32"  # Rounding is better than wrapping round.

    def bincount(self, indices: Sequence[Array], length: int) -> Array:
        return sum(_bincount(x, length).astype(self._counter(indices)) for x in indices)

    def _can_stack(self, x: Array) -> bool:
        # With several devices, stacking could move arrays that are sharded.
        return is_traced(x) and jax.device_count() == 1

    def _each_stacked(self, function: Callable[..., Tree], columns: list[Sequence[Array]]) -> list[Tree]:
        stacked = jax.vmap(lambda *row: pack(function(*row), is_traced))(*map(jnp.stack, columns))
        return [stacked.skeleton.fill([x[place] for x in stacked.arrays]) for place in range(len(columns[0]))]

    def by_name(self, values: dict[str, Array]) -> Mapping[str, Array]:
        types = {(x.shape, x.dtype) if isinstance(x, jax.Array) else None for x in values.values()}
        if len(values) < 2 or len(types) > 1 or (only := types.pop()) is None or only[0]:
            return values
        names = tuple(sorted(values))  # One order, whether or not the tree has been through jit, which sorts.
        return Scalars(names, jnp.stack([values[name] for name in names]))

    def by_row(self, names: Sequence[str], stacked: Tree) -> Mapping[str, Tree]:
        if _is_vector(stacked):
            return Scalars(tuple(names), stacked)
        if (
            type(stacked) is dict
            and all(map(_is_vector, stacked.values()))
            and len({x.dtype for x in stacked.values()}) == 1
        ):
            table = jnp.stack(list(stacked.values()), -1)
            return {name: Scalars(tuple(stacked), table[row]) for row, name in enumerate(names)}
        return super().by_row(names, stacked)

    def map_rows(self, function: Callable[..., Tree], *xs: Array) -> Tree:
        # Older JAX maps over an explicitly sharded axis only inside its mesh.
        sharding = _replicated(xs[0])
        with contextlib.nullcontext() if sharding is None else jax._src.mesh.use_abstract_mesh(sharding.mesh):
            return jax.vmap(lambda *row: pack(function(*row)))(*xs).unpack()

    def take(self, x: Array, rows: Array) -> Array:
        x = self.asarray(x)
        return x.at[rows].get(out_sharding=_replicated(x))

    def _contract(self, x: Array, y: Array, axes: list[int]) -> Array:
        dimensions = ((axes, axes), ((), ()))
        return jax.lax.dot_general(x, y, dimensions, precision="highest", out_sharding=_replicated(x))

    def eigvalsh(self, matrix: Array) -> Array:
        return _eigvalsh(matrix)

    def cond(self, condition: Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
        if hasattr(condition, "batch_dim"):  # Under vmap both run anyway, and JAX's rule fails on explicit meshes.
            return jax.tree.map(lambda x, y: jnp.where(condition, x, y), if_true(), if_false())
        return jax.lax.cond(condition, if_true, if_false)

    def loop(self, count: Array, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)

    def vmap(self, function: Callable[[Array], Arrays], xs: Array) -> Arrays:
        return list(jax.vmap(function)(xs))

    def grad(self, function: Callable[[Arrays], Array], xs: Arrays) -> Arrays:
        return list(jax.grad(function)(xs))

    def device_memory(self, xs: Sequence[Array]) -> dict[str, dict[str, int]]:
        devices = {device for x in xs if isinstance(x, jax.Array) for device in x.sharding.addressable_devices}
        stats = {f"{device.platform}_{device.id}": device.memory_stats() or {} for device in devices}
        names = {"in_use": "bytes_in_use", "peak": "peak_bytes_in_use"}
        return {
            device: {ours: found[theirs] for ours, theirs in names.items() if theirs in found}
            for device, found in sorted(stats.items())
            if "bytes_in_use" in found
        }
