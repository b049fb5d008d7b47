"""Finds the rows of a batch that make a step go wrong, by putting healthy rows in the place of the others.

The batch keeps its shape, so the step is not compiled again, and batch statistics stay meaningful.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oscilloscope import arrays
from oscilloscope._replay.contract import CannotReplay
from oscilloscope._replay.findings import Findings
from oscilloscope._replay.onset import FAR
from oscilloscope._replay.rerun import Rerun
from oscilloscope.arrays import Array
from oscilloscope.arrays._types import HostArray
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of

MAX_RUNS = 600
# Of the harm that a spike does, a row must do this share to be named.
_MIN_SHARE = 0.02

# Runs the step, and returns how far from healthy it is, with 1 for as far as on its own inputs.
Harm = Callable[[list[Array]], float]


class Examples(NamedTuple):
    """`rows` is empty if the step goes wrong on healthy rows too. If it is None, `why` says why they are unknown.

    `worst` is the row that does far more harm than all the others together, if one does.
    """

    rows: list[int] | None
    why: str = ""
    worst: int | None = None


def tell_examples(
    rerun: Rerun, index: int, healthy: Sequence[int], harm: Harm, noise: float, is_optimizer: bool, findings: Findings
) -> None:
    """Finds what in a call's batch does the harm. `healthy` has the earlier calls that did none."""
    calls, inputs = rerun.calls, rerun.inputs_at(index)
    if not (batch := batch_of(rerun, index)):
        raise CannotReplay("no argument of the step is a dense batch with a row for each example.")
    alike = [at for at in range(index) if len(calls[at].links) == len(inputs) and calls[at].kept.keys() >= set(batch)]
    healthy = sorted(set(healthy).intersection(alike), reverse=True)
    earlier = ({i: calls[at].given(i) for i in batch} for at in healthy)
    rows, why, worst = Search(inputs, batch, harm, noise).find(earlier)
    if not rows and healthy and (line := _number_to_blame(rerun, index, healthy[0], harm)):
        findings.examples = []
        findings.tell(line)
    elif rows is None:
        findings.tell(f"No examples are named: {why}")
    else:
        before = sum(calls[at].given(batch[0]).shape[0] for at in alike if calls[at].step == calls[index].step)
        findings.tell_examples([before + row for row in rows], is_optimizer, None if worst is None else before + worst)
        if before and rows:
            findings.tell(f"Rows count on through the micro-batches, and that one begins at row {before:,}.")


def numbers_given(rerun: Rerun, index: int) -> list[int]:
    """Returns the inputs that are single numbers from the loop, such as a rate or a temperature."""

    def is_number(x: Array) -> bool:
        return isinstance(x, int | float) or (arrays.is_array(x) and not x.shape and "key<" not in str(x.dtype))

    links = rerun.calls[index].links
    return [i for i, x in enumerate(rerun.inputs_at(index)) if links[i] is None and is_number(x)]


def _number_to_blame(rerun: Rerun, index: int, healthy: int, harm: Harm) -> str | None:
    inputs, earlier = rerun.inputs_at(index), rerun.calls[healthy]
    for i in (i for i in numbers_given(rerun, index) if i in earlier.kept):
        old = earlier.given(i)
        now, then = (arrays.to_numpy(x).item() for x in (inputs[i], old))
        if isinstance(now, int | float) and now != then and harm([*inputs[:i], old, *inputs[i + 1 :]]) < 0.5:
            path = rerun.calls[index].form.paths(inputs)[i]
            return f"No example causes it. {path!r} does: it is {now:g}, and was {then:g} at step {earlier.step:,}."
    return None


def batch_of(rerun: Rerun, index: int) -> list[int]:
    """Returns the inputs of a call that have a row for each example."""
    inputs = rerun.inputs_at(index)
    batch = rerun.program(index, inputs).batch
    return _with_rows(inputs, _guess_batch(rerun, index) if batch is None else batch)


def _guess_batch(rerun: Rerun, index: int) -> list[int]:
    """Returns the inputs that are not carried from call to call, nor shaped like what is."""
    calls, inputs = rerun.calls, rerun.inputs_at(index)
    if not (carried := rerun.carried(index)):
        shapes = {tuple(x.shape) for x in rerun.run(index).results if backend_of(x)}
        carried = {i for i, x in enumerate(inputs) if backend_of(x) and tuple(x.shape) in shapes}
    before, own = calls[max(index - 1, 0)].kept, calls[index].kept
    constant = {i for i in own if index and not calls[index].is_whole and before.get(i) is own[i]}
    return [i for i in range(len(inputs)) if i not in carried | constant]


