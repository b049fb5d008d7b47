"""Holds copies of the training state, and the inputs of the calls since, within a limit on memory."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oscilloscope._replay.contract import CannotReplay, Form, Row
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array
from oscilloscope.arrays._transfer import copy_each
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of

# The calls from one copy of the state to the next.
SPACING = 200
# How many steps before the last judged one stay within reach.
LOOK_BACK = 50
# What may stay on accelerators. The rest is moved to the host.
ON_ACCELERATOR = 256 * 2**20
# Random keys and counters are not worth a transfer.
_TINY = 1024

# For each input, the result of the call before that it is; or None.
Links = tuple[int | None, ...]
# For each call of a compiled loop, its step and its row in the stacks of batches.
Rows = Sequence[tuple[int, tuple[int, ...]]]


class _Parked(NamedTuple):
    """An array that was moved to the host."""

    restore: Callable[[], Array]


class Call(NamedTuple):
    """One call of the step. `kept` has the inputs that were given, and at the start of a stretch all of them."""

    step: int
    form: Form
    links: Links
    kept: Mapping[int, object]

    @property
    def is_whole(self) -> bool:
        return len(self.kept) == len(self.links)

    def given(self, index: int) -> Array:
        return _restored(self.kept[index])


def _restored(x: object) -> Array:
    if type(x) is Row:
        return _restored(x.stack)[x.number]
    return x.restore() if type(x) is _Parked else x


@dataclasses.dataclass
class _Stretch:
    """`rows` has, by the index of a call, the further calls of its compiled loop. `count` includes them."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    rows: dict[int, Rows] = dataclasses.field(default_factory=dict)
    count: int = 0
    size: int = 0
    on_accelerator: int = 0
    is_parked: bool = False

    def __iter__(self) -> Iterator[Call]:
        for number, call in enumerate(self.calls):
            yield call
            if rows := self.rows.get(number):
                stacks = {index: x.stack for index, x in call.kept.items() if type(x) is Row}
                links = (*range(len(call.links) - len(stacks)), *[None] * len(stacks))
                for step, row in rows:
                    yield Call(step, call.form, links, {index: Row(x, row) for index, x in stacks.items()})


def size_of(x: object) -> int:
    return 0 if (backend := backend_of(x)) is None else backend.size_in_bytes(x)


