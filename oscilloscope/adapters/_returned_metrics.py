"""Averages the metrics that a watched step returns over the calls of an update, as its loss is."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from oscilloscope._scope.state import Lazy, Unavailable
from oscilloscope.adapters._accumulate import Accumulator
from oscilloscope.adapters._watching import is_below, is_floating_scalar
from oscilloscope.adapters._weighting import PartSize
from oscilloscope.arrays import Array, Tree

# The place of a dict in the returned tuple, and the keys that lead from it to a metric.
_Key = tuple[Any, ...]
_Metrics = dict[_Key, Array]
_Call = tuple[_Metrics, Callable[[], PartSize]]
_PARTIAL = Unavailable("the update began before its calls were watched, so their metrics cannot be averaged.")


def _parts(outputs: Tree) -> list[Tree]:
    return list(outputs) if type(outputs) in (tuple, list) else [outputs]


def _holds_only_scalars(node: Tree) -> bool:
    if type(node) is dict:
        return all(map(_holds_only_scalars, node.values()))
    return getattr(node, "shape", None) == () or isinstance(node, int | float)


def _metrics_in(node: Tree, key: _Key, path: str, state_roots: Collection[str]) -> Iterator[tuple[_Key, Array]]:
    for name, x in node.items() if type(node) is dict else ():
        # A dict that holds larger arrays is some state, and may take long to go through.
        is_group = type(x) is dict and _holds_only_scalars(x)
        if (is_group or is_floating_scalar(x)) and not is_below(own := f"{path}/{name}", state_roots):
            yield from _metrics_in(x, (*key, name), own, state_roots) if is_group else [((*key, name), x)]


def _with(node: Tree, key: _Key, value: Array) -> Tree:
    """Returns a copy of the containers with the value at this key, since the caller has the originals."""
    if not key:
        return value
    copy = node.copy()
    copy[key[0]] = _with(node[key[0]], key[1:], value)
    return copy


class ReturnedMetrics:
    """The floating scalars in the dicts that the calls of one update have returned."""

    def __init__(self) -> None:
        self._accumulator = Accumulator(("metrics",))  # One for all updates, since it compiles its sum.
        self.clear()

    def clear(self) -> None:
        self._calls: list[_Call] = []

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, outputs: Tree, read_size: Callable[[], PartSize], state_roots: Collection[str] = ()) -> None:
        """Notes a call. What lies at `state_roots` is training state, and no metric."""
        metrics: _Metrics = {}
        for place, part in enumerate(_parts(outputs)):
            path = "outputs" if part is outputs else f"outputs/{place}"
            metrics.update(_metrics_in(part, (place,), path, state_roots))
        self._calls.append((metrics, read_size))

    def entry(self, outputs: Tree, is_whole: bool) -> Tree:
        """Returns the update's `outputs`, given its last call's."""
        if not self._calls[-1][0]:
            return outputs
        return Lazy(functools.partial(_averaged, self._accumulator, outputs, self._calls)) if is_whole else _PARTIAL


def _averaged(accumulator: Accumulator, outputs: Tree, calls: list[_Call]) -> Tree:
    # What a later call was given to donate is a running value, whose last is the update's.
    keys = [key for key in calls[-1][0] if all(key in own and not _is_deleted(own[key]) for own, _ in calls)]
    accumulator.clear()
    for metrics, read_size in calls:
        accumulator.add({"metrics": [metrics[key] for key in keys]}, read_size)
    means = accumulator.result({})["metrics"]
    parts = _parts(outputs)
    for key, mean in zip(keys, means.compute() if type(means) is Lazy else means, strict=True):
        parts = _with(parts, key, mean)
    return type(outputs)(parts) if type(outputs) in (tuple, list) else parts[0]


def _is_deleted(x: Array) -> bool:
    return hasattr(x, "is_deleted") and bool(x.is_deleted())
