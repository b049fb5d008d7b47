"""Rules about whether the last activation, the loss and the targets suit each other."""

import math
from typing import Any

from numpy.typing import NDArray

from reporters._diagnosis.evidence import Evidence, NotRecorded
from reporters._diagnosis.finding import Finding, finding, may_follow, unless_explained
from reporters._diagnosis.progress import progress_of
from reporters._diagnosis.task import (
    CROSS_ENTROPIES,
    REGRESSIONS,
    are_labels,
    is_regression,
    loss_kind,
    noted,
    only_targets,
    output_units,
    simple_fit,
)

_RANGES = {
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "softsign", "hard_tanh"), (-1.0, 1.0)),
    **dict.fromkeys(("relu", "softplus", "exponential"), (0.0, math.inf)),
    "relu6": (0.0, 6.0),
    "elu": (-1.0, math.inf),
    "gelu": (-0.17, math.inf),
    "silu": (-0.28, math.inf),
}
_PROBABILITIES = ("sigmoid", "hard_sigmoid", "softmax")


def unsuitable_loss(evidence: Evidence) -> Finding | None:
    """Each loss assumes a kind of target. Given another kind it still gives a number, but not one worth lowering."""
    targets, name, kind = only_targets(evidence), evidence.setup("loss")["name"], loss_kind(evidence)
    low, high, units = targets["min"], targets["max"], output_units(evidence)
    span, activation = f"run from {low:.3g} to {high:.3g}", noted(evidence, "output", {}).get("activation")
    is_one_label = are_labels(targets) and math.prod(targets["shape"]) == 1
    causes, advice = ["loss"], "For quantities use a squared or absolute error; for classes, a cross-entropy."
    if kind == "binary" and (low < -0.01 or high > 1.01) and targets.get("classes") != 2:
        why = f"takes targets from 0 to 1, and these {span}"
        if len(targets["shape"]) > 1 or (high == 255 and low == 0):
            causes, advice = ["data_scale", "loss"], "Scale the targets to between 0 and 1."
    elif kind in ("categorical", "hinge") and not targets["is_whole"] and (low < 0 or high > 1 or units == 1):
        why = f"takes classes, and the targets are fractions that {span}"
    elif kind == "categorical" and units == 1 and activation != "softmax":
        why, advice = "compares several outputs, and the model has one", "Use a binary cross-entropy."
    elif kind in REGRESSIONS and is_one_label and units and units > 1:
        why = f"compares each of the model's {units} outputs with the number of the class"
    elif kind == "percentage" and low <= 0 <= high:
        why = f"divides by the targets, which {span} and so come near zero"
    elif (kind in ("positive", "divergence") and low < -0.01) or (kind == "divergence" and high > 1.01):
        why = f"takes {'probabilities' if kind == 'divergence' else 'no negative targets'}, and these {span}"
    elif kind == "cosine" and units == 1:
        why = "compares directions, and a single output has only a sign"
    elif kind in REGRESSIONS and are_labels(targets) and activation in _PROBABILITIES and _has_stalled(evidence):
        why = (
            f"gives a {activation} that is confidently wrong almost no gradient. {progress_of(evidence).outcome()[:-1]}"
        )
    else:
        return None
    return finding(
        "The loss does not suit the targets", progress_of(evidence).first_step, f"{name} {why}.", causes, advice
    )


def _has_stalled(evidence: Evidence) -> bool:
    return progress_of(evidence).broke_at is None and progress_of(evidence).is_poor


def _output_ends(evidence: Evidence) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the least and the greatest last activation of each sample, if that has the targets' shape."""
    last = evidence.setup("last_activation")
    shape = last["shape"]
    if shape == [None]:  # A TensorFlow graph may not know it.
        shape = [x.get("units") for x in noted(evidence, "layers", []) if x["path"] == last["path"]] or shape
    if None in shape or math.prod(shape) != math.prod(only_targets(evidence)["shape"]):
        raise NotRecorded("the last activation is not known to have the targets' shape, and so may not be the output.")
    low, high = (evidence.series(f"last_activation/{end}").values for end in ("min", "max"))
    return low, high


def _seen_range(evidence: Evidence) -> tuple[str, float, float] | None:
    """Returns the bounds that the output kept to, if it seems to have any."""
    (low, high), path = _output_ends(evidence), repr(evidence.setup("last_activation")["path"])
    if low.min() >= -1 and high.max() <= 1 and max(high[-1], -low[-1]) > 0.99:
        return path, -1.0 if low.min() < 0 else 0.0, 1.0
    return (path, 0.0, math.inf) if low.min() == 0 == low[-1] else None


def _may_end_in(evidence: Evidence, activation: str) -> bool:
    """Returns False if the output has been seen outside that activation's range."""
    try:
        low, high = _output_ends(evidence)
    except NotRecorded:
        return True
    return not (low.min() < _RANGES[activation][0] or high.max() > _RANGES[activation][1])


