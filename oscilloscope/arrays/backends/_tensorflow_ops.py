"""The array operations in TensorFlow."""

import contextvars
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, DType, Tree
from oscilloscope.arrays.backends._foreign import converted, unmasked
from oscilloscope.arrays.backends._ops import Arrays, Ops, float_type

SPARSE = (tf.IndexedSlices, tf.SparseTensor)
_is_vectorising = contextvars.ContextVar("is_vectorising", default=False)


def _as_slices(x: Array) -> Array:
    """Returns a sparse tensor as slices of its flattened self."""
    if isinstance(x, tf.IndexedSlices):
        return x
    strides = tf.math.cumprod(x.dense_shape, exclusive=True, reverse=True)
    return tf.IndexedSlices(x.values, tf.reduce_sum(x.indices * strides, 1), tf.reduce_prod(x.dense_shape)[None])


def _merge_rows(slices: Sequence[Array], values: Arrays) -> Arrays:
    """Sums repeated rows, giving an index the same row in every result. Spare rows are zero."""
    indices = tf.concat([tf.cast(x.indices, tf.int64) for x in slices], 0)
    # tf.unique would be shorter, but the shape of its result depends on the data, which XLA handles poorly.
    order = tf.argsort(indices)
    ascending = tf.gather(indices, order)
    is_new = ascending != tf.concat([ascending[:1], ascending], 0)[:-1]
    rows = tf.gather(tf.cumsum(tf.cast(is_new, tf.int32)), tf.math.invert_permutation(order))
    length = tf.size(indices, tf.int64)
    if slices[0].dense_shape is not None:  # So a spare row always stands for one that really is zero.
        length = tf.minimum(length, tf.cast(slices[0].dense_shape[0], tf.int64))
    parts = tf.split(rows, tf.stack([tf.size(x.indices) for x in slices]), num=len(slices))
    return [tf.math.unsorted_segment_sum(x, part, length) for x, part in zip(values, parts, strict=True)]


def _check_gradients(xs: Arrays, gradients: Arrays, read: Sequence[Array]) -> None:
    """Refuses a function that reads variables where it was given copies of them, since its gradient would be wrong."""
    own = {id(x) for x in xs}
    # A variable that was an argument of a tf.function is a stand-in, with a symbolic handle.
    copies = [x for x in xs if not isinstance(x, tf.Variable) or tf.is_symbolic_tensor(getattr(x, "handle", None))]
    for variable in read:
        if id(variable) not in own and any(variable.shape.is_compatible_with(x.shape) for x in copies):
            raise ValueError(
                f"The loss function reads the variable {variable.name!r}, but the parameters hold tensors, not that "
                "variable. Put the variables themselves in the parameters, or compute the loss from its argument."
            )
    if all(gradient is None for gradient in gradients):
        raise ValueError("The loss function does not depend on the parameters, or not through TensorFlow operations.")


