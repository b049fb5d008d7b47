"""Measuring from inside a `tf.function` that holds the whole loop."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
import tensorflow as tf

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Unavailable
from oscilloscope._values.steps import as_step
from oscilloscope.adapters._loop import as_state
from oscilloscope.adapters._tracing_driver import TracingDriver
from oscilloscope.adapters.tensorflow._instrument import step_tensor
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import is_computed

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
    def __call__(self, step: Any, dynamic_state: Mapping[str, Any]) -> Any:
        """Records what is due at `step`, and returns a boolean tensor: whether an alarm has asked to stop."""
        state = as_state(dynamic_state)
        if tf.executing_eagerly():
            self._driver.plan(as_step(step))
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

        def decide(step: Any, *values: Any) -> tuple[Any, Any]:
            due = self._begin_step(step, functools.partial(_with_scalars, lasting, names, list(map(np.array, values))))
            return np.bool_(due), np.bool_(self._driver.should_stop)

        def measure(*flat: Any) -> bool:
            with _without_waiting_for_threads():
                return self._complete(_rebuilt(skeleton, layout, flat))

        def hand_over() -> Any:
            # Touching each variable makes the host wait for this update, and the next update wait for the host.
            with tf.control_dependencies([variable.is_initialized() for variable in variables]):
                return tf.py_function(self._guarded(measure), flat, tf.bool)

        due, stop = tf.numpy_function(self._guarded(decide), [step, *scalars.values()], [tf.bool, tf.bool])
        return tf.reshape(tf.cond(tf.reshape(due, []), hand_over, lambda: stop), [])

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except BaseException as error:
                self._error = self._error or error  # A prefetching loop may run on, and fail again.
                # Passed on as it is, a StopIteration would end the loop silently.
                raise RuntimeError(f"{error!r}. Run the loop inside `with probe:` to get this as itself.") from error

        return call  # type: ignore[no-any-return]

    def _begin_step(self, step: Any, scalar_state: Callable[[], dict[str, Any]]) -> bool:
        """Returns whether the host needs the step's whole state. If it does not, the step is completed here."""
        needs_state = self._driver.plan(step) or self._hold_state
        if not needs_state:
            self._driver.complete(scalar_state)
        return needs_state

    def _complete(self, state: dict[str, Any]) -> bool:
        self._driver.complete(state)
        return self._driver.should_stop


@contextlib.contextmanager
def _without_waiting_for_threads() -> Iterator[None]:
    """The host call occupies a thread of TensorFlow's. If that is the only one, a graph would never start."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = tf.config.threading.get_inter_op_parallelism_threads() or os.environ.get("TF_NUM_INTEROP_THREADS") or 0
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(before or (int(threads) or cores) == 1)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _with_scalars(lasting: dict[str, Any], names: list[str], values: list[Any]) -> dict[str, Any]:
    return lasting | dict(zip(names, values, strict=True))


def _rebuilt(skeleton: Skeleton, layout: Any, flat: Any) -> Any:
    return skeleton.fill(tf.nest.pack_sequence_as(layout, flat, expand_composites=True))


def _variables(state: Any) -> list[Any]:
    """Those in the state, and those that the loop has used so far, which a measurement may reach another way."""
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
