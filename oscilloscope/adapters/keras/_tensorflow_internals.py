"""What the adapters assume of TensorFlow beyond its documented API. Importing this does not load TensorFlow."""

import contextlib
import importlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import keras

from oscilloscope.arrays import Array, Tree

# The function that runs the replicas of a mirrored strategy, each on a thread of its own.
MIRRORED_RUN = ("tensorflow.python.distribute.mirrored_run", "_call_for_each_replica")
# The function that has a `tf.cond` turned into switches and merges before it runs.
LOWERING = ("tensorflow.python.ops.control_flow_util_v2", "maybe_set_lowering_attr")
_TAPES = "tensorflow.python.eager.record"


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
    return module.ResourceVariable(value, trainable=False)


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


def is_on_tape(x: object) -> bool:
    """Returns whether a `GradientTape` that is now recording has recorded this tensor."""
    return isinstance(x, sys.modules["tensorflow"].Tensor) and sys.modules[_TAPES].should_record_backprop([x])


def is_taping() -> bool:
    return bool(sys.modules[_TAPES].could_possibly_record())
