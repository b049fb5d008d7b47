"""Rules about the size of the steps: the rate, the optimizer's other settings, penalties and the batch."""

import math

import numpy as np
from numpy.typing import NDArray

from reporters._diagnosis.evidence import Evidence, NotRecorded
from reporters._diagnosis.finding import Finding, finding, may_follow, unless_explained
from reporters._diagnosis.progress import Progress, progress_of
from reporters._diagnosis.task import Facts, noted


def _ratios(evidence: Evidence, late_only: bool = False) -> NDArray[np.float64]:
    """`late_only` keeps those of the second half of the steps, which are far fewer than half the points."""
    evidence.series("update_ratio")
    if (ratios := progress_of(evidence).optional("update_ratio")) is None:
        raise NotRecorded("the run has no finite 'update_ratio'.")
    return ratios.values[2 * ratios.steps >= ratios.steps[0] + ratios.steps[-1]] if late_only else ratios.values


def _rate(progress: Progress) -> float | None:
    rates = progress.optional("learning_rate")
    return None if rates is None else float(rates.values.max())


def _at_rate(progress: Progress) -> str:
    return "" if (rate := _rate(progress)) is None else f", at a rate of {rate:.3g}"


def _is_slow(progress: Progress) -> bool:
    return not progress.broke_at and (progress.is_poor or (progress.is_falling_fast and not progress.is_warming_up))


def _is_unsteady(progress: Progress) -> bool:
    """Returns whether the loss ends badly, or well above a level that it had reached."""
    if progress.falls_short_of(0.5):
        return True
    best = min((progress.level(x / 8, (x + 1) / 8) for x in range(6)), key=lambda level: level.mean)
    rise, error = progress.end.mean - best.mean, math.hypot(best.error, progress.end.error)
    return rise > max(2 * error, 0.1 * abs(progress.start.mean - best.mean), 0.3 * abs(best.mean))


def optimizer_settings(evidence: Evidence) -> Finding | None:
    """Momentum, epsilon, weight decay and clipping each change the step by orders of magnitude when far off."""
    optimizer, progress = evidence.setup("optimizer"), progress_of(evidence)
    name, rate = optimizer["name"], _rate(progress) or 0.0
    momentum = max(optimizer.get("momentum", 0), optimizer.get("beta_1", 0))
    clip = min(optimizer.get(key, math.inf) for key in ("clipnorm", "global_clipnorm", "clipvalue"))
    decay = optimizer.get("weight_decay", 0)
    if momentum >= 0.985 and _is_unsteady(progress):
        why, advice = f"A momentum of {momentum:g} keeps each gradient for very long", "Use a momentum of 0.9."
    elif optimizer.get("beta_2", 1) < min(0.8, optimizer.get("beta_1", 0) ** 2) and _is_unsteady(progress):
        why, advice = f"With a beta_2 of {optimizer['beta_2']:g}, nothing bounds the steps", "Use a beta_2 of 0.999."
    elif optimizer.get("epsilon", 0) >= 0.05 and _is_slow(progress):
        why, advice = f"An epsilon of {optimizer['epsilon']:g} swamps the gradients", "Use an epsilon of 1e-7."
    elif decay >= 1 and decay * rate * progress.steps > 1 and progress.falls_short_of(0.7):
        why, advice = f"A weight decay of {decay:g} shrinks the weights faster than they learn", "Try 0.01."
    elif clip <= 0.02 and name == "SGD" and _is_slow(progress):
        why, advice = f"Gradients are clipped to {clip:g}", "Clip at about 1, or not at all."
    elif name in ("Adadelta", "Adagrad", "Ftrl") and 0 < rate <= 0.01 and _is_slow(progress):
        why, advice = f"{name} takes very small steps at a rate of {rate:.3g}", "Use Adam, or a far higher rate."
    else:
        return None
    why = f"{why}. {progress.outcome()}"
    return finding("The optimizer is badly set", progress.first_step, why, ["optimizer", "learning_rate"], advice)


