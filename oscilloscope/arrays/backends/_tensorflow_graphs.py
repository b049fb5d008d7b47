"""Compiles a function of trees into TensorFlow graphs."""

import inspect
import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._contract import MAX_PROGRAMS
from oscilloscope.arrays.backends._wrappers import is_wrapper

# The skeleton of the arguments, and the identity of each that is a variable.
_Key = tuple[Skeleton, tuple[int | None, ...]]
_MAX_SIGNATURES = 256
# By how many of its last calls TensorFlow judges whether a function is traced too often.
_RETRACING_HISTORY = 10
# From this many variables on, one compiled call reads them sooner than a call for each.
_MIN_READ_TOGETHER = 12
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
EAGER = tf.__internal__.EagerTensor
_serial_numbers = itertools.count()


def is_computed(x: object) -> bool:
    """Returns whether `x` is a TensorFlow tensor, dense or composite, and no variable."""
    return bool(tf.is_tensor(x)) and not is_wrapper(x) and not isinstance(x, tf.Variable)


def is_tf_function(function: object) -> bool:
    return isinstance(function, tf.types.experimental.PolymorphicFunction)


def unwrapped(function: Any, **options: object) -> tuple[Callable[..., Tree], dict[str, Any]]:
    """Returns the Python function and its options, of which those that are given and not None take precedence."""
    if not is_tf_function(function):
        return function, options
    names = ("jit_compile", "reduce_retracing", "autograph", "experimental_autograph_options")
    own = {name: getattr(function, f"_{name}") for name in names} | {"input_signature": function.input_signature}
    return function.python_function, own | {name: value for name, value in options.items() if value is not None}


