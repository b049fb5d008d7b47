"""A JAX step as a pure program, which a replay can run whole or one operation at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from oscilloscope._replay.contract import CannotReplay, Followed, Ran
from oscilloscope._replay.flow import Flow, Note
from oscilloscope._util.logging import logging
from oscilloscope.adapters.jax._flat import Structure, results_of
from oscilloscope.adapters.jax._jitted import Args, Kwargs
from oscilloscope.adapters.jax._places import argument_paths
from oscilloscope.adapters.jax._results import is_jax_array
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._skeleton import Skeleton, Static
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._jax_effects import Impure, without_effects
from oscilloscope.arrays.backends._jax_tap import Marking

Incident = tuple[dict[str, Tree], list[tuple[str, Array]]]


class Traced(NamedTuple):
    """What a call of the step gave. `batch` is made of its arguments, and `rest` is for `JaxStep.entries`."""

    outputs: Tree
    loss: object
    batch: Tree
    rest: Tree


class JaxStep(NamedTuple):
    """How an adapter's step is called.

    Attributes:
        trace: Makes a call.
        named: Gives a call's arguments by name.
        entries: Gives the state entries from `Traced.rest`.
        incident: Gives what to save from the arguments by name.
        caveat: That of its programs.
    """

    trace: Callable[[Args, Kwargs], Traced]
    named: Callable[[Args, Kwargs], dict[str, Tree]]
    entries: Callable[[Tree], Mapping[str, Tree]] = lambda rest: rest
    incident: Callable[[dict[str, Tree]], Incident] = lambda named: (named, [])
    caveat: str | None = None


class JaxForm:
    def __init__(self, step: JaxStep, structure: Structure) -> None:
        self.structure, self._step = structure, step
        self._programs: dict[object, _Program] = {}

    def program(self, inputs: Sequence[Array]) -> "_Program":
        if deleted := [i for i, x in enumerate(inputs) if is_jax_array(x) and x.is_deleted()]:
            raise CannotReplay(f"{self.paths(inputs)[deleted[0]]!r} has since been donated to another function.")
        is_traced = self.structure.is_traced
        key = tuple((np.shape(x), getattr(x, "dtype", type(x))) if is_traced(x) else Static(x) for x in inputs)
        if key not in self._programs:
            self._programs[key] = _Program(self._step, self.structure, inputs, self.paths(inputs))
        return self._programs[key]

    def _named(self, inputs: Sequence[object]) -> dict[str, Tree]:
        return self._step.named(*self.structure.arguments(inputs)[:2])

    def paths(self, inputs: Sequence[Array]) -> list[str]:
        tokens = [np.zeros(()) if self.structure.is_traced(x) else x for x in inputs]
        paths = {id(x): path.removeprefix("args/") for path, x in argument_paths(self._named(tokens)).items()}
        return [paths.get(id(x), str(index)) for index, x in enumerate(tokens)]

    def incident(self, inputs: Sequence[Array]) -> Incident:
        return self._step.incident(self._named(inputs))


class _Trace(NamedTuple):
    """A jaxpr that returns each array once. `places` has, for each array of `skeleton`, the output that it is."""

    jaxpr: ClosedJaxpr
    places: list[int]
    skeleton: Skeleton
    batch: list[int] | None

    def fill(self, outputs: Sequence[object]) -> tuple[list[Any], Any, Tree]:
        """Returns the results, the loss and the rest."""
        return self.skeleton.fill([outputs[place] for place in self.places])  # type: ignore[no-any-return]


class _Program:
    def __init__(self, step: JaxStep, structure: Structure, inputs: Sequence[Array], paths: list[str]) -> None:
        self._step, self._structure, self._paths = step, structure, paths
        self._traced = [index for index, x in enumerate(inputs) if structure.is_traced(x)]
        self._plain = self._trace(inputs)
        self._run = jax.jit(jaxpr_as_fun(self._plain.jaxpr))
        self.batch = self._plain.batch
        self.caveat = step.caveat
        self._follow: Callable[..., Followed] | None = None

    def _trace(self, inputs: Sequence[Array]) -> _Trace:
        found: list[Any] = []

        def flat(*arrays: Array) -> list[Array]:
            given = dict(zip(self._traced, arrays, strict=True))
            args, kwargs, read = self._structure.arguments([given.get(i, x) for i, x in enumerate(inputs)])
            traced = self._step.trace(args, kwargs)
            loss = traced.loss if is_jax_array(traced.loss) else None
            leaves, skeleton = split((results_of(traced.outputs, read()), loss, traced.rest), is_jax_array)
            unique = {id(x): x for x in leaves}
            places, indices = {key: place for place, key in enumerate(unique)}, {id(x): i for i, x in given.items()}
            batch = [indices[id(x)] for x in split(traced.batch, is_jax_array)[0] if id(x) in indices]
            is_none = isinstance(traced.batch, tuple) and not traced.batch
            found[:] = [places[id(x)] for x in leaves], skeleton, batch or ([] if is_none else None)
            return list(unique.values())

        try:
            jaxpr = jax.make_jaxpr(flat)(*(inputs[index] for index in self._traced))
            return _Trace(without_effects(jaxpr), *found)
        except Impure as error:
            raise CannotReplay(f"the step {error}, and to run it again would repeat that.") from None
        except jax.errors.JAXTypeError as error:
            raise CannotReplay(
                f"the step is plain Python that needs the values of its arrays ({type(error).__name__}). Watch the "
                "jitted function that it calls."
            ) from None

    def run(self, inputs: Sequence[Array]) -> Ran:
        results, _, rest = self._plain.fill(jax.block_until_ready(self._run(*(inputs[i] for i in self._traced))))
        return Ran(results, self._step.entries(rest))

    def follow(self, inputs: Sequence[Array], notes: Sequence[Note], flow: Flow) -> Followed:
        # Only now, since these lean on JAX's internals.
        from oscilloscope.adapters.jax._stepwise import Stepwise, layers_marked

        if self._follow is None:
            marking = Marking(layers=[])
            try:
                with layers_marked(marking):
                    trace = self._trace(inputs)
            except Exception as error:
                logging.debug("The layers of the step are not named.", exc_info=error)
                trace = self._plain
            stepwise = Stepwise(trace.jaxpr, marking, [f"args/{self._paths[index]}" for index in self._traced])
            self._follow = functools.partial(self._follow_with, trace, stepwise.run)
        return self._follow(inputs, notes, flow)

    def _follow_with(
        self, trace: _Trace, run: Callable[..., list[Note]], inputs: Sequence[Array], notes: Sequence[Note], flow: Flow
    ) -> Followed:
        found = run([(inputs[index], notes[index]) for index in self._traced], flow)
        results, loss, _ = trace.fill(found)
        return Followed(loss, [x if isinstance(x, Note) else None for x in results], found)