class TensorFlowOps(Ops):
    def asarray(self, x: Array, dtype: DType = None) -> Array:
        if isinstance(x, tf.SparseTensor):
            x = tf.scatter_nd(x.indices, x.values, x.dense_shape)
        x = tf.convert_to_tensor(x if tf.is_tensor(x) else np.asarray(unmasked(converted(x))))
        return x if dtype is None else tf.cast(x, dtype)

    def floats(self, xs: Sequence[Array]) -> Arrays:
        xs = [self.asarray(x) for x in xs]
        dtype = float_type([np.dtype(x.dtype.as_numpy_dtype) for x in xs])
        return [tf.cast(x, dtype) for x in xs]

    def stored(self, *xs: Array) -> Arrays:
        if not any(all(isinstance(x, cls) for x in xs) for cls in SPARSE):
            return self.floats(xs)
        slices = [_as_slices(x) for x in xs]
        return _merge_rows(slices, self.floats([x.values for x in slices]))

    def size(self, x: Array, axis: int | None = None) -> Array:
        if isinstance(x, SPARSE):
            if x.dense_shape is None:
                raise ValueError("This needs the size of an IndexedSlices that has no dense_shape. Give it one.")
            shape = tf.cast(x.dense_shape, tf.int64)
            return tf.reduce_prod(shape) if axis is None else shape[axis]
        known = tf.TensorShape(x.shape)
        if axis is None:
            return math.prod(known) if known.is_fully_defined() else tf.size(x, tf.int64)
        return tf.shape(x, tf.int64)[axis] if known.rank is None or known[axis] is None else known[axis]

    def sum(self, x: Array, axis: int | Sequence[int] | None = None) -> Array:
        return tf.reduce_sum(x, axis)

    def max(self, x: Array, axis: int | Sequence[int] | None = None) -> Array:
        # Whether reduce_max passes NaN on depends on the device and the compiler.
        return tf.where(tf.reduce_any(tf.math.is_nan(x), axis), tf.constant(math.nan, x.dtype), tf.reduce_max(x, axis))

    def count(self, masks: Sequence[Array]) -> Array:
        return tf.add_n([tf.reduce_sum(tf.cast(mask, tf.int64)) for mask in masks])

    def bincount(self, indices: Sequence[Array], length: int) -> Array:
        return tf.add_n([tf.math.unsorted_segment_sum(tf.ones_like(x, tf.int64), x, length) for x in indices])

    def abs(self, x: Array) -> Array:
        return tf.abs(x)

    def real(self, x: Array) -> Array:
        return tf.math.real(x)

    def conj(self, x: Array) -> Array:
        return tf.math.conj(x)

    def is_complex(self, x: Array) -> bool:
        return bool(x.dtype.is_complex)

    def sqrt(self, x: Array) -> Array:
        return tf.sqrt(x)

    def exp(self, x: Array) -> Array:
        return tf.exp(x)

    def log(self, x: Array) -> Array:
        return tf.math.log(x)

    def bits(self, x: Array) -> Array:
        return tf.bitcast(x, f"int{8 * x.dtype.size}")

    def isfinite(self, x: Array) -> Array:
        return tf.math.is_finite(x)

    def maximum(self, x: Array, y: Array) -> Array:
        return tf.where(tf.math.is_nan(x) | (x > y), x, y)

    def where(self, condition: Array, x: Array, y: Array) -> Array:
        return tf.where(condition, x, y)

    def stack(self, xs: Sequence[Array]) -> Array:
        return tf.stack(xs)

    def concat(self, xs: Sequence[Array], axis: int = 0) -> Array:
        return tf.concat(list(xs), axis)

    def reshape(self, x: Array, shape: Sequence[Array]) -> Array:
        return tf.reshape(x, [tf.cast(size, tf.int64) if tf.is_tensor(size) else np.int64(size) for size in shape])

    def transpose(self, x: Array, axes: Sequence[int]) -> Array:
        return tf.transpose(x, axes)

    def map_rows(self, function: Callable[..., Tree], *xs: Array) -> Tree:
        # Not vectorized_map, which lacks rules for much, and runs both branches of a condition.
        first, skeleton = split(function(*(x[0] for x in xs)))
        if not first:
            return skeleton.fill([])
        specs = [tf.TensorSpec.from_tensor(self.asarray(x)) for x in first]

        def apply(row: Arrays) -> Arrays:
            return [self.asarray(x) for x in split(function(*row))[0]]

        return skeleton.fill(tf.map_fn(apply, [self.asarray(x) for x in xs], fn_output_signature=specs))

    def by_row(self, names: Sequence[str], stacked: Tree) -> Mapping[str, Tree]:
        columns, skeleton = split(stacked)
        rows = zip(*(tf.unstack(x, len(names)) for x in columns), strict=True)
        return {name: skeleton.fill(row) for name, row in zip(names, rows, strict=True)}

    def _can_stack(self, x: Array) -> bool:
        is_dense = isinstance(x, tf.Tensor | tf.Variable) and x.shape.is_fully_defined()
        return is_dense and not tf.executing_eagerly() and not _is_vectorising.get()

    def _each_stacked(self, function: Callable[..., Tree], columns: list[Sequence[Array]]) -> list[Tree]:
        skeletons, count = [], len(columns[0])

        def flat(row: Arrays) -> Arrays:
            tensors, skeleton = split(function(*row), tf.is_symbolic_tensor)
            skeletons.append(skeleton)
            return tensors

        token = _is_vectorising.set(True)
        try:
            stacked = tf.vectorized_map(flat, list(map(tf.stack, columns)), warn=False)
        finally:
            _is_vectorising.reset(token)
        results = [tf.unstack(x, count) for x in stacked]
        return [skeletons[0].fill([result[place] for result in results]) for place in range(count)]

    def zeros_like(self, x: Array) -> Array:
        return tf.zeros_like(x)

    def arange(self, count: Array) -> Array:
        return tf.range(count)

    def positions(self, x: Array) -> Array:
        return tf.cast(tf.reshape(tf.range(tf.size(x, tf.int64)), tf.shape(x)), tf.uint32)

    def shift_right(self, x: Array, bits: int) -> Array:
        return tf.bitwise.right_shift(x, tf.constant(bits, x.dtype))

    def take(self, x: Array, rows: Array) -> Array:
        return tf.gather(self.asarray(x), rows)

    def _contract(self, x: Array, y: Array, axes: list[int]) -> Array:
        return tf.tensordot(x, y, (axes, axes))

    def eigvalsh(self, matrix: Array) -> Array:
        return tf.linalg.eigvalsh(matrix)

    def cond(self, condition: Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
        if _is_vectorising.get():  # TensorFlow would sort the rows by their branch, with shapes that XLA refuses.
            return tf.nest.map_structure(functools.partial(tf.where, condition), if_true(), if_false())
        return tf.cond(condition, if_true, if_false)

    def loop(self, count: Array, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
        def advance(index: Array, before: Tree) -> Tree:
            after = tf.nest.map_structure(lambda x, old: tf.ensure_shape(x, old.shape), body(index, before), before)
            return index + 1, after

        count = tf.cast(count, tf.int32)
        start = (tf.constant(0), carry)
        return tf.while_loop(lambda index, _: index < count, advance, start, parallel_iterations=1)[1]

    def vmap(self, function: Callable[[Array], Arrays], xs: Array) -> Arrays:
        return list(tf.vectorized_map(function, xs, warn=False))

    def differentiable(self, x: Array) -> Array:
        return x if isinstance(x, tf.Variable) else self.asarray(x)

    def grad(self, function: Callable[[Arrays], Array], xs: Arrays) -> Arrays:
        with tf.GradientTape() as tape:
            tape.watch(xs)
            result = function(xs)
        read = tape.watched_variables()
        gradients = tape.gradient(result, xs)
        _check_gradients(xs, gradients, read)
        return self._dense(gradients, xs)

    def hvp(self, function: Callable[[Arrays], Array], xs: Arrays, vector: Arrays) -> Arrays:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(xs)
            gradients = self.grad(function, xs)
        return self._dense(tape.gradient(gradients, xs, output_gradients=vector), xs)

    def _dense(self, gradients: Arrays, xs: Arrays) -> Arrays:
        pairs = zip(gradients, xs, strict=True)
        return [tf.zeros_like(x) if g is None else tf.ensure_shape(self.asarray(g), x.shape) for g, x in pairs]

    def device_memory(self, xs: Sequence[Array]) -> dict[str, dict[str, int]]:
        copies = [copy for x in xs for copy in (x.values if isinstance(x, tf.distribute.DistributedValues) else [x])]
        specs = [tf.DeviceSpec.from_string(x.device) for x in copies if tf.is_tensor(x)]
        names = sorted({f"{s.device_type}:{s.device_index}" for s in specs if s.device_type in ("GPU", "TPU")})
        stats = {name.lower().replace(":", "_"): tf.config.experimental.get_memory_info(name) for name in names}
        return {name: {"in_use": found["current"], "peak": found["peak"]} for name, found in stats.items()}
