"""Gives a TensorFlow step further traces that capture activations, and chooses a trace for each call.

A second trace would replay a seeded `tf.random` stream. A step that has one keeps a single trace, in which the captures
run under a flag.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from oscilloscope._scope.state import Entries
from oscilloscope._util.logging import logging
from oscilloscope.adapters._tap_readers import TAP_KEYS, Readers, as_entries, keys_of, refused, rehearse
from oscilloscope.adapters.keras import _tensorflow_internals
from oscilloscope.adapters.keras._forward import Copies, Forward, Value
from oscilloscope.adapters.keras._hooks import TAPS, Hook, hooked, unconverted
from oscilloscope.adapters.keras._layers import LayerPaths, UnitAxes
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.adapters.keras._trackers import is_among
from oscilloscope.arrays import Array, DType, Taps, Tree
from oscilloscope.arrays._tap_sites import Site
from oscilloscope.arrays._taps import Recording, Requests, Wanted, capture, fill
from oscilloscope.arrays._trees import map_arrays
from oscilloscope.arrays.backends._contract import MAX_PROGRAMS

_SEEDED = (
    "the step draws from a seeded tf.random stream, which a second trace would restart, and its one trace was made "
    "without this measurement. Add the measurement before the first step, or compile the model again."
)
_Trace = TypeVar("_Trace")
_Result = TypeVar("_Result")
_Sites = tuple[Site, ...]


class Tapper:
    """Captures what some readers want.

    Attributes:
        flag: If given, a variable that says whether to reduce anything.
        refusal: Why no trace could be made with it.
    """

    def __init__(self, readers: Readers, weights: Callable[[], Paths], flag: tf.Variable | None = None) -> None:
        self.readers, self.flag = readers, flag
        self.refusal: str | None = None
        self._weights = weights
        self._copies: Copies = weakref.WeakKeyDictionary()
        self._requests: dict[tuple[_Sites, ...], list[Requests]] = {}

    @unconverted
    def begin(self) -> Forward:
        """Returns what is to be `collecting` while the step runs or is traced."""
        return Forward("activation_grads" in keys_of(self.readers), self._copies)

    @unconverted
    def entries(
        self, forward: Forward, returned: Tree, read_state: Callable[[], Entries], grads: Tree = None
    ) -> list[Entries]:
        """Returns the entries of each replica. `read_state` gives the others at hand; `grads` is the step's own."""
        if (
            self.flag is None
            and not tf.executing_eagerly()
            and _tensorflow_internals.has_seeds(tf.compat.v1.get_default_graph())
        ):
            self.refusal = _SEEDED
            raise RuntimeError(_SEEDED)
        if forward.refusal is not None:
            return refused(forward.refusal)
        try:
            values, paths = forward.finish(returned, grads), LayerPaths(self._weights())
            replicas = sorted({value.replica for value in values}) or [0]
            # Lowered to switches, the conditions in the reductions make the whole graph slow to optimise and to run.
            module, name = _tensorflow_internals.LOWERING
            with hooked([Hook(sys.modules.get(module), name, lambda *_: None)], TAPS):
                return [self._entries([x for x in values if x.replica == i], paths, read_state) for i in replicas]
        except Exception as error:
            logging.debug("The activations are not captured.", exc_info=error)
            return refused(f"reducing them failed with {error!r}.")

    def _entries(self, values: list[Value], paths: LayerPaths, read_state: Callable[[], Entries]) -> Entries:
        named = [(_name(value, paths), value) for value in values]
        # Of a name that runs in a training pass, other runs, as of a GAN's generator for its critic, are left out.
        trained = {name for name, value in named if value.is_under_tape}
        named = [(name, value) for name, value in named if value.is_under_tape or name not in trained]
        axes = UnitAxes()
        sites = tuple(_site(name, value, axes) for name, value in named)
        xs, gradients = [value.x for _, value in named], [value.gradient for _, value in named]
        both = (
            sites,
            tuple(
                site._replace(
                    lost=site.lost or x.lost,
                    is_listed=bool(site.lost or x.lost) or x.value is not None,
                    is_rectified=False,
                )
                for site, x in zip(sites, gradients, strict=True)
            ),
        )
        # Without their sizes, so that batches of every size share the requests, and the code that merges the results.
        alike = tuple(tuple(site._replace(shape=(None,) * len(site.shape)) for site in own) for own in both)
        if alike not in self._requests:
            if len(self._requests) >= MAX_PROGRAMS:
                self._requests.clear()
            self._requests[alike] = self._rehearse(both, read_state)
        of_values, of_gradients = self._requests[alike]
        # Under a flag, each gradient has a condition of its own, since one for all would keep them all until the end.
        captured = [self._captured([wanted], [x.value])[0] for wanted, x in zip(of_gradients, gradients, strict=True)]
        taps: list[Taps] = [
            fill(alike[0], of_values, self._captured(of_values, xs)),
            fill(alike[1], of_gradients, captured, [x.factor for x in gradients]),
        ]
        return as_entries(self.readers, dict(zip(TAP_KEYS, taps, strict=True)))

    def _rehearse(self, sites: Sequence[_Sites], read_state: Callable[[], Entries]) -> list[Requests]:
        def blank(shape: tuple[int | None, ...], dtype: DType) -> Array:
            return tf.compat.v1.placeholder(dtype, shape)

        recordings = [Recording(own, blank) for own in sites]
        with tf.__internal__.FuncGraph("rehearsal").as_default():
            rehearse(self.readers, dict(zip(TAP_KEYS, recordings, strict=True)), blank((), tf.int64), read_state)
        return [recording.requests for recording in recordings]

    def _captured(self, requests: Sequence[Wanted], xs: Sequence[Array]) -> list[list[Tree]]:
        results: list[list[Tree]] = []

        def compute() -> list[Array]:
            for wanted, x in zip(requests, xs, strict=True):
                with tf.device(x.device if wanted else None):
                    results.append(capture(wanted, x) if wanted else [])
            flat: list[Array] = []
            map_arrays(flat.append, results)
            like[:] = flat
            return flat

        def skip() -> list[Array]:
            return [x if is_among(x, xs) else tf.zeros([size or 0 for size in x.shape], x.dtype) for x in like]

        like: list[Array] = []
        if self.flag is None or not any(requests):
            compute()
            return results
        chosen = iter(tf.nest.flatten(tf.cond(self.flag, compute, skip)))
        return map_arrays(lambda _: next(chosen), results)  # type: ignore[no-any-return]


