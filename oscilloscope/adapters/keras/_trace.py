"""The values that are observed in one replica's `train_step`, and what a backend provides to bring them out."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from oscilloscope.arrays import Array, Tree

# Flat, so that it can leave a compiled function. Its keys are "loss", "learning_rate", "scale" and those below.
Observed = dict[str, Array]
# Followed by the path of a weight.
GRADS = "grads/"
# What the batch counts for in a mean over several: a vector, with an entry for each term of the loss.
LOSS_WEIGHTS = "loss_weights"
# How often an inner trace applied the optimizer, and how often it updated the loss metric.
APPLIED = "times_applied"
TRACKED = "times_tracked"
# Followed by the name of an optimizer. The rate of the model's own is "learning_rate".
RATES = "rates/"
# Followed by the name of a mean: the total and the weight that the batch adds to it, in the step or in inner traces.
MEANS = "means/"
INNER_MEANS = "inner_means/"

_OF_AN_OPTIMIZER = (GRADS, RATES, "learning_rate", "scale", APPLIED)
_groups = itertools.count()


def new_group(accumulation_steps: int) -> str:
    """Returns a prefix for the keys of one optimizer and one list of weights. Those of the model's own have none."""
    return f"@{next(_groups):09}*{accumulation_steps}/"


def accumulation_of_group(prefix: str) -> int:
    return int(prefix[prefix.index("*") + 1 : -1])


def by_group(observed: Observed) -> dict[str, Observed]:
    """Returns what was observed of optimizers by its prefix, in the order in which they were first traced."""
    groups: dict[str, Observed] = {}
    for key, x in observed.items():
        if key[0] == "@":
            cut = key.index("/") + 1
            groups.setdefault(key[:cut], {})[key[cut:]] = x
        elif key.startswith(_OF_AN_OPTIMIZER):
            groups.setdefault("", {})[key] = x
    return {prefix: groups[prefix] for prefix in sorted(groups)}


class Trace(Protocol):
    """One run or trace of a `train_step`.

    Tensors made in a `cond`, a loop or an inner compiled function cannot leave it, so they go through `write`.
    """

    def is_nested(self) -> bool:
        """Returns whether the caller is in such an inner trace."""

    def can_return(self, value: Array) -> bool:
        """Returns whether a value that was just made belongs to the step's own trace."""

    def write(self, values: Observed, counter: str) -> bool:
        """Stores the values and adds 1 to the counter, or returns False if it cannot."""

    def add(self, key: str, value: Array) -> bool:
        """Adds to a sum that begins each step at zero, or returns False if it cannot."""

    def read(self) -> Observed:
        """Returns what was written."""

    def is_of_this_batch(self, value: Array, result: Tree, losses: Sequence[Array]) -> bool:
        """Returns whether a logged value can be no running mean. `losses` are those that the step computed."""


def scalars_of(observed: Observed) -> Observed:
    """Returns what a step showed, less its gradients."""
    return {
        key: x for key, x in observed.items() if not (key.partition("/")[2] if key[0] == "@" else key).startswith(GRADS)
    }
