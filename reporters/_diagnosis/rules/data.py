"""Rules about the data: missing values, labels, order and scale."""

import math

from reporters._diagnosis.evidence import Evidence, NotRecorded
from reporters._diagnosis.finding import Finding, finding, unless_explained
from reporters._diagnosis.progress import broke_at, held_out_loss, loss_names, progress_of, smoothed, weights_broke_at
from reporters._diagnosis.task import (
    Facts,
    are_labels,
    is_regression,
    loss_kind,
    noted,
    only_targets,
    output_units,
    simple_fit,
)

_RESCALING = ("Rescaling", "Normalization", "BatchNormalization", "LayerNormalization", "Embedding")


def missing_values(evidence: Evidence) -> Finding | None:
    """One NaN in a batch makes the loss NaN, and then every weight."""
    arrays = {"inputs": evidence.setup("inputs"), "targets": noted(evidence, "targets", [])}
    counts = [f"{n:,} of the {role}" for role, own in arrays.items() if (n := sum(x["nonfinite"] for x in own))]
    steps = [step for name in loss_names(evidence) if (step := broke_at(evidence.series(name))) is not None]
    step, what = (min(steps), "the loss is") if steps else (weights_broke_at(evidence), "the weights are")
    if not counts or step is None:  # If both stay finite, the model masks them.
        return None
    return finding(
        "The data has values that are not finite",
        step,
        f"At least {' and '.join(counts)} are NaN or infinite, and {what} not finite from step {step:,}.",
        ["data"],
        "Drop those examples, or fill in the missing values.",
    )


def labels_out_of_range(evidence: Evidence) -> Finding | None:
    """A cross-entropy takes classes that count from 0. With others it is NaN, negative, or blind to a class."""
    targets, kind, name = only_targets(evidence), loss_kind(evidence), evidence.setup("loss")["name"]
    low, high, units = targets["min"], targets["max"], output_units(evidence)
    if kind == "binary" and targets.get("classes") == 2 and (low < 0 or high > 1):
        wanted, causes = "0 and 1", ["data", "loss"]
    elif kind == "categorical" and are_labels(targets) and units and 1 < units <= high and not _may_be_ignored(targets):
        # With as many classes as outputs the labels are shifted, and with more there are too few outputs.
        is_shifted = targets.get("classes", 0) <= units
        wanted, causes = f"0 to {units - 1}", ["data", "architecture"] if is_shifted else ["architecture", "data"]
    else:
        return None
    return finding(
        "The labels are outside the range that the loss takes",
        progress_of(evidence).first_step,
        f"The labels run from {low:g} to {high:g}, and {name} takes {wanted} from this model.",
        causes,
        "Number the classes from 0, and give the last layer a unit for each.",
    )


def _may_be_ignored(targets: Facts) -> bool:
    return bool(targets["max"] == 255)  # Segmentation marks its unlabelled pixels so.


def sorted_examples(evidence: Evidence) -> Finding | None:
    """Batches of one class pull the model to and fro, and the end of sorted data is no fair validation set."""
    targets, progress = only_targets(evidence), progress_of(evidence)
    repeats, by_chance = targets.get("repeats", 0), targets.get("repeats_by_chance", 1)
    if targets["rows"] < 64 or not are_labels(targets) or repeats < 0.9 or by_chance > 0.7:
        return None
    fit = evidence.run.params.get("fit")
    if noted(evidence, "examples") and isinstance(fit, dict) and fit.get("shuffle"):
        if not fit.get("validation_split"):
            return None
        _, held_out = held_out_loss(evidence)
        if not held_out.values[-1] > 1.5 * progress.end.mean:
            return None
        harm = (
            f"validation_split takes the last examples, unshuffled, and the loss on them is {held_out.values[-1]:.3g}."
        )
    else:
        harm = "So most batches hold one class."
    return finding(
        "The examples are sorted by class",
        progress.first_step,
        f"{repeats:.0%} of the examples have the class of the one before; shuffled, {by_chance:.0%} would. {harm}",
        ["data"],
        "Shuffle the examples before they are split and batched.",
    )


