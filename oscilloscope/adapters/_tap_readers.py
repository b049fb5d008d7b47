"""Finds the measurements that read "activations" or "activation_grads", and what they want of them.

It has to be known before a step, and to call a measurement just to find out would repeat its side effects. So a
measurement counts as a reader if its code, or what that refers to, holds one of the two keys. Only those are traced.
One that is missed gets `NOT_ASKED`, which is an error however it is read. One too many costs only a capture.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from oscilloscope._scope.state import Entries, State, Unavailable, raising
from oscilloscope._util.closures import closure_of
from oscilloscope._util.logging import logging
from oscilloscope.adapters._tracing_driver import Entry, Plan, TracingDriver
from oscilloscope.arrays import Array, Taps
from oscilloscope.arrays._taps import TAP_KEYS as TAP_KEYS

NOT_ASKED = Unavailable(
    "that step did not capture it, since no measurement that was due on it was known to read it. Write the key out in "
    "the measurement's own code, as in state['activations'], and let its trigger select the step.",
    is_required=True,
)
_EMPTY = {
    "activations": Unavailable(
        "the step calls no layer of Keras 3, and taps nothing. Mark the values to measure with `x = osc.tap(name, x)`."
    ),
    "activation_grads": Unavailable(
        "the step takes no gradient of its weights through the output of a layer of Keras 3 or through a tapped value."
    ),
}
_OTHER_KEYS = (
    *("loss", "grads", "updates", "params", "opt_state", "learning_rate", "learning_rates"),
    *("batch", "outputs", "args", "logs", "batch_logs", "model", "epoch"),
)
_OURS = ("oscilloscope", "measurements", "reporters")
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "jax", "numpy")
_MAX_OBJECTS, _MAX_ITEMS = 5000, 64
_keys: "weakref.WeakKeyDictionary[Entry, frozenset[str]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Reader:
    entry: Entry
    keys: frozenset[str]
    make_state: Callable[[Array, Entries], State] = dataclasses.field(compare=False)


Readers = frozenset[Reader]


class Wanted(NamedTuple):
    """The readers for which a step captures, and all that are registered."""

    due: Readers = frozenset()
    registered: Readers = frozenset()


NOTHING_WANTED = Wanted()


class TapReaders:
    """The readers among a driver's measurements."""

    def __init__(self, driver: TracingDriver) -> None:
        self._driver, self._version = driver, -1
        self._idle = NOTHING_WANTED

    def _registered(self) -> Readers:
        driver = self._driver
        if self._version != driver.version:
            self._version = driver.version
            _keys.update({entry: _keys_named_by(entry.sample) for entry in driver.entries if entry not in _keys})
            given = set(filter(driver.is_static, TAP_KEYS))
            readers = frozenset(
                Reader(entry, keys, functools.partial(driver.state_for, entry))
                for entry in driver.entries
                if (keys := _keys[entry] - given)
            )
            self._idle = Wanted(registered=readers) if readers else NOTHING_WANTED
        return self._idle.registered

    def of_plan(self, plan: Plan | None, with_events: bool, may_be_last: bool = False) -> Wanted:
        """Returns those of a step. `with_events` says that an epoch or training may end after it."""
        if not (registered := self._registered()):
            return NOTHING_WANTED
        if plan is None and not (with_events or may_be_last):
            return self._idle
        due = [
            reader
            for reader in registered
            if (plan is not None and (plan.serves_calls or reader.entry in plan.selection.entries))
            or (with_events and reader.entry.fires_on_events)
            or (may_be_last and reader.entry.fires_on_last_step)
        ]
        return Wanted(frozenset(due), registered) if due else self._idle

    def of_next_steps(self, count: int, with_events: bool, may_be_last: bool = False) -> Wanted:
        """Returns those of a batch that may belong to any of the next steps."""
        due, registered = self.of_plan(self._driver.planned, with_events, may_be_last)
        step = self._driver.step
        return Wanted(due | {x for x in registered if x.entry.next_step(step + 1) <= step + count}, registered)


def keys_of(readers: Readers) -> set[str]:
    return {key for reader in readers for key in reader.keys}


def as_entries(readers: Readers, taps: Mapping[str, Taps]) -> Entries:
    return {key: taps[key] or _EMPTY[key] for key in TAP_KEYS if key in keys_of(readers)}


def refused(reason: str) -> list[Entries]:
    """Returns the entries of a call that could not be captured."""
    return [dict.fromkeys(TAP_KEYS, Unavailable(reason))]


