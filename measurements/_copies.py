"""Refuses a tree that holds a copy of itself for each device, as `jax.pmap` takes and returns."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from oscilloscope import arrays


@functools.cache
def _device_count() -> int:
    return int(sys.modules["jax"].device_count())


def _has_row_per_device(x: Any) -> bool:
    if type(x.sharding).__name__ == "PmapSharding":
        return True
    mesh = getattr(x.sharding, "mesh", None)
    return mesh is not None and x.shape[:1] == (mesh.size,) and tuple(x.sharding.spec[:1]) == mesh.axis_names


def _spread(tree: Any) -> Iterator[Any]:
    """The JAX arrays in plain containers that span several devices."""
    for x in tree.values() if type(tree) is dict else tree if type(tree) in (list, tuple) else [tree]:
        if type(x).__name__ == "ArrayImpl":
            if _device_count() == 1:
                return
            if x.sharding.num_devices > 1:
                yield x
        elif type(x) in (dict, list, tuple):
            yield from _spread(x)


def _stacked_by_device(tree: Any) -> list[Any]:
    """The arrays that span several devices, if each of them has a row on each device."""
    stacked = []
    for x in _spread(tree):
        if not _has_row_per_device(x):
            return []
        stacked.append(x)
    return stacked


@arrays.jit
def _rows_are_copies(xs: list[Any]) -> Any:
    jnp = sys.modules["jax"].numpy
    alike = jnp.stack([jnp.all((x.max(0) == x.min(0)) | jnp.isnan(x).all(0)) for x in xs])
    # Zeros are alike in any layout, so beside arrays that differ they are no sign of copies.
    return jnp.all(alike) | jnp.any(alike & jnp.stack([jnp.any(x != 0) for x in xs]))


class CopyCheck:
    """A tree that is sharded along a first axis as long as the mesh has the same layout, so the values decide."""

    def __init__(self, needed: bool) -> None:
        self._needed = needed

    def __call__(self, tree: Any, key: str) -> None:
        if not self._needed or not (stacked := _stacked_by_device(tree)):
            return
        if arrays.to_numpy(_rows_are_copies(stacked)):
            raise ValueError(
                f"{key!r} holds a copy for each of {len(stacked[0])} devices, as under jax.pmap, and every copy would "
                f"be counted. Pass one: jax.tree.map(lambda x: x[0], {key}). If all rows are meant to count, pass "
                f"jax.device_get({key})."
            )
        self._needed = False  # Asking waits for the device, and rows that differ may agree by chance later.
