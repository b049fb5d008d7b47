"""The angle between one step's gradient and the next."""

from collections.abc import Callable
from typing import NamedTuple

import oscilloscope as osc
from measurements._define import check_key
from measurements._formulas import check_shapes, norm_and_scale, sum_of
from measurements._layers import Layers, Paths
from oscilloscope import logging
from oscilloscope.arrays import Array, Ops, Tree


def _cosine(ops: Ops, xs: list[Array], ys: list[Array]) -> Array:
    check_shapes(xs, ys, "the previous step")
    pairs: list[Array] = [ops.stored(x, y) for x, y in zip(xs, ys, strict=True)]
    # One type for all, since the scales suit the widest.
    pairs = list(zip(ops.floats([x for x, _ in pairs]), ops.floats([y for _, y in pairs]), strict=True))
    (x_length, x_scale), (y_length, y_scale) = (norm_and_scale(ops, list(side)) for side in zip(*pairs, strict=True))
    scaled = [(x / ops.asarray(x_scale, x.dtype), y / ops.asarray(y_scale, y.dtype)) for x, y in pairs]
    products = ops.floats([ops.real(ops.sum(x * ops.conj(y))) for x, y in scaled])
    return sum_of(products) / x_length / y_length


class _Memory(NamedTuple):
    step: int
    latest: dict[str, Array]
    previous: dict[str, Array] | None
    is_first: bool


class _SuccessiveCosine(osc.Stateful):
    compiled = True

    def __init__(self, key: str, layers: Layers) -> None:
        self._key = key
        self._layers = layers
        self._cosine = layers.jit(_cosine)

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return may_be_due(step + 1)

    def sample(self, state: osc.State) -> Tree:
        return self._layers.select(state[self._key], self._key)

    def update(self, memory: _Memory | None, step: int, sample: Tree) -> _Memory:
        previous = memory.latest if memory is not None and memory.step == step - 1 else None
        return _Memory(step, sample, previous, memory is None)

    def read(self, memory: _Memory) -> tuple[Tree, _Memory]:
        if memory.previous is not None:
            # Across a step on which layers were frozen or thawed, there are no two vectors of one space.
            alike = memory.latest.keys() == memory.previous.keys()
            return self._cosine(memory.latest, memory.previous) if alike else None, memory
        if not memory.is_first:
            logging.log_first_n(
                logging.WARNING,
                "successive_cosine records nothing at step %d, because it did not see the step before. Record every "
                "step, and use a trigger on steps or wrap it in a window.",
                1,
                memory.step,
            )
        return None, memory

    def save(self, memory: _Memory) -> Tree:
        return memory._asdict()

    def load(self, saved: Tree) -> _Memory:
        return _Memory(**saved)


def successive_cosine(
    key: str = "grads", per_layer: bool = False, *, paths: Paths = None, stacked: Paths = None
) -> osc.Stateful:
    """Measures the cosine between a tree on this step and on the step before. The arguments are those of `norm`.

    Formula: gₜ·gₜ₋₁ / (‖gₜ‖ ‖gₜ₋₁‖), which is NaN if either is zero. The first step has no value, nor has one
        whose paths differ from those of the step before.
    Reads: `key`, on each due step and the one before it.
    Cost: holds two copies of the tree, and makes one pass over them.
    """
    check_key(key)
    return _SuccessiveCosine(key, Layers(per_layer, paths, relative=True, stacked=stacked))
