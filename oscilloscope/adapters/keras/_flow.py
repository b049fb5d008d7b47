"""Records the operations of a TensorFlow step, eager or traced, to tell afterwards what became of a tensor."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from oscilloscope.adapters.keras import _tensorflow_internals
from oscilloscope.adapters.keras._tensorflow_internals import tensor_id
from oscilloscope.arrays import Array, Tree

# Larger operands are no factors, and are not held, so that an eager step frees them as usual.
_MAX_HELD = 1024
_SAME = frozenset(["Identity", "Cast", "StopGradient", "EnsureShape", "CheckNumerics"])
_SHAPES = frozenset(["Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"])
_SUMS = frozenset(["Add", "AddV2", "AddN", "Sub", "Neg"])
# How sparse gradients are added and made dense.
_MOVES = frozenset(["ConcatV2", "UnsortedSegmentSum", "Reshape"])
_CLIPS = frozenset(["Maximum", "Minimum", "ClipByValue"])
_READS = frozenset(["ReadVariableOp", "ResourceGather"])
_POWERS = {"Mul": 1, "RealDiv": -1, "DivNoNan": -1}
_PURE = frozenset([*_SUMS, *_POWERS, "Reciprocal", "Maximum", "StridedSlice", "Shape", "Size", "Sum", "Pack"])


class Operation(NamedTuple):
    """One operation, with its tensors by their ids. `held` has the operands that are small, and None for the rest."""

    type: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    held: tuple[Array | None, ...]
    rank: int | None
    is_float: bool
    is_taped: bool
    axis: int


class Term(NamedTuple):
    """A factor: a scalar, or one entry of an array, to the power of 1 or -1."""

    x: Array
    power: int
    entry: int = 0


class Multiple(NamedTuple):
    """How a tensor holds a source. Signs are ignored.

    Attributes:
        terms: What the source was multiplied by; None if it is there in several ways.
        is_linear: If false, the tensor was only computed from that multiple, as a norm is.
        is_clipped: Whether clipping has begun, so that further factors belong to that.
        row: If it is one row of a stack: the axis, the index and the number of rows.
    """

    terms: tuple[Term, ...] | None = ()
    is_linear: bool = True
    is_clipped: bool = False
    row: tuple[int, int, int] | None = None

    def key(self) -> Hashable:
        return None if self.terms is None else tuple((size_key(x.x), x.power, x.entry) for x in self.terms)


Holds: TypeAlias = dict[Hashable, Multiple]
_UNKNOWN = Multiple(None)


class Flow:
    """The operations of one run or trace of a step, except while `is_paused`."""

    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self.operations: list[Operation] = []
        self._is_paused, self._first_id = is_paused, _tensorflow_internals.next_tensor_id()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _tensorflow_internals.on_each_operation(self._record):
            yield

    def _record(self, kind: str, inputs: Sequence[Array], attrs: Tree, outputs: Sequence[Array]) -> None:
        if self._is_paused():
            return
        first = outputs[0] if outputs and isinstance(outputs[0], tf.Tensor) else None
        has_factor = kind in _POWERS or kind in ("Sum", "Mean", "Maximum")
        axis = attrs[list(attrs).index("axis") + 1] if kind == "Pack" and "axis" in attrs else 0
        self.operations.append(
            Operation(
                kind,
                tuple(map(tensor_id, inputs)),
                tuple(map(tensor_id, outputs)),
                tuple(x if has_factor and _is_small(x) else None for x in inputs),
                None if first is None else first.shape.rank,
                first is not None and first.dtype.is_floating,
                _tensorflow_internals.is_taping(),
                getattr(axis, "i", axis),
            )
        )

    @functools.cached_property
    def _uses(self) -> dict[int | None, list[Operation]]:
        uses = collections.defaultdict(list)
        for operation in (x for x in self.operations if x.type not in _SHAPES):
            for key in operation.inputs:
                uses[key].append(operation)
        return uses

    @functools.cached_property
    def weights(self) -> set[int | None]:
        """The handles of the variables that were read under a tape."""
        return {x.inputs[0] for x in self.operations if x.type in _READS and x.is_taped}

    @functools.cached_property
    def _carried(self) -> set[int | None]:
        """The arrays that may hold the gradients of earlier calls: those from before the step, other than weights."""
        used = (key for x in self.operations for key in x.inputs)
        found: set[int | None] = {key for key in used if key is not None and key < self._first_id}
        for x in self.operations:
            if x.type in _READS:
                found.update(x.outputs if x.rank and x.inputs[0] not in self.weights else ())
            elif x.type in _SAME | _SUMS or x.type in _POWERS:
                arrays = (key for key, held in zip(x.inputs, x.held, strict=True) if held is None or held.shape.rank)
                found.update(x.outputs if x.rank and not found.isdisjoint(arrays) else ())
        return found

    def is_rectified(self, x: Array) -> bool:
        """Returns whether a tensor goes into a ReLU and nothing else. Ask only once the step has ended."""
        found, pending = False, [tensor_id(x)]
        while pending:
            for use in self._uses.get(pending.pop(), ()):
                if use.type in _SAME:
                    pending += use.outputs
                elif use.type in ("Relu", "Relu6") or (use.type == "Maximum" and any(map(_is_zero, use.held))):
                    found = True
                else:
                    return False
        return found

    def follow(self, sources: Mapping[int | None, Hashable]) -> dict[int | None, Holds]:
        """Returns how each tensor holds some sources, given the source that each of a few tensors is."""
        facts: dict[int | None, Holds] = {key: {source: Multiple()} for key, source in sources.items()}
        for operation in self.operations:
            given = [facts.get(key, {}) for key in operation.inputs]
            if any(given) and operation.type not in _SHAPES:
                holds = _rule(operation, given)
                others = (key for key, own in zip(operation.inputs, given, strict=True) if not own)
                # Under accumulation over calls, the caller knows the call's share, and must not get it twice.
                if operation.type in (*_SUMS, "Pack") and not self._carried.isdisjoint(others):
                    holds = {source: _UNKNOWN if x.is_linear else x for source, x in holds.items()}
                facts.update({key: holds | facts.get(key, {}) for key in operation.outputs if key is not None})
        return facts


def _is_small(x: Array) -> bool:
    return isinstance(x, tf.Tensor) and 0 < (x.shape.num_elements() or 0) <= _MAX_HELD


def _is_zero(x: Array | None) -> bool:
    return x is not None and size_key(x) == 0


def _is_linear(holds: Holds) -> bool:
    return any(x.is_linear for x in holds.values())


def _rule(operation: Operation, given: list[Holds]) -> Holds:
    kind, linear = operation.type, [index for index, holds in enumerate(given) if _is_linear(holds)]
    rows = [x.row for holds in given for x in holds.values() if x.is_linear and x.row]
    if not (linear and operation.is_float):
        return _derived(given)
    if kind in _SAME:
        return given[0]
    if kind in _SUMS or (kind in _MOVES and not rows):
        return _added(given)
    if kind in ("Select", "SelectV2"):  # Of a clipped and an unclipped form, the latter tells the scale.
        both = [pair for index in linear for pair in given[index].items()]
        return dict(sorted(both, key=lambda pair: (pair[1].is_linear, not pair[1].is_clipped)))
    if kind in _CLIPS and len(linear) == 1:
        return {source: x._replace(is_clipped=True) for source, x in given[linear[0]].items()}
    if kind == "Pack" and not rows and operation.rank:
        axis, count = operation.axis % operation.rank, len(given)
        return _added(
            [{source: x._replace(row=(axis, i, count)) for source, x in own.items()} for i, own in enumerate(given)]
        )
    if kind in ("Sum", "Mean") and rows:
        return {source: _reduced(x, operation) for source, x in given[0].items()}
    if kind in _POWERS and (linear == [0] or (linear == [1] and kind == "Mul")):
        holds, by = given[linear[0]], 1 - linear[0]
        if given[by]:
            return _derived(given) | {source: _clipped(x, given[by].get(source), kind) for source, x in holds.items()}
        return {source: _times(x, operation, operation.held[by]) for source, x in holds.items()}
    return _derived(given)


def _derived(given: list[Holds]) -> Holds:
    return {source: x._replace(is_linear=False) for holds in given for source, x in holds.items()}


def _added(given: list[Holds]) -> Holds:
    """A source that is there twice, as in a running mean, has no one factor. Nor has one that was clipped alone."""
    result, are_several = _derived(given), sum(map(_is_linear, given)) > 1
    for source, x in (pair for holds in given for pair in holds.items() if pair[1].is_linear):
        result[source] = _UNKNOWN if result[source].is_linear or (x.is_clipped and are_several) else x
    return result


def _reduced(x: Multiple, operation: Operation) -> Multiple:
    axes = None if operation.held[1] is None else tf.get_static_value(operation.held[1])
    if not x.is_linear or x.row is None or axes is None or operation.rank is None or axes.size != 1:
        return x._replace(is_linear=False)
    if axes.item() not in (x.row[0], x.row[0] - operation.rank - 1):
        return x._replace(is_linear=False)
    if x.terms is None or x.is_clipped:
        return _UNKNOWN
    return Multiple((*x.terms, Term(x.row[2], -1)) if operation.type == "Mean" else x.terms)


def _clipped(x: Multiple, normed: Multiple | None, kind: str) -> Multiple:
    """In `g * limit / norm(g)`, as `tf.clip_by_norm` has it, the limit is a part of the clipping."""
    if kind != "Mul" and x.terms and normed and x.terms[-1].power == 1 and not x.is_clipped:
        before = x._replace(terms=x.terms[:-1])
        x = before if before.key() == normed.key() else x
    return x._replace(is_clipped=True)


def _times(x: Multiple, operation: Operation, factor: Array | None) -> Multiple:
    if not x.is_linear or x.is_clipped or x.terms is None:
        return x
    if factor is not None and (size := factor.shape.num_elements()) == 1:
        return x._replace(terms=(*x.terms, Term(factor, _POWERS[operation.type])))
    if factor is not None and x.row and operation.rank:
        axis, index, count = x.row
        if size == count == [*[1] * operation.rank, *factor.shape][axis - operation.rank]:
            return x._replace(terms=(*x.terms, Term(factor, _POWERS[operation.type], index)))
    return x._replace(is_linear=False)


def size_key(x: Array, depth: int = 8) -> Hashable:
    """Returns what is equal for small tensors that are known to have the same size."""
    if not tf.is_tensor(x):
        return abs(float(x))
    while tf.is_symbolic_tensor(x) and x.op.type in ("Cast", "Identity", "ReadVariableOp"):
        x = x.op.inputs[0]
    if (value := None if x.dtype == tf.resource else tf.get_static_value(x)) is not None:
        return abs(float(value.item())) if value.size == 1 else tuple(value.ravel().tolist())
    if depth and tf.is_symbolic_tensor(x) and x.op.type in _PURE:
        return (x.op.type, *(size_key(operand, depth - 1) for operand in x.op.inputs))
    return "tensor", tensor_id(x)


def product(terms: Sequence[Term], start: Array | None = None) -> Array | None:
    """Returns the size of a product, or None if it has no factor."""
    for x, power, index in terms:
        size = tf.abs(tf.reshape(tf.cast(x, tf.float32), [-1])[index])
        size = size if power == 1 else tf.math.reciprocal_no_nan(size)
        start = size if start is None else start * size
    return start
