"""What the model is asked to do: the kind of loss, and what a constant guess would score."""

import math
from typing import Any, NamedTuple

from reporters._diagnosis.evidence import Evidence, NotRecorded

Facts = dict[str, Any]
# The first word that a loss's name holds, without case or underscores, gives its kind.
_KINDS = {
    "focal": "other",
    "binarycrossentropy": "binary",
    "sigmoidcrossentropy": "binary",
    "crossentropy": "categorical",
    "logsoftmax": "categorical",
    "logarithmic": "positive",
    "msle": "positive",
    "poisson": "positive",
    "kld": "divergence",
    "cosine": "cosine",
    "percentage": "percentage",
    "mape": "percentage",
    "squarederror": "squared",
    "mse": "squared",
    "l2loss": "squared",
    "absoluteerror": "absolute",
    "mae": "absolute",
    "huber": "robust",
    "logcosh": "robust",
    "hinge": "hinge",
}
CROSS_ENTROPIES = ("binary", "categorical")
REGRESSIONS = ("squared", "absolute", "robust", "percentage")


class Guess(NamedTuple):
    """The loss of a model that ignores its inputs. Unless `is_sure`, the loss may be scaled or be another one."""

    loss: float
    name: str
    is_sure: bool


def noted(evidence: Evidence, key: str, default: Any = None) -> Any:
    """Returns a part of the setup that a rule can do without."""
    try:
        return evidence.setup(key)
    except NotRecorded:
        return default


def only_targets(evidence: Evidence) -> Facts:
    targets: list[Facts] = evidence.setup("targets")
    if len(targets) > 1 or "mean" not in targets[0]:
        raise NotRecorded("the targets are not one array of numbers.")
    return targets[0]


def loss_kind(evidence: Evidence) -> str | None:
    """Returns "binary", "categorical", "squared" and so on, or None for a loss of the user's own."""
    loss = noted(evidence, "loss", {"is_custom": True})
    name = "" if loss.get("is_custom", True) else loss["name"].lower().replace("_", "")
    return next((kind for word, kind in _KINDS.items() if word in name), {"bce": "binary"}.get(name))


def are_labels(targets: Facts) -> bool:
    """Returns whether the targets look like classes, and not like counts or rounded quantities."""
    is_few = targets.get("classes", math.inf) <= max(2, targets["rows"] / 8) and targets["min"] <= 1
    return bool(targets.get("is_one_hot") or (targets["is_whole"] and (is_few or "int" in targets["dtype"])))


def is_regression(evidence: Evidence) -> bool:
    kind = loss_kind(evidence)
    return kind in REGRESSIONS or (kind is None and not are_labels(only_targets(evidence)))


def output_units(evidence: Evidence) -> int | None:
    """Returns the width of the model's output, if its last layer is known."""
    if output := noted(evidence, "output"):
        widths = [output.get("units"), *noted(evidence, "last_activation", {}).get("shape", [])[-1:]]
        return next(filter(None, widths), None)
    return None


def simple_fit(evidence: Evidence) -> tuple[float, str]:
    """Returns the share of the targets' variance that the better of two simple models explains, and its name."""
    fits = {"linear_fit": "a linear fit", "neighbour_fit": "the mean of the nearest neighbours"}
    return max((noted(evidence, key, 0.0), name) for key, name in fits.items())


def best_guess(evidence: Evidence) -> Guess | None:
    kind, loss, found = loss_kind(evidence), noted(evidence, "loss", {}), noted(evidence, "targets", [])
    if not found:  # A language model's targets are its inputs.
        [inputs, *_] = noted(evidence, "inputs", [{}])
        are_tokens = inputs.get("dtype") in ("int32", "int64", "uint16") and len(inputs["shape"]) == 1
        return Guess(math.log(inputs["max"] + 1), "chance", False) if are_tokens and inputs["max"] > 1 else None
    if len(found) > 1 or "mean" not in (targets := found[0]) or not targets["std"]:
        return None
    fit = evidence.run.params.get("fit")
    is_plain = isinstance(fit, dict) and not fit.get("class_weight") and loss.get("reduction") not in ("sum", "none")
    is_sure = is_plain and kind is not None
    if kind is None:
        is_binary = "binary_entropy" in targets and targets["is_whole"] and not targets.get("is_one_hot")
        kind = "binary" if is_binary else "categorical" if are_labels(targets) else "squared"
    if kind == "categorical" and not targets.get("is_one_hot") and math.prod(targets["shape"]) > 1:
        # A sequence's padding may be masked, so its share among the labels says nothing.
        return Guess(math.log(targets["max"] + 1), "chance", False) if targets["max"] > 1 else None
    if kind == "binary" and not targets["is_whole"]:  # Soft targets, such as pixels, put a floor under the loss.
        return None
    halved = 0.5 if loss.get("name") == "l2_loss" else 1.0
    value, name = {
        "binary": (targets.get("binary_entropy"), "chance"),
        "categorical": (targets.get("entropy"), "chance"),
        "squared": (halved * targets["variance"], "predicting the mean"),
        "absolute": (targets.get("deviation"), "predicting the median"),
    }.get(kind, (None, ""))
    return Guess(value, name, is_sure) if value else None