def as_new_code(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """TensorFlow counts traces by code object, and would warn of retracing once a few closures had each traced once."""
    function.__code__ = function.__code__.replace(co_consts=(*function.__code__.co_consts, next(_serial_numbers)))
    return function


def step_tensor(step: int) -> Array:
    return tf.constant(step, tf.int64)


class AsReturned:
    """A part of a graph's result that comes back as a `tf.function` gives it, as one item among the tensors."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree


def _signature(node: Tree) -> object:
    """Returns a key that is equal for arguments that share a trace. Only dense arrays and flags have one."""
    cls = type(node)
    if cls is tuple or cls is list or cls is dict:
        parts = tuple(map(_signature, node.values() if cls is dict else node))
        return None if None in parts else (tuple(node) if cls is dict else cls, parts)
    if cls is EAGER:  # Its `dtype` and `shape` take ten times as long.
        return None if (dtype := node._datatype_enum()) in _HANDLES else (dtype, node._shape_tuple())
    if cls is bool or cls is str or node is None:
        return (cls, node)
    return (cls, node.dtype, node.shape) if cls is np.ndarray and node.dtype.kind in "fiub" else None


def _direct(trace: Tree, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Callable[..., Tree]:
    """Returns the quickest way to call a trace with arguments like these. TensorFlow's checks cost 10 µs a tensor."""
    if kwargs or not hasattr(trace, "_call_flat") or np.ndarray in map(type, tf.nest.flatten(args)):
        return trace  # type: ignore[no-any-return]
    specs = tf.nest.flatten(trace.structured_input_signature)
    if [spec.dtype for spec in specs if isinstance(spec, tf.TensorSpec)] != [x.dtype for x in _tensors_in(args)]:
        return trace  # type: ignore[no-any-return]
    if set(map(type, getattr(trace, "_captured_inputs", [None]))) <= {EAGER}:  # So none is computed for each call.
        return lambda *given: trace._call_flat(_tensors_in(given), trace._captured_inputs)
    return lambda *given: trace._call_flat(_tensors_in(given), trace.captured_inputs)


def _tensors_in(args: tuple[Tree, ...]) -> list[Array]:
    """Returns them in the order of a trace's inputs, which hold no flags and take a dict by its sorted keys."""
    return [x for x in tf.nest.flatten(args) if type(x) is EAGER]


def _report_call(function: Tree) -> None:
    """Tells TensorFlow of a direct call. If it saw only those that trace, it would warn of retracing in a sweep."""
    detectors = getattr(inspect.getmodule(type(function)), "_frequent_tracing_detector_manager", None)
    if detectors is not None and hasattr(function, "_key_for_call_stats"):
        detectors.called_without_tracing(function._key_for_call_stats)


class KnownTraces:
    """Calls a `tf.function`'s traces directly. To find one takes it a fifth of a small step's time, or more.

    Args:
        usual: Makes the call for arguments that are new or have no signature; by default the function itself.
    """

    def __init__(self, function: Tree, usual: Callable[..., Tree] | None = None) -> None:
        self._function, self._usual = function, usual or function
        self._traces: dict[object, Callable[..., Tree]] = {}
        self._count = self._calls_to_report = 0

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        is_plain = tf.executing_eagerly() and not (tf.config.functions_run_eagerly() or tf.distribute.has_strategy())
        signature = _signature((args, kwargs)) if is_plain else None
        if self._count == self._function.experimental_get_tracing_count() and signature in self._traces:
            if self._calls_to_report:
                self._calls_to_report -= 1
                _report_call(self._function)
            return self._traces[signature](*args, **kwargs)
        result = self._usual(*args, **kwargs)
        if self._count != (count := self._function.experimental_get_tracing_count()):
            self._count = count  # The new trace may suit some known arguments better.
            self._traces.clear()
            self._calls_to_report = _RETRACING_HISTORY
        elif signature is not None and len(self._traces) < _MAX_SIGNATURES:
            self._traces[signature] = _direct(self._function.get_concrete_function(*args, **kwargs), args, kwargs)
        return result


class GraphFunction:
    """A `tf.function` whose result may be any tree. Variables in the result come back as themselves.

    Given the function's `signature`, calls that only spell their arguments differently share a trace.
    """

    def __init__(
        self, function: Callable[..., Tree], signature: inspect.Signature | None = None, **options: object
    ) -> None:
        skeletons: dict[str, Skeleton] = {}

        def keyed(result: Tree) -> dict[str, list[Array]]:
            tensors, skeleton = split(result, lambda x: type(x) is AsReturned or is_computed(x))
            # The key comes back with each result, and tells which trace made it.
            key = "eager" if tf.executing_eagerly() else str(len(skeletons))
            skeletons[key] = skeleton
            return {key: [x.tree if type(x) is AsReturned else x for x in tensors]}

        unconverted = tf.autograph.experimental.do_not_convert(keyed)

        def traced(*args: Tree, **kwargs: Tree) -> Tree:
            return unconverted(function(*args, **kwargs))

        as_new_code(traced)
        if signature is not None:
            traced.__signature__ = signature  # type: ignore[attr-defined]
        self._skeletons, self.has_run = skeletons, False
        self.python_function, self.signature, self.options = function, signature, options
        self.function = tf.function(traced, **options)
        parameters = () if signature is None else signature.parameters.values()
        # A trace that is called directly does not fill in defaults.
        has_defaults = any(one.default is not inspect.Parameter.empty for one in parameters)
        self._call = self.function if has_defaults else KnownTraces(self.function)

    def call_flat(self, *args: Tree, **kwargs: Tree) -> tuple[list[Array], Skeleton]:
        traces, start = len(self._skeletons), time.perf_counter()
        [(key, tensors)] = self._call(*args, **kwargs).items()
        if len(self._skeletons) != traces or not self.has_run:  # A trace made earlier is optimised only now.
            note_compilation(time.perf_counter() - start)
        self.has_run = True
        return tensors, self._skeletons[key]

    def traced_result(self, *args: Tree, **kwargs: Tree) -> Tree:
        """Returns what a call would, with symbolic tensors, and runs nothing."""
        [(key, tensors)] = self.function.get_concrete_function(*args, **kwargs).structured_outputs.items()
        return self._skeletons[key].fill(tensors)

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        tensors, skeleton = self.call_flat(*args, **kwargs)
        return skeleton.fill(tensors)


def _local(x: Array) -> Array:
    """Returns what to hand a graph for `x`: one copy stands for a mirrored variable."""
    if isinstance(x, tf.Variable) and isinstance(x, tf.distribute.DistributedValues):
        return tf.convert_to_tensor(x) if x.synchronization == tf.VariableSynchronization.ON_READ else x.values[0]
    return x


class Graphs:
    """The graphs of one function. Variables are captured, not passed.

    A variable passed to a graph becomes a stand-in, so a loss that reads the variable itself would have no gradient.
    Capturing also makes a call cheaper. A graph is dropped with its variables, and so does not keep them alive.
    """

    def __init__(self, function: Callable[..., Tree]) -> None:
        self._function = function
        self._graphs: dict[_Key, GraphFunction] = {}

    def __call__(self, skeleton: Skeleton, arrays: list[Array]) -> Tree:
        arrays = [_local(x) for x in arrays]
        identities = tuple([id(x) if isinstance(x, tf.Variable) else None for x in arrays])
        key = (skeleton, identities)
        graph = self._graphs.get(key)
        if graph is None:
            if len(self._graphs) >= MAX_PROGRAMS:
                del self._graphs[next(iter(self._graphs))]
            graph = self._graphs[key] = self._build(key, arrays)
        return graph(*[x for x, identity in zip(arrays, identities, strict=True) if identity is None])

    def _build(self, key: _Key, arrays: list[Array]) -> GraphFunction:
        function, graphs, skeleton = self._function, self._graphs, key[0]
        held = [weakref.ref(x, lambda _: graphs.pop(key, None)) if isinstance(x, tf.Variable) else None for x in arrays]

        def traced(*tensors: Array) -> Tree:
            given = iter(tensors)
            return function(*skeleton.fill([next(given) if variable is None else variable() for variable in held]))

        return GraphFunction(traced, reduce_retracing=True, autograph=False)


def _read(variables: list[tf.Variable]) -> list[Array]:
    return list(map(tf.convert_to_tensor, variables))


def _read_eagerly(x: tf.Variable) -> Array:
    if type(x).__name__ != "ResourceVariable":  # A distributed one knows which of its parts to read.
        return tf.convert_to_tensor(x)
    return tf.raw_ops.ReadVariableOp(resource=x.handle, dtype=x.dtype)  # Converting it takes several times as long.


_read_together = Graphs(_read)


def read_variables(variables: list[tf.Variable]) -> list[Array]:
    """A read shares a variable's buffer, and TensorFlow copies that only if it is still held at the next write."""
    if not tf.executing_eagerly():
        return _read(variables)
    if len(variables) < _MIN_READ_TOGETHER:
        return list(map(_read_eagerly, variables))
    arrays, skeleton = split((variables,))
    return _read_together(skeleton, arrays)  # type: ignore[no-any-return]