class _NotAtHand(BaseException):
    """Ends the trace of a measurement. It is no Exception, so that no measurement catches it."""


def rehearse(readers: Readers, recordings: Mapping[str, Taps], step: Array, read_state: Callable[[], Entries]) -> None:
    """Has the readers ask the recordings for what they want. One that cannot be traced asks for every whole array."""
    for reader in sorted(readers, key=lambda reader: reader.entry.name):
        if reader.entry.compiled:
            try:
                state = dict.fromkeys(_OTHER_KEYS, raising(_NotAtHand())) | {**read_state()}
                reader.entry.sample(reader.make_state(step, state | {**as_entries(readers, recordings)}))
                continue
            except (Exception, _NotAtHand) as error:  # If it is the measurement's own, it is raised when that runs.
                logging.debug("Tracing %r ended with %r, so it gets whole arrays.", reader.entry.name, error)
        for taps in map(recordings.__getitem__, sorted(reader.keys)):
            for path in taps:
                with contextlib.suppress(ValueError):  # A value that cannot be had says so when it is really read.
                    taps[path]


# Reading a measurement's code.


def _keys_named_by(function: object) -> frozenset[str]:
    found, seen, pending = set(), dict[object, object](), [function]
    for x in pending:
        identity = (id(x.__func__), id(x.__self__)) if type(x) is types.MethodType else id(x)
        if type(x) is str:
            found.add(x.partition("/")[0])
        elif identity not in seen and len(seen) < _MAX_OBJECTS:
            seen[identity] = x
            pending += _referred_to(x)
    return frozenset(found.intersection(TAP_KEYS))


def _referred_to(x: object) -> Iterable[object]:
    """Returns what calling or reading an object may lead to. It runs none of the object's code."""
    if type(x) in (tuple, list, set, frozenset, dict):
        items = x.values() if type(x) is dict else x
        return list(items) if len(items) <= _MAX_ITEMS else ()  # type: ignore[arg-type, call-overload]
    if type(x) is functools.partial:
        return x.func, x.args, x.keywords
    if type(x) is types.MethodType:
        return _used_by(x.__func__, [x.__self__]) if type(x.__func__) is types.FunctionType else ()
    if type(x) is types.FunctionType:
        return _used_by(x, [])
    return _attributes(x, ("__call__", "__wrapped__")) if callable(x) else ()


def _used_by(function: types.FunctionType, owners: list[object]) -> Iterator[object]:
    owners += closure_of(function).values()
    yield from owners
    if (package := str(function.__globals__.get("__name__")).partition(".")[0]) in _FRAMEWORKS:
        return
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [x for x in code.co_consts if type(x) is types.CodeType]
        names.update(code.co_names)
        yield from _constants(code)
    # The built-ins share code that names the keys whichever they are given.
    named = [function.__globals__.get(name) for name in names if package not in _OURS]
    yield from (*named, function.__defaults__, function.__kwdefaults__)
    for owner in (*owners, *named):
        yield from _attributes(owner, names) if owner is not None else ()


def _constants(code: types.CodeType) -> Iterator[object]:
    """Yields the constants of some code, but for keys that it writes, as in `return {"activations": probe(x)}`."""
    if "activation" not in repr(code.co_consts):
        return
    instructions = list(dis.get_instructions(code))
    for index, this in enumerate(instructions):
        if this.opcode in dis.hasconst and not _is_written(instructions[index + 1 :]):
            yield this.argval


def _is_written(following: Iterable[dis.Instruction]) -> bool:
    """Returns whether the top of the stack is next used as a key to store under. Any other use counts as reading."""
    above = 0
    for this in following:
        after = above + dis.stack_effect(this.opcode, this.arg, jump=False)
        if this.opname == "BUILD_MAP" and after <= 0:
            return above % 2 == 1
        if after <= 0 and this.opname not in ("EXTENDED_ARG", "NOP"):
            return above == 0 and this.opname in ("STORE_SUBSCR", "BUILD_CONST_KEY_MAP")
        above = after
    return False


def _attributes(owner: object, names: Iterable[str]) -> Iterator[object]:
    for name in names:
        found = inspect.getattr_static(owner, name, None)
        is_method = type(found) is types.FunctionType and found is inspect.getattr_static(type(owner), name, None)
        yield types.MethodType(found, owner) if is_method else found
