"""A third compilation of a JAX model's step, for when step after step is measured.

Each result of a compiled call costs time. This one returns no gradients, and takes the measurements that run on every
step by itself.
"""

from collections.abc import Callable, Iterator

import keras
from absl import logging

from oscilloscope._scope.state import Entries, State, available
from oscilloscope.adapters._tracing_driver import Entry, pack_scalars
from oscilloscope.adapters.jax._results import Layout, Results
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._runner import EXTRAS, Capture, EveryStep
from oscilloscope.adapters.keras._trace import GRADS
from oscilloscope.arrays import Tree

# How many steps must have wanted it before it is compiled. Each further compilation waits so many times longer.
_FIRST_WAIT, _WAIT_GROWTH = 16, 8


class NotInStep(BaseException):
    """Ends a trace whose measurements need the host. It is no Exception, so that no measurement catches it."""


class _StepState(State):
    """The entries that a traced step has. To ask for any other, even with `in`, ends the trace."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(0, entries)

    def __getitem__(self, key: str) -> Tree:
        try:
            return available(key, self._layers[0][key])
        except Exception as error:
            raise NotInStep(f"{key!r}: {error!r}") from None

    def __contains__(self, key: object) -> bool:
        return self[str(key)] is not None

    def __iter__(self) -> Iterator[str]:
        raise NotInStep("all of the state is read")


class LightStep:
    """Decides when it pays, and makes it.

    Args:
        step: The observed step.
        read: Gives the state entries from the batch, the step's extras and its new state.

    Attributes:
        function: The train function, once `suits` has said so.
        has_all: Whether its results are all that the step last asked about needs.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Callable[[Tree, Tree], tuple[Tree, Tree]],
        read: Callable[[Tree, Tree, Tree], Entries],
    ) -> None:
        self._model, self._step, self._read = model, step, read
        self._is_compiled = bool(model.jit_compile) and not model.run_eagerly
        self.function: Callable[..., Tree] | None = None
        self.has_all = False
        self._entries: tuple[Entry, ...] = ()
        self._refused: tuple[Entry, ...] = ()
        self._layouts: list[Layout] = []  # Compiled code refers to them weakly.
        self._waited, self._wait = 0, _FIRST_WAIT

    def suits(self, capture: Capture, every_step: EveryStep) -> bool:
        """Returns whether it should take the next step. It is to be asked for each."""
        entries = every_step.entries if self._is_compiled and every_step.entries != self._refused else ()
        are_all = every_step.are_all and bool(entries)
        if not capture:
            self._waited = 0
        if not (are_all or capture is Capture.SCALARS):
            return False
        if self.function is None or entries != self._entries:
            self._waited += 1
            if self._waited > self._wait:
                self._entries, self._layouts, self._waited = entries, [], 0
                self._wait *= _WAIT_GROWTH
                self.function = _internals.train_function(
                    self._model, train_step=lambda *args: self._trace(*args), steps_per_execution=1
                )
        self.has_all = are_all and entries == self._entries
        return self.function is not None and (self.has_all or capture is Capture.SCALARS)

    def leave_to_host(self, why: NotInStep) -> None:
        """Gives up the measurements whose trace has ended."""
        logging.debug("%s are taken outside the step, after %s.", [entry.name for entry in self._entries], why)
        self._refused, self._entries, self.function = self._entries, (), None
        self._wait //= _WAIT_GROWTH

    def _trace(self, state: Tree, data: Tree) -> tuple[Tree, Tree]:
        output, state = self._step(state, data)
        scalars = {key: x for key, x in output[EXTRAS][0].items() if GRADS not in key}
        results = self._measure(self._read(data, output[EXTRAS], state)) if self._entries else None
        return {"logs": output["logs"], EXTRAS: (scalars, results)}, state

    def _measure(self, entries: Entries) -> Results:
        try:
            values = {entry: entry.sample(_StepState(entries)) for entry in self._entries}
        except Exception as error:  # If it is the measurement's own, it is raised when that runs.
            raise NotInStep(repr(error)) from None
        places, vectors = pack_scalars(values)
        if len(places) < len(values) or not all(places.values()):
            raise NotInStep("a value that is no scalar")
        self._layouts.append(Layout(places, [], lambda packed: packed))
        return Results(self._layouts[-1], (vectors, []))
