"""Summaries of a measurement over many steps, accumulated on the device."""

import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

import oscilloscope as osc
from measurements._define import Measurement, check_choice, jit_formula
from measurements._formulas import check_shapes, update_mean
from measurements._health import value
from measurements._layers import as_numbers
from measurements._rates import Throughput
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree

Source = str | Measurement | osc.Stateful
_Keys = tuple[Hashable, ...]
_Flat = dict[_Keys, Array]


class _Names(NamedTuple):
    """The last key of a vector that holds `Scalars`, which stays whole so that it stays on the device."""

    names: tuple[str, ...]


def _flatten(result: Tree, keys: _Keys = ()) -> _Flat:
    if result is None:
        return {}
    if isinstance(result, arrays.Scalars):
        return {(*keys, _Names(result.names)): result.vector}
    if isinstance(result, Mapping):
        return {path: x for key, child in result.items() for path, x in _flatten(child, (*keys, key)).items()}
    if (array := as_numbers(result)) is not None:
        return {keys: array}
    raise TypeError(f"A window combines numbers and arrays, but its measurement gave a {type(result).__name__}.")


def _nest(keys: list[_Keys], values: list[Array]) -> Tree:
    root: dict[Hashable, Tree] = {}
    for path, x in zip(keys, values, strict=True):
        level = root
        *parents, last = ("", *path)
        if isinstance(last, _Names):
            x, last = arrays.Scalars(last.names, x), parents.pop()
        for key in parents:
            level = level.setdefault(key, {})
        level[last] = x
    return root.get("", {})


# A running result, and what rounding has dropped from it.
_Running = tuple[Array, Array]
# A fold takes those two, the new sample and that sample's weight.
_Fold = Callable[[Ops, Array, Array, Array, Array], _Running]
_FOLDS: dict[str, _Fold] = {
    "mean": update_mean,
    "min": lambda ops, least, compensation, x, _: (0.0 - ops.maximum(-least, -x), compensation),
    "max": lambda ops, most, compensation, x, _: (ops.maximum(most, x), compensation),
}


@jit_formula
def _start(ops: Ops, xs: list[Array]) -> list[_Running]:
    return [(x, ops.zeros_like(x)) for sample in xs for x in ops.floats([sample])]


def _advance(ops: Ops, fold: _Fold, running: list[_Running], xs: list[Array], weight: Array) -> list[_Running]:
    check_shapes(xs, [result for result, _ in running], "the window's earlier steps")
    groups = [ops.floats([*pair, x]) for pair, x in zip(running, xs, strict=True)]
    return [fold(ops, result, compensation, x, ops.asarray(weight, x.dtype)) for result, compensation, x in groups]


class _Memory(NamedTuple):
    inner: Tree
    keys: list[_Keys]
    running: list[_Running]
    total_weight: float


class _Window(osc.Stateful):
    def __init__(self, source: Source, reduce: str, decay: float, restart: bool) -> None:
        source = value(source) if isinstance(source, str) else source
        if not isinstance(source, osc.Stateful) and not callable(source):
            raise TypeError(f"Expected a measurement or the name of a state entry, not {source!r}.")
        self._inner = source if isinstance(source, osc.Stateful) else None
        self._sample = source.sample if isinstance(source, osc.Stateful) else source
        self._reduce, self._fold = reduce, _FOLDS[reduce]
        self._advance = jit_formula(_advance)  # Shared, a TensorFlow graph would forget the shapes that differ.
        self._decay = decay
        self._restart = restart
        self.compiled = getattr(source, "compiled", False) is True
        self.timed = self._inner is not None and self._inner.timed
        self._times_each_step = getattr(source, "_times_each_step", False)

    def initial(self) -> _Memory:
        return _Memory(None if self._inner is None else self._inner.initial(), [], [], 0.0)

    def sample(self, state: osc.State) -> Tree:
        return self._sample(state)

    def update(self, memory: _Memory, step: int, sample: Tree) -> _Memory:
        inner = memory.inner
        if self._inner is not None:
            sample, inner = self._inner.read(self._inner.update(inner, step, sample))
        if sample is None:
            return memory._replace(inner=inner)
        flat = _flatten(sample)
        if not memory.total_weight:
            return _Memory(inner, list(flat), _start(list(flat.values())), 1.0)
        if changed := flat.keys() ^ set(memory.keys):
            names = sorted("/".join(map(str, keys)) for keys in changed)
            raise ValueError(f"A window needs the same keys on every step, but these came or went: {names}.")
        total = memory.total_weight * self._decay + 1
        running = self._advance(self._fold, memory.running, [flat[keys] for keys in memory.keys], np.float64(1 / total))
        return _Memory(inner, memory.keys, running, total)

    def read(self, memory: _Memory) -> tuple[Tree, _Memory]:
        if not memory.total_weight:
            return None, memory
        result = _nest(memory.keys, [result for result, _ in memory.running])
        return result, _Memory(memory.inner, [], [], 0.0) if self._restart else memory

    def save(self, memory: _Memory) -> Tree:
        # The names of `Scalars` are a list, which no key of a mapping can be.
        keys = [[list(key.names) if isinstance(key, _Names) else key for key in path] for path in memory.keys]
        inner = None if self._inner is None else self._inner.save(memory.inner)
        return self._reduce, inner, keys, memory.running, memory.total_weight

    def load(self, saved: Tree) -> _Memory:
        reduce, inner, keys, running, total_weight = saved
        if reduce != self._reduce:
            raise ValueError(f"it was a window's {reduce!r}, and is now its {self._reduce!r}")
        paths = [tuple(_Names(tuple(key)) if isinstance(key, list) else key for key in path) for path in keys]
        return _Memory(None if self._inner is None else self._inner.load(inner), paths, running, total_weight)


def window(measurement: Source, reduce: str = "mean") -> osc.Stateful:
    """Measures the "mean", "min" or "max" of a measurement over the steps since its last report.

    Formula: `reduce` over those steps, for each key and each entry of the value. A NaN on any of them gives NaN.
        The mean of a rate is the work over the time, and its extremes are the rates of the slowest and fastest step.
    Reads: what `measurement` reads, on every step. A string stands for that state entry.
    Cost: the measurement on every step, and one more dispatch. Memory does not grow with the window. The extremes of
        a rate wait for the device on every step.
    """
    check_choice(reduce, _FOLDS, "reduce")
    if not isinstance(measurement, Throughput):
        return _Window(measurement, reduce, 1.0, True)
    if reduce != "mean":
        return _Window(measurement.of_each_step(), reduce, 1.0, True)
    return measurement  # It is the work over the time of those steps already.


def moving_average(measurement: Source, decay: float = 0.99, *, restart: bool = False) -> osc.Stateful:
    """Measures the exponential moving average of a measurement. With `restart`, it begins afresh after each report.

    Formula: Σ decayᵏ·xₜ₋ₖ / Σ decayᵏ, so early values are not biased towards zero. Of a rate, it is that average of
        the work over that of the time.
    Reads: what `measurement` reads, on every step. A string stands for that state entry.
    Cost: the measurement on every step, and one more dispatch.
    """
    if not isinstance(decay, numbers.Real) or not 0 < float(decay) < 1:
        raise ValueError(f"`decay` must be a number above 0 and below 1, not {decay!r}.")
    if isinstance(measurement, Throughput):
        return measurement.averaged(float(decay), restart)
    return _Window(measurement, "mean", float(decay), restart)
