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
    if isinstance(result, arrays.Conditional):
        return {path: arrays.Conditional(result.condition, x) for path, x in _flatten(result.value, keys).items()}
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
            vector, condition = _apart(x)
            x, last = arrays.Scalars(last.names, vector), parents.pop()
            x = x if condition is None else arrays.Conditional(condition, x)
        for key in parents:
            level = level.setdefault(key, {})
        level[last] = x
    return root.get("", {})


# A running result, and what rounding has dropped from it. Of a `Conditional`, the weight of its own samples follows.
_Running = tuple[Array, ...]
# A fold takes those two, the new sample and that sample's weight.
_Fold = Callable[[Ops, Array, Array, Array, Array], _Running]
_FOLDS: dict[str, _Fold] = {
    "mean": update_mean,
    "min": lambda ops, least, compensation, x, _: (0.0 - ops.maximum(-least, -x), compensation),
    "max": lambda ops, most, compensation, x, _: (ops.maximum(most, x), compensation),
}


def _apart(sample: Array) -> tuple[Array, Array | None]:
    """Returns a sample's array, and its condition if it has one."""
    return (sample.value, sample.condition) if isinstance(sample, arrays.Conditional) else (sample, None)


@jit_formula
def _start(ops: Ops, xs: list[Array]) -> list[_Running]:
    return [
        (x, ops.zeros_like(x), *([] if condition is None else [ops.asarray(condition, x.dtype)]))
        for sample, condition in map(_apart, xs)
        for x in ops.floats([sample])
    ]


def _advance(
    ops: Ops, fold: _Fold, decay: float, running: list[_Running], xs: list[Array], weight: Array
) -> list[_Running]:
    def advance(before: _Running, sample: Array, condition: Array | None) -> _Running:
        result, compensation, x = ops.floats([*before[:2], sample])
        if condition is None and len(before) == 2:
            return fold(ops, result, compensation, x, ops.asarray(weight, x.dtype))
        if condition is None or len(before) == 2:
            raise ValueError("A window needs a value to be a Conditional on every step, or on none.")
        total = ops.asarray(before[2], x.dtype) * decay + 1
        later, first = fold(ops, result, compensation, x, 1 / total), (x, ops.zeros_like(x))
        after = [ops.where(before[2] > 0, a, b) for a, b in zip(later, first, strict=True)]
        return tuple(ops.where(condition, a, b) for a, b in zip([*after, total], before, strict=True))

    samples = list(map(_apart, xs))
    check_shapes([x for x, _ in samples], [before[0] for before in running], "the window's earlier steps")
    return [advance(before, *sample) for before, sample in zip(running, samples, strict=True)]


def _result(running: _Running) -> Tree:
    return running[0] if len(running) == 2 else arrays.Conditional(running[2] > 0, running[0])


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
        total, xs = memory.total_weight * self._decay + 1, [flat[keys] for keys in memory.keys]
        running = self._advance(self._fold, self._decay, memory.running, xs, np.float64(1 / total))
        return _Memory(inner, memory.keys, running, total)

    def read(self, memory: _Memory) -> tuple[Tree, _Memory]:
        if not memory.total_weight:
            return None, memory
        result = _nest(memory.keys, list(map(_result, memory.running)))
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
        Steps that have no value do not count.
        The mean of a rate is the work over the time, and its extremes are the rates of the slowest and fastest step.
    Reads: what `measurement` reads, on every step. A string stands for that state entry.
    Cost: the measurement on every step, and one more dispatch. Memory does not grow with the window. The extremes of
        a rate wait for the device on every step.

    Examples:
        >>> scope = osc.MetricCallback()
        >>> scope.add_measurement("worst", osc.every(3), measurements.window("loss", "max"))
        >>> values = [scope.measure(step, {"loss": loss}) for step, loss in [(1, 2.0), (2, 7.0), (3, 1.0)]]
        >>> float(values[-1]["worst"])
        7.0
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