def strong_penalty(evidence: Evidence) -> Finding | None:
    """A penalty that outweighs the loss is lowered most easily by weights of zero."""
    evidence.setup("layers")
    progress = progress_of(evidence)
    penalty = sum(weight.get("penalty", 0) for weight in progress.setup.get("weights", {}).values())
    norms = progress.optional("param_norm")
    if norms is None or not penalty > 0.75 * progress.first or norms.values[-1] > 0.5 * norms.values[0]:
        return None
    if not progress.is_poor:
        return None
    return finding(
        "The weight penalty outweighs the loss",
        progress.first_step,
        f"It is {penalty:.3g} of the first loss of {progress.first:.3g}, and the weights' norm shrinks from "
        f"{norms.values[0]:.3g} to {norms.values[-1]:.3g}. {progress.outcome()}",
        ["loss", "architecture"],
        "Make the regularizers 100 times weaker.",
    )


def batch_size(evidence: Evidence) -> Finding | None:
    """A batch of a few examples gives mostly noise, and one of nearly all gives one update an epoch."""
    progress, fit, examples = progress_of(evidence), evidence.run.params.get("fit"), noted(evidence, "examples")
    fit = fit if isinstance(fit, dict) else {}
    size = min(fit.get("batch_size") or 32, examples) if examples else evidence.setup("batch_size")
    [inputs, *_] = evidence.setup("inputs")
    # One long sequence or large image is many examples.
    if size <= 4 and math.prod(inputs["shape"]) < 1000 and _is_unsteady(progress):
        if not progress.broke_at and np.median(_ratios(evidence)) < 1e-3:
            return None  # Steps so small average the noise away.
        why = f"Each step follows the gradient of only {size} example{'s' * (size > 1)}{_at_rate(progress)}."
        symptom, causes = "The batches are too small for the rate", ["batch_size", "learning_rate"]
        advice = "Use batches of 32 or more, or lower the rate in proportion."
    elif _are_few_updates(progress, size, fit) and evidence.run.status != "running" and _is_unfinished(progress):
        why = f"With {size:,} examples in a batch, training made only {progress.steps:,} updates."
        symptom, causes = "The batches are too large for so short a run", ["batch_size", "too_few_steps"]
        advice = "Use batches of 32 to 128, or train for more epochs at a higher rate."
    else:
        return None
    return finding(symptom, progress.first_step, f"{why} {progress.outcome()}", causes, advice)


def _is_unfinished(progress: Progress) -> bool:
    return not progress.broke_at and progress.drop > 0 and (progress.is_falling_fast or progress.falls_short_of(0.3))


def _are_few_updates(progress: Progress, size: int, fit: Facts) -> bool:
    per_epoch = fit.get("steps_per_epoch")
    is_large = size >= 512 if per_epoch is None else size >= 100 and per_epoch <= 4 and progress.steps >= 10 * per_epoch
    return is_large and progress.steps <= 200


def _jump(progress: Progress) -> tuple[int, float, float] | None:
    """Returns the step at which the rate leapt far above all before, once the loss had fallen; and both rates."""
    if (rates := progress.optional("learning_rate")) is None:
        return None
    highest, (steps, losses) = np.maximum.accumulate(rates.values), progress.loss
    for index in np.flatnonzero((rates.values[1:] > 5 * highest[:-1]) & (highest[:-1] > 0)):
        before = losses[steps <= rates.steps[index]][-5:]
        if len(before) == 5 and 0 <= np.median(before) < 0.7 * progress.first:
            step, after = int(rates.steps[index + 1]), losses[steps > rates.steps[index]]
            breaks_soon = progress.broke_at is not None and 0 <= progress.broke_at - step <= 20
            if breaks_soon or (len(after) and min(after[:5].max(), after[-5:].mean()) > 2 * before.max()):
                return step, float(rates.values[index]), float(rates.values[index + 1])
    return None