@may_follow
def unreachable_targets(evidence: Evidence) -> Finding | None:
    """A bounded last activation can never give targets outside its bounds."""
    targets, progress = only_targets(evidence), progress_of(evidence)
    if not is_regression(evidence):
        return None
    if output := noted(evidence, "output"):
        bounds = _RANGES.get(activation := output.get("activation"))
        found = bounds and (f"The last layer's {activation}", *bounds)
    else:  # The step may go on to scale what was seen, so the loss has to confirm it.
        found = _seen_range(evidence) if progress.falls_short_of(0.8) else None
    if not found:
        return None
    (what, low, high), margin = found, 0.25 * targets["std"]
    is_softmax = what.endswith("softmax") and not targets.get("is_one_hot")
    if targets["min"] >= low - margin and targets["max"] <= high + margin and not is_softmax:
        return None
    return finding(
        "The output cannot reach the targets",
        progress.first_step,
        f"{what} gives values from {low:g} to {high:g}{' that sum to 1' * is_softmax}, and the targets run from "
        f"{targets['min']:.3g} to {targets['max']:.3g}.",
        ["activation", "data_scale"],
        "Leave the last layer without an activation, or scale the targets into its range.",
    )


@unless_explained
def bounded_output(evidence: Evidence) -> Finding | None:
    """A last activation that cannot be seen still shows, as a squared error that stops at what it cannot reach."""
    targets, progress = only_targets(evidence), progress_of(evidence)
    if noted(evidence, "output") or not is_regression(evidence) or loss_kind(evidence) not in (None, "squared"):
        return None
    progress.require_trend()
    fit, name = simple_fit(evidence)
    if progress.guess is None or progress.broke_at or progress.is_falling_fast or progress.steps < 200:
        return None
    share, error = progress.end.mean / progress.guess.loss, 2 * progress.end.error / progress.guess.loss
    floors = {
        key: x / targets["variance"] for key, x in targets.get("floors", {}).items() if _may_end_in(evidence, key)
    }
    near = [
        key for key, x in floors.items() if x > 0.1 and 0.95 * x - error <= share <= 1.05 * x + error + (1 - fit) / 2
    ]
    if not near or share - error < 1.1 - fit or abs(share - 1) < 0.1:
        return None
    return finding(
        "The output seems unable to reach the targets",
        progress.last_step,
        f"{progress.outcome()} That is about the least that a last {' or '.join(near)} allows, though {name} "
        f"explains {fit:.0%} of the targets' variance.",
        ["activation", "architecture"],
        "Leave the last layer without an activation. To see its range, mark the output with osc.tap.",
    )


def unsuitable_activation(evidence: Evidence) -> Finding | None:
    """A cross-entropy takes either probabilities or logits, and is wrong without a word if it gets the other."""
    output, loss = evidence.setup("output"), noted(evidence, "loss", {})
    activation, step = output.get("activation"), progress_of(evidence).first_step
    if activation == "softmax" and output_units(evidence) == 1:
        why = "A softmax over one unit always gives 1, so there is no gradient."
        advice = "Use a sigmoid for two classes, and no activation for a quantity."
        return finding("The output is constant", step, why, ["activation", "architecture"], advice)
    evidence.setup("loss")
    if loss_kind(evidence) not in CROSS_ENTROPIES or activation in (None, *_PROBABILITIES, "log_softmax"):
        return None
    if activation == "linear" and loss.get("from_logits") is False:
        why, causes = "takes probabilities, and the last layer has no activation", ["loss", "activation"]
    elif activation in _RANGES and (loss.get("from_logits") is False or progress_of(evidence).falls_short_of(0.7)):
        why, causes = f"takes probabilities or logits, and a {activation} gives neither", ["activation", "loss"]
    else:
        return None
    return finding(
        "The last activation does not suit the loss",
        step,
        f"{loss['name']} {why}.",
        causes,
        "End the model in a softmax or a sigmoid; or end it in no activation, and pass from_logits=True.",
    )


def squashed_twice(evidence: Evidence) -> Finding | None:
    """Probabilities that are taken for logits lie between 0 and 1, which puts a floor under the cross-entropy."""
    targets, progress, loss = only_targets(evidence), progress_of(evidence), noted(evidence, "loss", {})
    activation = noted(evidence, "output", {}).get("activation")
    if loss.get("from_logits") is False or not are_labels(targets) or is_regression(evidence):
        return None
    progress.require_trend()
    if progress.guess is None or progress.broke_at or activation not in (None, *_PROBABILITIES):
        return None
    if loss_kind(evidence) == "binary" or (targets["max"] == 1 and targets["shape"] in ([], [1]) and not loss):
        floor, slack = targets["mean"] * math.log1p(1 / math.e) + (1 - targets["mean"]) * math.log(2), 0.15
    else:
        classes = targets["classes"] if targets.get("is_one_hot") else targets["max"] + 1
        floor, slack = math.log1p((classes - 1) / math.e), 0.01
    if progress.loss.values.min() < floor - slack or progress.end.mean < floor - 0.02:
        return None
    if activation is None or not loss.get("from_logits"):
        # Unseen, it shows as a loss that closes in on the floor, on data that allows a far lower one.
        is_near = progress.end.mean < floor + 0.5 * (progress.guess.loss - floor) and progress.steps >= 200
        is_bounded = progress.loss.values.max() < floor + 1
        if not (is_near and is_bounded and simple_fit(evidence)[0] > 1.3 * (1 - floor / progress.guess.loss)):
            return None
    seen = f"The last layer's {activation} gives probabilities, and the loss takes logits. " if activation else ""
    return finding(
        "The loss stays above the floor that a second softmax or sigmoid sets",
        progress.last_step,
        f"{seen}{progress.outcome()} With probabilities in place of logits it cannot go below {floor:.3g}.",
        ["activation", "loss"],
        "Take the softmax or sigmoid off the model's output, since the loss applies its own.",
    )
