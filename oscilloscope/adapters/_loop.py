"""What the adapters for hand-written steps share: their arguments, and the counting of micro-batches."""

from collections.abc import Iterable, Mapping
from typing import Any

from oscilloscope._scope.state import Unavailable
from oscilloscope._util.checks import did_you_mean
from oscilloscope._values.steps import as_count
from oscilloscope.adapters._tracing_driver import TracingDriver

NOT_ACCUMULATED = Unavailable("the update's micro-batches were not kept. Register the measurement before training.")
FREED = Unavailable("it was let go when the next step began, and that step failed.")


def as_keys(keys: Iterable[str], argument: str) -> tuple[str, ...]:
    if isinstance(keys, str):
        raise TypeError(f"{argument} must be a list of state keys, not a string: write [{keys!r}].")
    return tuple(keys)


def as_state(state: object, keep: Iterable[str] = ()) -> dict[str, Any]:
    """Checks what a step returned as its state, which must have the entries that the loop wants back."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"The train step must return its state as a mapping, such as {{'loss': loss}}, not a "
            f"{type(state).__name__}."
        )
    for key in keep:
        if key not in state:
            raise ValueError(f"keep names {key!r}, which the train step does not return. {did_you_mean(key, state)}")
    return dict(state)


class MicroBatches:
    """Counts the calls of a step as the micro-batches of updates, and plans each update at its first call."""

    def __init__(self, driver: TracingDriver, accumulation_steps: int) -> None:
        self._driver = driver
        self.per_update = as_count(accumulation_steps, "accumulation_steps")
        self._done = 0

    def begin(self) -> bool:
        """Begins a call, and returns whether it is the first of an update. A rewind abandons the update under way."""
        if self._done and self._driver.continue_step():
            return False
        self._done = 0
        self._driver.plan()
        return True

    def end(self) -> bool:
        """Counts a call that has succeeded, and returns whether it completes an update."""
        self._done = (self._done + 1) % self.per_update
        return not self._done