class Tape:
    """The recent calls, in stretches that each begin with the whole state.

    An adapter calls `begin`, then `keep` with the inputs, and `commit` once the step has returned.

    Args:
        settle: Replays for the alarms that have fired. With True, it first waits until all samples are judged.

    Attributes:
        memory: The most bytes to keep. It is 0 while no alarm wants a replay.
        judged: The step up to which those alarms have judged their samples.
        refusal: Why nothing is kept any more.
        results: What the last call gave, if its adapter tells the carried inputs by that.
    """

    def __init__(self, settle: Callable[[bool], None]) -> None:
        self.memory = self.judged = 0
        self.refusal: str | None = None
        self.was_used = False
        self.results: Sequence[object] = ()
        self._settle = settle
        self._stretches: collections.deque[_Stretch] = collections.deque()
        # The stretch that the next call goes on with, and who made its last call.
        self._stretch = _Stretch()
        self._source: object = None
        self._caller: object = None
        self._open: Call | None = None
        # The inputs that were last given, each with its kept form, since a loop may pass one array again and again.
        self._last: dict[int, tuple[object, object]] = {}
        self._last_size = 0
        self._begins = True

    @property
    def size(self) -> int:
        return sum(stretch.size for stretch in self._stretches)

    def __iter__(self) -> Iterator[Call]:
        return (call for stretch in self._stretches for call in stretch)

    def clear(self) -> None:
        """Any thread may, so what the loop is using is replaced and not changed."""
        self._stretches, self._stretch = collections.deque(), _Stretch()
        self._source, self._open, self._last, self.results = None, None, {}, ()

    def give_up(self, error: Exception) -> None:
        """Stops keeping calls, and says why. Training goes on."""
        is_known = isinstance(error, CannotReplay)
        self.refusal = str(error) if is_known else f"keeping its inputs failed with {error!r}."
        self.memory = 0
        self.clear()
        logging.error("No step will be replayed: %s", self.refusal, exc_info=None if is_known else error)

    def begin(self, source: object, anew: bool = False) -> bool:
        """Comes between two steps, and returns whether the next call has to be kept whole.

        `anew` asks for that, if another state can be held without dropping one or moving one to the host.
        """
        self.drop_old()
        stretches, last, self.was_used = self._stretches, self._stretch, True
        # Until this call is committed, no other can follow on.
        follows, self._source, self._caller = source is self._source and bool(stretches), None, source
        is_full = last.count >= SPACING or 2 * (last.size + self._last_size) > self.memory
        self._begins = is_full or not follows or (anew and self._has_room_for(last))
        return self._begins

    def keep(
        self, step: int, form: Form, links: Links, inputs: Mapping[int, object], copies: bool, borrows: bool = False
    ) -> None:
        """Keeps some inputs of a call: those that are not carried, or all.

        Args:
            copies: Whether the step may delete them. NumPy's are always copied, since a loader may fill them again.
            borrows: Whether a whole state may stay uncopied until `give_back`, since nobody can delete it before.
        """
        begins, last = self._begins, {} if self._begins else self._last
        kept: dict[int, object] = {}
        rows: dict[int, tuple[int, ...]] = {}
        given: dict[int, object] = {}
        remote: dict[int, int] = {}
        unsafe: list[int] = []
        size = given_size = 0
        for index, x in inputs.items():  # One pass, since this runs on every step.
            if type(x) is Row:
                rows[index], x = x.number, x.stack
            kept[index], own = x, 0
            if (backend := backend_of(x)) is None:
                continue
            if backend is not NUMPY and index in last and last[index][0] is x:
                kept[index] = last[index][1]
            else:
                size += (own := backend.size_in_bytes(x))
                if own > _TINY and backend.is_on_accelerator(x):
                    remote[index] = own
                if backend is NUMPY or ((copies or (begins and not borrows)) and index not in rows):
                    unsafe.append(index)
            if links[index] is None:
                given[index] = x
                given_size += own
        self._make_room(size, begins)
        if not self.memory:
            return
        self._stretch.size += size
        self._last_size = given_size
        if remote:
            self._park_if_full(kept, remote)
        if unsafe := [index for index in unsafe if type(kept[index]) is not _Parked]:
            kept.update(zip(unsafe, copy_each([kept[index] for index in unsafe]), strict=True))
        self._last = {index: (x, kept[index]) for index, x in given.items()}
        for index, row in rows.items():
            kept[index] = Row(kept[index], row)
        self._open = Call(step, form, links, kept)

    def drop_old(self) -> None:
        """Replays for the alarms that have fired, and then forgets the calls that no alarm can need any more."""
        judged = self.judged  # An alarm that fires after this still finds its steps.
        self._settle(False)
        stretches = self._stretches
        if stretches and not stretches[-1].calls:  # Its step raised.
            stretches.pop()
        while len(stretches) > 1 and stretches[1].calls[0].step <= judged - LOOK_BACK:
            stretches.popleft()

    def give_back(self, arrays: Iterable[object]) -> None:
        """Copies those of these arrays that were borrowed, since their owner may now delete them."""
        ids = set(map(id, arrays))
        for calls in [stretch.calls for stretch in self._stretches]:
            for number, call in enumerate(calls):
                if shared := {index: x for index, x in call.kept.items() if id(x) in ids and backend_of(x)}:
                    copies = dict(zip(shared, copy_each(list(shared.values())), strict=True))
                    calls[number] = call._replace(kept={**call.kept, **copies})

    def commit(self, further: Rows = ()) -> Call | None:
        """Adds the call that was kept, and any `further` ones, which take its results and other rows of its stacks."""
        call, self._open, stretch = self._open, None, self._stretch
        if call is not None:
            self._source = self._caller
            if further:
                stretch.rows[len(stretch.calls)] = further
            stretch.calls.append(call)
            stretch.count += 1 + len(further)
        return call

    def _has_room_for(self, like: _Stretch) -> bool:
        on_accelerator = like.on_accelerator + sum(stretch.on_accelerator for stretch in self._stretches)
        return 2 * (self.size + like.size) <= self.memory and on_accelerator <= ON_ACCELERATOR and not like.is_parked

    def _make_room(self, size: int, begins: bool) -> None:
        stretches = self._stretches
        if 2 * size > self.memory:
            raise CannotReplay(
                f"the state and the inputs of one step take {size:,} bytes, and two such copies have to fit in "
                f"replay_memory={self.memory:,}. Give add_alarm more."
            )
        if self.size + size > self.memory:
            self._settle(True)  # What is dropped may be the last healthy state.
            while self.memory and self.size + size > self.memory and len(stretches) > (not begins):
                stretches.popleft()
        if begins and self.memory:
            self._stretch = _Stretch()
            stretches.append(self._stretch)

    def _park_if_full(self, kept: dict[int, object], sizes: dict[int, int]) -> None:
        """Moves the arrays with these sizes to the host, unless the accelerators have room for them."""
        size = sum(sizes.values())
        if size + sum(stretch.on_accelerator for stretch in self._stretches) <= ON_ACCELERATOR:
            self._stretch.on_accelerator += size
            return
        remote, self._stretch.is_parked = [kept[index] for index in sizes], True
        kept.update(zip(sizes, map(_Parked, (backend_of(remote[0]) or NUMPY).park(remote)), strict=True))
