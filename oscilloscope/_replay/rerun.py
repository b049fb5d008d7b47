"""Runs the kept calls again, and notes a few numbers on each."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from oscilloscope import arrays
from oscilloscope._replay.contract import Program, Ran
from oscilloscope._replay.extent import extent_of, is_float, norm_of
from oscilloscope._replay.tape import LOOK_BACK, Call
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array, Tree

# Makes a step's entries readable, lazy ones too.
Read = Callable[[int, Mapping[str, Tree]], Mapping[str, Tree]]
# Gives the number that the alarm judged, from the state, or None if it cannot be measured again.
Measure = Callable[[Mapping[str, Tree]], float | None]

MEASURED, LOSS, GRADIENT, UPDATE, RATE = "measured", "loss", "gradient norm", "update norm", "learning rate"
_CACHED = 2


@dataclasses.dataclass
class Sample:
    """What one call gave when it was run again.

    Attributes:
        numbers: Those of the five above that can be had.
        nonfinite: The results that are not finite, and `is_broken` whether any is that need not be.
    """

    step: int
    numbers: dict[str, float]
    nonfinite: frozenset[int]
    is_broken: bool


def _is_close(a: Array, b: Array) -> bool:
    """Returns whether two arrays are equal but for a replay's rounding."""
    return np.shape(a) == np.shape(b) and np.allclose(
        arrays.to_numpy(a), arrays.to_numpy(b), rtol=1e-3, atol=1e-5, equal_nan=True
    )


class Rerun:
    """Gives the inputs of any kept call, by running those before it."""

    def __init__(self, calls: Sequence[Call], read: Read, measure: Measure) -> None:
        self.calls = calls
        self._read, self._measure = read, measure
        self._cached: collections.OrderedDict[int, list[Array]] = collections.OrderedDict()
        self._always_nonfinite: frozenset[int] | None = None

    def program(self, index: int, inputs: Sequence[Array]) -> Program:
        return self.calls[index].form.program(inputs)

    def _inputs(self, index: int, results: Sequence[Array]) -> list[Array]:
        call = self.calls[index]
        return [call.given(i) if i in call.kept or x is None else results[x] for i, x in enumerate(call.links)]

    def inputs_at(self, index: int) -> list[Array]:
        start = next(at for at in range(index, -1, -1) if at in self._cached or self.calls[at].is_whole)
        inputs = self._cached.get(start) or self._inputs(start, ())
        for at in range(start, index):
            inputs = self._inputs(at + 1, self.program(at, inputs).run(inputs).results)
        self._cached[index] = inputs
        self._cached.move_to_end(index)
        if len(self._cached) > _CACHED:
            self._cached.popitem(last=False)
        return inputs

    def run(self, index: int) -> Ran:
        inputs = self.inputs_at(index)
        return self.program(index, inputs).run(inputs)

    def carried(self, index: int) -> set[int]:
        """Returns the inputs of a call that it, or another call like it, takes from the one before."""
        alike = {call.links for call in self.calls if len(call.links) == len(self.calls[index].links)}
        return {i for links in alike for i, link in enumerate(links) if link is not None}

    def last_replaced(self, index: int) -> tuple[int, list[str]] | None:
        """Returns the last recent step, up to a call's, before which the loop changed the state; and the paths."""
        calls, size = self.calls, len(self.calls[index].links)
        for at in range(index, 1, -1):
            call, before = calls[at], calls[at - 1]
            if calls[index].step - call.step > LOOK_BACK or not len(before.links) == size == len(call.links):
                break
            carried = {i: link for i, link in enumerate(before.links) if link is not None and call.links[i] is None}
            given = {i: x for i in carried if is_float(x := call.given(i)) and np.shape(x)}
            inputs, results = (self.inputs_at(at - 1), self.run(at - 1).results) if given else ((), ())
            # A target network is carried once, and then stays as it is.
            if changed := [
                i for i, x in given.items() if not (_is_close(x, results[carried[i]]) or _is_close(x, inputs[i]))
            ]:
                paths = call.form.paths(self.inputs_at(at))
                return call.step, [paths[i] for i in changed]
        return None

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """Runs every call."""
        found, results = [], list[Array]()
        for index in range(len(self.calls)):
            inputs = self._inputs(index, results)
            ran = self.program(index, inputs).run(inputs)
            found.append(self._sample(index, inputs, ran))
            results = ran.results
        return found

    def calls_of_step(self, index: int) -> list[int]:
        """Returns the calls that make one update with this one: under accumulation, one for each micro-batch."""
        return [at for at, call in enumerate(self.calls) if call.step == self.calls[index].step]

    def entry(self, index: int, ran: Ran, key: str) -> Tree:
        """Returns None for an entry that the step does not have."""
        try:
            return self._read(self.calls[index].step, ran.entries).get(key)
        except KeyError as error:  # A lazy entry says only now that it has no value.
            logging.debug("The replay goes without %r: %s", key, error)
            return None

    def sample_with(self, index: int, inputs: Sequence[Array]) -> Sample:
        """Runs a call on other inputs than its own."""
        return self._sample(index, inputs, self.program(index, inputs).run(inputs))

    def _sample(self, index: int, inputs: Sequence[Array], ran: Ran) -> Sample:
        numbers: dict[str, float] = {}
        for name, key in ((LOSS, "loss"), (RATE, "learning_rate")):
            if (x := self.entry(index, ran, key)) is not None and (isinstance(x, float) or arrays.is_array(x)):
                numbers[name] = float(arrays.to_numpy(x).astype(float).mean())
        if (grads := self.entry(index, ran, "grads")) is not None:
            numbers[GRADIENT] = norm_of([arrays.ops_for(x).asarray(x) for x in arrays.leaves(grads).values()])
        # The calls that only accumulate gradients are no measure of an update.
        if update := norm_of(self.updates(index, inputs, ran)):
            numbers[UPDATE] = update
        if (measured := self._measure(self._read(self.calls[index].step, ran.entries))) is not None:
            numbers[MEASURED] = measured
        nonfinite = frozenset(i for i, x in enumerate(ran.results) if not extent_of(x).is_finite)
        if self._always_nonfinite is None:  # As the best loss so far is, at first.
            links = self.calls[min(1, len(self.calls) - 1)].links
            before = (x for i, x in enumerate(links) if i < len(inputs) and not extent_of(inputs[i]).is_finite)
            self._always_nonfinite = frozenset(x for x in before if x is not None)
        is_broken = bool(nonfinite - self._always_nonfinite) or not all(map(math.isfinite, numbers.values()))
        return Sample(self.calls[index].step, numbers, nonfinite, is_broken)

    def updates(self, index: int, inputs: Sequence[Array], ran: Ran) -> dict[str, Array]:
        """Returns the change in each weight. If the step does not say, it is found among what the step carries."""
        if (updates := self.entry(index, ran, "updates")) is not None:
            return arrays.leaves(updates)
        paths = {id(x): path for path, x in arrays.leaves(self.entry(index, ran, "params")).items()}
        links = next((call.links for call in self.calls[1:] if any(x is not None for x in call.links)), ())
        pairs = {i: ran.results[x] for i, x in enumerate(links) if x is not None and len(links) == len(inputs)}
        pairs = {i: new for i, new in pairs.items() if is_float(new) and np.shape(inputs[i]) == np.shape(new)}
        if weights := {paths[id(new)]: new - inputs[i] for i, new in pairs.items() if id(new) in paths}:
            return weights
        names = self.calls[index].form.paths(inputs)
        return {names[i]: new - inputs[i] for i, new in pairs.items() if np.shape(new)}
