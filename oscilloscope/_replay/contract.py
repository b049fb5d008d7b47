"""What an adapter supplies so that its step can be run again.

To replay, a call of a step is a pure function from a flat list of inputs to a flat list of results. An input is either
carried, which is to say a result of the call before, or given from outside.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from oscilloscope._replay.flow import Flow, Note
from oscilloscope.arrays import Array, Tree


class CannotReplay(Exception):
    """The step cannot be run again without changing something. The message says why, and what to do."""


class Row(NamedTuple):
    """An input that is one row of a stack of batches, and is sliced only if it is needed."""

    stack: Array
    number: tuple[int, ...]


class Ran(NamedTuple):
    """What a call gave: its results, and the state entries that a measurement would have read."""

    results: list[Array]
    entries: Mapping[str, Tree]


class Followed(NamedTuple):
    """The notes on what a call gave, when it was run one operation at a time."""

    loss: Note | None
    results: Sequence[Note | None]
    others: Sequence[Note]


class Program(Protocol):
    """The step, for inputs of certain shapes. Running it changes nothing outside it.

    Attributes:
        batch: The inputs that are the batch, or None if the adapter does not know.
        caveat: What may make it give other numbers than the step did, as a sentence.
    """

    batch: list[int] | None
    caveat: str | None

    def run(self, inputs: Sequence[Array]) -> Ran: ...

    def follow(self, inputs: Sequence[Array], notes: Sequence[Note], flow: Flow) -> Followed:
        """Runs it one operation at a time, and shows each to `flow`. `notes` are those on the inputs."""


class Form(Protocol):
    """How flat inputs make up a call of the step."""

    def program(self, inputs: Sequence[Array]) -> Program: ...

    def paths(self, inputs: Sequence[Array]) -> list[str]:
        """Returns a name for each input."""

    def incident(self, inputs: Sequence[Array]) -> tuple[dict[str, Tree], list[tuple[str, Array]]]:
        """Returns the call's arguments by name, and the name and value of each variable that it reads."""