def _with_rows(inputs: Sequence[Array], batch: Sequence[int]) -> list[int]:
    """Returns those among the inputs of a batch whose first axis counts its examples."""
    found = arrays.example_arrays([inputs[i] for i in batch if backend_of(inputs[i])])
    if not (found := [x for x in found if "key<" not in str(x.dtype)]):
        return []
    lengths = collections.Counter(x.shape[0] for x in found)
    largest = max(found, key=lambda x: (lengths[x.shape[0]], np.prod(tuple(x.shape))))
    return [i for i in batch if any(inputs[i] is x for x in found) and inputs[i].shape[0] == largest.shape[0]]


class Search:
    """Runs a call with parts of its batch replaced.

    Args:
        batch: The inputs that have a row for each example.
        noise: The harm that healthy batches differ by.
    """

    def __init__(self, inputs: Sequence[Array], batch: Sequence[int], harm: Harm, noise: float) -> None:
        self._inputs, self._harm, self._noise = inputs, harm, noise
        self._own = {index: arrays.to_numpy(inputs[index]) for index in batch}
        self._count = len(self._own[batch[0]])
        self._filler: dict[int, HostArray] = {}
        self._runs = 0

    def _earlier(self, batches: Iterable[dict[int, Array]]) -> Iterator[dict[int, HostArray]]:
        rows, own = np.arange(self._count), self._own
        for batch in batches:
            if all(tuple(getattr(batch[i], "shape", (0,)))[1:] == x.shape[1:] for i, x in own.items()):
                yield {i: arrays.to_numpy(batch[i])[rows % batch[i].shape[0]] for i in own}

    def _own_parts(self) -> Iterator[dict[int, HostArray]]:
        """Without an earlier batch of this shape, ever smaller parts of its own may be healthy."""
        rows, own = np.arange(self._count), self._own
        for parts in (2, 4, 16):
            for part in (x for x in np.array_split(rows, parts)[:: max(1, parts // 4)] if 0 < len(x) < len(rows)):
                yield {i: x[part[rows % len(part)]] for i, x in own.items()}

    def _harm_of(self, rows: Sequence[int]) -> float:
        """Returns the harm with only these rows of the batch in place."""
        self._runs += 1
        inputs = list(self._inputs)
        for index, own in self._own.items():
            mixed = self._filler[index].copy()
            mixed[list(rows)] = own[list(rows)]
            inputs[index] = (backend_of(inputs[index]) or NUMPY).like(mixed, inputs[index])
        return self._harm(inputs)

    def find(self, batches: Iterable[dict[int, Array]]) -> Examples:
        """`batches` are those of healthy steps, the latest first."""
        earlier = list(itertools.islice(self._earlier(batches), 2))
        for filler in itertools.chain(earlier, self._own_parts()):
            self._filler = filler
            if (base := self._harm_of([])) < min(0.5, FAR * self._noise or 0.5):
                break
        else:
            return Examples([]) if earlier else Examples(None, "there is no healthy example to compare it with.")
        least = max(_MIN_SHARE, min(self._noise, 0.5)) * (1 - base)
        found, groups = dict[int, float](), [(list(range(self._count)), 1 - base)]
        while groups:
            if self._runs > MAX_RUNS:
                return Examples(None, f"more than {len(found):,} of its {self._count:,} rows cause it.")
            group, harm = groups.pop()
            if len(group) == 1:
                found[group[0]] = harm
                continue
            halves = (group[len(group) // 2 :], group[: len(group) // 2])
            groups += [(half, own) for half in halves if (own := self._harm_of(half) - base) > least]
        if not found or self._harm_of(sorted(set(range(self._count)) - set(found))) - base > 0.5 * (1 - base):
            return Examples(None, "the batch causes it as a whole, and no rows of it do on their own.")
        worst = max(found, key=found.__getitem__)
        return Examples(list(found), worst=worst if found[worst] > 0.75 * sum(found.values()) else None)
