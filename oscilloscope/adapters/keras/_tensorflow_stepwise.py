"""Runs the graph of a step one operation at a time, through its functions, loops and branches."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from oscilloscope._replay.contract import CannotReplay
from oscilloscope._replay.flow import Flow, Note, Operation, most_to_blame
from oscilloscope._replay.sources import Source, better, source_in
from oscilloscope.adapters.keras import _tensorflow_internals as internals
from oscilloscope.adapters.keras._tensorflow_origins import Origins
from oscilloscope.arrays import Array

Noted = tuple[Array, Note]

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")
# Operations that TensorFlow calls stateful, and that change nothing but the step's own variables.
_CONTAINED = (
    *(*_BRANCHES, *_LOOPS, "Stateful", "Resource", "Variable", "VarIsInitialized", "DisableCopyOnRead", "Rng"),
    *("Random", "TruncatedNormal", "Multinomial", "CandidateSampler", "CudnnRNN", "TensorArray", "Timestamp"),
    *("LookupTableFind", "LookupTableSize", "Assert", "CheckNumerics", "Xla"),
)
_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")


class _Skipped(NamedTuple):
    """Stands for what comes of an operation that reaches outside the step."""

    kind: str


def kinds_in(graph: tf.Graph) -> set[str]:
    definition = graph.as_graph_def()
    return {
        node.op for nodes in (definition.node, *(x.node_def for x in definition.library.function)) for node in nodes
    }


@functools.cache
def reaches_outside(kind: str) -> bool:
    """Returns whether operations of this kind print, write, draw from an iterator or call Python."""
    return internals.is_stateful(kind) and not any(word in kind for word in _CONTAINED)


def _in_order(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields the operations as they were made, but for a loop's gradient, which gives the loop further inputs."""
    done: set[tf.Operation] = set()
    pending = graph.get_operations()[::-1]
    while pending:
        if (operation := pending[-1]) in done:
            pending.pop()
        elif missing := [x.op for x in operation.inputs if x.op not in done]:
            pending += missing
        else:
            done.add(operation)
            yield operation


class _Around(NamedTuple):
    """What an operation inherits from the functions and loops that it is in."""

    operations: tuple[tf.Operation, ...] = ()
    layer: str | None = None
    is_backward: bool = False


def _source(operations: Sequence[tf.Operation]) -> Source | None:
    return functools.reduce(better, (source_in(internals.frames_of(x)) for x in reversed(operations)), None)


