"""Runs kept calls one operation at a time, and follows a NaN or an infinity back to where it began."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from oscilloscope import arrays
from oscilloscope._replay.contract import Followed
from oscilloscope._replay.examples import batch_of
from oscilloscope._replay.flow import Fault, Flow, most_to_blame
from oscilloscope._replay.rerun import LOSS, Rerun


class Origin(NamedTuple):
    """The call in which a fault began, the fault if it is found, and the pass that it began in."""

    call: int
    fault: Fault | None = None
    direction: str | None = None


class Follower:
    def __init__(self, rerun: Rerun) -> None:
        self._rerun = rerun
        self._owners: dict[tuple[str, ...], list[str | None]] = {}
        self.knows_layers = True  # Until a call has been followed.

    def follow(self, index: int, healthy: Collection[Hashable] = ()) -> tuple[Flow, Followed]:
        rerun, flow = self._rerun, Flow(healthy)
        call, inputs = rerun.calls[index], rerun.inputs_at(index)
        if (paths := tuple(call.form.paths(inputs))) not in self._owners:
            ran = rerun.run(index)
            weights = arrays.leaves(rerun.entry(index, ran, "params")) or arrays.leaves(
                rerun.entry(index, ran, "grads")
            )
            self._owners[paths] = _owners(paths, sorted(weights, key=len, reverse=True))
        owners = self._owners[paths]
        notes = [flow.input(i, x, owners[i], call.links[i] is not None) for i, x in enumerate(inputs)]
        followed = rerun.program(index, inputs).follow(inputs, notes, flow)
        self.knows_layers = any(owners) or bool(flow.crossings)
        return flow, followed

    def trace_back(self, index: int, start: int) -> Origin:
        """Returns the origin of this call's fault. `start` is the first of the broken calls that lead up to it."""
        samples, calls, result = self._rerun.samples, self._rerun.calls, None
        healthy = self.follow(start - 1)[0].nonfinite if start else set()
        while True:
            followed = self.follow(index, healthy)[1]
            if (fault := _to_blame(followed, result)) is None:
                return Origin(start)
            if fault.input is None or not index:
                return Origin(index, fault, self._direction(index, fault, followed))
            if (result := calls[index].links[fault.input]) is None:
                # A loop may pass its state through other functions between two steps.
                is_inherited = samples[index - 1].is_broken and fault.input not in batch_of(self._rerun, index)
            else:
                is_inherited = result in samples[index - 1].nonfinite
            if not is_inherited:
                return Origin(index, fault, "forward")
            index -= 1
            while result is not None and index and result in samples[index - 1].nonfinite & set(calls[index].links):
                index -= 1

    def _direction(self, index: int, fault: Fault, followed: Followed) -> str | None:
        operation, numbers = fault.operation, self._rerun.samples[index].numbers
        if operation is None or (followed.loss is not None and followed.loss.fault is fault):
            return "forward"
        if operation.is_backward or (operation.is_derivative and math.isfinite(numbers.get(LOSS, math.nan))):
            return "backward"
        if operation.layer or operation.is_derivative or not math.isfinite(numbers.get(LOSS, 0.0)):
            return "forward"
        return None


def _to_blame(followed: Followed, result: int | None) -> Fault | None:
    """Returns the fault in this result, or else in the loss, or else in anything that the call gave."""
    for note in (None if result is None else followed.results[result], followed.loss):
        if note is not None and note.fault:
            return note.fault
    faulty = [x for x in (*followed.others, *followed.results) if x is not None and x.fault]
    return most_to_blame(faulty).fault if faulty else None


def owner_of(path: str) -> str:
    """Returns the layer that a weight belongs to, which for a weight that is in none is the weight itself."""
    return path.removeprefix("params/").rpartition("/")[0] or path


def _owners(paths: Sequence[str], weights: Sequence[str]) -> list[str | None]:
    """Returns the layer of each input that is a weight. An optimizer's moments have the same paths, but deeper."""
    owners: list[str | None] = [None] * len(paths)
    for weight in weights:
        alike = [i for i, path in enumerate(paths) if owners[i] is None and f"/{path}".endswith(f"/{weight}")]
        if alike:
            owners[min(alike, key=lambda i: paths[i].count("/"))] = owner_of(weight)
    return owners
