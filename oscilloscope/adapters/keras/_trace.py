"""The values that are observed in one replica's `train_step`, and what a backend provides to bring them out."""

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

    def read(self) -> Observed:
        """Returns what was written."""

    def is_of_this_batch(self, value: Array, result: Tree, losses: Sequence[Array]) -> bool:
        """Returns whether a logged value can be no running mean. `losses` are those that the step computed."""
