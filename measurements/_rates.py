"""Throughput, timed by when the device finished a step and not by when the step was dispatched."""

import copy
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import oscilloscope as osc
from measurements._batches import example_count
from measurements._define import Measurement, check_count, check_key, check_positive, jit_formula
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree

Clock = Callable[[], float]
# How many counts stay on the device. A loop runs at most some tens of steps ahead, so the older half is ready.
_MAX_COUNTS = 256
# The most seconds that the first step is waited for. Beside a longer step, a late start does not matter.
_FIRST_WAIT = 0.1


class _Rate(Future[float | None]):
    """A rate that is known once the device has caught up. Like an array on the device, `float` waits for it."""

    def __float__(self) -> float:
        rate = self.result()
        return math.nan if rate is None else rate


_summed = jit_formula(lambda ops, x: ops.sum(ops.stored(x)[0]))


def _step_output(state: osc.State) -> Array:
    """Returns a scalar that exists only once the device has run this step."""
    for key in ("loss", "params", "opt_state", "grads", "outputs"):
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


class _Time(NamedTuple):
    clock: float
    compile_seconds: float

    def since(self, start: "_Time") -> float:
        """Returns the seconds not spent compiling. Like is taken from like, so earlier compiling rounds nothing."""
        return (self.clock - start.clock) - (self.compile_seconds - start.compile_seconds)


class _Memory(NamedTuple):
    """`total` and `counts`, each with its number of steps, are the work since `start_step`.

    `earlier` gives the decayed work and seconds of the reports before, for a moving average.
    """

    waiter: ThreadPoolExecutor
    latest: _Sample | None = None
    start_step: int = 0
    start_time: Future[_Time] | None = None
    total: float = 0.0
    counts: tuple[tuple[Array, int], ...] = ()
    earlier: Future[tuple[float, float]] | None = None


def _work(counts: tuple[tuple[Array, int], ...]) -> float:
    """Sums on the host, where no integer wraps round."""
    return sum(float(arrays.to_numpy(count)) * steps for count, steps in counts)


