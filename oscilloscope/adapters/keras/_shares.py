"""Finds what each backward pass of a TensorFlow step counts for in the update, as a micro-batch does in a mean.

As on JAX, that is what its gradients are multiplied by on their way to the optimizer. Where the way cannot be seen, as
through accumulator variables, it is what its loss counts for in the loss that the step shows.
"""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._flow import Flow, Holds, Multiple, Term
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._tensorflow_internals import tensor_id
from oscilloscope.arrays import Array, Tree

_Terms = tuple[Term, ...]
_WRITES = ("Assign", "ResourceScatter", "ResourceApply")


@dataclasses.dataclass(eq=False)
class Part:
    """A backward pass, or a call of an inner function that has some.

    Attributes:
        trained: The identities of its variables.
        gradients: The ids of its gradients of them.
        losses: Its target and the losses that this is a multiple of, each with what undoes the multiplying.
        time: How many operations came before it.
        replica: The one that it ran on, if it did.
    """

    trained: frozenset[int]
    gradients: list[int | None]
    losses: list[tuple[Array, _Terms]]
    time: int
    replica: int | None


class Share(NamedTuple):
    """What a part counts for. `by_loss` says that this was told from its loss, and not from its gradients."""

    terms: _Terms
    by_loss: bool = False


class _Thread(threading.local):
    """Replicas run in turns, each on its own thread, and one may wait for the others inside its optimizer."""

    replica: int | None = None
    is_applying = False


def ids_in(tree: Tree) -> list[int | None]:
    """Returns the ids of the tensors in a tree. The values of a sparse gradient stand for it."""
    found = (x.values if isinstance(x, tf.IndexedSlices) else x for x in tf.nest.flatten(tree))
    return [tensor_id(x) for x in found if isinstance(x, tf.Tensor)]


