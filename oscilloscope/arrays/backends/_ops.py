"""The array operations over which a formula is written once, and their NumPy form."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType

import numpy as np

from oscilloscope.arrays._trees import map_arrays
from oscilloscope.arrays._types import Array, DType, Tree
from oscilloscope.arrays.backends._foreign import converted, unmasked

Arrays = list[Array]
# Up to this size, copying an array into a stack costs less than starting a kernel for it.
_MAX_STACKED = 2**13
_MIN_GROUP = 4


def float_type(dtypes: Sequence[DType]) -> str:
    """Returns the name of the narrowest float type, float32 at least, that suits all of these."""
    wide = any(dtype.itemsize >= (16 if dtype.kind == "c" else 8) for dtype in dtypes)
    if any(dtype.kind == "c" for dtype in dtypes):
        return "complex128" if wide else "complex64"
    return "float64" if wide else "float32"


class Ops:
    """The array operations that differ between frameworks, under one set of names. Get one from `ops_for`.

    Reductions cover the whole array unless an axis is given, and never flatten it, so a sharded array stays where it
    is. Only `asarray`, `floats`, `stored` and `size` take sparse tensors.
    """

    _xp: ModuleType = np

    def asarray(self, x: Array, dtype: DType = None) -> Array:
        """Returns a dense array of this framework; `dtype` is a name, or the dtype of another array. Masked is NaN."""
        x = self._xp.asarray(unmasked(converted(x)))
        return x if dtype is None else x.astype(dtype)

    def floats(self, xs: Sequence[Array]) -> Arrays:
        """Returns dense arrays of one float type, which is float32 at least."""
        xs = [self.asarray(x) for x in xs]
        dtype = float_type([x.dtype for x in xs])
        return [x.astype(dtype, copy=False) for x in xs]

    def stored(self, *xs: Array) -> Arrays:
        """Returns `floats` of arrays of one shape, perhaps without entries that are zero in all of them.

        Repeated indices of a sparse tensor are summed, and it is not made dense unless another of `xs` is.
        """
        return self.floats(xs)

    def size(self, x: Array, axis: int | None = None) -> Array:
        """Returns the number of entries, or one axis's length: an int, or a tensor if a graph does not know it."""
        return math.prod(x.shape) if axis is None else x.shape[axis]

    def sum(self, x: Array, axis: int | Sequence[int] | None = None) -> Array:
        """Returns the sum over some axes, or over all."""
        return self._xp.sum(x, axis=axis)

    def max(self, x: Array, axis: int | Sequence[int] | None = None) -> Array:
        """Returns the largest entry: NaN if any is, and −inf if there is none."""
        return self._xp.max(x, axis=axis, initial=-math.inf)

    def count(self, masks: Sequence[Array]) -> Array:
        """Returns how many entries of these arrays are true."""
        return sum(self._xp.sum(mask, dtype=self._counter(masks)) for mask in masks)

    def bincount(self, indices: Sequence[Array], length: int) -> Array:
        """Returns how often each integer below `length` occurs in these arrays, which must hold no others."""
        return sum(np.bincount(x.ravel(), minlength=length) for x in indices)

    def _counter(self, xs: Sequence[Array]) -> str:
        return "int64"

    def abs(self, x: Array) -> Array:
        """Returns the magnitude of each entry."""
        return self._xp.abs(x)

    def real(self, x: Array) -> Array:
        """Returns the real part."""
        return self._xp.real(x)

    def conj(self, x: Array) -> Array:
        """Returns the complex conjugate, which for a real array is itself."""
        return self._xp.conj(x) if self.is_complex(x) else x

    def is_complex(self, x: Array) -> bool:
        """Returns whether the array's type is complex."""
        return bool(x.dtype.kind == "c")

    def sqrt(self, x: Array) -> Array:
        """Returns the square root of each entry."""
        return self._xp.sqrt(x)

    def exp(self, x: Array) -> Array:
        """Returns e to the power of each entry."""
        return self._xp.exp(x)

    def log(self, x: Array) -> Array:
        """Returns the natural logarithm of each entry."""
        return self._xp.log(x)

    def bits(self, x: Array) -> Array:
        """Returns the bits of float32 or float64 entries, as signed integers of that width."""
        return x.view(f"int{8 * x.dtype.itemsize}")

    def isfinite(self, x: Array) -> Array:
        """Returns, for each entry, whether it is neither NaN nor infinite."""
        return self._xp.isfinite(x)

    def maximum(self, x: Array, y: Array) -> Array:
        """Returns the larger of each pair of entries."""
        return self._xp.maximum(x, y)

    def where(self, condition: Array, x: Array, y: Array) -> Array:
        """Returns `x` where the condition holds, and `y` elsewhere."""
        return self._xp.where(condition, x, y)

    def stack(self, xs: Sequence[Array]) -> Array:
        """Joins arrays along a new first axis."""
        return self._xp.stack(xs)

    def concat(self, xs: Sequence[Array], axis: int = 0) -> Array:
        """Joins arrays along an axis that they have."""
        return self._xp.concatenate(xs, axis)

    def reshape(self, x: Array, shape: Sequence[Array]) -> Array:
        """Returns the entries in another shape, of which one size may be -1."""
        return self._xp.reshape(x, shape)

    def transpose(self, x: Array, axes: Sequence[int]) -> Array:
        """Returns the array with its axes in this order."""
        return self._xp.transpose(x, axes)

    def map_rows(self, function: Callable[..., Tree], *xs: Array) -> Tree:
        """Applies pure array code to each row of some arrays, compiling it once, and stacks the trees that it gives."""
        return map_arrays(lambda *column: self.stack(column), *map(function, *xs))

    def each(self, function: Callable[..., Tree], *lists: Sequence[Array]) -> list[Tree]:
        """Returns `list(map(function, *lists))`, for pure array code. Small arrays may be done together."""
        rows = list(zip(*lists, strict=True))
        groups: dict[Hashable, list[int]] = {}
        for index, row in enumerate(rows):
            is_small = all(self._can_stack(x) and math.prod(x.shape) <= _MAX_STACKED for x in row)
            groups.setdefault(tuple((tuple(x.shape), x.dtype) for x in row) if is_small else index, []).append(index)
        results: dict[int, Tree] = {}
        for group in groups.values():
            if len(group) < _MIN_GROUP:
                results |= {index: function(*rows[index]) for index in group}
            else:
                columns = [[column[index] for index in group] for column in lists]
                results.update(zip(group, self._each_stacked(function, list(columns)), strict=True))
        return [results[index] for index in range(len(rows))]

    def _can_stack(self, x: Array) -> bool:
        return False

    def _each_stacked(self, function: Callable[..., Tree], columns: list[Sequence[Array]]) -> list[Tree]:
        """Is `each` for columns whose arrays are alike."""
        return list(map(function, *columns))

    def by_name(self, values: dict[str, Array]) -> Mapping[str, Array]:
        """Returns the same mapping, in the form that is cheapest to return from compiled code and to record."""
        return values

    def by_row(self, names: Sequence[str], stacked: Tree) -> Mapping[str, Tree]:
        """Returns a mapping from each name to its row of a tree's arrays, in a form like that of `by_name`."""
        return {name: map_arrays(operator.itemgetter(row), stacked) for row, name in enumerate(names)}

    def zeros_like(self, x: Array) -> Array:
        """Returns zeros of the same shape and type."""
        return self._xp.zeros_like(x)

    def arange(self, count: Array) -> Array:
        """Returns the integers from 0 to below `count`."""
        return self._xp.arange(count)

    def positions(self, x: Array) -> Array:
        """Returns an array shaped like `x` that numbers its entries in row-major order, as uint32."""
        return self._xp.arange(x.size, dtype="uint32").reshape(x.shape)

    def shift_right(self, x: Array, bits: int) -> Array:
        """Returns integers without their lowest bits."""
        return x >> bits

    def take(self, x: Array, rows: Array) -> Array:
        """Returns `x[rows]`, for an array of integers."""
        return self.asarray(x)[rows]

    def gram(self, x: Array, axis: int) -> Array:
        """Returns the smaller of MᴴM and MMᴴ, where M has a column for each index of `axis`, and rows for the rest."""
        others = [other for other in range(len(x.shape)) if other != axis]
        rows = [x.shape[other] for other in others]
        if None in (*rows, x.shape[axis]) or math.prod(rows) >= x.shape[axis]:
            return self._contract(self.conj(x), x, others)
        size = math.prod(rows)
        return self.reshape(self._contract(x, self.conj(x), [axis]), [size, size])

    def _contract(self, x: Array, y: Array, axes: list[int]) -> Array:
        return np.tensordot(x, y, (axes, axes))

    def eigvalsh(self, matrix: Array) -> Array:
        """Returns the eigenvalues of a finite symmetric or Hermitian matrix."""
        return self._xp.linalg.eigvalsh(matrix)

    def cond(self, condition: Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
        """Calls one of two functions, whose results have the same shapes and types, as a boolean scalar decides."""
        return if_true() if condition else if_false()

    def loop(self, count: Array, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
        """Repeats `carry = body(index, carry)`, compiling the body once. The index is an int32."""
        for index in range(count):
            carry = body(np.int32(index), carry)
        return carry

    def vmap(self, function: Callable[[Array], Arrays], xs: Array) -> Arrays:
        """Applies `function` to all rows of `xs` at once, and stacks each of its results."""
        return [self.stack(column) for column in zip(*map(function, xs), strict=True)]

    def differentiable(self, x: Array) -> Array:
        """Returns `x` in a form that `grad` takes. A TensorFlow variable stays itself."""
        return self.asarray(x)

    def grad(self, function: Callable[[Arrays], Array], xs: Arrays) -> Arrays:
        """Returns the dense gradient of a scalar function of a list of arrays."""
        raise TypeError(
            "NumPy cannot differentiate, and the parameters and the batch hold only NumPy arrays. Give the parameters "
            "as JAX arrays or TensorFlow tensors, with a loss function written in that framework."
        )

    def hvp(self, function: Callable[[Arrays], Array], xs: Arrays, vector: Arrays) -> Arrays:
        """Returns the product of the function's Hessian at `xs` with a vector that has the shapes and types of `xs`."""

        def slope(at: Arrays) -> Array:
            return sum(self.sum(g * v) for g, v in zip(self.grad(function, at), vector, strict=True))

        return self.grad(slope, xs)

    def device_memory(self, xs: Sequence[Array]) -> dict[str, dict[str, int]]:
        """Returns the bytes "in_use" and their "peak" on each device that holds one of `xs` and reports them."""
        return {}