class Throughput(osc.Stateful):
    """Work per second.

    Args:
        count: The work of one step: a number, or a function of the state.
        every_step: Whether `count` is asked on every step, or a due step stands for those before it.
    """

    compiled = True
    timed = True
    _times_each_step = False

    def __init__(self, count: float | Measurement, scale: float, clock: Clock, every_step: bool = True) -> None:
        check_positive(scale, "scale")
        self._count, self._scale, self._clock = count, float(scale), clock
        self._every_step = every_step and callable(count)
        self._decay: float | None = None
        self._restart = False

    def averaged(self, decay: float, restart: bool) -> "Throughput":
        """Returns the same rate, with each step's work and time weighted by `decay` to the power of its age."""
        if self._decay is not None:
            raise TypeError("This rate is a moving average already.")
        averaged = copy.copy(self)
        averaged._decay, averaged._restart = decay, restart
        return averaged

    def of_each_step(self) -> "Throughput":
        """Returns the same rate, to be read on every step. It waits for the device, and so gives plain numbers.

        Another thread would stamp short steps late and then in a rush, which makes the extremes wrong.
        """
        each = copy.copy(self)
        each._times_each_step = True
        return each

    def initial(self) -> _Memory:
        # Its thread starts only if there is something to wait for, and ends when the memory is dropped.
        return _Memory(ThreadPoolExecutor(1, "oscilloscope-rate"))

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return self._every_step

    @property
    def _wants_none(self) -> bool:
        return not self._every_step

    def sample(self, state: osc.State) -> Tree:
        return _step_output(state), self._count(state) if callable(self._count) else self._count

    def update(self, memory: _Memory, step: int, sample: Tree) -> _Memory:
        output, count = sample
        if self._times_each_step:
            arrays.wait(output)
        latest = _Sample(step, output, arrays.compile_seconds())
        if memory.latest is None:
            # Compiling often follows the first step. It would delay the waiting thread, and be subtracted as well.
            deadline = time.monotonic() + _FIRST_WAIT
            while not arrays.is_ready(output) and time.monotonic() < deadline:
                time.sleep(_FIRST_WAIT / 500)
            return _Memory(memory.waiter, latest, step, self._finish_time(memory.waiter, latest))
        # Steps that the loop did not show are taken to be like this one.
        total, counts, steps = memory.total, memory.counts, step - memory.latest.step
        if not arrays.is_array(count):
            total += count * steps
        elif len(counts := (*counts, (count, steps))) > _MAX_COUNTS:
            total, counts = total + _work(counts[: _MAX_COUNTS // 2]), counts[_MAX_COUNTS // 2 :]
        return _Memory(memory.waiter, latest, memory.start_step, memory.start_time, total, counts, memory.earlier)

    def read(self, memory: _Memory) -> tuple[Tree, _Memory]:
        latest, start = memory.latest, memory.start_time
        if latest is None or start is None or latest.step == memory.start_step:
            return None, memory
        end, rate, sums = self._finish_time(memory.waiter, latest), _Rate(), Future[tuple[float, float]]()
        rate.set_running_or_notify_cancel()  # So that `flush` waits for it however slow the device is.

        def settle(_: object) -> None:
            try:
                work, seconds = memory.total + _work(memory.counts), end.result().since(start.result())
                if self._decay is not None and memory.earlier is not None:
                    # The steps between two reports are taken to be alike.
                    steps = latest.step - memory.start_step
                    kept = self._decay**steps
                    (old_work, old_seconds), share = memory.earlier.result(), (1 - kept) / steps
                    work, seconds = kept * old_work + share * work, kept * old_seconds + share * seconds
                sums.set_result((work, seconds))
                rate.set_result(self._scale * work / seconds if seconds > 0 else None)
            except Exception as error:
                sums.set_result((0.0, 0.0))
                rate.set_exception(error)

        if self._decay is not None and not self._restart and memory.earlier is None:
            memory = memory._replace(earlier=_resolved((0.0, 0.0)))
        before: Future[Tree] = start if memory.earlier is None else memory.earlier
        before.add_done_callback(lambda _: start.add_done_callback(lambda _: end.add_done_callback(settle)))
        after = _Memory(memory.waiter, latest, latest.step, end, earlier=memory.earlier and sums)
        return rate.result() if self._times_each_step else rate, after

    def _finish_time(self, waiter: ThreadPoolExecutor, sample: _Sample) -> Future[_Time]:
        """Returns when the device finished the step."""

        def stamp() -> _Time:
            arrays.wait(sample.output)
            return _Time(self._clock(), sample.compile_seconds)

        return _resolved(stamp()) if arrays.is_ready(sample.output) else waiter.submit(stamp)


def _resolved(result: Tree) -> Future[Tree]:
    done: Future[Tree] = Future()
    done.set_result(result)
    return done


def steps_per_second(*, scale: float = 1.0, clock: Clock = time.perf_counter) -> osc.Stateful:
    """Measures steps per second since the last report. The first step, which compiles, only starts the clock.

    Formula: `scale` × steps / (the time between the device finishing the two steps − the time spent compiling).
    Reads: the first of "loss", "params", "opt_state", "grads" and "outputs" that holds an array, on due steps only.
    Cost: copies one scalar. Another thread waits for the device, so the value is a `Future`.
    """
    return Throughput(1, scale, clock)


def examples_per_second(
    batch_size: int | None = None, *, scale: float = 1.0, clock: Clock = time.perf_counter
) -> osc.Stateful:
    """Measures examples per second since the last report, timed as `steps_per_second` is.

    Formula: `scale` × examples / (the time between the device finishing the two steps − the time spent compiling).
    Reads: what `steps_per_second` reads; and, without `batch_size`, the length of "batch" on every step.
    Cost: copies one scalar on each step that it samples.

    Args:
        batch_size: The examples in one update, over all replicas and micro-batches. Given it, only due steps are
            sampled.
        scale: A factor, such as 1/8 for the rate of each of eight devices.
        clock: Gives the time in seconds.
    """
    if batch_size is not None:
        check_count(batch_size, "batch_size")
        return Throughput(int(batch_size), scale, clock)
    advice = "Give examples_per_second the `batch_size`."
    return Throughput(lambda state: example_count(state["batch"], advice), scale, clock)


@jit_formula
def _count_tokens(ops: Ops, tokens: Array, padding: int) -> Array:
    tokens = ops.asarray(tokens)
    return ops.count([tokens != ops.asarray(padding, tokens.dtype)])


def tokens_per_second(
    key: str, *, padding: int | None = 0, scale: float = 1.0, clock: Clock = time.perf_counter
) -> osc.Stateful:
    """Measures tokens per second since the last report, padding left out, timed as `steps_per_second` is.

    Formula: `scale` × the entries of `key` that differ from `padding`, summed over the steps, / their time.
    Reads: `key` on every step, and what `steps_per_second` reads.
    Cost: one pass over the tokens on every step.

    Args:
        key: The state entry: token ids or a mask, such as "batch/input_ids", or a scalar that is itself the count.
        padding: The id that stands for no token; a mask's is 0. With None, every entry counts.
        scale: As in `examples_per_second`.
        clock: Gives the time in seconds.
    """
    check_key(key)
    if padding is not None and (isinstance(padding, bool) or not isinstance(padding, int)):
        raise TypeError(f"`padding` must be an integer or None, not {padding!r}.")

    def count(state: osc.State) -> Array:
        tokens = state[key]
        if not (arrays.is_numeric(tokens) or type(tokens) in (int, float)):
            raise TypeError(
                f"{key!r} must be one array of token ids, a mask or a count, not a {type(tokens).__name__}. "
                f"A key can reach into it, as in '{key}/input_ids' or '{key}/0'."
            )
        if getattr(tokens, "shape", ()) == ():
            return tokens
        is_possible = padding is not None and (padding >= 0 or not tokens.dtype.name.startswith(("uint", "bool")))
        return _count_tokens(tokens, padding) if is_possible else arrays.ops_for(tokens).size(tokens)

    return Throughput(count, scale, clock)


def flop_utilization(peak: float, flops: float | None = None, *, clock: Clock = time.perf_counter) -> osc.Stateful:
    """Measures the fraction of the hardware's peak arithmetic that training used since the last report.

    Formula: `flops` × steps per second / `peak`. With a model's own count of FLOPs, this is its MFU.
    Reads: what `steps_per_second` reads; and, without `flops`, the entry "flops", on due steps only.
    Cost: copies one scalar.

    Args:
        peak: The floating-point operations per second of all devices together, at the precision used.
        flops: The operations in one update. By default, the compiler's count, which JAX's adapters supply.
        clock: Gives the time in seconds.
    """
    check_positive(peak, "peak")
    if flops is not None:
        check_positive(flops, "flops")
        return Throughput(float(flops), 1 / peak, clock)

    def count(state: osc.State) -> Array:
        try:
            return state["flops"]
        except KeyError as error:
            error.add_note("Give flop_utilization the operations in one update, as `flops=`.")
            raise

    utilization = Throughput(count, 1 / peak, clock, every_step=False)
    utilization.compiled = False  # The count comes from compiling the step, and so is not known inside it.
    return utilization
