"""The loss as a function of some of the parameters, for measurements that differentiate it."""

import functools
import zlib
from collections.abc import Callable

import numpy as np

import oscilloscope as osc
from measurements._define import Measurement, check_key, compiled
from measurements._layers import Layers, is_float
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree

_Loss = Callable[[Tree, Tree], Array]


def _hash(ops: Ops, x: Array) -> Array:
    """Applies the finalizer of MurmurHash3, which is a bijection of uint32."""
    x = (x ^ ops.shift_right(x, 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ ops.shift_right(x, 13)) * np.uint32(0xC2B2AE35)
    return x ^ ops.shift_right(x, 16)


class Objective:
    """`loss_fun` at the present parameters. Vectors are lists with an array for each of `paths`, all of one float type.

    Attributes:
        paths: The paths of the parameters that vary; the others are held fixed.
        point: The values of those parameters, in their own types.
        zero: The zero vector.
    """

    def __init__(
        self, ops: Ops, loss_fun: _Loss, params: Tree, batch: Tree, paths: tuple[str, ...], step: Array
    ) -> None:
        self.ops = ops
        self.batch = batch
        self.paths = paths
        self._loss_fun = loss_fun
        self._params = params
        self._step = ops.asarray(step, "uint32")
        found = arrays.leaves(params)
        self.point = [ops.differentiable(found[path]) for path in paths]
        self.zero = ops.floats([ops.zeros_like(x) for x in self.point])

    def _loss(self, batch: Tree, point: list[Array]) -> Array:
        loss = self._loss_fun(arrays.with_leaves(self._params, dict(zip(self.paths, point, strict=True))), batch)
        if not arrays.is_array(loss) or loss.shape != ():
            what = f"an array of shape {loss.shape}" if arrays.is_array(loss) else f"a {type(loss).__name__}"
            raise TypeError(f"loss_fun must return one scalar, the mean over the batch, but it returned {what}.")
        return loss

    def gradient(self, batch: Tree) -> list[Array]:
        return self.ops.floats(self.ops.grad(functools.partial(self._loss, batch), self.point))

    def hvp(self, vector: list[Array]) -> list[Array]:
        vector = [self.ops.asarray(v, x.dtype) for v, x in zip(vector, self.point, strict=True)]
        return self.ops.floats(self.ops.hvp(functools.partial(self._loss, self.batch), self.point, vector))

    def random_vector(self, seed: int, draw: Array) -> list[Array]:
        """Returns a vector of numbers uniform on (−1, 1).

        It is a hash of the seed, the step, the draw and each entry's path and position. So it is the same in every
        framework, and no generator of the user's is touched.
        """
        ops = self.ops
        key = _hash(ops, _hash(ops, self._step + np.uint32(0x9E3779B9)) + ops.asarray(draw, "uint32"))
        vector = []
        for path, zero in zip(self.paths, self.zero, strict=True):
            salt = _hash(ops, key ^ np.uint32(zlib.crc32(f"{seed}:{path}".encode())))
            bits = _hash(ops, _hash(ops, ops.positions(zero)) + salt)
            # Adding zero gives the vector the parameters' sharding.
            vector.append(zero + (ops.asarray(ops.shift_right(bits, 9), zero.dtype) + 0.5) * 2.0**-22 - 1.0)
        return vector

    def report(self, layers: Layers, formula: Callable[..., Tree], *vectors: list[Array]) -> Tree:
        """Applies `formula` to whole lists that run along `paths`, or to each layer's part of them."""
        return layers.apply(formula, *(dict(zip(self.paths, vector, strict=True)) for vector in vectors))

    def layer_names(self, layers: Layers) -> list[str]:
        return layers.split(dict(zip(self.paths, self.zero, strict=True)))

    def by_layer(self, layers: Layers, values: Array) -> Tree:
        """Names a vector that runs along `layer_names`."""
        names = self.layer_names(layers)
        return values[0] if names == [""] else self.ops.by_row(names, values)


def from_objective(formula: Callable[[Objective], Tree], layers: Layers, batch: str) -> Measurement:
    """Returns the measurement that applies `formula` to the state's "loss_fun", "params" and batch, compiled once."""
    check_key(batch)

    def run(loss_fun: _Loss, params: Tree, data: Tree, paths: tuple[str, ...], step: Array) -> Tree:
        ops = arrays.ops_for(params, data)
        with np.errstate(all="ignore"):
            return formula(Objective(ops, loss_fun, params, data, paths, step))

    once = arrays.jit(run)

    @compiled
    def measure(state: osc.State) -> Tree:
        params, step = state["params"], state["step"]
        found = layers.select(params, "params")
        if any("complex" in x.dtype.name for x in found.values()):
            raise TypeError("Curvature and noise need real parameters. Leave the complex ones out with `paths`.")
        paths = tuple(sorted(path for path, x in found.items() if is_float(x)))
        if not paths:
            raise TypeError("'params' holds no floating-point array to differentiate with respect to.")
        # A Python number would be fixed at compilation.
        if numbers := {path: found[path] for path in paths if isinstance(found[path], float)}:
            params = arrays.with_leaves(params, numbers)
        step = np.uint32(step % 2**32) if isinstance(step, int) else step
        return once(state["loss_fun"], params, state[batch], paths, step)

    return measure
