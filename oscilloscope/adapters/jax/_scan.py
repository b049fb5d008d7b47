"""Measuring in a JAX loop that is compiled whole."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from oscilloscope import arrays
from oscilloscope._reporting.processes import current_process
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries
from oscilloscope._values.steps import as_count
from oscilloscope.adapters._accumulate import AVERAGED
from oscilloscope.adapters._loop import as_keys
from oscilloscope.adapters._tracing_driver import Entry, Plan, SignalHold, TracingDriver, cache_of
from oscilloscope.adapters._weighting import Size, check_size
from oscilloscope.adapters.jax._carry import attach_carry, fill_from_carry
from oscilloscope.adapters.jax._chunks import Chunks, Loop, as_one_update, empty_rows
from oscilloscope.adapters.jax._inside import NO_READERS, Readers
from oscilloscope.adapters.jax._mutation import refuse_opaque_nnx
from oscilloscope.adapters.jax._population import as_population, per_member
from oscilloscope.adapters.jax._program import Program, TrainStep, refuse_tracers, step_array
from oscilloscope.adapters.jax._results import Results, is_jax_array
from oscilloscope.adapters.jax._static import has_static, unwrap_static, wrap_static
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._jax_devices import gathered, transfers_allowed

# A chunk aims to last this long: short enough to report promptly, long enough to hide the host's work.
_CHUNK_SECONDS = 0.25
_FIRST_LENGTH = 8
# The longest chunk while an alarm is armed. Each is judged while the next runs, so an alarm is at most two chunks late.
_ALARM_LENGTH = 128
# Several processes must agree on their chunks, and so cannot go by the clock.
_FIXED_LENGTH = 64
_MAX_CACHED = 4


def scan(
    train_step: TrainStep,
    scope: MetricCallback,
    carry: Tree,
    batches: Tree,
    *,
    keep: Iterable[str] = (),
    start_step: int | None = None,
    accumulation_steps: int = 1,
    averaged: Iterable[str] = AVERAGED,
    size: Size = None,
    population: int | Iterable[object] | None = None,
) -> Tree:
    """Runs `train_step` over the first axis of `batches`, like `jax.lax.scan`, and returns the last carry.

    The loop runs in compiled chunks of about 0.25 s, and each is reported while the next one runs. It ends early if
    an alarm asks to stop; `scope.last_step` tells where. A step on which a host measurement is due runs alone.

    After an exception or Ctrl-C, the exception's `carry` is that of `scope.last_step`.

    With `keep` it returns `(carry, {key: entries stacked by step})`. The other arguments are those of `instrument`.
    """
    one_of_each_type = list({type(x): x for x in jax.tree.leaves((carry, batches))}.values())
    refuse_tracers(one_of_each_type)
    refuse_opaque_nnx(one_of_each_type)
    count = as_count(accumulation_steps, "accumulation_steps")
    check_size(size)
    with transfers_allowed():
        batches = _by_update(batches, count)
    keep, averaged, names = as_keys(keep, "keep"), as_keys(averaged, "averaged"), as_population(population)
    # By identity, as in JAX: a bound method is a new object each time, and so sees its instance as it is now.
    key = (id(train_step), keep, count, averaged, id(size) if count > 1 else None, names)
    cache = cache_of(scope)
    if key not in cache:
        if len(cache) >= _MAX_CACHED:
            del cache[next(iter(cache))]
        as_update = functools.partial(as_one_update, averaged=averaged, size=size, stacked=names is not None)
        options: dict[str, Any] = {} if count == 1 else {"averaged": averaged, "as_update": as_update}
        driver = TracingDriver(scope, start_step, step_array=step_array)
        cache[key] = _Scanner(Program(train_step, driver, keep, names, **options), driver, count)
    needs_wrapping = not all(map(is_jax_array, one_of_each_type)) and has_static(carry)
    carry, kept = cache[key].run(wrap_static(carry) if needs_wrapping else carry, batches, start_step)
    return (unwrap_static(carry), kept.unpack()) if keep else unwrap_static(carry)


def _by_update(batches: Tree, count: int) -> Tree:
    lengths = {np.shape(x)[:1] if arrays.is_array(x) else () for x in jax.tree.leaves(batches)}
    if len(lengths) != 1 or lengths <= {(), (0,)}:
        raise ValueError(
            "batches must be arrays stacked along a first axis of one length above 0, as for jax.lax.scan; their "
            f"first axes are {sorted(lengths)}. To loop over an iterator, use instrument."
        )
    length = len(jax.tree.leaves(batches)[0])
    if length % count:
        raise ValueError(f"{length} batches do not make whole updates of accumulation_steps={count}.")
    if count > 1:
        batches = jax.tree.map(lambda x: x.reshape(length // count, count, *x.shape[1:]), batches)
    return jax.tree.map(jax.numpy.asarray, batches)


class _Chunk(NamedTuple):
    """A chunk that the device has been given."""

    length: int
    carry: Tree
    plans: list[Plan]
    results: Results | None


class _Scanner:
    def __init__(self, program: Program, driver: TracingDriver, per_update: int) -> None:
        self._program, self._driver, self._per_update = program, driver, per_update
        self._recorder = program.recorder()
        self._chunks = Chunks(program)
        self._length = _FIRST_LENGTH
        self._shapes: dict[object, tuple[dict[Readers, int], Tree]] = {}
        self._running: collections.deque[_Chunk] = collections.deque()
        self._busy_at = 0.0
        self._carry: Tree = None
        self._has_shown_carry = False

    def run(self, carry: Tree, batches: Tree, start_step: int | None) -> Loop:
        self._driver.begin(start_step)
        self._carry, self._has_shown_carry = carry, False
        try:
            with transfers_allowed():  # Every chunk is sent its bounds, and sends back its results.
                return self._run(carry, batches, self._driver.step)
        except BaseException as error:
            attach_carry(error, unwrap_static(self._carry), self._driver.step)
            raise
        finally:
            self._recorder.let_go((carry, self._carry))
            self._carry = None
            self._running.clear()

    def _keep(self, carry: Tree, batches: Tree, start: int, stop: int, offset: int) -> None:
        """Keeps for a replay the steps that begin from this carry."""
        if self._driver.tape.memory:
            parts = [()] if self._per_update == 1 else [(part,) for part in range(self._per_update)]
            rows = [(offset + index, (index, *part)) for index in range(start, stop) for part in parts]
            self._recorder.before_rows(carry, (batches,), rows, is_shared=self._has_shown_carry)

    def _reach(self, step: int, carry: Tree, state: Callable[[], Entries]) -> None:
        self._carry = carry
        self._recorder.after(carry)
        self._driver.reach(step, state)

    def _run(self, carry: Tree, batches: Tree, taken: int) -> Loop:
        total = len(jax.tree.leaves(batches)[0])
        self._chunks.refresh()
        slots, kept_row = self._sizes(carry, batches)
        loop, index = Loop(carry, empty_rows(total, kept_row)), 0
        self._busy_at = _busy_seconds()
        try:
            while index < total and not self._driver.should_stop:
                plans, stop = self._plan(taken + 1, index, total, slots)
                alone = plans.pop() if plans and not self._program.inline.choose(plans[-1]).is_complete else None
                compiled_stop = stop - (alone is not None)
                # Due steps that capture different activations go in different chunks.
                runs = [(readers, list(own)) for readers, own in itertools.groupby(plans, self._readers)]
                for number, (readers, own) in enumerate(runs or [(NO_READERS, [])], start=1):
                    end = own[-1].step - taken if number < len(runs) else compiled_stop
                    if index < end:
                        with SignalHold():
                            loop = self._dispatch(loop, batches, index, end, own, taken + 1, slots(readers))
                    index = end
                if alone is not None:
                    with SignalHold():
                        loop = self._run_alone(loop, batches, compiled_stop, alone)
                index = stop
            with SignalHold():
                self._collect()
        finally:
            self._collect()
        self._driver.wait_for_alarms()
        self._driver.tape.drop_old()
        return loop if index == total else Loop(loop.carry, jax.tree.map(lambda x: x[:index], loop.kept))

    def _readers(self, plan: Plan) -> frozenset[Entry]:
        return self._program.inline.choose(plan).readers

    def _sizes(self, carry: Tree, batches: Tree) -> tuple[Callable[[Readers], int], Tree]:
        """How many due steps with some readers fit in a chunk, and the shapes of one row of kept entries."""
        leaves, treedef = jax.tree.flatten((carry, batches))
        key = (
            self._program.version,
            treedef,
            *((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves),
        )
        if key not in self._shapes:
            kept = jax.eval_shape(self._program.plain, carry, self._chunks.batch_at(batches, 0)).kept
            self._shapes[key] = {NO_READERS: self._chunks.slots(carry, batches)}, kept
        known, kept = self._shapes[key]

        def slots(readers: Readers) -> int:
            if readers not in known:
                known[readers] = self._chunks.slots(carry, batches, readers)
            return known[readers]

        return slots, kept

    def _plan(self, offset: int, start: int, total: int, slots: Callable[[Readers], int]) -> tuple[list[Plan], int]:
        """Returns the plans of the next chunk, and the index at which it stops."""
        length = min(self._length, _ALARM_LENGTH) if self._driver.has_alarms else self._length
        if current_process().world_size > 1:
            length = _FIXED_LENGTH
        plans, stop, room = [], min(total, start + length), slots(NO_READERS)
        for plan in self._driver.plan_ahead(offset + start, offset + stop):
            plans.append(plan)
            choice = self._program.inline.choose(plan)
            room = min(room, slots(choice.readers)) if choice.readers and choice.is_complete else room
            if len(plans) >= room or plan.reads_clock or not choice.is_complete:
                return plans, plan.step - offset + 1
        return plans, stop

    def _dispatch(
        self, loop: Loop, batches: Tree, start: int, stop: int, plans: list[Plan], offset: int, slots: int
    ) -> Loop:
        before, after_due, results = loop, start, None
        if plans:
            due = np.zeros(slots, np.int32)
            masks = np.zeros((slots, self._program.inline.group_count), bool)
            due[: len(plans)] = [plan.step - offset for plan in plans]
            masks[: len(plans)] = [self._program.inline.choose(plan).mask for plan in plans]
            loop, results = self._chunks.measure(
                self._readers(plans[0]), loop, batches, np.int32(start), due, masks, len(plans), offset
            )
            after_due = plans[-1].step - offset + 1
        if after_due < stop:
            loop = self._chunks.advance(loop, batches, after_due, stop)
        self._keep(before.carry, batches, start, stop, offset)  # Only now, so that the device does not wait for it.
        state = functools.partial(
            self._last_state, _copy_containers(before), batches, start, stop - 1, _copy_containers(loop.carry)
        )
        self._reach(offset + stop - 1, loop.carry, state)
        self._running.append(_Chunk(stop - start, loop.carry, plans, results))
        self._collect(leave=0 if plans and plans[-1].reads_clock else 1)
        self._driver.wait_until_judged()
        return loop

    def _run_alone(self, loop: Loop, batches: Tree, index: int, plan: Plan) -> Loop:
        program, carry, args = self._program, _copy_containers(loop.carry), self._chunks.batch_at(batches, index)
        choice = program.inline.choose(plan)
        self._keep(carry, batches, index, index + 1, plan.step - index)
        outputs = program.serving(choice.readers).with_state(carry, args, plan.step, choice.mask)
        own = fill_from_carry(outputs.state.unpack(), outputs.carry)
        own = program.with_taps(
            own, carry, args, lambda readers: program.replay(carry, args, 0, readers).state.unpack()
        )
        state = per_member(own, program.population)
        self._reach(plan.step, outputs.carry, lambda: state)
        self._has_shown_carry = True  # A measurement on the host may keep the weights, and its owner donate them later.
        self._collect()
        assert outputs.results is not None
        self._driver.record(plan, state, outputs.results.computed())
        self._busy_at = _busy_seconds()
        return Loop(outputs.carry, self._chunks.with_row(loop.kept, index, outputs.kept) if program.keep else loop.kept)

    def _collect(self, leave: int = 0) -> None:
        """Reports the chunks that were running, while the device goes on with those that are left."""
        while len(self._running) > leave:
            try:
                jax.block_until_ready(self._running[0].carry)
            except Exception:  # A signal, unlike a failed step, leaves them to be reported on the way out.
                self._running.clear()
                raise
            try:
                self._report(self._running.popleft())
            except Exception:
                self._collect()
                raise

    def _report(self, done: _Chunk) -> None:
        before, self._busy_at = self._busy_at, _busy_seconds()
        fitting = int(done.length * _CHUNK_SECONDS / max(self._busy_at - before, 1e-6))
        self._length = max(1, min(fitting, 4 * self._length))
        stacked, treedef = jax.tree.flatten(done.results)
        columns = [np.asarray(gathered(x)) for x in stacked]
        first_error = None
        for run in _runs_of_like_steps(done.plans):
            for row in run:
                plan, later = done.plans[row], slice(row + 1, run.stop)
                computed = treedef.unflatten([x[row] if x.ndim == 1 else x[row].copy() for x in columns]).computed()
                try:
                    self._driver.record(plan, {}, computed)
                    if row == run.start < run.stop - 1:
                        rows = list(zip(*(x[later] for x in columns[: len(computed.vectors)]), strict=True))
                        if rows and self._driver.repeat(done.plans[later], computed, rows):
                            break
                except Exception as error:
                    first_error = first_error or error
        if first_error is not None:
            raise first_error

    def _last_state(self, before: Loop, batches: Tree, start: int, last: int, carry: Tree) -> Entries:
        with transfers_allowed():
            args = self._chunks.batch_at(batches, last)

        def replay(readers: Readers = NO_READERS) -> Tree:
            loop = self._chunks.advance(before, batches, start, last)
            return fill_from_carry(self._program.replay(loop.carry, args, 0, readers).state.unpack(), carry)

        state = self._program.with_taps(self._program.recover_state(carry, args, replay), carry, args, replay)
        return per_member(state, self._program.population)


def _runs_of_like_steps(plans: list[Plan]) -> Iterator[range]:
    """Yields the indices of each run of plans that are for steps in a row and select the same."""
    start = 0
    for index, (one, other) in enumerate(itertools.pairwise([*plans, None]), start=1):
        if one is None or other is None or other.step != one.step + 1 or other.selection != one.selection:
            yield range(start, index)
            start = index


def _copy_containers(tree: Tree) -> Tree:
    """The same arrays in new containers, since the caller may change those that it has."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(leaves)


def _busy_seconds() -> float:
    return time.perf_counter() - arrays.compile_seconds()
