"""Names the layer of a fault that no single operation is blamed for."""

import math

from oscilloscope import arrays
from oscilloscope._replay.extent import extent_of
from oscilloscope._replay.findings import Findings
from oscilloscope._replay.origin import Follower, owner_of
from oscilloscope._replay.rerun import UPDATE, Rerun

# How many times larger than on the healthy steps before a layer's values must be, to be called wrong.
_GROWTH = 4.0
_HEALTHY_STEPS = 3


def tell_bad_gradient(rerun: Rerun, index: int, findings: Findings) -> None:
    """A bad gradient spreads towards the input, so the last weight that has one is the nearest to its source."""
    grads = arrays.leaves(rerun.entry(index, rerun.run(index), "grads"))
    if bad := [path for path, x in grads.items() if not extent_of(x).is_finite]:
        findings.layer = owner_of(bad[-1])
        findings.tell(f"The last layer whose gradient is not finite is {findings.layer!r}.")


def tell_growth(follower: Follower, index: int, findings: Findings) -> None:
    healthy = [follower.follow(at)[0].crossings for at in range(max(0, index - _HEALTHY_STEPS), index)]
    grown = []
    for key, (order, largest) in follower.follow(index)[0].crossings.items():
        usual = max((sizes[key][1] for sizes in healthy if key in sizes), default=math.inf)
        if largest > _GROWTH * usual:
            grown.append((order, key, largest, usual))
    if not grown:
        if follower.knows_layers:
            findings.tell("No layer's values are far from usual, forward or backward.")
        return
    _, (layer, is_backward, _), largest, usual = min(grown)
    findings.layer, findings.direction = layer, "backward" if is_backward else "forward"
    what = "The forward pass looks as usual. The gradients" if is_backward else "In the forward pass, the values"
    sizes = f"the largest is {largest:.3g}, against {usual:.3g} just before"
    findings.tell(f"{what} first grow at the layer {layer!r}: {sizes}.")


def tell_outsize_update(rerun: Rerun, index: int, findings: Findings) -> None:
    def norms(at: int) -> dict[str, float]:
        return {path: extent_of(x).norm for path, x in rerun.updates(at, rerun.inputs_at(at), rerun.run(at)).items()}

    before = norms(max(at for at in range(index) if UPDATE in rerun.samples[at].numbers))
    after = norms(index)
    path = max(after, key=lambda path: after[path] - before.get(path, 0.0))
    findings.layer = owner_of(path)
    findings.tell(f"Its loss and gradients are as usual. The update grew most for {path!r}.")