def rate_jumps(evidence: Evidence) -> Finding | None:
    """A model that was learning, and broke when its rate leapt, has a fault in its schedule."""
    evidence.series("learning_rate")
    if (jump := _jump(progress := progress_of(evidence))) is None:
        return None
    step, old, new = jump
    return finding(
        "The learning rate jumps",
        step,
        f"By then it had gone from {old:.3g} to {new:.3g}, and the loss had been falling. {progress.outcome()}",
        ["learning_rate", "optimizer"],
        "Check the schedule, and whatever sets the rate or restores the optimizer there.",
    )


def _broke_while_learning(progress: Progress) -> bool:
    """Returns whether the loss had fallen and stayed down until a NaN. Steps that overshoot raise it first."""
    if progress.broke_at is None or len(losses := progress.loss.values) < 20:
        return False
    return bool(0 <= np.median(losses[-5:]) < 0.7 * progress.first and losses[-5:].max() < progress.first)


@may_follow
def rate_too_high(evidence: Evidence) -> Finding | None:
    """Steps that change the weights by a tenth of their size overshoot. Sound ones are a hundredth or less."""
    ratios, progress = _ratios(evidence), progress_of(evidence)
    if _jump(progress) or (progress.broke_suddenly and ratios[-3:].max() < 0.1):
        return None
    norms = progress.optional("param_norm")
    if norms is not None and norms.values[0] < 0.3 * np.median(norms.values[:10]) and progress.drop > 0:
        ratios = _ratios(evidence, late_only=True)  # Any step is large beside weights that start near zero.
    if norms is not None and norms.values[-1] < 0.5 and not progress.broke_at:
        return None  # So is any step beside weights that stay there.
    peak, late = ratios.max(), np.median(ratios[len(ratios) // 2 :])
    is_broken_by_data = progress.broke_at and any(found["causes"][0] == "data" for found in evidence.findings)
    if peak < 0.1 and (late < 0.03 or is_broken_by_data or _broke_while_learning(progress)):
        return None
    leapt = len(progress.loss.values) > 1 and progress.loss.values.max() > 5 * abs(progress.first) and peak > 0.25
    if not (_is_unsteady(progress) or (leapt and progress.falls_short_of(0.85))) or progress.steps < 2:
        return None
    if not progress.broke_at and progress.is_falling_fast and not leapt:
        return None
    return finding(
        "The learning rate is too high",
        progress.first_step,
        f"An update is up to {peak:.2g} times the norm of the weights that it leaves{_at_rate(progress)}. "
        + progress.outcome(),
        ["learning_rate", "optimizer"],
        "Divide the learning rate by 10, or by 100.",
    )


@unless_explained
def rate_too_low(evidence: Evidence) -> Finding | None:
    """Steps of under a thousandth of the weights need many thousands to get anywhere."""
    ratios, progress = _ratios(evidence), progress_of(evidence)
    progress.require_trend()
    usual, rate = float(np.quantile(ratios, 0.75)), _rate(progress)
    if usual > 7e-4 or not _is_slow(progress) or progress.steps < 100 or progress.drop < -0.2 * abs(progress.first):
        return None
    if progress.has_no_gradient:
        return None
    # Fine-tuning, whose steps are meant to be small, begins well below a constant guess or gets far in spite of them.
    if not progress.is_poor and (
        progress.guess is None or min(progress.start.mean, 2 * progress.end.mean) < 0.7 * progress.guess.loss
    ):
        return None
    is_plain = noted(evidence, "optimizer", {}).get("name") == "SGD" and (rate or 0) >= 1e-3
    return finding(
        "The learning rate is too low",
        progress.last_step,
        f"A step changes the weights by about {usual:.2g} of their norm{_at_rate(progress)}. {progress.outcome()}",
        ["learning_rate", "optimizer", "too_few_steps"],
        "Multiply the learning rate by 10, or by 100." + " Or use Adam, or momentum." * is_plain,
    )
