"""What is seen of one replica's `train_step`, and what each backend does to bring it out."""

from collections.abc import Sequence
from typing import Any, Protocol

# It is flat, so that it can leave a compiled function: "loss", "learning_rate", "scale", WEIGHTS and GRADS + path;
# and, for what happened under a condition, how often: APPLIED and TRACKED.
Seen = dict[str, Any]
GRADS = "grads/"
# What the batch counts for in a mean over several: a vector, with an entry for each term of the loss.
WEIGHTS = "loss_weights"
APPLIED = "times_applied"
TRACKED = "times_tracked"


class Trace(Protocol):
    """One run or trace of a `train_step`.

    Tensors made in a `cond`, a loop or an inner compiled function cannot leave it, so they go through `write`.
    """

    def is_nested(self) -> bool:
        """Whether the caller is in such an inner trace."""

    def can_return(self, value: Any) -> bool:
        """Whether a value that was just made belongs to the step's own trace."""

    def write(self, values: Seen, counter: str) -> bool:
        """Stores the values and adds 1 to the counter, or returns False if it cannot."""

    def read(self) -> Seen: ...

    def logs_of(self, result: Any) -> Any:
        """The logs in what the step returned."""

    def is_of_this_batch(self, value: Any, result: Any, losses: Sequence[Any]) -> bool:
        """Whether a logged value can be no running mean. `losses` are those that the step was seen to compute."""
