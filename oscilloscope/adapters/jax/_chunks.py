"""The compiled loops that `scan` is made of. Their bounds are arguments, so no chunk compiles anew."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oscilloscope._scope.state import Unavailable
from oscilloscope.adapters._accumulate import check_joinable, join_rows, join_taps, weighted_tree_sum
from oscilloscope.adapters._weighting import Size, batch_of
from oscilloscope.adapters.jax._inline import until_readers_are_known
from oscilloscope.adapters.jax._inside import NO_READERS, Readers
from oscilloscope.adapters.jax._population import check_own_batch
from oscilloscope.adapters.jax._program import Program, TrainStep, call_step
from oscilloscope.adapters.jax._results import Results, is_jax_array
from oscilloscope.adapters.jax._static import unwrap_static, wrap_static
from oscilloscope.arrays import Array, Taps, Tree
from oscilloscope.arrays.backends._jax_trees import Packed, pack

_MAX_SLOTS = 256
_MAX_BUFFER_BYTES = 32 * 2**20


class Loop(NamedTuple):
    """The carry of a compiled loop: the user's carry, and a row of the kept entries for each step."""

    carry: Tree
    kept: Tree


def batch_at(batches: Tree, index: Array) -> tuple[Tree]:
    return (jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), batches),)


def with_row(rows: Tree, index: Array, row: Tree) -> Tree:
    # By leaves, since what two traces hold beside their arrays need not compare equal.
    columns, treedef = jax.tree.flatten(rows)
    pairs = zip(columns, jax.tree.leaves(row), strict=True)
    return treedef.unflatten([jax.lax.dynamic_update_index_in_dim(column, x, index, 0) for column, x in pairs])


def empty_rows(count: int, row: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), row)


class Chunks:
    """`advance` runs plain steps. `measure` runs plain steps up to each of some due steps, and then that step.

    It is compiled for each set of measurements that read activations.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.advance = jax.jit(self._advance)
        self.batch_at = jax.jit(batch_at)
        self.with_row = jax.jit(with_row)
        self._version = -1

    def refresh(self) -> None:
        self.program.refresh()
        if self._version != self.program.version:
            self._version, self._inline = self.program.version, self.program.inline  # It outlives `measure`.
            self.measure = jax.jit(functools.partial(self._measure), static_argnums=0)

    def _advance(self, loop: Loop, batches: Tree, start: Array, stop: Array) -> Loop:
        def plain(index: Array, loop: Loop) -> Loop:
            outputs = self.program.trace_plain(loop.carry, batch_at(batches, index))
            return Loop(outputs.carry, with_row(loop.kept, index, outputs.kept))

        return jax.lax.fori_loop(start, stop, plain, loop)  # type: ignore[no-any-return]

    def _results_shape(self, readers: Readers, carry: Tree, batches: Tree) -> Results:
        mask, program = self.program.inline.choose(None).mask, self.program.serving(readers)
        results: Results = jax.eval_shape(
            lambda *given: program.measuring(given[0], batch_at(given[1], 0), 0, mask).results, carry, batches
        )
        return results

    def slots(self, carry: Tree, batches: Tree, readers: Readers = NO_READERS) -> int:
        """How many due steps one chunk has room for."""
        results = until_readers_are_known(lambda: self._results_shape(readers, carry, batches))
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(results))
        return int(max(1, min(_MAX_SLOTS, _MAX_BUFFER_BYTES // max(1, size))))

    def _measure(
        self,
        readers: Readers,
        loop: Loop,
        batches: Tree,
        start: Array,
        due: Array,
        masks: Array,
        count: Array,
        offset: Array,
    ) -> Tree:
        def until_due(slot: Array, current: tuple[Array, Loop, Results]) -> tuple[Array, Loop, Results]:
            start, loop, results = current
            index = due[slot]
            loop = self._advance(loop, batches, start, index)
            outputs = self.program.serving(readers).trace_measuring(
                False, loop.carry, batch_at(batches, index), offset + index, masks[slot]
            )
            loop = Loop(outputs.carry, with_row(loop.kept, index, outputs.kept))
            return index + 1, loop, with_row(results, slot, outputs.results)

        results = empty_rows(len(due), self._results_shape(readers, loop.carry, batches))
        return jax.lax.fori_loop(0, count, until_due, (start, loop, results))[1:]


def _traced_weight(size: Callable[[Tree], Array], batch: Tree) -> Array:
    weight = jnp.asarray(size(batch), float)
    if weight.size != 1:
        raise ValueError(f"size must give one number, not an array of shape {weight.shape}.")
    return jnp.where(weight >= 0, weight, jnp.nan).reshape(())


def as_one_update(train_step: TrainStep, averaged: tuple[str, ...], size: Size, stacked: bool) -> TrainStep:
    """Returns a step over a stack of micro-batches, whose state is that of the whole update."""
    join = jax.vmap(join_rows) if stacked else join_rows

    def update(carry: Tree, micro_batches: Tree) -> tuple[Tree, dict[str, Tree]]:
        count = len(jax.tree.leaves(micro_batches)[0])

        def weight_of(state: dict[str, Tree], batch: Tree) -> Array:
            if size is None:
                return 1 / count  # Stacked, they are all of one size.
            if not stacked:
                return _traced_weight(size, batch_of(state, [batch]))
            check_own_batch(state)
            return jax.vmap(functools.partial(_traced_weight, size))(state["batch"])

        def micro_step(carry: Tree, batch: Tree) -> tuple[Tree, dict[str, Tree], Packed, tuple[Packed, Packed]]:
            carry, state = call_step(train_step, carry, (batch,))
            weight = jnp.asarray(weight_of(state, batch))
            share = weighted_tree_sum([{key: state[key] for key in averaged if key in state}], [weight])
            rows = {"batch": state["batch"]} if "batch" in state else {} if stacked else {"batch": batch}
            taps = {key: x for key, x in state.items() if isinstance(x, Taps)}
            each = pack(rows, is_jax_array), pack((taps, weight) if taps else None, is_jax_array)
            return carry, state, pack((share, weight), is_jax_array), each

        def body(current: Tree, batch: Tree) -> Tree:
            carry, _, share, rows = micro_step(unwrap_static(current[0]), batch)
            return (wrap_static(carry), jax.tree.map(jnp.add, current[1], share)), rows

        last = jax.tree.map(lambda x: x[-1], micro_batches)
        shape = jax.eval_shape(lambda carry: micro_step(unwrap_static(carry), last)[2], wrap_static(carry))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shape)
        (wrapped, total), (earlier, earlier_taps) = jax.lax.scan(
            body, (wrap_static(carry), zeros), jax.tree.map(lambda x: x[:-1], micro_batches)
        )
        # The last is outside the loop, so that its weights are seen to be the carry's.
        carry, state, share, (rows, taps) = micro_step(unwrap_static(wrapped), last)
        try:
            check_joinable(rows.unpack())
            joined = jax.tree.map(lambda xs, x: join(*xs, x) if x.ndim else x, earlier, rows).unpack()
        except ValueError as error:  # It concerns only a measurement that reads the batch.
            joined = {"batch": Unavailable(str(error))}
        sums, weight = jax.tree.map(jnp.add, total, share).unpack()
        if taps.arrays:
            parts = [jax.tree.map(operator.itemgetter(i), earlier_taps).unpack() for i in range(count - 1)]
            parts.append(taps.unpack())
            joined |= join_taps([own for own, _ in parts], [own / weight for _, own in parts])
        return carry, state | (sums if size is None else weighted_tree_sum([sums], [1 / weight])) | joined

    return update
