"""A TensorFlow step as a pure program: a trace of its own, which is run on copies of its variables."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from oscilloscope._replay.contract import CannotReplay, Followed, Ran
from oscilloscope._replay.flow import Flow, Note
from oscilloscope._scope.state import Lazy
from oscilloscope.adapters._python_state import AS_THEY_ARE_NOW, python_state_kept
from oscilloscope.adapters.keras import _tensorflow_internals
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.adapters.keras._tensorflow_origins import Origins
from oscilloscope.adapters.keras._tensorflow_stepwise import Stepwise, kinds_in, reaches_outside
from oscilloscope.arrays import Array, Tree, leaves
from oscilloscope.arrays._skeleton import Skeleton, Static
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import EAGER, as_new_code, is_computed, read_variables
from oscilloscope.arrays.backends._wrappers import unwrap

Args = tuple[Tree, ...]
Kwargs = dict[str, Tree]
Function = Callable[..., Tree]

_DRAWS = (
    "The step draws from tf.random, whose stream cannot be kept, so the replay drew other numbers. keras.random with a "
    "SeedGenerator, and tf.random.Generator, are replayed exactly."
)
_ON_REPLICAS = "the step runs under a tf.distribute strategy, whose replicas would have to replay together."


class Traced(NamedTuple):
    """What a call of the step gave. `batch` is made of its arguments, and `rest` is for `GraphStep.entries`."""

    loss: object
    batch: Tree
    rest: Tree


class GraphStep(NamedTuple):
    """How an adapter's step is called.

    Attributes:
        function: The user's, and `options` those of the `tf.function` that it is under, or None if it is under none.
        trace: Makes a call of what stands for `function`.
        named: Gives a call's arguments by name.
        entries: Gives the state entries from `Traced.rest`.
        weights: Gives the paths of the weights.
        unsaved: Gives the variables that an incident leaves out.
    """

    function: Function
    options: Mapping[str, object] | None
    trace: Callable[[Function, Args, Kwargs], Traced]
    named: Callable[[Args, Kwargs], dict[str, Tree]]
    entries: Callable[[Tree], Mapping[str, Tree]]
    weights: Callable[[], Paths]
    unsaved: Callable[[], Sequence[object]] = tuple


def _is_input(x: object) -> bool:
    return type(x) is EAGER or type(x) in (int, float) or isinstance(x, np.ndarray | np.generic)


class Structure(NamedTuple):
    """A call without its inputs. `specs` has, for each leaf that is made of several tensors, how it is."""

    skeleton: Skeleton
    specs: tuple[tf.TypeSpec | None, ...]

    @property
    def key(self) -> object:
        return self.skeleton, tuple(None if x is None else type(x) for x in self.specs)

    def arguments(self, inputs: Sequence[Array]) -> tuple[Args, Kwargs]:
        given = iter(inputs)
        parts = [next(given) if x is None else _composed(x, given) for x in self.specs]
        return self.skeleton.fill(parts)  # type: ignore[no-any-return]

    @property
    def length(self) -> int:
        return sum(1 if x is None else len(tf.nest.flatten(x, expand_composites=True)) for x in self.specs)


def _composed(spec: tf.TypeSpec, given: Tree) -> Tree:
    if isinstance(spec, tf.OptionalSpec):  # It is how a data set holds a None.
        next(given)
        return None
    parts = [next(given) for _ in tf.nest.flatten(spec, expand_composites=True)]
    if isinstance(spec, tf.RaggedTensorSpec):
        spec = tf.RaggedTensorSpec([None] * spec.shape.rank, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    elif isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensor(*parts)
    return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)


_COMPOSED = (tf.RaggedTensor, tf.SparseTensor, tf.experimental.Optional, tf.distribute.DistributedValues)


def flatten(args: Args, kwargs: Kwargs) -> tuple[list[Array], Structure]:
    def is_taken(x: object) -> bool:
        return _is_input(x) or (isinstance(x, _COMPOSED) and not isinstance(x, tf.Variable))

    found, skeleton = split((args, kwargs), is_taken)
    specs = tuple([None if _is_input(x) else tf.type_spec_from_value(x) for x in found])
    return tf.nest.flatten(found, expand_composites=True) if any(specs) else found, Structure(skeleton, specs)


class _Trace(NamedTuple):
    """`skeleton` makes the loss and the rest of the outputs of `concrete`."""

    concrete: tf.types.experimental.ConcreteFunction
    skeleton: Skeleton
    batch: list[int] | None
    origins: Origins


def _is_number(x: object) -> bool:
    return type(x) in (int, float)


class GraphForm:
    """The inputs are the arrays and numbers among the arguments, and then the values of `variables`."""

    def __init__(self, step: GraphStep, structure: Structure, variables: list[tf.Variable]) -> None:
        self._step, self._structure, self._variables = step, structure, variables
        self._length = structure.length
        self._programs: dict[Hashable, _Program] = {}

    def trace(self, given: Sequence[Array]) -> _Trace:
        step, origins = self._step, Origins()
        options = step.options or {}
        function = origins.converted(step.function) if options.get("autograph", True) else step.function
        found: list[Tree] = []
        tensors = {index: x for index, x in enumerate(given) if not _is_number(x)}

        def traced(*symbolic: Array) -> list[Array]:
            own = dict(zip(tensors, symbolic, strict=True))
            args, kwargs = self._structure.arguments([own.get(index, x) for index, x in enumerate(given)])
            is_plain = step.options is None
            kept = (
                python_state_kept(step.function, step.named(args, kwargs), True)
                if is_plain
                else contextlib.nullcontext()
            )
            with kept, origins.noting(may_draw=is_plain):
                loss, batch, rest = step.trace(function, args, kwargs)
            indices = {id(x): index for index, x in own.items()}
            outputs, skeleton = split((loss if is_computed(loss) else None, rest), is_computed)
            found[:] = skeleton, [indices[id(x)] for x in leaves(batch).values() if id(x) in indices] or None
            return outputs

        specs = tf.nest.flatten(options.get("input_signature") or ())
        if len(specs) != len(tensors) or not all(isinstance(x, tf.TensorSpec) for x in specs):
            specs = [tf.TensorSpec(x.shape, tf.as_dtype(x.dtype)) for x in map(tf.convert_to_tensor, tensors.values())]
        try:
            compiled = tf.function(as_new_code(traced), autograph=False, jit_compile=options.get("jit_compile"))
            concrete = compiled.get_concrete_function(*specs)
        except Exception as error:
            if step.options is not None or isinstance(error, CannotReplay):
                raise
            first_line = str(error).strip().rpartition("\n")[2].strip()
            raise CannotReplay(
                f"the step runs eagerly, and cannot be traced ({type(error).__name__}: {first_line}). Watch a function "
                "that can be put under tf.function."
            ) from None
        return _Trace(concrete, *found, origins.resolved(step.weights))  # type: ignore[call-arg]

    def program(self, inputs: Sequence[Array]) -> "_Program":
        if any(map(_tensorflow_internals.is_distributed, self._variables)):
            raise CannotReplay(_ON_REPLICAS)
        given = inputs[: self._length]
        key = tuple(Static(x) if _is_number(x) else (tuple(x.shape), x.dtype) for x in given)
        if key not in self._programs:
            self._programs[key] = _Program(self._step, self.trace(given), self._length, self._variables)
        return self._programs[key]

    def _named(self, inputs: Sequence[Array]) -> dict[str, Tree]:
        return self._step.named(*self._structure.arguments(inputs[: self._length]))

    def paths(self, inputs: Sequence[Array]) -> list[str]:
        paths = {id(x): path for path, x in leaves(self._named(inputs)).items()}
        weights = {id(unwrap(x)): path for path, x in self._step.weights().named.items()}
        own = [paths.get(id(x), f"argument {index}") for index, x in enumerate(inputs[: self._length])]
        return own + [weights.get(id(x), x.name.removesuffix(":0")) for x in self._variables]

    def incident(self, inputs: Sequence[Array]) -> tuple[dict[str, Tree], list[tuple[str, Array]]]:
        def joined(x: Tree) -> Tree:
            is_split = isinstance(x, tf.distribute.DistributedValues) and not isinstance(x, tf.Variable)
            return tf.concat(x.values, 0) if is_split else x

        # A model that is an argument is saved among the variables.
        named = {name: x for name, x in self._named(inputs).items() if not hasattr(x, "variables")}
        unsaved = {id(unwrap(x)) for x in self._step.unsaved()}
        own = [
            (x.name, value)
            for x, value in zip(self._variables, inputs[self._length :], strict=True)
            if not (id(x) in unsaved or "/replica_" in x.name or _tensorflow_internals.is_own(x))
        ]
        return tf.nest.map_structure(joined, named), own


class _Program:
    def __init__(self, step: GraphStep, trace: _Trace, length: int, variables: list[tf.Variable]) -> None:
        self._step, self._trace, self._length, self._variables = step, trace, length, variables
        concrete, kinds = trace.concrete, kinds_in(trace.concrete.graph)
        self.batch = trace.batch
        draws = any("Random" in x and not x.startswith("Stateless") for x in kinds)
        self.caveat = _DRAWS if draws else AS_THEY_ARE_NOW if step.options is None else None
        self._is_contained = not any(map(reaches_outside, kinds))
        # One that only this trace reads starts from the value that it has now.
        self._all = [*variables, *(x for x in concrete.variables if not any(x is own for own in variables))]

    def _prepared(self, inputs: Sequence[Array]) -> tuple[list[Array], list[Array], list[tf.Variable]]:
        """Returns the arguments of the trace, what it captures, and the copies of the variables among that."""
        values = [*inputs[self._length :], *read_variables(self._all[len(self._variables) :])]
        copies = [_tensorflow_internals.copy_of(x, value) for x, value in zip(self._all, values, strict=True)]
        handles = {id(x.handle): copy.handle for x, copy in zip(self._all, copies, strict=True)}
        concrete = self._trace.concrete
        given = [x for x in inputs[: self._length] if not _is_number(x)]
        args = [tf.convert_to_tensor(x, like.dtype) for x, like in zip(given, concrete.inputs, strict=False)]
        return args, [handles.get(id(x), x) for x in concrete.captured_inputs], copies

    def run(self, inputs: Sequence[Array]) -> Ran:
        args, captured, copies = self._prepared(inputs)
        concrete = self._trace.concrete
        if self._is_contained:
            outputs = concrete._call_flat(args, captured)
        else:
            found = Stepwise(self._trace.origins, None).run(concrete.graph, [(x, Note()) for x in args + captured])
            outputs = tf.nest.pack_sequence_as(concrete.structured_outputs, [x for x, _ in found], True)
        results = [copy.read_value() for copy in copies[: len(self._variables)]]
        places = {id(x): index for index, x in enumerate(self._variables)}
        weights = {path: places.get(id(unwrap(x))) for path, x in self._step.weights().named.items()}
        trained = {path: i for path, i in weights.items() if i is not None and self._variables[i].trainable}
        entries = self._step.entries(self._trace.skeleton.fill(outputs)[1])
        current = {id(x): value for x, value in zip(self._variables, results, strict=True)}
        entries = {key: _with_values(entry, current) for key, entry in entries.items()}
        if trained:
            entries["params"] = {path: results[index] for path, index in trained.items()}
            before = inputs[self._length :]
            entries["updates"] = Lazy(lambda: {path: results[i] - before[i] for path, i in trained.items()})
        return Ran(results, entries)

    def follow(self, inputs: Sequence[Array], notes: Sequence[Note], flow: Flow) -> Followed:
        args, captured, copies = self._prepared(inputs)
        given = [note for x, note in zip(inputs[: self._length], notes, strict=False) if not _is_number(x)]
        stepwise = Stepwise(self._trace.origins, flow)
        stepwise.variables.update(zip((id(copy.handle) for copy in copies), notes[self._length :], strict=False))
        constants = [(x, Note() if x.dtype == tf.resource else flow.constant(x)) for x in captured]
        found = stepwise.run(self._trace.concrete.graph, [*zip(args, given, strict=True), *constants])
        has_loss = self._trace.skeleton.fill(self._trace.concrete.structured_outputs)[0] is not None
        results = [stepwise.variables.get(id(copy.handle)) for copy in copies[: len(self._variables)]]
        return Followed(found[0][1] if has_loss else None, results, [note for _, note in found])


def _with_values(entry: Tree, values: Mapping[int, Array]) -> Tree:
    """Returns an entry with the replay's values in place of the variables, which have gone on since."""
    if type(entry) is Lazy:
        return Lazy(lambda: _with_values(entry.compute(), values), entry.is_listed)
    variables, skeleton = split(entry, lambda x: isinstance(unwrap(x), tf.Variable))
    return skeleton.fill([values.get(id(x), x) for x in variables]) if variables else entry
