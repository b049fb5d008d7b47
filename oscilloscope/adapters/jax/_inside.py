"""Gives the JAX adapters the entries "activations" and "activation_grads"."""

import functools
from collections.abc import Callable, Mapping

from oscilloscope._scope.state import Lazy, Unavailable, available
from oscilloscope.adapters._tracing_driver import Entry, TracingDriver
from oscilloscope.arrays import Taps, Tree
from oscilloscope.arrays._taps import TAP_KEYS as TAP_KEYS

# The compiled measurements for which a step captures activations. None stands for any, and so for all whole arrays.
Readers = frozenset[Entry] | None
NO_READERS: frozenset[Entry] = frozenset()

_NOTHING_TAPPED = Unavailable(
    "the step calls no Flax module, and taps nothing. Mark the values to measure with `x = osc.tap(name, x)`."
)
_NOT_DIFFERENTIATED = Unavailable("the step differentiates through none of its activations.")
NO_POPULATION = Unavailable(
    "a population's members are not told apart inside the model. Return the values in the state."
)
NOT_CAPTURED = Unavailable(
    "a step captures activations only for the `compiled` measurements that are due on it, and this one cannot be run "
    "again, since it donates or changes its arguments, has side effects, or is one of several that make an update. "
    "Register the measurement with compiled=True, on a trigger that fires during training and is no `budget`."
)


def as_entries(taps: Mapping[str, Taps]) -> dict[str, Tree]:
    reason = _NOT_DIFFERENTIATED if taps["activations"] else _NOTHING_TAPPED
    return {key: own or reason for key, own in taps.items()}


def with_taps_on_demand(
    state: dict[str, Tree], driver: TracingDriver, replay: Callable[[Readers], Mapping[str, Tree]] | Unavailable
) -> dict[str, Tree]:
    """Returns a step's state on the host. Its activations come from running it again, if that can be done."""
    own = [key for key in TAP_KEYS if not driver.is_static(key)]
    if isinstance(replay, Unavailable):
        return dict.fromkeys(own, replay) | state

    @functools.cache
    def replayed() -> Mapping[str, Tree]:
        compiled = frozenset(entry for entry in driver.entries if entry.compiled)
        # What a measurement on the host will ask cannot be known.
        is_known = compiled and all(entry.compiled or entry.is_rate for entry in driver.entries)
        return replay(compiled if is_known else None)

    def read(key: str) -> Tree:
        return available(key, replayed()[key])

    missing = [key for key in own if key not in state or isinstance(state[key], Taps)]
    return state | {key: Lazy(functools.partial(read, key), is_listed=False) for key in missing}
