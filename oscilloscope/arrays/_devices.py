"""Asks the frameworks about transfers between devices, and about how arrays lie on them."""

import contextlib

from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._registry import loaded_backends

_NO_GUARD = contextlib.nullcontext()


def transfers_allowed() -> contextlib.AbstractContextManager[object]:
    """Returns a context that lifts `jax.transfer_guard`, which is meant for accidents in training, not measuring."""
    for backend in loaded_backends():
        if (context := backend.allow_transfers()) is not None:
            return context
    return _NO_GUARD


def stacked_by_device(tree: Tree) -> list[Array]:
    """Returns the arrays that span several devices, if each has one row on each device, as `jax.pmap` gives them.

    Otherwise the list is empty. Only dicts, lists and tuples are searched, and nothing waits for a device.
    """
    for backend in loaded_backends():
        if found := backend.stacked_by_device(tree):
            return found
    return []
