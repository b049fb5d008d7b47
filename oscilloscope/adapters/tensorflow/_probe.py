"""Measures from inside a `tf.function` that holds the whole loop."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Self

import numpy as np
import tensorflow as tf

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries, Unavailable
from oscilloscope._values.steps import as_step
from oscilloscope.adapters._loop import as_state
from oscilloscope.adapters._tracing_driver import TracingDriver
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import is_computed, step_tensor

_GONE = Unavailable("of a step with nothing due, a Probe holds only variables and scalars. Pass it hold_state=True.")


class Probe:
    """Records from inside a compiled loop: `stop = probe(step, dynamic_state)`, once after each update.

    On each step the graph asks the host whether anything is due, and only then hands over the state. That cannot be
    done under XLA. Call the loop inside `with probe:`, so that a measurement's exception arrives as itself and not
    wrapped in one of TensorFlow's.

    Final measurements can read the variables and scalars of the last step. With `hold_state` they can read all of
    it, at the cost of handing the state over on every step.
    """

    def __init__(self, scope: MetricCallback, *, hold_state: bool = False) -> None:
        self._hold_state = hold_state
        self._driver = TracingDriver(scope, None, step_array=step_tensor, weak=True)
        self._error: BaseException | None = None
        self._is_new = True

    def __enter__(self) -> Self:
        self._error = None
        self._driver.set_compiled_loop(threading.get_ident())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._driver.set_compiled_loop(None)
        original, self._error = self._error, None
        if original is not None and error is not None:
            raise original from None

    @tf.autograph.experimental.do_not_convert
    def __call__(self, step: Array, dynamic_state: Entries) -> Array:
        """Records what is due at `step`, and returns a boolean tensor: whether an alarm has asked to stop."""
        state = as_state(dynamic_state)
        if tf.executing_eagerly():
            self._plan(step)
            return tf.constant(self._complete(state))
        _refuse_unsupported_graph()
        step = tf.convert_to_tensor(step)
        if not step.dtype.is_integer or step.shape.rank:
            raise TypeError(f"The step must be an integer scalar, not {step.dtype.name} of shape {step.shape}.")
        tensors, skeleton = split(state, is_computed)
        flat = tf.nest.flatten(tensors, expand_composites=True)
        # Specs, since tensors of this graph would be of no use on the host.
        layout = tf.nest.map_structure(tf.type_spec_from_value, tensors)
        variables = _variables(state)
        scalars = {key: x for key, x in state.items() if isinstance(x, tf.Tensor) and x.shape.rank == 0}
        scalars = {key: x for key, x in scalars.items() if x.dtype != tf.string}
        lasting = {key: x if not split(x, is_computed)[0] else _GONE for key, x in state.items()}
        names = list(scalars)

        def decide(step: Array, *values: Array) -> tuple[Array, Array]:
            """Returns whether the host needs the whole state, and whether to stop. If not, the step ends here."""
            if not (needs_state := self._plan(step) or self._hold_state):
                copies = list(map(np.array, values))
                self._driver.complete(lambda: lasting | dict(zip(names, copies, strict=True)))
            return np.bool_(needs_state), np.bool_(self._driver.should_stop)

        def measure(*flat: Array) -> bool:
            with _without_waiting_for_threads():
                return self._complete(skeleton.fill(tf.nest.pack_sequence_as(layout, flat, expand_composites=True)))

        def hand_over() -> Array:
            # Touching each variable makes the host wait for this update, and the next update wait for the host.
            with tf.control_dependencies([variable.is_initialized() for variable in variables]):
                return tf.py_function(self._guarded(measure), flat, tf.bool)

        due, stop = tf.numpy_function(self._guarded(decide), [step, *scalars.values()], [tf.bool, tf.bool])
        return tf.reshape(tf.cond(tf.reshape(due, []), hand_over, lambda: stop), [])

    def _guarded(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Returns the function as a host call that saves its exception, which TensorFlow would wrap."""

        @tf.autograph.experimental.do_not_convert
        def call(*args: Array) -> Array:
            try:
                return function(*args)
            except BaseException as error:
                self._error = self._error or error  # A prefetching loop may run on, and fail again.
                # Passed on as it is, a StopIteration would end the loop silently.
                raise RuntimeError(f"{error!r}. Run the loop inside `with probe:` to get this as itself.") from error

        return call  # type: ignore[no-any-return]

    def _plan(self, step: Array) -> bool:
        step = as_step(step)
        if self._is_new and step > self._driver.step + 1:  # The graph's counter may start anywhere.
            self._driver.begin(step - 1)
        self._is_new = False
        return self._driver.plan(step)

    def _complete(self, state: Entries) -> bool:
        self._driver.complete(state)
        return self._driver.should_stop


@contextlib.contextmanager
def _without_waiting_for_threads() -> Iterator[None]:
    """Runs functions eagerly if the host call occupies TensorFlow's only thread, since a graph would never start."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = tf.config.threading.get_inter_op_parallelism_threads() or os.environ.get("TF_NUM_INTEROP_THREADS") or 0
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(before or (int(threads) or cores) == 1)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _variables(state: Entries) -> list[tf.Variable]:
    """Returns the variables in the state, and those that the loop has used, which a measurement may also read."""
    used = getattr(tf.compat.v1.get_default_graph(), "variables", ())
    return list({id(x): x for x in (*split(state)[0], *used) if isinstance(x, tf.Variable)}.values())


def _refuse_unsupported_graph() -> None:
    from tensorflow.python.ops import control_flow_util

    if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise TypeError(
            "A Probe calls the host, which XLA cannot do. Compile only the step with jit_compile=True and call it "
            "and the probe from a plain tf.function, or use instrument(train_step, scope, jit_compile=True)."
        )
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        raise TypeError(
            "Inside strategy.run a Probe would record once for each replica. Call it outside, on reduced values, or "
            "use instrument(train_step, scope, strategy=strategy)."
        )
