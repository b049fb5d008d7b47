"""Throughput, timed by when the device finished a step and not by when the step was dispatched."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import oscilloscope as osc
from measurements._batches import example_count
from measurements._define import check_count, jit_formula
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree


class _Rate(Future[float | None]):
    """A rate that is known once the device has caught up. Like an array on the device, `float` waits for it."""

    def __float__(self) -> float:
        rate = self.result()
        return math.nan if rate is None else rate


_summed = jit_formula(lambda ops, x: ops.sum(ops.stored(x)[0]))


def _step_output(state: osc.State) -> Array:
    """Returns a scalar that exists only once the device has run this step."""
    for key in ("loss", "params", "opt_state", "grads"):
        try:
            entry = state.get(key)
        except ValueError:  # An adapter may refuse an entry's value, and only its time matters here.
            continue
        if found := [x for x in arrays.leaves(entry).values() if arrays.is_numeric(x)]:
            return found[0] if found[0].shape == () else _summed(found[0])
    return None


class _Sample(NamedTuple):
    step: int
    output: Array
    compile_seconds: float


class _Memory(NamedTuple):
    waiter: ThreadPoolExecutor
    latest: _Sample | None = None
    start_step: int = 0
    start_time: Future[float] | None = None
    examples: Array = 0


class _Throughput(osc.Stateful):
    compiled = True
    timed = True

    def __init__(self, per_step: int | None, clock: Callable[[], float]) -> None:
        self._per_step = per_step
        self._clock = clock

    def initial(self) -> _Memory:
        # Its thread starts only if there is something to wait for, and ends when the memory is dropped.
        return _Memory(ThreadPoolExecutor(1, "oscilloscope-rate"))

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return self._per_step is None

    def sample(self, state: osc.State) -> Tree:
        if self._per_step is not None:
            return _step_output(state), None
        return _step_output(state), example_count(state["batch"], "Give examples_per_second the `batch_size`.")

    def update(self, memory: _Memory, step: int, sample: Tree) -> _Memory:
        output, count = sample
        latest = _Sample(step, output, arrays.compile_seconds())
        if memory.latest is None:
            return _Memory(memory.waiter, latest, step, self._finish_time(memory.waiter, latest))
        # Steps that the loop did not show are taken to be like this one.
        examples = (self._per_step or count) * (step - memory.latest.step)
        return memory._replace(latest=latest, examples=memory.examples + examples)

    def read(self, memory: _Memory) -> tuple[Tree, _Memory]:
        latest, start = memory.latest, memory.start_time
        if latest is None or start is None or latest.step == memory.start_step:
            return None, memory
        end, rate = self._finish_time(memory.waiter, latest), _Rate()
        rate.set_running_or_notify_cancel()  # So that `flush` waits for it however slow the device is.

        def settle(_: object) -> None:
            try:
                seconds = end.result() - start.result()
                rate.set_result(float(arrays.to_numpy(memory.examples)) / seconds if seconds > 0 else None)
            except Exception as error:
                rate.set_exception(error)

        start.add_done_callback(lambda _: end.add_done_callback(settle))
        return rate, _Memory(memory.waiter, latest, latest.step, end)

    def _finish_time(self, waiter: ThreadPoolExecutor, sample: _Sample) -> Future[float]:
        """Returns when the device finished the step, on a clock that stands still during compilation."""

        def stamp() -> float:
            arrays.wait(sample.output)
            return self._clock() - sample.compile_seconds

        if not arrays.is_ready(sample.output):
            return waiter.submit(stamp)
        done: Future[float] = Future()
        done.set_result(stamp())
        return done


def steps_per_second(*, clock: Callable[[], float] = time.perf_counter) -> osc.Stateful:
    """Measures steps per second since the last report. The first step, which compiles, only starts the clock.

    Formula: steps / (the time between the device finishing the two steps − the time spent compiling).
    Reads: the first of "loss", "params", "opt_state" and "grads" that holds an array, on due steps only.
    Cost: copies one scalar. Another thread waits for the device, so the value is a `Future`.
    """
    return _Throughput(1, clock)


def examples_per_second(
    batch_size: int | None = None, *, clock: Callable[[], float] = time.perf_counter
) -> osc.Stateful:
    """Measures examples per second since the last report, timed as `steps_per_second` is.

    Formula: examples / (the time between the device finishing the two steps − the time spent compiling).
    Reads: what `steps_per_second` reads; and, without `batch_size`, the length of "batch" on every step.
    Cost: copies one scalar on each step that it samples.

    Args:
        batch_size: The examples in one update, over all replicas and micro-batches. Given it, only due steps are
            sampled.
        clock: Gives the time in seconds.
    """
    if batch_size is not None:
        check_count(batch_size, "batch_size")
    return _Throughput(None if batch_size is None else int(batch_size), clock)
