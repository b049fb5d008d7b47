"""What the adapters assume of TensorFlow beyond its documented API. Importing this does not load TensorFlow."""

import contextlib
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from oscilloscope.arrays import Array, Tree

# The function that runs the replicas of a mirrored strategy, each on a thread of its own.
MIRRORED_RUN = ("tensorflow.python.distribute.mirrored_run", "_call_for_each_replica")
# The function that has a `tf.cond` turned into switches and merges before it runs.
LOWERING = ("tensorflow.python.ops.control_flow_util_v2", "maybe_set_lowering_attr")
_TAPES = "tensorflow.python.eager.record"
_OWN_NAME = "oscilloscope_value"


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves the scope of a `tf.distribute` strategy for a while, if the caller is in one."""
    if keras.config.backend() != "tensorflow":
        yield
        return
    distribute = importlib.import_module("tensorflow.python.distribute.distribute_lib")
    distribute._push_per_thread_mode(distribute._get_default_replica_mode())
    try:
        yield
    finally:
        distribute._pop_per_thread_mode()


def plain_tensorflow_variable(value: Array) -> Array:
    """Returns a variable that no strategy mirrors, since it is made without the variable creators."""
    module = importlib.import_module("tensorflow.python.ops.resource_variable_ops")
    return module.ResourceVariable(value, trainable=False, name=_OWN_NAME)


def is_seeded(function: object) -> bool:
    """Returns whether a `tf.function` has a trace that draws from a seeded `tf.random` stream."""
    if not getattr(function, "experimental_get_tracing_count", int)():
        return False  # Listing the traces of one with an input signature would make the first.
    traces: list[Tree] = getattr(function, "_list_all_concrete_functions", list)()
    return any(has_seeds(trace.graph) for trace in traces)


def has_seeds(graph: Any) -> bool:
    definition = graph.as_graph_def()
    nodes = itertools.chain(definition.node, *(inner.node_def for inner in definition.library.function))
    return any("seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i) for node in nodes)


def concrete_function_class() -> type:
    return importlib.import_module("tensorflow.python.eager.polymorphic_function.concrete_function").ConcreteFunction  # type: ignore[no-any-return]


def math_kernels() -> object:
    """Returns the module whose `mul`, `real_div` and `cast` are reached by every spelling of those operations."""
    return importlib.import_module("tensorflow.python.ops.gen_math_ops")


@contextlib.contextmanager
def on_each_operation(callback: Callable[..., None]) -> Iterator[None]:
    """Gives a function the type, inputs, attributes and outputs of each operation that this thread runs or traces."""
    callbacks = importlib.import_module("tensorflow.python.framework.op_callbacks")

    def own(kind: str | bytes, inputs: Tree, attrs: Tree, outputs: Tree, *_: object, **__: object) -> None:
        callback(kind.decode() if isinstance(kind, bytes) else kind, inputs or (), attrs or (), outputs or ())

    callbacks.add_op_callback(own)
    try:
        yield
    finally:
        callbacks.remove_op_callback(own)


def next_tensor_id() -> int:
    return int(importlib.import_module("tensorflow.python.framework.ops").uid())


def tensor_id(x: object) -> int | None:
    """Returns a number that no other tensor gets, even after this one is freed."""
    return getattr(x, "_id", None)


def is_on_tape(x: object) -> bool:
    """Returns whether a `GradientTape` that is now recording has recorded this tensor."""
    return isinstance(x, sys.modules["tensorflow"].Tensor) and sys.modules[_TAPES].should_record_backprop([x])


def is_taping() -> bool:
    return bool(sys.modules[_TAPES].could_possibly_record())


def copy_of(variable: Any, value: Array) -> Any:
    with sys.modules["tensorflow"].device(variable.device):
        return plain_tensorflow_variable(value)


def is_own(variable: object) -> bool:
    """Returns whether a variable is one of this library's, which no program has to restore."""
    return _OWN_NAME in getattr(variable, "name", "")


def is_distributed(variable: Any) -> bool:
    """Returns whether a variable is one of a strategy, or a replica's part of one."""
    values = sys.modules["tensorflow"].distribute.DistributedValues
    return isinstance(variable, values) or any(
        hasattr(x, "_distributed_container") for x in (variable, variable.handle)
    )


def gradient_look_up() -> tuple[type, str]:
    """Returns the method by which a tape finds the gradient of each kind of operation."""
    return importlib.import_module("tensorflow.python.framework.registry").Registry, "lookup"


def is_gradient_registry(registry: object) -> bool:
    return registry is sys.modules["tensorflow.python.framework.ops"]._gradient_registry


def is_stateful(kind: str) -> bool:
    definition = importlib.import_module("tensorflow.python.framework.op_def_registry").get(kind)
    return definition is not None and bool(definition.is_stateful)


def function_graph(operation: Any, function: Any) -> Any:
    """Returns the graph of a function that an operation names, as it was traced if that is still there."""
    graph = operation.graph
    while function.name not in graph._functions:
        graph = graph.outer_graph
    return graph._functions[function.name].graph


def frames_of(operation: Any) -> Iterator[tuple[str, int]]:
    """Yields the file and line of the calls that made an operation, outwards."""
    return ((frame.filename, frame.lineno) for frame in reversed(list(operation.traceback or ())))


def execute(operation: Any, inputs: list[Array]) -> list[Array]:
    """Runs an operation of a graph eagerly."""
    tf = sys.modules["tensorflow"]
    if operation.type == "Const":
        return [tf.constant(tf.make_ndarray(operation.get_attr("value")), operation.get_attr("dtype"))]
    attributes: list[object] = []
    for attribute in operation.op_def.attr:
        value = operation.get_attr(attribute.name)
        if "shape" in attribute.type:
            shapes = [tf.TensorShape(x) for x in (value if "list" in attribute.type else [value])]
            sizes = [x.as_list() if x.rank is not None else None for x in shapes]
            value = sizes if "list" in attribute.type else sizes[0]
        attributes += attribute.name, value
    run = importlib.import_module("tensorflow.python.eager.execute").execute
    context = importlib.import_module("tensorflow.python.eager.context").context()
    return list(run(operation.type.encode(), len(operation.outputs), inputs, tuple(attributes), context) or ())