class Shares:
    """The parts of one run or trace of a step, and the updates between them. Ask about them once it has ended."""

    def __init__(self, flow: Flow, is_nested: Callable[[], bool]) -> None:
        self.parts: list[Part] = []
        self.thread = _Thread()
        self._flow, self._is_nested = flow, is_nested
        # The time of each update, and its replica.
        self._updates: list[tuple[int, int | None]] = []
        # The gradients that each optimizer got, and what it divides them by.
        self._applied: list[tuple[list[int | None], _Terms]] = []
        self._of_gradients: dict[int | None, Holds] = {}
        self._of_losses: dict[int | None, Holds] = {}

    def hooks(self) -> Iterator[Hook]:
        yield from (Hook(owner, "apply", self._apply) for owner in _internals.optimizer_classes("apply"))
        yield from (Hook(x, "apply_gradients", self._apply_gradients) for x in _internals.keras2_optimizer_classes())

    def add(self, trained: frozenset[int], gradients: Tree, losses: list[tuple[Array, _Terms]]) -> Part:
        self.parts.append(Part(trained, ids_in(gradients), losses, self._now(), self.thread.replica))
        return self.parts[-1]

    def note_update(self) -> None:
        self._updates.append((self._now(), self.thread.replica))

    def end(self, reported: Tree) -> None:
        """`reported` is what the step itself gives as its gradients, which counts before what an optimizer got."""
        self._applied.insert(0, (ids_in(reported), ()))
        self._of_gradients = self._flow.follow({key: part for part in self.parts for key in part.gradients})
        for time, operation in enumerate(self._flow.operations):
            if operation.type.startswith(_WRITES) and operation.inputs[0] in self._flow.weights:
                is_by_hand = any(key in self._of_gradients for key in operation.inputs)
                self._updates += [(time, None)] if is_by_hand else []

    @property
    def has_updates(self) -> bool:
        return bool(self._updates)

    def is_open(self, part: Part) -> bool:
        """Returns whether no weights were updated after a part."""
        return all(time < part.time for time in self._updates_of(part))

    def held_by(self, x: Array, part: Part) -> bool:
        """Returns whether a tensor is a multiple of a part's gradient."""
        return any(_linear(self._of_gradients, key, part) for key in ids_in(x))

    def in_gradients(self, part: Part, gradients: Tree) -> _Terms | None:
        """Returns what a part's gradients were multiplied by to give these, or None if that is unknown."""
        return _agreed(_linear(self._of_gradients, key, part) for key in ids_in(gradients))

    def of(self, part: Part, shown: Sequence[Array]) -> Share | bool:
        """Returns a part's share; or else whether it needs one, since other parts go into the same update."""
        others = [x for x in self.parts if self._are_alike(part, x)]
        for gradients, unscaling in self._applied:
            if found := list(filter(None, (_linear(self._of_gradients, key, part) for key in gradients))):
                if (terms := _agreed(found)) is not None and (terms or others):
                    return Share((*terms, *unscaling))
                break
        return bool(others) and (self._in_loss(part, others, shown) or True)

    def _updates_of(self, part: Part) -> list[int]:
        return [time for time, replica in self._updates if replica in (None, part.replica)]

    def _are_alike(self, a: Part, b: Part) -> bool:
        if a.replica != b.replica:
            return False
        first, last = sorted((a.time, b.time))
        is_same = a is b or bool(a.losses and b.losses and a.losses[0][0] is b.losses[0][0])
        return not is_same and bool(a.trained & b.trained) and not any(first <= x < last for x in self._updates_of(a))

    def _in_loss(self, part: Part, others: list[Part], shown: Sequence[Array]) -> Share | None:
        self._of_losses = self._of_losses or self._flow.follow(
            {key: key for one in self.parts for key in ids_in([loss for loss, _ in one.losses])}
        )

        def held(one: Part, total: int | None) -> Multiple | None:
            for loss, undoing in one.losses:
                if x := _linear(self._of_losses, total, tensor_id(loss)):
                    return x if x.terms is None else x._replace(terms=(*x.terms, *undoing))
            return None

        totals = ids_in([x for x in shown if isinstance(x, tf.Tensor) and x.shape.rank == 0])
        terms = _agreed(held(part, total) for total in totals if all(held(x, total) for x in others))
        return None if terms is None else Share(terms, by_loss=True)

    def _now(self) -> int:
        return len(self._flow.operations)

    def _apply(self, call: Call, optimizer: keras.Optimizer, grads: Tree, *_: Tree, **__: Tree) -> Tree:
        if self.thread.is_applying:
            return call()
        return self._applying(call, grads, optimizer.scale_loss(1.0))

    def _apply_gradients(
        self, call: Call, optimizer: keras.Optimizer, grads_and_vars: Iterable[Tree], *args: Tree, **kwargs: Tree
    ) -> Tree:
        if self.thread.is_applying:
            return call()
        pairs = list(grads_and_vars)
        return self._applying(lambda: call(optimizer, pairs, *args, **kwargs), [grad for grad, _ in pairs], 1.0)

    def _applying(self, call: Call, grads: Tree, scale: Array) -> Tree:
        if not (tf.is_tensor(scale) and self._is_nested()):  # Such a scale cannot be brought out.
            is_scaled = tf.is_tensor(scale) or scale != 1
            self._applied.append((ids_in(grads), (Term(scale, -1),) if is_scaled else ()))
        self.note_update()
        self.thread.is_applying = True
        try:
            return call()
        finally:
            self.thread.is_applying = False


def _linear(facts: dict[int | None, Holds], key: int | None, source: Hashable) -> Multiple | None:
    found = facts.get(key, {}).get(source)
    return found if found and found.is_linear and found.row is None else None


def _agreed(multiples: Iterable[Multiple | None]) -> _Terms | None:
    alike = {x.key(): x.terms for x in multiples if x}
    return next(iter(alike.values())) if len(alike) == 1 else None
