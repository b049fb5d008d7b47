"""Combines the parts of an update, which are micro-batches or the shares of replicas, for every adapter."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.state import Entries, Lazy, raising
from oscilloscope.adapters._weighting import PartSize, UnknownWeights, share_of, weights_of
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._arithmetic import add, concatenate, scaled
from oscilloscope.arrays._taps import Filled, join
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._objects import is_ragged, is_sparse_matrix

AVERAGED = ("loss", "grads")


def weighted_sum(parts: Sequence[Array], factors: Sequence[Array]) -> Array:
    """Returns the sum of the parts, each `scaled` by its factor."""
    return add(*map(scaled, parts, factors))


def weighted_tree_sum(trees: Sequence[Tree], factors: Sequence[Array]) -> Tree:
    return arrays.map_arrays(lambda *parts: weighted_sum(parts, factors), *trees)


def join_rows(*parts: Array) -> Array:
    """Joins one array of each part of a batch. A scalar is taken from the last."""
    if not len(parts[0].shape):
        return parts[-1]
    if len(shapes := {tuple(x.shape[1:]) for x in parts}) > 1:
        raise ValueError(
            f"The parts of the update cannot be joined into one `batch`, since their rows have the shapes "
            f"{sorted(shapes, key=str)}. Pad them alike; or, for examples_per_second, give it the batch_size."
        )
    return concatenate(parts)


def join_taps(parts: Sequence[Entries], shares: Sequence[Array] | None) -> dict[str, Tree]:
    """Returns the activations of an update and their gradients, given its parts' states and shares in the loss.

    An entry that some part has not captured is left out.
    """
    return {
        key: join([part[key] for part in parts], shares if key == "activation_grads" else None)
        for key in parts[-1]
        if all(type(part.get(key)) is Filled for part in parts)
    }


class Accumulator:
    """Averages some entries over weighted micro-batches, joins batches and taps, and takes the rest from the last."""

    def __init__(self, averaged: tuple[str, ...], join: Callable[..., Array] = join_rows) -> None:
        self._averaged, self._join = averaged, join
        self._sum = arrays.jit(weighted_tree_sum)
        self.clear()

    def clear(self) -> None:
        self._means: dict[str, Tree] = {}
        self._batches: list[Tree] = []
        self._sizes: list[PartSize] = []
        self._taps: list[Entries] = []
        self._refusal: UnknownWeights | None = None

    def add(self, state: Entries, read_size: Callable[[], PartSize]) -> None:
        """Adds a micro-batch. Its size is read only if the state has something to average."""
        keys = [key for key in self._averaged if key in state]
        self._taps.append({key: x for key, x in state.items() if type(x) is Filled})
        if (keys or self._taps[-1]) and self._refusal is None:
            try:
                self._sizes.append(read_size())
                weights = weights_of(self._sizes)
                share, new = share_of(weights[-1], weights), {key: _as_arrays(state[key]) for key in keys}
                trees, shares = ([self._means, new], [1 - share, share]) if self._means else ([new], [share])
                self._means = self._sum(trees, shares) if keys else {}
            except UnknownWeights as refusal:
                self._refusal = refusal  # It concerns only a measurement that reads one of the averages.
                self._means = dict.fromkeys(keys, raising(refusal))
        if "batch" in state:
            # A loader may refill a NumPy buffer; arrays on a device do not change.
            batch = state["batch"].compute() if type(state["batch"]) is Lazy else state["batch"]
            self._batches.append(arrays.map_arrays(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch))

    def result(self, last: Entries) -> dict[str, Tree]:
        """Returns the state of the update, given that of its last micro-batch."""
        sizes, self._sizes = self._sizes, []
        if self._taps and all(self._taps):
            weights = weights_of(sizes) if self._refusal is None else [1] * len(self._taps)
            self._means |= join_taps(self._taps, [share_of(weight, weights) for weight in weights])
            if self._refusal is not None and "activation_grads" in self._taps[-1]:
                self._means["activation_grads"] = raising(self._refusal)
        batch = {"batch": Lazy(functools.partial(_joined, self._join, self._batches))} if self._batches else {}
        return {**last, **self._means, **batch}


def check_joinable(batch: Tree) -> None:
    """Refuses a JAX sparse matrix, whose values and indices would be joined as if they were rows."""
    if any(map(is_sparse_matrix, arrays.example_arrays(batch))):
        raise ValueError(
            'The micro-batches hold a sparse matrix, and cannot be joined into one `batch`. Return a dense "batch".'
        )


def _joined(join: Callable[..., Array], batches: list[Tree]) -> Tree:
    check_joinable(batches[-1])
    with arrays.transfers_allowed():
        # `map_arrays` passes over ragged tensors.
        _, skeleton = split(arrays.map_arrays(join, *batches), is_ragged)
        return skeleton.fill(list(map(join, *(split(batch, is_ragged)[0] for batch in batches))))


def _as_arrays(entry: Tree) -> Tree:
    """Makes Python numbers arrays, or they would be taken from the first micro-batch and not averaged."""
    entry = entry.compute() if type(entry) is Lazy else entry
    if isinstance(entry, int | float):
        return np.asarray(float(entry))
    if arrays.is_array(entry) or not split(entry, lambda x: type(x) in (int, float))[0]:
        return entry
    return arrays.with_leaves(entry, arrays.leaves(entry, strict=True))
