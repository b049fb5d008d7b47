"""Compares the replayed calls with what an alarm saw, to tell whether the fault happens again, and in which call."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oscilloscope._replay.findings import Findings
from oscilloscope._replay.onset import Onsets
from oscilloscope._replay.rerun import GRADIENT, LOSS, MEASURED, Sample

_TOLERANCE = 0.02


class Alert(NamedTuple):
    """What an alarm saw. `seen` has the offending series by step, as far as it is numbers."""

    step: int
    series: str
    seen: Mapping[int, float]

    @property
    def sign(self) -> int:
        """Is -1 if it saw a fall."""
        earlier = sorted(x for step, x in self.seen.items() if step < self.step and math.isfinite(x))
        return -1 if earlier and self.seen.get(self.step, math.inf) < earlier[len(earlier) // 2] else 1


def _agree(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-7) or not (math.isfinite(a) or math.isfinite(b))


class Recurrence:
    """The samples end with the step that the alarm saw, and `at_alarm` has the calls of that step."""

    def __init__(self, alert: Alert, samples: Sequence[Sample], onsets: Onsets) -> None:
        self._alert, self._samples, self._onsets = alert, samples, onsets
        self.at_alarm = [index for index, sample in enumerate(samples) if sample.step == alert.step]
        self._is_accumulated = len({sample.step for sample in samples}) < len(samples)
        self._value = alert.seen.get(alert.step)
        self._is_nonfinite = self._value is not None and not math.isfinite(self._value)
        self._judged = self._stand_in()

    def _stand_in(self) -> str | None:
        """Returns which replayed number is the alarm's. A function on the host is not run again, but may be known."""
        if MEASURED in self._samples[-1].numbers:
            return MEASURED
        for name in (LOSS, GRADIENT):
            agreed = [_agree(*pair) and math.isfinite(pair[0]) for pair in self._pairs(name).values()]
            if 2 * sum(agreed) > len(agreed):
                return name
        return None

    def _pairs(self, name: str) -> dict[int, tuple[float, float]]:
        """Returns, for the steps before the alarm, what it saw and what the replay gave."""
        seen, last = self._alert.seen, self._alert.step
        samples = (x for x in self._samples if x.step in seen and x.step < last and name in x.numbers)
        return {} if self._is_accumulated else {x.step: (seen[x.step], x.numbers[name]) for x in samples}

    def broken_call(self) -> int | None:
        """Returns the call whose NaN or infinity the alarm saw, if one did."""
        if self._judged == LOSS and self._value is not None and not self._is_nonfinite:
            return None
        broken = [index for index, sample in enumerate(self._samples) if sample.is_broken]
        if at_alarm := [index for index in broken if index in self.at_alarm]:
            return at_alarm[0]
        if self._judged or not self._is_nonfinite:
            return None
        # A window or a running mean shows what an earlier step did, but none before its own last finite value.
        healthy = max((step for step, x in self._alert.seen.items() if math.isfinite(x)), default=0)
        return max((index for index in broken if self._samples[index].step > healthy), default=None)

    def spiking_call(self) -> int | None:
        """Returns the call that shows the finite value which the alarm saw, if one does."""
        onsets, at_alarm, name, value = self._onsets, self.at_alarm, self._judged, self._value
        if self._is_nonfinite:
            return None
        wrong = [index for index in at_alarm if onsets.wrong[index]]
        if name is None or value is None:
            return wrong[0] if wrong else None
        replayed = sum(self._samples[index].numbers.get(name, math.nan) for index in at_alarm) / len(at_alarm)
        usual = onsets.usual[at_alarm[0]].get(name)
        is_alike = usual is not None and value != usual.level and (replayed - usual.level) / (value - usual.level) > 0.5
        if _agree(replayed, value) or (wrong and (is_alike or self._is_accumulated)):
            return (wrong or at_alarm)[0]
        return None

    def tell_absence(self, findings: Findings, caveat: str | None) -> None:
        """Tells that no call shows the fault. `caveat` is what may make the replay differ from the step."""
        name, series = self._judged, self._alert.series
        replayed = self._samples[self.at_alarm[0]].numbers.get(name or "")
        if name is None or replayed is None or self._value is None or (self._is_accumulated and not self._is_nonfinite):
            findings.tell(
                f"{series!r} cannot be measured on a replayed step, and the loss, the gradients and the updates show "
                f"nothing wrong at step {findings.step:,}."
            )
        else:
            findings.reproduced = False
            findings.tell(
                f"It does not happen again: replayed, step {findings.step:,} gives {replayed:.4g} for {series!r}, not "
                f"{self._value:.4g}. The step is not deterministic, or the fault was transient."
            )
            if drifted := [step for step, pair in self._pairs(name).items() if not _agree(*pair)]:
                findings.tell(
                    f"The replay already differs at step {drifted[0]:,}, so something other than the step may have "
                    "changed its state."
                )
        if caveat:
            findings.tell(caveat)
