"""Rules that need only the loss."""

import math

import numpy as np

from reporters._diagnosis.evidence import Evidence, NotRecorded, Series
from reporters._diagnosis.finding import Finding, finding, may_follow, unless_explained
from reporters._diagnosis.progress import (
    Level,
    finite,
    held_out_loss,
    loss_names,
    progress_of,
    since,
    smoothed,
)
from reporters._diagnosis.task import CROSS_ENTROPIES, loss_kind, noted, output_units, simple_fit

_LOWER_THE_RATE = "Divide the learning rate by 10, or let it decay."
_USUAL_CLASSES = (2, 3, 4, 5, 10, 100, 1000)


@may_follow
def rising_loss(evidence: Evidence) -> Finding | None:
    """Gradient descent lowers the loss, unless its steps overshoot or point the wrong way."""
    if len(names := loss_names(evidence)) > 1:  # Those of a GAN may rise, but not by orders of magnitude.
        for name in names:
            steps, values = finite(evidence.series(name))
            if len(values) > 5 and np.abs(values[-3:]).min() > 1e3 * max(1, *np.abs(values[:3])):
                why = f"{name!r} went from {values[0]:.3g} to {values[-1]:.3g}."
                return finding("Training diverged", steps[-1], why, ["learning_rate", "loss"], "Lower the rates.")
        return None
    progress = progress_of(evidence)
    steps, values = progress.loss
    if progress.broke_at:
        return None
    if len(values) > 2 and values[-2:].min() > 100 * max(abs(values[0]), 1e-3):
        why = f"The loss went from {values[0]:.3g} to {values[-1]:.3g}."
        step = steps[np.flatnonzero(values <= 3 * max(abs(values[0]), 1e-3))[-1] + 1]
        return finding("Training diverged", step, why, ["learning_rate", "optimizer", "data"], _LOWER_THE_RATE)
    progress.require_trend()
    best = min((progress.level(x / 8, (x + 1) / 8) for x in range(7)), key=lambda level: level.mean)
    end = progress.level(0.9, 1)
    start = Level(progress.start.mean, progress.start.error or 2 * end.error)  # One point is as noisy as any.
    best = min(best, start, key=lambda level: level.mean + 2 * level.error)
    rise, gained = end.mean - best.mean, progress.start.mean - best.mean
    if rise <= max(3 * math.hypot(best.error, end.error), 0.5 * gained, 0.5 * abs(best.mean)):
        return None
    if progress.guess is not None and 0 <= end.mean < 0.5 * progress.guess.loss:
        return None
    ratios = progress.optional("update_ratio")
    is_gentle = ratios is not None and ratios.values[:5].max() < 0.05 and gained <= 0.05 * abs(progress.start.mean)
    below = np.flatnonzero(values <= best.mean + 0.25 * rise)
    return finding(
        "The loss rises",
        steps[min(below[-1] + 1, len(steps) - 1)] if len(below) else steps[0],
        f"Averaged over stretches, it began at {progress.start.mean:.3g}, was {best.mean:.3g} at best, and "
        f"ends at {end.mean:.3g}.",
        ["loss", "optimizer", "learning_rate"] if is_gentle else ["learning_rate", "optimizer", "data"],
        "It rises even with small steps, so check the sign of the loss and of the update."
        if is_gentle
        else _LOWER_THE_RATE,
    )


