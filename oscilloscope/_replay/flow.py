"""Follows values through the operations of one call, to where they stop being finite and to how large they get.

A NaN or an infinity is passed on as a `Fault`, and ends with the first operation that gives finite values again. So one
that is masked never reaches the loss, and is never blamed.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from oscilloscope._replay.extent import Extent, extent_of
from oscilloscope._replay.sources import Source
from oscilloscope.arrays import Array


class Operation(NamedTuple):
    """One operation of a step.

    Attributes:
        name: For a part of a derivative, that of the operation which was differentiated.
        layer: The innermost layer that it is in, or for a tap the tap's name.
        is_derivative: Whether it is there for the gradient, though it may run with the forward pass.
    """

    name: str
    source: Callable[[], Source | None]
    layer: str | None = None
    is_backward: bool = False
    is_derivative: bool = False


@dataclasses.dataclass(eq=False)
class Fault:
    """Where a NaN or an infinity began: in an operation, in an input, or with neither in a constant.

    Attributes:
        is_meant: Whether it is a constant, or a healthy step has it too, as an attention mask does.
        after: The last layer before it, or before the first values that it is joined with.
        weights: The layer whose weights its operation takes, and `meets` the first whose weights it meets later.
        reaches: The first layer that it gets into.
        is_of_mask: Whether it is a NaN that was made of a mask's infinities.
        is_overflow: Whether it is an infinity that came of large and finite values.
    """

    order: int
    extent: Extent
    dtype: str
    operation: Operation | None = None
    input: int | None = None
    is_meant: bool = False
    after: str | None = None
    reaches: str | None = None
    is_overflow: bool = False
    weights: str | None = None
    meets: str | None = None
    is_of_mask: bool = False


class Note(NamedTuple):
    """What is known of one value.

    Attributes:
        layer: The layer that it was made in, or None.
        last: The last layer on the way to it, and when that was. Without layers, the owners of weights stand in.
        is_weight: Whether it is made of one weight alone.
    """

    extent: Extent = Extent()
    fault: Fault | None = None
    layer: str | None = None
    last: tuple[int, str] | None = None
    is_backward: bool = False
    is_weight: bool = False
    order: int = 0

    def of_layer(self, index: int) -> "Note":
        """Returns the note on one slice of a value, which for stacked weights is a layer of its own."""
        return self._replace(last=(self.last[0], f"{self.last[1]}/{index}")) if self.is_weight and self.last else self


class Crossing(NamedTuple):
    """What leaves a layer, forward or backward."""

    layer: str
    is_backward: bool
    shape: tuple[int, ...]


_OVERFLOWS = ("exp", "pow", "square", "mul", "dot", "matmul", "conv", "add", "sub", "sum", "cast", "einsum", "cosh")


class Flow:
    """Is shown each operation in turn.

    Args:
        healthy: The `nonfinite` of the flows of healthy steps.

    Attributes:
        nonfinite: The operations that began a fault.
        sizes: For each crossing, when it first arose and its largest magnitude.
    """

    def __init__(self, healthy: Collection[Hashable] = ()) -> None:
        self.nonfinite: set[Hashable] = set()
        self.sizes: dict[Crossing, tuple[int, float]] = {}
        self._by_weights: dict[Crossing, tuple[int, float]] = {}
        self._healthy = healthy
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._order = 0

    @property
    def crossings(self) -> dict[Crossing, tuple[int, float]]:
        return self.sizes or self._by_weights

    def input(self, index: int, x: Array, owner: str | None, is_carried: bool) -> Note:
        """`owner` is the layer of a weight. What is carried is older than what is given, and so is blamed first."""
        extent, fault = extent_of(x), None
        if not extent.is_finite:
            self.nonfinite.add(index)
            is_meant = index in self._healthy and not extent.has_nan
            fault = Fault(-1 - is_carried, extent, _dtype(x), input=index, is_meant=is_meant, reaches=owner)
        return Note(extent, fault, last=None if owner is None else (0, owner), is_weight=owner is not None)

    def constant(self, x: Array) -> Note:
        extent = extent_of(x)
        return Note(extent, None if extent.is_finite else Fault(0, extent, _dtype(x), is_meant=True))

    def moved(self, notes: Sequence[Note], x: Array) -> Note:
        """Returns the note on a slice of a value, or on a stack of several."""
        extent, faulty = extent_of(x), [note for note in notes if note.fault]
        fault = None if extent.is_finite or not faulty else most_to_blame(faulty).fault
        return (notes[-1] if notes else Note())._replace(extent=extent, fault=fault)

    def step(self, operation: Operation, inputs: Sequence[tuple[Array, Note]], outputs: Sequence[Array]) -> list[Note]:
        """Returns the notes on an operation's outputs."""
        self._order += 1
        key = (operation.name, operation.layer, operation.is_backward)
        self._counts[key] += 1
        notes = [note for _, note in inputs]
        is_backward = operation.is_backward
        last = self._last(operation, notes)
        for x, note in inputs:
            self._cross(x, note, operation, last)
        is_weight = len(notes) == 1 and notes[0].is_weight
        found = []
        for x in outputs:
            extent = extent_of(x)
            fault = None if extent.is_finite else self._fault(operation, (*key, self._counts[key]), notes, x, extent)
            if fault is not None:
                if last is not None and not (fault.after or fault.weights or fault.meets):
                    if last[0] < self._order:
                        fault.after = last[1]
                    elif fault.order == self._order:
                        fault.weights = last[1]
                    else:
                        fault.meets = last[1]
                own = fault.operation
                # One of the forward pass is not on its way to a layer that only its gradient gets into.
                if own is None or not is_backward or own.is_backward or own.is_derivative:
                    fault.reaches = fault.reaches or operation.layer
            found.append(Note(extent, fault, operation.layer, last, is_backward, is_weight, self._order))
        return found

    def _last(self, operation: Operation, notes: Sequence[Note]) -> tuple[int, str] | None:
        if operation.layer is not None:
            return self._order, operation.layer
        if weight := next((note.last for note in notes if note.is_weight and note.last), None):
            return self._order, weight[1]
        forward = [note.last for note in notes if note.last and not note.is_backward]
        return max(forward or [note.last for note in notes if note.last], default=None)

    def _cross(self, x: Array, note: Note, into: Operation, last: tuple[int, str] | None) -> None:
        if note.is_weight or not note.extent.largest or not (shape := tuple(getattr(x, "shape", ()))):
            return
        # The gradient that the loss hands to the last layer counts as that layer's.
        own = note.layer or (into.layer if note.is_backward else None)
        for sizes, layer, is_leaving in (
            (self.sizes, own, note.layer != into.layer),
            (self._by_weights, note.last and note.last[1], note.last and last and note.last[1] != last[1]),
        ):
            if layer and is_leaving:
                key = Crossing(layer, note.is_backward, shape[1:])
                order, largest = sizes.get(key, (note.order, 0.0))
                sizes[key] = order, max(largest, note.extent.largest)

    def _fault(self, operation: Operation, key: Hashable, notes: Sequence[Note], x: Array, extent: Extent) -> Fault:
        faulty = [note for note in notes if note.fault]
        if faulty and (fault := (blamed := most_to_blame(faulty)).fault) is not None:
            # A mask is harmless, until some operation makes a NaN of it or adds an infinity of the other sign.
            is_worse = any(a and not any(note.extent[i] for note in faulty) for i, a in enumerate(extent[2:4], start=2))
            turns_round = extent.has_plus_infinity and blamed.extent.has_minus_infinity and not extent.has_nan
            if not fault.is_meant or not is_worse or (turns_round and not extent.has_minus_infinity):
                if fault.operation is None and fault.input is None:
                    return dataclasses.replace(fault, order=self._order, operation=operation)
                return fault
        self.nonfinite.add(key)
        is_meant = not notes or (key in self._healthy and not extent.has_nan)
        is_overflow = not extent.has_nan and any(word in operation.name.lower() for word in _OVERFLOWS)
        fault = Fault(self._order, extent, _dtype(x), operation, is_meant=is_meant, is_overflow=is_overflow)
        fault.is_of_mask = bool(faulty) and extent.has_nan
        return fault


def most_to_blame(notes: Sequence[Note]) -> Note:
    """Returns, of some notes with faults, the one that a NaN or an infinity made of them all is to be put down to."""

    def rank(note: Note) -> tuple[bool, bool, int]:
        assert note.fault is not None
        return note.fault.is_meant, not (note.extent.has_nan or note.extent.has_plus_infinity), note.fault.order

    return min(notes, key=rank)


def _dtype(x: Array) -> str:
    return str(getattr(getattr(x, "dtype", None), "name", "float"))
