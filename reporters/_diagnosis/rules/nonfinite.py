"""The rule for NaNs and infinities, which prefers what a replay has found to what the curves suggest."""

import numpy as np

from reporters._diagnosis.evidence import Evidence, NotRecorded, Series
from reporters._diagnosis.finding import Finding, finding, may_follow
from reporters._diagnosis.progress import broke_at, finite, loss_names, weights_broke_at
from reporters._diagnosis.task import noted

# How many steps may lie between a finite spike and the NaN that it is blamed for.
_SOON = 10


def _with_replay(evidence: Evidence, found: Finding, healthy: int, has_grown: bool = False) -> Finding:
    """Adds the replay of this fault: the last up to its step, unless training went on well after that."""
    own = [x for x in evidence.replays if x["details"].get("reproduced") and x["step"] <= found["step"]]
    if not own:
        return found
    replay = max(own, key=lambda x: x["step"])
    step, details = replay["step"], replay["details"]
    if healthy - step > _SOON and not has_grown:
        return found
    operation = details.get("operation")
    at = f" at {details['source']}" if details.get("source") else ""
    if details.get("examples"):
        why, causes = f"A replay traced it to examples of step {step:,}", ["data", "loss"]
        advice = "Look at the rows that the replay names" + (
            f", and at the operation {operation}{at}" if operation else ""
        )
        advice += ". Its incident has the batch."
    elif details.get("examples") == [] and not has_grown:
        why, causes = f"A replay of step {step:,} found no example at fault", ["loss", "optimizer", "learning_rate"]
        advice = f"Guard {operation}{at}." if operation else "Look at what changes the array that the replay names."
    else:
        return found
    return found | {"evidence": f"{found['evidence']} {why}.", "causes": causes, "advice": advice}


def _has_grown(series: Series) -> bool:
    """Returns whether the last finite points are far above those before them."""
    sizes = np.abs(finite(series).values)
    return len(sizes) > 1 and sizes[-3:].max() > 10 * max(np.median(sizes[: max(1, len(sizes) - 3)]), sizes[0] / 3)


def _not_finite_for_a_while(evidence: Evidence, names: list[str]) -> Finding | None:
    alarms = {f"alarm/{name.partition('/')[0]}/nonfinite" for name in names if name != "grad_norm"}
    if not (steps := [event["step"] for event in evidence.run.events if event["name"] in alarms]):
        return None
    more = f", and on {count} later {'occasion' if count == 1 else 'occasions'}" if (count := len({*steps}) - 1) else ""
    found = finding(
        "The loss is not finite on some steps",
        min(steps),
        f"An alarm first saw that at step {min(steps):,}{more}. The loss is finite again later.",
        ["data", "loss"],
        "Look at that step's batch for a label out of range, or for one that is all padding. A replay names the rows.",
    )
    return _with_replay(evidence, found, min(steps))


def _where_to_look(first: int, last: int) -> str:
    batches = "that step's batch" if first == last else f"the batches of steps {first:,} to {last:,}"
    advice = f"Look for NaN in {batches}, and for a logarithm, a root or a division of zero in the loss."
    return advice if first == last else f"{advice} An alarm on a norm of the gradients can find the very step."


@may_follow
def not_finite(evidence: Evidence) -> Finding | None:
    """Steps that are too large make the loss grow before it overflows. Bad data or a log of zero gives no warning."""
    try:
        names = loss_names(evidence)
    except NotRecorded:
        names = list(evidence._numbers(["grad_norm"]))
        if not names:
            raise
    broken = {name: step for name in names if (step := broke_at(evidence.series(name))) is not None}
    if not broken and (ruined := weights_broke_at(evidence)) is not None:
        broken = {"param_norm": ruined}
    if not broken:
        return _not_finite_for_a_while(evidence, names)
    name = min(broken, key=broken.__getitem__)
    step, before = broken[name], finite(evidence.series(name))
    why = f"{name!r} is not finite from step {step:,}"
    if len(before.steps):
        why += f". It began at {before.values[0]:.3g}, and was {before.values[-1]:.3g} at step {before.steps[-1]:,}"
    if has_grown := any(map(_has_grown, evidence._numbers([name, "grad_norm", "param_norm"]).values())):
        causes = ["learning_rate", "data_scale", "initialization"]
        advice = "Divide the learning rate by 10, warm it up, or clip the gradients."
    else:
        why += ", with no growth before" * bool(len(before.steps))
        # All the data was seen to be finite only if it was given as arrays.
        causes = ["loss", "data"] if noted(evidence, "examples") else ["data", "loss"]
        causes.append("learning_rate" if len(before.steps) else "initialization")
        advice = _where_to_look(int(before.steps[-1]) + 1 if len(before.steps) else step, step)
    found = finding("Training diverged", step, f"{why}.", causes, advice)
    return _with_replay(evidence, found, int(before.steps.max(initial=0)), has_grown)