def _name(value: Value, paths: LayerPaths) -> str:
    name = value.source if isinstance(value.source, str) else paths.of(value.source)
    return f"{name}/{value.leaf}" if value.leaf else name


def _site(name: str, value: Value, axes: UnitAxes) -> Site:
    if value.x is None:
        return Site(name, (), tf.float32, lost=value.lost)
    shape = tuple(value.x.shape)
    return Site(name, shape, value.x.dtype, unit_axis=axes.of(value.source, shape), is_rectified=value.is_rectified)


class Traces(Generic[_Trace]):
    """The compiled forms of one step: the usual one, and one for each set of readers.

    Args:
        build: Makes a form that captures with a `Tapper`. It is not traced yet.
        is_seeded: Tells whether a form has been traced with a seeded `tf.random` stream.
        weights: Gives the paths of the weights, once the step has been traced.
        is_xla: Whether a call that fails has changed nothing.
    """

    def __init__(
        self,
        usual: _Trace,
        build: Callable[[Tapper], _Trace],
        is_seeded: Callable[[_Trace], bool],
        weights: Callable[[], Paths],
        is_xla: bool,
    ) -> None:
        self.usual = usual
        self._build, self._is_seeded, self._weights, self._is_xla = build, is_seeded, weights, is_xla
        self._forms: dict[Readers, tuple[Tapper, _Trace]] = {}
        self._only: Tapper | None = None
        self._is_on = self.has_begun = False

    def begin(self, registered: Readers, trace: Callable[[_Trace], object]) -> None:
        """Comes before the first call. `trace` traces a form just as that call will, without running it."""
        self.has_begun = True
        trace(plain := self.usual)
        if not self._is_seeded(plain):
            return
        self._only = Tapper(
            registered, self._weights, _tensorflow_internals.plain_tensorflow_variable(tf.constant(False))
        )
        try:
            self.usual = self._build(self._only)
            trace(self.usual)
        except Exception as error:
            self._fail(self._only, error)
            self.usual = plain
            trace(plain)

    def is_separate(self, readers: Readers) -> bool:
        """Returns whether these readers have a form of their own."""
        return bool(readers) and self._only is None and self._form(readers)[0].refusal is None

    def run(
        self, readers: Readers, call: Callable[[_Trace], _Result], is_eager: bool = False
    ) -> tuple[_Result, str | None]:
        """Calls the form for these readers, or the usual one. Returns the result, and why it lacks their entries."""
        if (only := self._only) is not None:
            if only.flag is not None and self._is_on != bool(readers):
                self._is_on = bool(readers)
                only.flag.assign(self._is_on, read_value=False)
            return call(self.usual), only.refusal or (_SEEDED if readers.isdisjoint(only.readers) else None)
        if not readers:
            return call(self.usual), None
        tapper, form = self._form(readers)
        if tapper.refusal is None:
            try:
                return call(form), None
            except Exception as error:
                has_run = isinstance(error, tf.errors.OpError) and not self._is_xla
                if has_run or is_eager or tf.config.functions_run_eagerly():
                    raise
                failure = error
            result = call(self.usual)  # If the fault is the step's own, this raises it.
            self._fail(tapper, failure)
            return result, tapper.refusal
        return call(self.usual), tapper.refusal

    def _form(self, readers: Readers) -> tuple[Tapper, _Trace]:
        if readers not in self._forms:
            if len(self._forms) >= MAX_PROGRAMS:
                del self._forms[next(iter(self._forms))]
            tapper = Tapper(readers, self._weights)
            tapper.refusal = _SEEDED if self._is_seeded(self.usual) else None
            self._forms[readers] = tapper, self._build(tapper)
        return self._forms[readers]

    @staticmethod
    def _fail(tapper: Tapper, error: Exception) -> None:
        logging.debug("The activations are not captured.", exc_info=error)
        tapper.refusal = tapper.refusal or f"tracing the step for them failed with {error!r}."
