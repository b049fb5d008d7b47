"""The JAX backend."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays._skeleton import Opened, Skeleton
from oscilloscope.arrays._types import Array, HostArray, Tree
from oscilloscope.arrays.backends._contract import MAX_PROGRAMS, Backend, Compiled, Stacks, is_real, stack_by_dtype
from oscilloscope.arrays.backends._jax_devices import (
    call_anywhere,
    copier,
    gathered,
    has_row_per_device,
    is_concrete,
    is_guarded,
    on_several_devices,
    transfers_allowed,
)
from oscilloscope.arrays.backends._jax_ops import JaxOps
from oscilloscope.arrays.backends._jax_trees import pack
from oscilloscope.arrays.backends._objects import is_sparse_matrix


def _on_event(event: str, seconds: float, **_: object) -> None:
    if event.startswith("/jax/core/compile/"):
        note_compilation(seconds)


jax.monitoring.register_event_duration_secs_listener(_on_event)


def _stack_and_copy(copy_all: bool, *arrays: Array) -> tuple[Stacks, list[Array | None]]:
    return stack_by_dtype(arrays, jnp.stack), [jnp.copy(x) if copy_all or x.shape else None for x in arrays]


_STACKERS = [jax.jit(functools.partial(_stack_and_copy, copy_all)) for copy_all in (False, True)]


@functools.cache
def _has_accelerator() -> bool:
    return bool(jax.default_backend() != "cpu")


def _place(x: Array) -> object:
    return x.sharding if getattr(x, "committed", True) else None


def _unflatten(treedef: Any, children: list[Tree]) -> Tree:
    return treedef.unflatten(children)


class JaxBackend(Backend):
    name = "JAX"
    ops = JaxOps()
    donates = True

    def owns(self, x: object) -> bool:
        return isinstance(x, (jax.Array, jax.core.Tracer))

    def copy(self, arrays: list[Array]) -> list[Array]:
        with transfers_allowed():
            try:
                return list(copier()(arrays))  # One dispatch for all; a copy each costs 25 times as much.
            except ValueError:
                if len(arrays) == 1:
                    raise
                return [copier()([x])[0] for x in arrays]  # They live on different devices.

    def to_host(self, x: Array, gather: bool = False) -> HostArray:
        if not gather and not is_guarded():
            return np.asarray(x)
        with transfers_allowed():
            return np.asarray(gathered(x) if gather else x)

    def concatenate(self, parts: Sequence[Array]) -> Array:
        if all(map(is_sparse_matrix, parts)):
            return sys.modules["jax.experimental.sparse"].bcoo_concatenate(parts, dimension=0)
        return jnp.concatenate(parts)

    def is_ready(self, x: Array) -> bool:
        return bool(x.is_deleted() or x.is_ready())

    def wait(self, arrays: list[Array]) -> None:
        for x in arrays:
            if not x.is_deleted():
                x.block_until_ready()

    def is_on_accelerator(self, x: Array) -> bool:
        return _has_accelerator() and any(device.platform != "cpu" for device in x.devices())

    def park(self, arrays: list[Array]) -> list[Callable[[], Array]]:
        with transfers_allowed():
            hosts = jax.device_get(arrays)
        # On a CPU, what was fetched shares the array's memory.
        hosts = [host if self.is_on_accelerator(x) else host.copy() for host, x in zip(hosts, arrays, strict=True)]
        return [functools.partial(jax.device_put, host, _place(x)) for host, x in zip(hosts, arrays, strict=True)]

    def like(self, host: HostArray, x: Array) -> Array:
        return jax.device_put(host.astype(x.dtype), _place(x))

    def is_traced(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def jit(self, function: Callable[..., Tree]) -> Compiled:
        @functools.lru_cache(MAX_PROGRAMS)
        def program(skeleton: Skeleton) -> Callable[..., Tree]:
            return self.jit_plain(lambda arrays: function(*skeleton.fill(arrays)))

        return lambda skeleton, arrays: program(skeleton)(arrays)

    def is_plain_tree(self, tree: Tree, nested: bool) -> bool:
        # Other containers may hold what `jax.jit` cannot compare.
        if type(tree) is dict and set(map(type, tree)) == {str}:
            tree = tree.values()
        elif (type(tree) is not list and type(tree) is not tuple) or not tree:
            return False
        if all(map(is_concrete, set(map(type, tree)))):
            return True
        return nested and all(is_concrete(child.__class__) or self.is_plain_tree(child, nested) for child in tree)

    def jit_plain(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        program = jax.jit(lambda *trees: pack(function(*trees)))
        return lambda *trees: call_anywhere(program, *trees).unpack()

    def tap(self, name: str, x: Tree) -> Tree:
        # It leans on JAX's internals, so only an adapter loads it. Until one has, nothing watches.
        mark = getattr(sys.modules.get("oscilloscope.arrays.backends._jax_marks"), "mark", None)
        return x if mark is None else mark(name, x)

    def is_plain_scalar(self, x: Array) -> bool:
        return is_concrete(x.__class__) and not (aval := x.aval).shape and is_real(aval.dtype) and not x.is_deleted()

    def check_value(self, x: Array, name: str) -> Array:
        super().check_value(x, name)
        if x.is_deleted():
            raise ValueError(f"The value of {name!r} was deleted, probably by being donated to a later step.")
        return x

    def hold(self, x: Array) -> Array:
        return gathered(x) if x.shape else x

    def stack_scalars(self, arrays: list[Array], copy_all: bool) -> tuple[Stacks, list[Array | None]] | None:
        try:
            return _STACKERS[copy_all](*arrays)  # type: ignore[no-any-return]
        except (ValueError, RuntimeError):  # They are on different devices, or a transfer is barred.
            return None

    def decode(self, x: Array) -> Array:
        return jax.random.key_data(x) if x.dtype.name.startswith("key<") else x

    def open_container(self, node: object) -> Opened | None:
        if jax.tree_util.all_leaves([node]):
            return None
        pairs, treedef = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
        return keys, [child for _, child in pairs], (_unflatten, treedef)

    def allow_transfers(self) -> AbstractContextManager[object] | None:
        return transfers_allowed() if is_guarded() else None

    def stacked_by_device(self, tree: Tree) -> list[Array]:
        stacked = []
        for x in on_several_devices(tree):
            if not has_row_per_device(x):
                return []
            stacked.append(x)
        return stacked

    def process(self) -> tuple[int, int] | None:
        # The hosts of a TPU pod find each other without `initialize`. Asking before JAX has started its devices would
        # start them, after which the user could no longer configure it.
        has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
        if jax.distributed.is_initialized() or (has_started and jax.process_count() > 1):
            return jax.process_index(), jax.process_count()
        return None


BACKEND = JaxBackend()
