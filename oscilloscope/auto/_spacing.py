"""Spaces measurements for a run whose length is not known."""

import functools
from typing import NamedTuple

from oscilloscope._triggers.builtin import OnSteps, at, between, every
from oscilloscope._triggers.trigger import Trigger


def thinning(ratio: int) -> Trigger:
    """Fires on round steps, at an interval of 1, 2, 5, 10, 20 and so on: the largest that is at most step / `ratio`.

    That is every step at first, and then 3.5 × `ratio` steps for each tenfold growth of the run.
    """

    @functools.lru_cache(8)  # Many triggers of the panel ask about the same step.
    def next_from(step: int) -> int:
        most = max(1, step // ratio)
        power = 10 ** (len(str(most)) - 1)
        interval = power * max(digit for digit in (1, 2, 5) if digit * power <= most)
        found = step + -step % interval
        return found if found == step else next_from(found)  # The interval may have grown on the way.

    return OnSteps(f"thinning({ratio})", next_from)


class Spacing(NamedTuple):
    """When the loss is recorded, and when the layers are. A pass over those can cost a deep model several steps."""

    often: Trigger
    seldom: Trigger


DENSE = Spacing(thinning(25), between(1, 11) | thinning(2) | (thinning(10) & every(200)))
# For `fit`, where any step that is measured hands over all its gradients, and each epoch has its mean loss anyway.
SPARSE = Spacing(
    thinning(5) | (thinning(25) & every(100)),
    at(1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000) | (thinning(10) & between(2000)),
)
