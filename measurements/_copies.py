"""Refuses a tree that holds a copy of itself for each device, as `jax.pmap` takes and returns."""

from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree


@arrays.jit
def _rows_are_copies(xs: list[Array]) -> Array:
    ops = arrays.ops_for(xs)
    alike = ops.stack([((x.max(0) == x.min(0)) | (x != x).all(0)).all() for x in xs])
    # Zeros are alike in any layout, so beside arrays that differ they are no sign of copies.
    return alike.all() | (alike & ops.stack([(x != 0).any() for x in xs])).any()


class CopyCheck:
    """Refuses copies. A tree that is sharded along its first axis may have the same layout, so the values decide."""

    def __init__(self, needed: bool) -> None:
        self._needed = needed

    def __call__(self, tree: Tree, key: str) -> None:
        if not self._needed or not (stacked := arrays.stacked_by_device(tree)):
            return
        if arrays.to_numpy(_rows_are_copies(stacked)):
            raise ValueError(
                f"{key!r} holds a copy for each of {len(stacked[0])} devices, as under jax.pmap, and every copy would "
                f"be counted. Pass one: jax.tree.map(lambda x: x[0], {key}). If all rows are meant to count, pass "
                f"jax.device_get({key})."
            )
        self._needed = False  # Asking waits for the device, and rows that differ may agree by chance later.
