"""Examines the first bad one among the replayed steps before an alarm, part by part."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from oscilloscope._replay import layers
from oscilloscope._replay.contract import CannotReplay
from oscilloscope._replay.examples import Harm, batch_of, numbers_given, tell_examples
from oscilloscope._replay.findings import Findings
from oscilloscope._replay.onset import Onsets
from oscilloscope._replay.origin import Follower, Origin
from oscilloscope._replay.recurrence import Alert, Recurrence
from oscilloscope._replay.rerun import LOSS, MEASURED, RATE, UPDATE, Rerun
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array

# A batch is not to blame for a spike if it does under this share of the harm to the weights of so many calls before.
_HARMLESS, _RECENT = 0.25, 10
_NO_LAYERS = (
    "No layer is named: the step has no Keras layers, Flax modules or taps, and shows no 'params' or 'grads' whose "
    "owners could stand in."
)


@contextlib.contextmanager
def _part(what: str, tell: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except CannotReplay as error:
        tell(f"{what} could not be found: {error}")
    except Exception as error:
        logging.debug("A part of the replay failed.", exc_info=error)
        tell(f"{what} could not be found: looking failed with {error!r}.")


class Examination:
    """Fills in the findings. A part that fails is told as such, and costs no other.

    Args:
        save: Saves the incident for the call with this index, from its inputs and its loss.
    """

    def __init__(
        self, rerun: Rerun, alert: Alert, findings: Findings, save: Callable[[int, Sequence[Array], float | None], None]
    ) -> None:
        self._rerun, self._alert, self._findings, self._save = rerun, alert, findings, save
        self._samples, self._follower = rerun.samples, Follower(rerun)
        self._onsets = Onsets(self._samples, alert.sign)

    def run(self) -> None:
        recurrence = Recurrence(self._alert, self._samples, self._onsets)
        if (index := recurrence.broken_call()) is not None:
            self._examine_nonfinite(index)
        elif (index := recurrence.spiking_call()) is not None:
            self._examine_spike(self._onsets.first_bad(index))
        else:
            index = recurrence.at_alarm[0]
            recurrence.tell_absence(self._findings, self._rerun.program(index, self._rerun.inputs_at(index)).caveat)
            self._save_call(index)
        if self._findings.layer is None and not self._follower.knows_layers:
            self._findings.tell(_NO_LAYERS)
        if self._findings.examples == []:
            with _part("Changes between steps", self._findings.tell):
                self._tell_replaced()

    def _tell_replaced(self) -> None:
        index = max(at for at, call in enumerate(self._rerun.calls) if call.step <= self._findings.step)
        if (found := self._rerun.last_replaced(index)) is not None:
            step, (first, *others) = found
            more = f" and {len(others):,} more" if others else ""
            self._findings.tell(f"Before step {step:,}, something other than the step changed {first!r}{more}.")

    def _save_call(self, index: int) -> None:
        self._save(index, self._rerun.inputs_at(index), self._samples[index].numbers.get(LOSS))

    def _tell_first(self, index: int, how: str = "", began_earlier: bool = False) -> None:
        findings, calls = self._findings, self._rerun.calls
        findings.step, findings.reproduced = calls[index].step, True
        own = self._rerun.calls_of_step(index)
        part = f", in its micro-batch {own.index(index) + 1}" if len(own) > 1 else ""
        late = f" The alarm saw step {self._alert.step:,}." if findings.step != self._alert.step else ""
        first = f"Step {findings.step:,} is the first bad step{part}"
        if began_earlier:
            first = f"The fault began before step {findings.step:,}, the oldest that was kept"
        findings.tell(f"{first}, and replaying it gives the same{how}.{late}")
        self._save_call(index)

    def _tell_examples(self, index: int, harm: Harm, noise: float, is_optimizer: bool) -> None:
        healthy = [at for at in range(index) if not (self._samples[at].is_broken or self._onsets.wrong[at])]
        with _part("The examples", self._findings.tell):
            tell_examples(self._rerun, index, healthy, harm, noise, is_optimizer, self._findings)

    # NaNs and infinities.

    def _examine_nonfinite(self, seen: int) -> None:
        samples, findings, start = self._samples, self._findings, seen
        while start and samples[start - 1].is_broken and samples[start - 1].nonfinite:
            start -= 1
        origin, failures = Origin(start), list[str]()
        with _part("The operation", failures.append):
            origin = self._follower.trace_back(seen, start)
        index, fault, direction = origin
        if fault is not None and fault.input is not None:
            path = self._rerun.calls[index].form.paths(self._rerun.inputs_at(index))[fault.input]
            self._examine_input(index, fault.input)
            findings.tell_input(fault, path)
            return
        if (spike := self._spike_behind(origin)) is not None:
            self._examine_spike(spike)
        else:
            self._tell_first(index)
            self._tell_examples(index, functools.partial(self._breaks, index), 0.0, bool(fault) and not direction)
        if fault is not None and fault.operation is not None:
            findings.tell_operation(fault, direction, samples[index].step)
            return
        findings.story += failures or ["The operation cannot be named: run one at a time, they all give finite values."]
        with _part("The layer", findings.tell):
            layers.tell_bad_gradient(self._rerun, index, findings)

    def _examine_input(self, index: int, bad: int) -> None:
        rerun, findings = self._rerun, self._findings
        batch, carried = batch_of(rerun, index), rerun.carried(index)
        is_state = bad in carried or bool(batch and not carried and bad not in batch)
        self._tell_first(index, began_earlier=is_state and not index and rerun.calls[0].step > 1)
        if bad in batch:
            self._tell_examples(index, functools.partial(self._breaks, index), 0.0, is_optimizer=False)
        elif is_state or bad in numbers_given(rerun, index):
            findings.examples = []
            findings.tell("No example causes it.")
        else:
            findings.tell("No examples are named: the input that is wrong has no row for each.")

    def _breaks(self, index: int, inputs: list[Array]) -> float:
        sample = self._rerun.sample_with(index, inputs)
        before = self._samples[index - 1].nonfinite if index else frozenset()
        return float(not all(map(math.isfinite, sample.numbers.values())) or not sample.nonfinite <= before)

    def _spike_behind(self, origin: Origin) -> int | None:
        """Returns the call at which the divergence began that ended in this fault, if one did."""
        index, fault, direction = origin
        if (first := self._onsets.first_bad(index)) == index or (fault and not (direction or fault.is_overflow)):
            return None
        # A batch that breaks the state from before the spike too owes nothing to it.
        inputs = self._with_state_of(index, first)
        return None if inputs and self._breaks(index, inputs) else first

    def _with_state_of(self, index: int, earlier: int) -> list[Array] | None:
        """Returns the inputs of a call with the state of an earlier one, if they fit."""
        rerun = self._rerun
        given = {*batch_of(rerun, index), *numbers_given(rerun, index)}
        own, theirs = rerun.inputs_at(index), rerun.inputs_at(earlier)
        return [own[i] if i in given else x for i, x in enumerate(theirs)] if len(own) == len(theirs) else None

    # Finite spikes.

    def _examine_spike(self, index: int) -> None:
        findings, numbers, usual = self._findings, self._samples[index].numbers, self._onsets.usual[index]
        if not (wrong := [name for name in self._onsets.wrong[index] if math.isfinite(numbers[name])]):
            self._tell_first(index)
            findings.tell("No step stands out from those before it, so no example or layer is to blame.")
            return
        name = wrong[0]
        level, noise = usual[name]
        label = repr(self._alert.series) if name == MEASURED else f"its {name}"
        where = "on that micro-batch alone, " if len(self._rerun.calls_of_step(index)) > 1 else ""
        self._tell_first(index, f": {where}{label} is {numbers[name]:.4g}, where {level:.4g} is usual")
        rates = [(x.step, x.numbers[RATE]) for x in self._samples[:index] if RATE in x.numbers]
        if has_jumped := bool(rates) and numbers.get(RATE, 0.0) > 1.5 * rates[-1][1]:
            findings.tell(f"The learning rate went from {rates[-1][1]:.4g} to {numbers[RATE]:.4g} on that step.")

        def harm(inputs: list[Array]) -> float:
            x = self._rerun.sample_with(index, inputs).numbers.get(name, 0.0)
            return (x - level) / (numbers[name] - level) if math.isfinite(x) else 1.0

        before = max(0, index - _RECENT)
        inputs = None if name == UPDATE else self._with_state_of(index, before)
        # Unstable weights do worst on some rows, and yet nothing is wrong with those.
        if inputs and harm(inputs) < _HARMLESS:
            findings.examples = []
            findings.tell(
                f"No example causes it: its batch does no such harm to the weights of step "
                f"{self._samples[before].step:,}, so they have gone wrong since."
            )
            if rates and not has_jumped and numbers.get(RATE, 0.0) > rates[0][1]:
                step, rate = rates[0]
                findings.tell(f"The learning rate has risen to {numbers[RATE]:.4g}, from {rate:.4g} at step {step:,}.")
        else:
            self._tell_examples(index, harm, noise / abs(numbers[name] - level), is_optimizer=name == UPDATE)
        with _part("The layer", findings.tell):
            if name == UPDATE and not has_jumped:
                layers.tell_outsize_update(self._rerun, index, findings)
            elif name != UPDATE:
                layers.tell_growth(self._follower, index, findings)
