"""Observes the optimizers of a hand-written TensorFlow step, for `oscilloscope.adapters.tensorflow.watch`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from oscilloscope._scope.state import Entries, Lazy, Unavailable
from oscilloscope.adapters._tap_readers import TAP_KEYS
from oscilloscope.adapters.keras import _internals, _tensorflow_internals
from oscilloscope.adapters.keras._counter import UpdateCounter
from oscilloscope.adapters.keras._graph_trace import GraphTrace, Slots
from oscilloscope.adapters.keras._hooks import hooked, on_each_replica
from oscilloscope.adapters.keras._optimizers import GradientFinder, Optimizers
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.adapters.keras._tensorflow import read_weights, updates_between
from oscilloscope.adapters.keras._trace import APPLIED, Observed
from oscilloscope.adapters.keras._update import MicroBatch, Update
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._wrappers import unwrap

# What a call showed on each replica.
Seen = list[Observed]

_NO_OPTIMIZER = (
    "the step applies no Keras optimizer, or does so in a tf.function that was traced before `watch`. Watch the step "
    "before its first call. If it updates weights by hand, return this entry from a step given to `instrument`; if it "
    "accumulates gradients, pass accumulation_steps=."
)
_SEEDED = (
    "the step draws from a seeded tf.random stream and was traced before `watch`, so looking into it would restart "
    "the stream. Watch the step before its first call."
)
_ELSEWHERE = "runs on replicas that are not all in this process. Use `instrument` with strategy=."
_NOT_KEPT = Unavailable(
    "nothing was due on that step, or it is part of an update that began before `watch`, so this was not kept. Let the "
    "measurement's trigger select that step, as `every(100) | at_end()` does the last."
)
_OF_A_CALL = ("grads", "learning_rate", "learning_rates")


class TapeObserver:
    """Groups the calls of a step into updates, and gives the state entries that come from its optimizers.

    Args:
        per_update: The calls in an update, or None to ask the optimizers after the first call.

    Attributes:
        is_mid_update: Whether the last call left an update open.
        was_withheld: Whether loss scaling left the last call out of the update under way.
    """

    def __init__(self, per_update: int | None) -> None:
        self.per_update, self._given = per_update or 1, per_update
        self.is_mid_update = self.was_withheld = False
        self._optimizers = Optimizers()
        # Each optimizer, and how often it had been applied when it was first seen.
        self._applied: dict[int, tuple[keras.Optimizer, int | None]] = {}
        self._variables: dict[str, tf.Variable] = {}
        self._slots: dict[int, Slots] = {}
        self._counter: UpdateCounter | None = None
        self._read_applied: Callable[[], int] | None = None
        self._reason = _NO_OPTIMIZER
        self._captures = self._repeats = self._refused = self._is_blind = False
        self._before: dict[str, Array] | None = None

    def may_trace_again(self, function: tf.types.experimental.PolymorphicFunction) -> bool:
        """Returns whether a new trace of the step would draw the random numbers that its own will."""
        if _tensorflow_internals.is_seeded(function):
            self._reason, self._is_blind = _SEEDED, True
        return not self._is_blind

    @property
    def may_withhold(self) -> bool:
        """Whether it cannot be told in advance which step a call will belong to."""
        return self._counter is not None and self._counter.read_applied is not None

    @property
    def is_whole(self) -> bool:
        """Whether all calls of the last update were kept."""
        return self._counter is not None and self._counter.last.is_whole

    # One call.

    def begin_call(self, captures: bool, with_updates: bool) -> None:
        """With `captures`, the call's update may be measured. `with_updates` costs a copy of the weights."""
        self._captures = captures
        counter = self._counter
        if captures and counter is not None and self._read_applied is not None:
            counter.align(self._read_applied())  # A checkpoint, or a call that was not watched, may have moved it.
        may_complete = counter is None or counter.current.count == self.per_update - 1 or counter.read_applied
        self._before = read_weights(self._variables) if with_updates and may_complete else None

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def observing(self) -> contextlib.AbstractContextManager[Seen]:
        """Returns a context for tracing the step, whose list is filled when it ends."""
        return self._observing(reads_slots=True)

    def run(
        self, step: Callable[..., Tree], args: Sequence[Tree], kwargs: dict[str, Tree]
    ) -> tuple[Tree, Callable[[], Seen] | None]:
        """Calls a step that is not compiled whole. Returns its outputs, and what gives what it showed, if it can."""
        if self._is_blind:
            return step(*args, **kwargs), list
        # The counters tell which parts of its inner functions have run. Resetting them takes time.
        knows_counts = self._captures or self._counter is None or not any(x.keys for x in self._slots.values())
        for slots in self._slots.values() if knows_counts else ():
            slots.reset()
        with self._observing(reads_slots=False) as seen:
            outputs = step(*args, **kwargs)
        if not knows_counts:
            return outputs, None
        read = functools.cache(lambda: [own | self._slots[i].read() for i, own in enumerate(seen)])
        return outputs, read

    def end_call(
        self, read_seen: Callable[[], Seen] | None, taps: Sequence[Entries]
    ) -> Callable[[], dict[str, Tree]] | None:
        """Counts a call that has succeeded. If it completes an update, returns what gives the update's entries."""
        if self._counter is None:
            self._counter = self._first_counter(read_seen() if read_seen else [])
        counter, before, self._before = self._counter, self._before, None
        updates = None if before is None else updates_between(before, read_weights(self._variables))
        if self.per_update == 1:
            return lambda: self._entries(Update(1, [MicroBatch((), read_seen(), updates, taps)] if read_seen else []))
        completed, applied = counter.completed, counter.applied
        seen = read_seen() if read_seen and self._captures else ()
        counter.add(MicroBatch((), seen, updates, taps), self._captures)
        self.was_withheld = counter.read_applied is not None and counter.applied == applied
        self.is_mid_update = counter.completed == completed
        return None if self.is_mid_update else functools.partial(self._entries, counter.last)

    def _first_counter(self, seen: Seen) -> UpdateCounter:
        """Returns a counter that is as far into an update as the optimizers were before the first call."""
        optimizers = [optimizer for optimizer, _ in self._applied.values()]
        counts = [int(count) for part in seen for key, count in part.items() if key.endswith(APPLIED)]
        sizes = {_internals.accumulation_of(optimizer) or 1 for optimizer in optimizers}
        size = sizes.pop() if len(sizes) == 1 and not self._repeats and max(counts, default=1) == 1 else 1
        self.per_update = self._given or size
        if size == 1 or size != self.per_update:
            return UpdateCounter(self.per_update)
        first, applied = next(iter(self._applied.values()))
        may_withhold = first is not _internals.unscaled(first)
        self._read_applied = functools.partial(_internals.times_applied, first)
        counter = UpdateCounter(size, True, self._read_applied if may_withhold else None)
        counter.applied = applied or 0
        counter.current = Update(counter.applied % size)
        return counter

    # Looking into it.

    @contextlib.contextmanager
    def _observing(self, reads_slots: bool) -> Iterator[Seen]:
        graph = tf.compat.v1.get_default_graph()
        finders: dict[int, GradientFinder] = {}

        def finder(replica: int) -> GradientFinder:
            if replica not in finders:
                trace = GraphTrace(self._slots.setdefault(replica, Slots()), graph)
                finders[replica] = GradientFinder(self._optimizers, trace, before_apply)
            return finders[replica]

        def before_apply(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
            strategy = tf.distribute.get_strategy()
            if strategy.num_replicas_in_sync > (len(strategy.extended.worker_devices) if mirrored else 1):
                finder(0).refusal = _ELSEWHERE
            self._meet(optimizer, variables)

        def on_replica(replica: int) -> contextlib.AbstractContextManager[None]:
            mirrored.append(replica)
            return hooked(finder(replica).tape_hooks())

        mirrored: list[int] = []
        seen: Seen = []
        with hooked([*finder(0).tape_hooks(), on_each_replica(on_replica)]):
            yield seen
        for replica, slots in sorted(self._slots.items()):
            seen.append(finder(replica).find(slots.read() if reads_slots else {}))
            if reads_slots:
                slots.reset()
        self._repeats |= any(one.repeats for one in finders.values())
        for refusal in filter(None, (one.refusal for one in finders.values())):
            self._reason, self._refused = f"the step {refusal}", True

    def _meet(self, optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
        """Notes an optimizer and its weights. That comes before any update of them, also when the step is traced."""
        paths = self._optimizers.paths.add(variables)
        self._variables.update({path: unwrap(x) for path, x in zip(paths, variables, strict=True)})
        unread = [] if self._before is None else [path for path in paths if path not in self._before]
        is_new = self._applied.get(id(optimizer), (None, None))[1] is None
        if not (unread or is_new):
            return
        # A variable that the trace has just made has no value yet. The step is then traced again.
        with tf.init_scope(), _tensorflow_internals.outside_strategy():
            if is_new:
                is_known = _has_value(unwrap(_internals.apply_counter(optimizer)))
                self._applied[id(optimizer)] = optimizer, _internals.times_applied(optimizer) if is_known else None
            if self._before is not None:
                self._before |= {
                    path: tf.convert_to_tensor(x) for path in unread if _has_value(x := self._variables[path])
                }

    # Its state.

    def paths(self) -> Paths:
        return self._optimizers.paths

    def variables(self) -> dict[str, Tree]:
        """Returns the entries that hold only variables."""
        if not self._variables:
            return dict.fromkeys(("params", "opt_state"), Unavailable(self._reason))
        return {"params": dict(self._variables), "opt_state": Lazy(self._optimizer_variables)}

    def _optimizer_variables(self) -> dict[str, tf.Variable]:
        paths = Paths()
        for optimizer, _ in self._applied.values():
            paths.add(_internals.optimizer_variables(optimizer))
        return {path: unwrap(variable) for path, variable in paths.named.items()}

    def entries_of(self, seen: Seen) -> dict[str, Tree]:
        """Returns the entries of a single call that was made under `observing`."""
        return self._entries(Update(1, [MicroBatch((), seen)]))

    def _entries(self, update: Update) -> dict[str, Tree]:
        missing = Unavailable(self._reason)
        taps = {**update.tap_entries(shares=True)} if update.is_whole else dict.fromkeys(TAP_KEYS, _NOT_KEPT)
        if not (self._variables and update.is_whole):
            absent = dict.fromkeys((*_OF_A_CALL, "updates"), _NOT_KEPT if self._variables else missing)
            return absent | taps | self.variables()
        entries = update.optimizer_entries(self._optimizers, missing) | taps
        if self._refused:
            entries["grads"] = missing
        updates = update.batches[-1].updates
        return entries | {"updates": Lazy(updates) if updates else _NOT_KEPT} | self.variables()


def _has_value(variable: tf.Variable) -> bool:
    return not hasattr(variable, "is_initialized") or bool(variable.is_initialized())
