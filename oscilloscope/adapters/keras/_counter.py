"""Counts a model's optimizer updates, each of which may take several batches."""

from collections.abc import Callable

from oscilloscope.adapters.keras._trace import LOSS_WEIGHTS
from oscilloscope.adapters.keras._update import MicroBatch, Update


class UpdateCounter:
    """Groups a model's batches into updates.

    Args:
        per_update: The batches in an update.
        by_optimizer: Whether the optimizer accumulates, and so sees the gradient of each batch.
        read_applied: Reads how many batches the optimizer has taken; given if loss scaling may withhold some.

    Attributes:
        completed: The number of updates so far.
        last: The latest of them.
        current: The one under way.
        applied: How many batches the optimizer had taken when it was last asked.
        keeps_scalars: Whether every update is to leave its loss and its rates, in case it turns out to be the last.
    """

    def __init__(
        self, per_update: int = 1, by_optimizer: bool = False, read_applied: Callable[[], int] | None = None
    ) -> None:
        self.per_update, self._by_optimizer, self.read_applied = per_update, by_optimizer, read_applied
        self.completed = self.applied = 0
        self.keeps_scalars = False
        self.last, self.current, self._withheld = Update(), Update(), Update()

    def add(self, batch: MicroBatch, captured: bool) -> None:
        """Counts a batch. Under accumulation, at most the scalars are kept of one that is not `captured`."""
        if self.per_update == 1:
            self.completed += 1
            self.last = Update(1, [batch])
            return
        update = self.current
        if self.read_applied is not None:
            # The optimizer waits for a further batch in place of one that overflowed. Those batches make up
            # attempted updates of their own, so that steps go on even if every batch overflows.
            before, self.applied = self.applied, self.read_applied()
            update = self.current if self.applied != before else self._withheld
        update.count += 1
        if captured:
            update.keep(batch, self.per_update, self._by_optimizer)
        elif self.keeps_scalars and batch.observed:
            # The data serves to weight the loss only where the step has not said what the batch counts for.
            data = () if LOSS_WEIGHTS in batch.observed[0] else batch.data
            update.batches.append(batch.without_gradients()._replace(data=data, counts_gradients=False))
        if update.count == self.per_update:
            self.completed += 1
            self.last = update
            if update is self.current:
                self.current = Update()
            else:
                self._withheld = Update()

    def skip(self, count: int) -> None:
        """Counts batches that were not observed."""
        done, left = divmod(self.current.count + count, self.per_update)
        if count:
            self.completed += done
            self.current = Update(left)
        if done:
            self.last = Update(self.per_update)

    def align(self, applied: int) -> None:
        """Takes the optimizer's count of batches. Before Keras 3.16, TensorFlow adds one when the data runs out."""
        self.applied = applied
        if self._by_optimizer and applied % self.per_update != self.current.count:
            self.current = Update(applied % self.per_update, is_aligned=False)
