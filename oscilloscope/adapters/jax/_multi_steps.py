"""Joins the calls of a step whose optimizer is an `optax.MultiSteps` into updates."""

import functools

import jax

from oscilloscope._scope.state import Entries, Lazy, Unavailable
from oscilloscope.adapters._accumulate import AVERAGED, Accumulator
from oscilloscope.adapters._returned_metrics import ReturnedMetrics
from oscilloscope.adapters._tracing_driver import TracingDriver
from oscilloscope.adapters._weighting import PartSize, Size, size_of
from oscilloscope.adapters.jax._call import Call, Layout
from oscilloscope.adapters.jax._inside import TAP_KEYS
from oscilloscope.adapters.jax._stages import states_in
from oscilloscope.adapters.jax._watched_call import WatchedStep
from oscilloscope.arrays import Tree, transfers_allowed

_JOINED = (*AVERAGED, "batch")
_PARTIAL = Unavailable("the update began before its micro-batches were watched.")
_NOT_KEPT = Unavailable("the update's micro-batches were not kept. Use a trigger that fires during training.")


def _value(entry: Tree) -> Tree:
    return entry.compute() if type(entry) is Lazy else entry


class MultiSteps:
    """Plans an update at its first call, and records it at its last.

    The optimizer's state is read, which waits for the device, only where the calls cannot be counted on the host.
    """

    def __init__(self, driver: TracingDriver, watched: WatchedStep, size: Size) -> None:
        self._driver, self._watched, self._size = driver, watched, size
        self._accumulator, self._metrics = Accumulator(AVERAGED), ReturnedMetrics()
        # The optimizer's own counts, of the calls in this update and of updates; None until they have been read.
        self._counts: tuple[int, int] | None = None
        self._can_read_counts = True
        # For each call of this update, its loss and its batch, or what stands in for that.
        self._parts: list[tuple[Tree, Tree]] = []
        self._is_whole = True
        self._latest: Entries = {}

    @property
    def must_watch(self) -> bool:
        """Whether the call that has begun has to return its state."""
        return self._driver.planned is not None or not self._can_read_counts

    def begin_call(self) -> None:
        self._latest = {}
        if self._parts and self._driver.continue_step():
            return
        if self._parts:  # The scope was rewound, and the loop has probably restored the optimizer too.
            self._counts = None
        self._driver.plan()
        self._parts, self._is_whole = [], True
        self._accumulator.clear()
        self._metrics.clear()

    def end_call(self, call: Call, layout: Layout) -> None:
        driver = self._driver
        state = self._watched.state(call, layout, is_update=False)
        is_first = not self._parts
        batch = self._weighed(state, layout)
        self._parts.append((state["loss"], batch))
        self._metrics.add(call.outputs, functools.partial(self._size_of, batch), layout.roots)
        if driver.planned is not None:
            given = {
                key: state[key] for key in (*_JOINED, *TAP_KEYS) if key in state and type(state[key]) is not Unavailable
            }
            self._accumulator.add(given, functools.partial(self._size_of, batch))
        self._latest = {"params": state["params"], **self._watched.rates_left(state, layout)}
        is_done = self._count(state, layout, is_first)
        if not is_done:
            return
        parts, self._parts = self._parts, []
        state["outputs"] = self._metrics.entry(call.outputs, self._is_whole)
        if not self._is_whole:
            state |= dict.fromkeys((*_JOINED, *TAP_KEYS), _PARTIAL)
        elif driver.planned is not None:
            state = self._accumulator.result(state)
        else:
            state |= {key: _NOT_KEPT for key in _JOINED if type(state[key]) is not Unavailable}
            if layout.entries["grads"] is None:
                state["grads"] = _NOT_KEPT
            if not any(type(loss) is Unavailable for loss, _ in parts):
                state["loss"] = Lazy(functools.partial(self._mean_loss, parts))
        if type(flops := state["flops"]) is Lazy:
            state["flops"] = Lazy(lambda: len(parts) * flops.compute()) if self._is_whole else _PARTIAL
        # The calls of an unfinished update leave the weights as they are, but may donate them.
        if (plan := driver.advance(lambda: {**state, **self._latest})) is not None:
            driver.record(plan, state)

    def _count(self, state: Entries, layout: Layout, is_first: bool) -> bool:
        """Counts a call, and returns whether it completes an update."""
        before, period = self._counts, layout.calls_per_update
        counted = before and period and ((before[0] + 1) % period, before[1] + (before[0] + 1) // period)
        # Before an update is recorded the count is checked, since the loop may have reset or restored its optimizer.
        if counted and (counted[0] or self._driver.planned is None or type(state["opt_state"]) is Unavailable):
            self._counts = counted
        elif type(state["opt_state"]) is Unavailable:
            self._can_read_counts = self._is_whole = False
            return False
        else:
            own = states_in(_value(state["opt_state"]), "MultiStepsState".__eq__)[0]
            with transfers_allowed():
                self._counts = (int(_first(own.mini_step)), int(_first(own.gradient_step)))
            if counted and counted != self._counts:
                self._is_whole, before = counted[0] == self._counts[0] and self._is_whole, None
            elif before is None and is_first:
                self._is_whole = self._counts[0] == 1 or (period is None and self._counts == (0, 1))
        self._can_read_counts = period is not None or layout.entries["opt_state"] is not None
        return self._counts[0] == 0 and self._counts[1] > (0 if before is None else before[1])

    def _weighed(self, state: Entries, layout: Layout) -> Tree:
        """Returns the batch, or else the arguments that hold no training state."""
        if type(state["batch"]) is not Unavailable:
            return state["batch"]
        holders = {root.split("/")[1] for root in layout.roots if root.startswith("args/")}
        others = [x for name, x in state["args"].items() if name not in holders and name != "self"]
        return others[0] if len(others) == 1 else tuple(others)

    def _size_of(self, batch: Tree) -> PartSize:
        with transfers_allowed():
            size = size_of(batch, self._size)
        return PartSize(size.lengths) if any(isinstance(x, jax.Array) and x.is_deleted() for x in size.arrays) else size

    def _mean_loss(self, parts: list[tuple[Tree, Tree]]) -> Tree:
        accumulator = Accumulator(("loss",))
        for loss, batch in parts:
            accumulator.add({"loss": loss}, functools.partial(self._size_of, batch))
        return _value(accumulator.result({})["loss"])


def _first(count: Tree) -> Tree:
    return jax.tree.leaves(count)[0]