@may_follow
def overfitting(evidence: Evidence) -> Finding | None:
    """A held-out loss that rises or stays high while the training loss falls shows a model that learns noise."""
    name, series = held_out_loss(evidence)
    progress = progress_of(evidence)
    progress.require_trend()
    steps, values = finite(since(series, progress.first_step))
    if len(values) < 4:
        raise NotRecorded(f"{name!r} has under 4 points.")
    smooth = smoothed(Series(steps, values))
    low, step = smooth.values.min(), smooth.steps[smooth.values.argmin()]
    end = float(np.median(values[-max(3, len(values) // 10) :]))
    then, noise = progress.level_at(step), np.median(np.abs(np.diff(values[len(values) // 2 :])))
    # Beside the loss at the start, so that a rise from nearly nothing to twice that does not count.
    least = max(0.15 * abs(low), 0.06 * abs(progress.start.mean), 3 * noise)
    # With few examples it may never fall far enough to rise.
    is_apart = 0 <= progress.end.mean < 0.2 * end and progress.guess is not None and 0.5 < end / progress.guess.loss < 2
    is_rising = end - low > least and progress.end.mean < min(then, end)
    if progress.broke_at or not (is_rising or is_apart):
        return None
    why = f"ends at {values[-1]:.3g}, while the training loss ends at about {progress.end.mean:.3g}"
    advice = "more data, or add weight decay, dropout or augmentation."
    if not is_rising:
        return finding("The model overfits", progress.last_step, f"{name!r} {why}.", ["overfitting"], f"Get {advice}")
    step = steps[values.argmin()]
    then = progress.level_at(step)
    why = f"{name!r} was lowest at step {step:,}, with {values.min():.3g}, and {why}, down from {then:.3g}."
    return finding("The model overfits", step, why, ["overfitting"], f"Stop at that step, get {advice}")


def _has_stopped_falling_on_held_out_data(evidence: Evidence, is_brief: bool) -> bool:
    progress = progress_of(evidence)
    try:
        held_out = finite(since(held_out_loss(evidence)[1], progress.first_step))
    except NotRecorded:
        return False
    half = since(held_out, progress.first_step + progress.steps // 2).values
    if len(half) < 4 or is_brief:  # Too little for a trend, but not for what early stopping goes by.
        return len(held_out.values) > 2 and held_out.values[-2:].min() > held_out.values.min()
    return bool(half[: len(half) // 2].mean() - half[len(half) // 2 :].mean() < 0.5 * progress.late_drop)


@unless_explained
def stopped_early(evidence: Evidence) -> Finding | None:
    """A loss that still fell fast in the last quarter would have gone on falling."""
    progress = progress_of(evidence)
    progress.require_trend()
    if evidence.run.status == "running":
        raise NotRecorded("the run has not ended.")
    # So few sound steps leave most models near chance, even those whose loss has yet to start falling.
    is_brief = (
        progress.steps < 100 and progress.skill is not None and progress.drop > 0 and progress.falls_short_of(0.25)
    )
    if progress.broke_at or not (progress.is_falling_fast or is_brief):
        return None
    if _has_stopped_falling_on_held_out_data(evidence, is_brief):
        return None
    late = f" It fell by {progress.late_drop:.3g} from the quarter before." if progress.late_drop else ""
    return finding(
        "Training stopped while the loss was still falling",
        progress.last_step,
        f"The run has {progress.steps:,} steps. {progress.outcome()}{late}",
        ["too_few_steps", "learning_rate"],
        "Train for several times as long, until the held-out loss stops falling.",
    )


def _may_broadcast(evidence: Evidence) -> bool:
    """Keras's losses match the shapes, and one written by hand does not."""
    [targets, *_], guess = noted(evidence, "targets", [{}]), progress_of(evidence).guess
    is_by_hand = loss_kind(evidence) is None and guess is not None and guess.name == "predicting the mean"
    units = output_units(evidence)
    # A model without layers shows its output's width only in its kernels.
    widths = [units] if units else [x["shape"][-1] for x in noted(evidence, "weights", {}).values()]
    return is_by_hand and targets.get("shape") == [] and 1 in widths


def wrong_sign(evidence: Evidence) -> Finding | None:
    """A cross-entropy is never negative. One that starts so and sinks has lost its minus sign, and is being raised."""
    name, progress = evidence.setup("loss")["name"], progress_of(evidence)
    [targets, *_], values = noted(evidence, "targets", [{}]), progress.loss.values
    if loss_kind(evidence) not in CROSS_ENTROPIES or not (chance := targets.get("entropy")) or len(values) < 2:
        return None
    if not (0.5 < -progress.first / chance < 2 and values[-1] < 2 * progress.first):
        return None
    return finding(
        "The loss has the wrong sign",
        progress.first_step,
        f"It is made with {name}, begins at {progress.first:.3g} where chance gives {chance:.3g}, and sinks to "
        f"{values[-1]:.3g}.",
        ["loss"],
        "Negate it: a cross-entropy is minus the mean log-probability.",
    )


def score_as_loss(evidence: Evidence) -> Finding | None:
    """Outside `fit`, a step's only scalar is taken for its loss. One that climbs from chance towards 1 is not."""
    [targets, *_], progress = evidence.setup("targets"), progress_of(evidence)
    progress.require_trend()
    values, classes = progress.loss.values, targets.get("classes")
    if "epoch/loss" in evidence.run.names or not classes or values.min() < 0 or values.max() > 1:
        return None
    if abs(progress.first - 1 / classes) > 0.2 or progress.drop > -0.25 or progress.end.mean < 0.6:
        return None
    return finding(
        "What is recorded as the loss looks like an accuracy",
        progress.first_step,
        f"It stays between 0 and 1, and rises from {progress.first:.3g} to about {progress.end.mean:.3g}.",
        ["loss"],
        "Return the loss from the step too, and name it with loss=.",
    )


def _unlearned(evidence: Evidence) -> Finding | None:
    """For a loss that ends poor, returns a finding if it once was good."""
    progress = progress_of(evidence)
    assert progress.guess is not None
    levels = [progress.level(x / 8, (x + 1) / 8) for x in range(6)]
    good = [x for x, level in enumerate(levels) if 0 <= level.mean + 2 * level.error < 0.25 * progress.guess.loss]
    if not good:
        return None
    steps, values = since(progress.loss, progress.first_step + progress.steps * good[-1] // 8)
    best = levels[good[-1]].mean
    return finding(
        "The model lost what it had learned",
        steps[np.argmax(values > 0.5 * progress.guess.loss)],
        f"{progress.outcome()} In between it was about {best:.3g}.",
        ["learning_rate", "optimizer", "data"],
        "Look at what changed at that step: the rate, the data, or the weights. An alarm with replay=True tells.",
    )


@may_follow
def no_progress(evidence: Evidence) -> Finding | None:
    """A loss that stays where it began, or where a constant guess would be, comes from a model that has not learned."""
    progress = progress_of(evidence)
    progress.require_trend()
    if progress.steps < (least := 100 if evidence.run.status == "running" else 50):
        raise NotRecorded(f"a loss may well stand still for its first {least} steps.")
    if progress.broke_at or progress.is_falling_fast or progress.is_warming_up:
        return None
    if any("too_few_steps" in found["causes"] for found in evidence.findings):
        return None  # It has not had the chance to settle.
    end, why = progress.end.mean, progress.outcome()
    classes = [k for k in _USUAL_CLASSES if abs(end / math.log(k) - 1) < 0.01 and progress.first < 1.5 * end]
    if progress.guess is not None and progress.skill is not None:
        if not progress.is_poor:
            return None
        if progress.skill <= 0.12 and (unlearned := _unlearned(evidence)) is not None:
            return None if evidence.findings else unlearned
        symptom = f"The loss settles at {progress.guess.name}"
        if progress.skill < -0.12:
            symptom = f"The loss stays worse than {progress.guess.name}"
        elif progress.skill > 0.12:
            if evidence.findings:  # Such a loss may be the floor that one of those puts under a good model.
                return None
            symptom = "The model does worse than a far simpler one"
        if progress.is_below_simple_fit:
            share, fit = simple_fit(evidence)
            why += f" {fit.capitalize()} explains {share:.0%} of the targets' variance."
    elif classes and abs(progress.level(0.4, 0.7).mean / end - 1) < 0.02:
        symptom, why = (
            "The loss settles at chance",
            f"{why} A guess among {classes[0]} classes gives that cross-entropy.",
        )
    elif progress.is_flat and (end != 0 or progress.first_step <= 1):
        symptom = "The loss never moves"
    else:
        return None
    if progress.has_no_gradient:
        advice = "Every gradient is zero. Look for an argmax, a rounding or a stop_gradient between weights and loss."
        return finding(symptom, progress.last_step, why, ["loss", "activation", "initialization"], advice)
    ratios = progress.optional("update_ratio")
    # With steps of a sound size, the rate is the least likely.
    is_sound = ratios is not None and 1e-3 < ratios.values.max() < 0.05
    causes = (
        ["architecture", "activation", "data", "learning_rate"]
        if is_sound
        else ["learning_rate", "data", "architecture"]
    )
    if _may_broadcast(evidence):
        advice = "The targets have one axis and the outputs two. If the loss subtracts them, every output is compared "
        return finding(symptom, progress.last_step, why, ["loss", *causes], f"{advice}with every target: reshape one.")
    advice = "Fit one batch alone, at rates 10 times higher and lower. If that fails the fault is in the model or the "
    return finding(symptom, progress.last_step, why, causes, f"{advice}loss, and if it works, in the data.")