class Stepwise:
    """Without a `flow`, it only runs the graph, leaving out what reaches outside.

    Attributes:
        variables: The note on the value of each variable, by the identity of its handle.
    """

    def __init__(self, origins: Origins, flow: Flow | None) -> None:
        self.variables: dict[int, Note] = {}
        self._origins, self._flow = origins, flow
        self._orders = functools.cache(lambda graph: list(_in_order(graph)))

    def run(self, graph: tf.Graph, args: Sequence[Noted]) -> list[Noted]:
        """An output that was skipped comes back as zeros, unless it is the first, which is the loss."""
        found = self._evaluate(graph, args, _Around())
        _require(x for x, _ in found[:1])
        return [
            (
                tf.zeros([n or 0 for n in like.shape] if like.shape else (), like.dtype) if type(x) is _Skipped else x,
                note,
            )
            for (x, note), like in zip(found, graph.outputs, strict=True)
        ]

    def _evaluate(self, graph: tf.Graph, args: Sequence[Noted], around: _Around) -> list[Noted]:
        values = {x.name: arg for x, arg in zip(graph.inputs, args, strict=True)}
        operations = self._orders(graph)
        last_use = {x.name: index for index, operation in enumerate(operations) for x in operation.inputs}
        last_use |= {x.name: -1 for x in graph.outputs}
        for index, operation in enumerate(operations):
            if operation.type in ("Placeholder", "NoOp"):
                continue
            names = [x.name for x in operation.inputs]
            results = self._operation(operation, [values[name] for name in names], around)
            values.update(
                (x.name, own) for x, own in zip(operation.outputs, results, strict=True) if x.name in last_use
            )
            for name in names:
                if last_use[name] == index:
                    values.pop(name, None)
        return [values[x.name] for x in graph.outputs]

    def _operation(self, operation: tf.Operation, args: list[Noted], outer: _Around) -> list[Noted]:
        kind, origin = operation.type, self._origins.of(operation)
        named = origin.forward or operation
        around = _Around(
            (*outer.operations, named), origin.layer or outer.layer, outer.is_backward or origin.is_backward
        )
        inner = functools.partial(internals.function_graph, operation)
        if kind in _CALLS:
            return self._evaluate(inner(operation.get_attr("f")), args, around)
        if kind in _LOOPS:
            while _require([self._evaluate(inner(operation.get_attr("cond")), args, around)[0][0]])[0]:
                args = self._evaluate(inner(operation.get_attr("body")), args, around)
            return args
        if kind in _BRANCHES:
            [choice] = _require([args[0][0]])
            if kind.endswith("If"):
                return self._evaluate(
                    inner(operation.get_attr("then_branch" if choice else "else_branch")), args[1:], around
                )
            branches = operation.get_attr("branches")
            return self._evaluate(inner(branches[int(choice) if 0 <= choice < len(branches) else -1]), args[1:], around)
        inputs = [x for x, _ in args]
        skipped = _Skipped(kind) if reaches_outside(kind) else next((x for x in inputs if type(x) is _Skipped), None)
        if skipped is not None:
            if kind.startswith(_WRITES) and any(x.shape.rank for x in operation.inputs[1:]):
                _require([skipped])
            return [(skipped, Note())] * len(operation.outputs)
        if kind == "Identity" and inputs[0].dtype == tf.resource:
            return args
        results = internals.execute(operation, inputs)
        if self._flow is None:
            return [(x, Note()) for x in results]
        own = Operation(named.type, functools.partial(_source, around.operations), around.layer, around.is_backward)
        return list(zip(results, self._notes(self._flow, own, kind, args, results), strict=True))

    def _notes(
        self, flow: Flow, operation: Operation, kind: str, args: list[Noted], results: list[Array]
    ) -> list[Note]:
        handles = [x for x, _ in args if x.dtype == tf.resource and id(x) in self.variables]
        if kind == "ReadVariableOp" and handles:
            return [self.variables[id(handles[0])]]
        if kind == "Identity":
            return [args[0][1]] if operation.layer in (None, args[0][1].layer) else flow.step(operation, args, results)
        given = [
            (x, self.variables.get(id(x), note))
            for x, note in args
            if x.dtype != tf.resource or id(x) in self.variables
        ]
        if kind.startswith(_WRITES):
            dtype = next(x.dtype for x, _ in reversed(args) if x.dtype != tf.resource)
            for handle in handles if dtype.is_floating else ():
                written = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                [note] = flow.step(operation, given[kind == "AssignVariableOp" :], [written])
                old = self.variables[id(handle)]
                self.variables[id(handle)] = note._replace(last=old.last, is_weight=old.is_weight)
            return [Note()] * len(results)
        notes = flow.step(operation, given, results)
        # A list of tensors cannot be looked into, so it passes on any fault that was put into it.
        faulty = [note for _, note in given if note.fault]
        held = most_to_blame(faulty) if faulty else None
        return [held if held and x.dtype == tf.variant else note for x, note in zip(results, notes, strict=True)]


def _require(values: Iterator[Array] | Sequence[Array]) -> list[Array]:
    values = list(values)
    for x in values:
        if type(x) is _Skipped:
            advice = "Draw the batch outside the step." if "Iterator" in x.kind else ""
            advice = advice or (
                "If it is pure, use tf.numpy_function with stateful=False." if "PyFunc" in x.kind else ""
            )
            raise CannotReplay(
                f"the step needs {x.kind}, and to run that again could change training. {advice}".strip()
            )
    return values
