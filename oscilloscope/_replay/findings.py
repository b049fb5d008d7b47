"""What a replay has found, and the few lines that tell it."""

import dataclasses

from oscilloscope._replay.flow import Fault
from oscilloscope._values.kinds.contract import Value

_MAX_TOLD = 8


@dataclasses.dataclass
class Findings:
    """The details of the event, at `step`. None is unknown."""

    step: int
    reproduced: bool | None = None
    examples: list[int] | None = None
    layer: str | None = None
    direction: str | None = None
    operation: str | None = None
    source: str | None = None
    incident: str | None = None
    story: list[str] = dataclasses.field(default_factory=list)

    def details(self) -> dict[str, Value]:
        return {key: value for key, value in dataclasses.asdict(self).items() if key != "step"}

    def tell(self, line: str) -> None:
        self.story.append(line)

    def tell_examples(self, rows: list[int], is_optimizer: bool, worst: int | None = None) -> None:
        self.examples = rows
        if not rows:
            culprit = "optimizer" if is_optimizer else "weights or the optimizer"
            self.tell(f"No example causes it: healthy ones do the same, so the fault is in the {culprit}.")
        elif len(rows) == 1:
            self.tell(f"Row {rows[0]} of its batch causes it.")
        else:
            more = f" and {len(rows) - _MAX_TOLD:,} more" if len(rows) > _MAX_TOLD else ""
            most = "" if worst is None else f", row {worst} most of all"
            self.tell(f"Rows {', '.join(map(str, rows[:_MAX_TOLD]))}{more} of its batch cause it{most}.")

    def tell_input(self, fault: Fault, path: str) -> None:
        self.layer, self.direction = fault.reaches or fault.meets or fault.after, "forward"
        way = "The first layer that it reaches is" if fault.reaches or fault.meets else "It comes in after the layer"
        reaches = f" {way} {self.layer!r}." if self.layer else ""
        self.tell(f"{path!r} already holds {_kind(fault)} when the step begins.{reaches}")

    def tell_operation(self, fault: Fault, direction: str | None, step: int) -> None:
        """`direction` is None for an operation that is in neither the loss nor its gradient."""
        assert fault.operation is not None
        operation, source = fault.operation, fault.operation.source()
        self.operation, self.source = operation.name, source and source.line
        places = [
            ("in the layer", operation.layer),
            ("on the way to", fault.reaches if direction else None),
            ("in the layer" if direction else "for", fault.weights),
            ("on the way to" if direction else "for", fault.meets),
            ("after" if direction else "for", fault.after),
        ]
        where, layer = next((pair for pair in places if pair[1]), (None, None))
        place = None if layer is None else f"{where} {layer!r}"
        if self.layer is None:  # Or else values went wrong there on an earlier step.
            self.layer, self.direction = layer, direction
        parts = [
            f"In the {direction} pass" if direction else "Outside the loss and its gradient, as in the optimizer",
            None if step == self.step else f"at step {step:,}",
            place,
        ]
        subject = f"the gradient of {operation.name}" if direction == "backward" else operation.name
        verb = f"overflows {fault.dtype}" if fault.is_overflow else f"gives {_kind(fault)}"
        if fault.is_meant:
            verb += ", which a healthy step masks and this one does not"
        elif fault.is_of_mask:
            verb += " from a mask's infinities, as a softmax does if a whole row is masked"
        elif operation.name == "gather":
            verb += ", as it does for an index that is out of range"
        at = "" if source is None else f", at {source.line}"
        self.tell(f"{', '.join(filter(None, parts))}, {subject} {verb}{at}.")


def _kind(fault: Fault) -> str:
    return "a NaN" if fault.extent.has_nan else "an infinity"
