"""Keeps the calls of a JAX step on the tape, and tells which inputs are carried from one call to the next."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np

from oscilloscope._replay.contract import Row
from oscilloscope._replay.tape import Links, Rows, Tape, size_of
from oscilloscope._util.classes import cached_by_type
from oscilloscope.adapters.jax._flat import Flattener
from oscilloscope.adapters.jax._jitted import Args, Compiler, Kwargs
from oscilloscope.adapters.jax._replayed import JaxForm, JaxStep
from oscilloscope.adapters.jax._results import is_jax_array
from oscilloscope.arrays import Array, Tree

# A stack of batches that takes more of the memory than this is only borrowed, for as long as its loop runs.
_MAX_STACK_SHARE = 1 / 8
_is_jax_array = cached_by_type(is_jax_array)
_flatten = jax.tree_util.default_registry.flatten


class _Borrowed:
    """A stack that the caller holds anyway, and that the tape therefore neither copies nor counts."""

    def __init__(self, stack: Array) -> None:
        self._stack = stack

    def __getitem__(self, row: tuple[int, ...]) -> Array:
        return self._stack[row]


def _picker(indices: Sequence[int]) -> Callable[[Sequence[object]], Sequence[object]]:
    return operator.itemgetter(*indices) if len(indices) > 1 else lambda xs: [xs[index] for index in indices]


def _local(x: object) -> object:
    """Returns what this process has of an array. To fetch the rest would need the others to ask too."""
    if not isinstance(x, jax.Array) or x.is_fully_addressable:
        return x
    if x.is_fully_replicated:
        return x.addressable_data(0)
    shards = {tuple(part.start or 0 for part in shard.index): shard.data for shard in x.addressable_shards}
    axes = [axis for axis in range(x.ndim) if len({start[axis] for start in shards}) > 1] or [0]
    return np.concatenate([np.asarray(shards[start]) for start in sorted(shards)], axes[0])


class Recorder:
    """Is called before and after each call of a step. If it fails, the tape says so, and training goes on.

    Args:
        may_donate: Whether the step may delete what it is given.
    """

    def __init__(self, tape: Tape, step: JaxStep, may_donate: bool, compiler: Compiler | None = None) -> None:
        self._tape, self._step, self._may_donate = tape, step, may_donate
        self._flattener = Flattener(compiler)
        self._form: JaxForm | None = None
        self._set_links((), 0)
        self._is_settled = False
        self._rows: Rows = ()
        self._is_open = self._has_borrowed = False
        # Whether this call's carry is borrowed, how many of a loop's have been, and whether the last was kept whole.
        self._borrows, self._borrowed_count, self._began_whole = False, 0, False
        self._copied: list[object] | None = None

    def _set_links(self, links: Links, result_count: int) -> None:
        self._links, self._result_count, self._copies = links, result_count, self._may_donate
        self._given = [index for index, link in enumerate(links) if link is None]
        self._pick_inputs = _picker([index for index, link in enumerate(links) if link is not None])
        self._pick_results = _picker([link for link in links if link is not None])

    def _results(self) -> Sequence[object]:
        return self._tape.results

    def _note_results(self, outputs: Tree) -> None:
        self._tape.results = self._flattener.results(outputs)

    def _link(self, inputs: Sequence[object]) -> None:
        """This runs on every step, where nearly always the links of the last one hold."""
        results = self._results()
        fits = self._is_settled and len(inputs) == len(self._links) and len(results) == self._result_count
        if fits and all(map(operator.is_, self._pick_inputs(inputs), self._pick_results(results))):
            return
        places = {id(x): index for index, x in enumerate(results) if _is_jax_array(x)}
        links = tuple([places.get(id(x)) for x in inputs])
        # What the loop has replaced once, as Keras does its metrics, is carried again from the next call on.
        self._is_settled = links == self._links and len(results) == self._result_count
        if not self._is_settled:
            self._set_links(links, len(results))
        self._is_settled &= len(links) > 2 * len(self._given)

    def before(self, step: int, args: Args, kwargs: Kwargs) -> None:
        self._rows = ()
        self._before(step, args, kwargs, lambda inputs: inputs)

    def before_rows(
        self, carry: Tree, stacks: Tree, rows: Rows, may_borrow: bool = True, is_shared: bool = False
    ) -> None:
        """Comes before a compiled loop of calls that take a carry and a row of some stacks: each a step and a row.

        With `may_borrow`, nothing deletes the carry or the stacks until `let_go`. A carry that `is_shared` may be in
        other hands than those of the loop's caller.
        """

        def as_rows(inputs: list[object]) -> list[object]:
            own = inputs[len(inputs) - len(jax.tree.leaves(stacks)) :]
            is_large = may_borrow and sum(map(size_of, own)) > _MAX_STACK_SHARE * self._tape.memory
            self._has_borrowed |= is_large
            return inputs[: -len(own)] + [Row(_Borrowed(x) if is_large else x, rows[0][1]) for x in own]

        self._rows = rows
        # What is kept of an array that spans processes is another object with the same memory.
        self._borrows = may_borrow and not is_shared and not _has_several_processes()
        self._borrowed_count += self._borrows
        self._before(rows[0][0], (carry, stacks), {}, as_rows)

    def _before(self, step: int, args: Args, kwargs: Kwargs, wrap: Callable[[list[object]], list[object]]) -> None:
        tape = self._tape
        try:
            # A state that the caller never sees needs no copy, so the tape moves on to one as soon as it can.
            is_whole = tape.begin(self, anew=self._borrows and self._began_whole and self._borrowed_count == 2)
            self._began_whole = is_whole
            inputs, structure = self._flattener.inputs(args, kwargs, is_whole)
            self._link(inputs)
            tape.results = ()
            if self._form is None or self._form.structure != structure:
                self._form, self._copies = JaxForm(self._step, structure), self._may_donate
            inputs = wrap(list(map(_local, inputs)) if _has_several_processes() else inputs)
            self._keep(step, dict(enumerate(inputs)) if is_whole else {index: inputs[index] for index in self._given})
        except Exception as error:
            tape.give_up(error)

    def _keep(self, step: int, inputs: dict[int, object]) -> None:
        assert self._form is not None
        if self._tape.memory:
            self._tape.keep(step, self._form, self._links, inputs, self._copies, self._borrows)
        self._copied = [inputs[index] for index in self._given] if self._copies else None
        self._is_open = True

    def after(self, outputs: Tree) -> None:
        if not self._is_open:
            return
        self._is_open, tape = False, self._tape
        try:
            if (copied := self._copied) is not None:  # A step that donates its state seldom donates its batch too.
                self._copies, self._copied = any(isinstance(x, jax.Array) and x.is_deleted() for x in copied), None
            if tape.commit(self._rows[1:]) is not None:
                self._note_results(outputs)
        except Exception as error:
            tape.give_up(error)

    def interrupt(self) -> None:
        """What was assigned between two calls is another array, and so is noticed anyway."""

    def let_go(self, carries: Tree) -> None:
        """Ends a compiled loop, whose caller has these carries."""
        tape, has_kept = self._tape, bool(self._borrowed_count)
        self._borrows, self._borrowed_count = False, 0
        try:
            if self._has_borrowed:
                self._has_borrowed = False
                tape.clear()
            elif has_kept:
                tape.give_back(jax.tree.leaves(carries))
        except Exception as error:
            tape.give_up(error)


class CarryRecorder(Recorder):
    """A recorder that knows the carry by identity, for calls `(carry, (batch,))` that change none in place."""

    # That of the last batch, if all other inputs were carried.
    _batch_treedef: object = None

    def _results(self) -> Sequence[object]:
        return _flatten(self._tape.results)[0]  # type: ignore[no-any-return]

    def _note_results(self, outputs: Tree) -> None:
        self._tape.results = (outputs,)

    def _before(self, step: int, args: Args, kwargs: Kwargs, wrap: Callable[[list[object]], list[object]]) -> None:
        tape, (leaves, treedef) = self._tape, _flatten(args[1])
        is_carried = any(x is args[0] for x in tape.results) and not self._rows
        try:
            if is_carried and (known := self._batch_treedef) is not None and treedef == known and not tape.begin(self):
                tape.results = ()
                self._keep(step, dict(zip(self._given, leaves, strict=True)))
                return
        except Exception as error:
            tape.give_up(error)
            return
        super()._before(step, args, kwargs, wrap)
        count = len(self._links)
        is_usual = is_carried and self._is_settled and self._given == list(range(count - len(leaves), count))
        self._batch_treedef = treedef if is_usual and not _has_several_processes() else None


@functools.cache
def _has_several_processes() -> bool:
    return bool(jax.process_count() > 1)
