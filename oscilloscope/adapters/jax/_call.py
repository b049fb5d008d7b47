"""What is known of one call of an unchanged step."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax

from oscilloscope._scope.state import Lazy, Unavailable
from oscilloscope.adapters._watching import as_returned
from oscilloscope.adapters.jax._jitted import Args, Kwargs
from oscilloscope.adapters.jax._results import Results
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._jax_trees import Packed


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """What was learned by watching a call, and holds for the calls like it.

    Attributes:
        entries: The optimizer's entries, with a `Place` for each array. None for one that the step does not leave.
        roots: The paths of the weights and the optimizers' states.
        calls_per_update: How many calls make an update, or None if only `opt_state` can tell.
        is_in_place: Whether it may change objects that outlive it, as an NNX step does its arguments.
        is_pure: Whether running it again would give the same, and change nothing.
        rates_left: Gives the learning rates' entries from `opt_state`, if they can be told from it.
    """

    entries: dict[str, Tree]
    roots: frozenset[str]
    calls_per_update: int | None
    flops: Lazy | Unavailable
    is_in_place: bool
    is_pure: bool
    rates_left: Callable[[Tree], dict[str, Tree]] | None


jax.tree_util.register_static(Layout)


class Seen(NamedTuple):
    """What a watched call gives besides its outputs. `kept` has entries that the step itself does not leave."""

    layout: Layout
    results: Results | None
    kept: Packed | None


class Call:
    """A call that has been made.

    Attributes:
        inputs: The step's arguments, or None once they are let go.
        seen: None if the call was not watched.
        probed: Its layout, if it was not watched and has been traced since.
    """

    __slots__ = ("inputs", "outputs", "probed", "seen")

    def __init__(self, inputs: tuple[Args, Kwargs] | None, outputs: Tree, seen: Seen | None = None) -> None:
        self.inputs, self.outputs, self.seen = inputs, as_returned(outputs), seen
        self.probed: Layout | None = None

    def forget_kept(self) -> None:
        if self.seen is not None and self.seen.kept is not None:
            self.seen = self.seen._replace(kept=None)
