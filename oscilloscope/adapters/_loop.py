"""What the adapters for hand-written steps share: their arguments, and the counting of updates."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.engine import Engine
from oscilloscope._scope.schedule import Entry, Plan
from oscilloscope._scope.state import Unavailable
from oscilloscope._util.checks import did_you_mean
from oscilloscope._values.steps import as_count


def engine_of(scope: Any) -> Engine:
    if not isinstance(scope, MetricCallback):
        raise TypeError(f"Expected a MetricCallback as the scope, not {scope!r}.")
    return scope._engine


def as_keys(keys: Iterable[str], argument: str) -> tuple[str, ...]:
    if isinstance(keys, str):
        raise TypeError(f"{argument} must be a list of state keys, not a string: write [{keys!r}].")
    return tuple(keys)


def as_state(state: Any, keep: Iterable[str] = ()) -> dict[str, Any]:
    """What a step returned as its state, which must have the entries that the loop wants back."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"The train step must return its state as a mapping, such as {{'loss': loss}}, not a "
            f"{type(state).__name__}."
        )
    for key in keep:
        if key not in state:
            raise ValueError(f"keep names {key!r}, which the train step does not return. {did_you_mean(key, state)}")
    return dict(state)


NOT_ACCUMULATED = Unavailable("the update's micro-batches were not kept. Register the measurement before training.")
LET_GO = Unavailable("it was let go when the next step began, and that step failed.")


def unforeseen(engine: Engine) -> list[Entry]:
    """The measurements that may be asked for after a step on which they were not due."""
    return [entry for entry in engine.schedule.entries.values() if entry.trigger.events != {"step"}]


class Stepper(abc.ABC):
    """Counts calls of a step as micro-batches of updates, and plans each update at its first call."""

    def __init__(self, scope: MetricCallback, accumulation_steps: int, start_step: int | None) -> None:
        self._engine = engine_of(scope)
        self._calls_per_update = as_count(accumulation_steps, "accumulation_steps")
        self._calls = 0
        self._plan: Plan | None = None
        self._step = self._engine.begin(start_step)
        self._restarts = self._engine.restarts

    def _next_call(self) -> Plan | None:
        """The plan of the update that the next call belongs to."""
        engine = self._engine
        engine.turns.begin_step()  # Before the count is read, which another thread may be rewinding.
        step = (engine.step or 0) + 1
        if step != self._step or engine.restarts != self._restarts:
            self._calls = 0  # If the scope was rewound in the middle of an update, that update is abandoned.
        if not self._calls:
            engine.go_on()
            self._restarts = engine.restarts
            self._step, self._plan = step, self._engine.schedule.plan(step)
            self._begin_update()
        return self._plan

    @abc.abstractmethod
    def _begin_update(self) -> None:
        """Drops what was held of the update before."""

    def _completes_update(self) -> bool:
        """Counts a call that has succeeded."""
        self._calls = (self._calls + 1) % self._calls_per_update
        return not self._calls
