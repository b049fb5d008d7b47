"""The definition of a measurement, and the base class of one that has memory."""

import abc
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

from oscilloscope._scope.state import State
from oscilloscope._triggers.trigger import as_trigger
from oscilloscope._util.checks import as_name, did_you_mean
from oscilloscope._values.kinds.contract import Value
from oscilloscope.arrays import Tree

# Whatever a `Stateful` remembers between steps.
Memory: TypeAlias = Any

_REQUIRED = ("name", "trigger", "function")
_KEYS = (*_REQUIRED, "compiled")


class Stateful(abc.ABC):
    """A measurement with memory, such as a window. Register an instance in place of a function.

    On each step that is due or that `wants` selects, the scope calls `sample` and then `update`; on a due step
    it then calls `read`. The scope holds the memory, so one instance can serve many scopes. The methods return
    new memory and leave what they are given unchanged.

    Attributes:
        compiled: Whether `sample` is pure array code, which an adapter may trace. The other methods always run
            on the host, with arrays that may still be on the device.
        samples_first: Whether the first step that the scope sees is sampled, whatever `wants` says.
        timed: Whether it is a rate, which reads the clock. Its first step is then sampled, `scan` ends a chunk
            where it is due, and alarms judge it on due steps only.
        resamples: Whether a step that is measured again, as by `finish`, is sampled again. `update` must then
            replace that step's sample, not add to it.
    """

    compiled: bool = False
    samples_first: bool = False
    timed: bool = False
    resamples: bool = False

    @property
    def _wants_none(self) -> bool:
        """Whether `wants` is false on every step, and so need not be asked ahead."""
        return False

    def initial(self) -> Memory:
        """Returns the memory before the first sample, and after training goes back."""
        return None

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        """Whether to sample a step that is not due; by default, all. It may be asked ahead of time, and again.

        `may_be_due` tells whether any given step may be read.
        """
        return True

    @abc.abstractmethod
    def sample(self, state: State) -> Tree:
        """Returns what `update` needs of this step, as any tree. It is snapshotted, so the memory may keep it."""

    @abc.abstractmethod
    def update(self, memory: Memory, step: int, sample: Tree) -> Memory:
        """Returns the memory with one more sample."""

    @abc.abstractmethod
    def read(self, memory: Memory) -> tuple[Value, Memory]:
        """Returns the value to record, or None if there is none yet, and the memory to go on with."""

    def save(self, memory: Memory) -> Tree:
        """Returns the memory for `state_dict`: arrays, numbers and text, in containers or dataclasses."""
        return memory

    def load(self, saved: Tree) -> Memory:
        """Undoes `save`. The arrays are now NumPy's."""
        return saved


def definition(spec: Any, trigger: object, function: object, compiled: bool | None) -> Mapping[str, Any]:
    """Returns a checked, read-only definition, from either form of `add_measurement`."""
    if isinstance(spec, Mapping):
        if trigger is not None or function is not None:
            raise TypeError("Give add_measurement either one spec, or a name, a trigger and a function.")
        label = f"The spec of measurement {spec['name']!r}" if "name" in spec else "A measurement spec"
        for key in spec:
            if key not in _KEYS:
                raise ValueError(f"{label} has the unknown key {key!r}. {did_you_mean(key, _KEYS)}")
        if missing := [key for key in _REQUIRED if key not in spec]:
            raise ValueError(f"{label} lacks {missing}.")
        compiled = spec.get("compiled") if compiled is None else compiled
        spec, trigger, function = (spec[key] for key in _REQUIRED)
    name = as_name(spec, "measurement name")
    try:
        as_trigger(trigger)
        _check_takes_one(trigger, "trigger", "step")
        if not isinstance(function, Stateful):
            _check_takes_one(function, "function", "state")
        if compiled is not None and not isinstance(compiled, bool):
            raise TypeError(f"`compiled` must be True, False or None, not {compiled!r}.")
    except TypeError as error:
        raise TypeError(f"Measurement {name!r}: {error}") from None
    if compiled is None:
        compiled = getattr(function, "compiled", False) is True
    return MappingProxyType({"name": name, "trigger": trigger, "function": function, "compiled": compiled})


def _check_takes_one(function: object, role: str, argument: str) -> None:
    if not callable(function):
        raise TypeError(f"The {role} must be callable, not {function!r}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-ins have no signature; a wrong one then fails when it is called.
        return
    try:
        signature.bind(None)
    except TypeError as error:
        raise TypeError(f"The {role} must take the {argument} as its one argument ({error}).") from None