def _reaches_the_model(evidence: Evidence, inputs: Facts) -> bool | None:
    """Returns whether inputs go into the first weights as they are, or None if nothing recorded tells."""
    layers = noted(evidence, "layers", [])
    first = next((x for x in layers if x["kind"].endswith(_RESCALING) or "units" in x), None)
    if first is not None and first["kind"].endswith(_RESCALING):
        return False
    are_tokens = inputs["is_whole"] and any("embed" in path.lower() for path in noted(evidence, "weights", {}))
    if are_tokens or (inputs["dtype"] in ("int32", "int64", "uint16", "uint32") and first is None):
        return False
    if first is not None and first is layers[0] and noted(evidence, "output"):
        return True
    try:
        sizes = [series.values[0] for series in evidence.layers("layer_activation_rms").values()]
    except NotRecorded:
        return None
    return bool(sizes[0] > 0.1 * inputs["std"] or max(sizes) > 10 or inputs["largest_feature"] < 1)


def unscaled_inputs(evidence: Evidence) -> Finding | None:
    """Initial weights and usual rates suit inputs of about 1. Far larger ones saturate units and swamp the others."""
    progress = progress_of(evidence)
    for inputs in evidence.setup("inputs"):
        size = inputs.get("largest_feature", 1)
        if 0.02 < size < 15 or (reaches := _reaches_the_model(evidence, inputs)) is False:
            continue
        starts_high = progress.guess is not None and size > 1 and progress.first > 4 * progress.guess.loss
        if starts_high or (progress.falls_short_of(0.5) if reaches and size > 50 else progress.is_poor):
            symptom, causes = "The inputs are not scaled", ["data_scale"]
            advice = "Standardize each feature to a mean of 0 and a deviation of 1, or divide pixels by 255."
            if not inputs["std"]:
                symptom, causes, advice = "The inputs are all the same", ["data"], "Look at how they are loaded."
            elif size > 20 * inputs.get("its_ninth_decile", 0) > 0:
                symptom, causes = "A few inputs are far from all the others", ["data", "data_scale"]
                advice = "Look for codes that stand for missing values. If the extremes are real, clip them."
            why = f"They run from {inputs['min']:.3g} to {inputs['max']:.3g}, and the largest feature has an RMS of"
            return finding(symptom, progress.first_step, f"{why} {size:.3g}. {progress.outcome()}", causes, advice)
    return None


def unscaled_targets(evidence: Evidence) -> Finding | None:
    """A new network gives outputs of about 1. Far larger targets take it very long to reach, or blow its steps up."""
    targets, progress = only_targets(evidence), progress_of(evidence)
    size = math.hypot(targets["mean"], targets["std"])
    if not is_regression(evidence) or 0.02 < size < 30 or not size:
        return None
    if not (progress.is_poor or (size > 1 and progress.is_falling_fast)):
        return None
    facts = f"They run from {targets['min']:.3g} to {targets['max']:.3g}, with a mean of {targets['mean']:.3g}."
    if targets["std"] > 5 * targets.get("deviation", math.inf):
        return finding(
            "A few targets are far from all the others",
            progress.first_step,
            f"{facts} Their deviation is {targets['std'] / targets['deviation']:.0f} times their mean distance from "
            f"the median. {progress.outcome()}",
            ["data", "data_scale", "loss"],
            "Look for codes that stand for missing values. If the extremes are real, use Huber's loss.",
        )
    return finding(
        "The targets are not scaled",
        progress.first_step,
        f"{facts} {progress.outcome()}",
        ["data_scale"],
        "Standardize the targets for training, and undo that on the predictions.",
    )


@unless_explained
def unrelated_targets(evidence: Evidence) -> Finding | None:
    """If neither the network nor a simple model finds anything that holds on other examples, there may be nothing."""
    evidence.setup("linear_fit")
    fit, progress = simple_fit(evidence)[0], progress_of(evidence)
    progress.require_trend()
    if fit > 0.03 or progress.guess is None or progress.broke_at or progress.steps < 200 or progress.is_warming_up:
        return None
    try:
        best = smoothed(held_out_loss(evidence)[1]).values.min()
        is_lost, seen = best > 0.97 * progress.guess.loss, f" On held-out data it is never below {best:.3g}."
    except NotRecorded:
        is_lost, seen = progress.skill is not None and -0.1 < progress.skill < 0.25, ""
    if not is_lost or (seen and not progress.guess.is_sure and progress.skill is None):
        return None
    return finding(
        "Nothing is learned that relates the inputs to the targets",
        progress.last_step,
        f"{progress.outcome()}{seen} Nor does a linear fit explain any of the targets, or nearest neighbours.",
        ["data", "architecture"],
        "Check that inputs and targets are still paired after shuffling and splitting, and look at a few pairs.",
    )
