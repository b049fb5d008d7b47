"""How the loss went, in the few numbers that the rules share."""

import functools
import math
import re
import weakref
from typing import NamedTuple

import numpy as np

from reporters._diagnosis.evidence import Evidence, NotRecorded, Series
from reporters._diagnosis.task import Facts, best_guess, simple_fit

_USUAL_NAMES = ("loss", "train_loss", "train/loss", "training_loss", "loss/train", "batch_loss", "epoch/loss")
_COMPANIONS = ("epoch/loss", "epoch/val_loss", "learning_rate", "update_ratio", "grad_norm", "param_norm")
_LOSS = re.compile(r"(^|[_/ .-])loss($|/)", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|[_/ .-])(val|valid|validation|test|eval|dev)($|[_/ .-])", re.IGNORECASE)
_FEWEST_STEPS, _FEWEST_POINTS, _MOST_LOSSES = 20, 5, 12


def loss_names(evidence: Evidence) -> list[str]:
    """Returns the name of the training loss, or of each if there are several and no total."""
    names = evidence.run.names
    several = [x for x in names if _LOSS.search(x) and not _HELD_OUT.search(x) and not x.startswith("layer_")]
    parts = [name for name in several if name.startswith("loss/")]
    usual = [name for name in _USUAL_NAMES if name in names and not (name == "epoch/loss" and parts)]
    if not (found := list(evidence._numbers((usual[:1] or parts or several)[:_MOST_LOSSES]))):
        raise NotRecorded("the run has no series of numbers that is named like a training loss.")
    return found


def held_out_loss(evidence: Evidence) -> tuple[str, Series]:
    names = sorted((x for x in evidence.run.names if _LOSS.search(x) and _HELD_OUT.search(x)), key=len)
    if not names:
        raise NotRecorded("the run has no loss on held-out data, such as 'epoch/val_loss' or 'test_loss'.")
    return names[0], evidence.series(names[0])


def since(series: Series, step: int) -> Series:
    return Series(series.steps[series.steps >= step], series.values[series.steps >= step])


def finite(series: Series) -> Series:
    return Series(series.steps[np.isfinite(series.values)], series.values[np.isfinite(series.values)])


def smoothed(series: Series) -> Series:
    """Returns the means of each tenth of the points in a row, at the steps in their middles."""
    width = max(1, len(series.steps) // 10)
    # Over evenly spaced windows, since a running sum would lose the values that follow a huge one.
    stride = max(1, len(series.steps) // 500)
    values = np.lib.stride_tricks.sliding_window_view(series.values, width)[::stride].mean(1)
    return Series(series.steps[width // 2 :: stride][: len(values)], values)


class Level(NamedTuple):
    """The mean of a stretch of the curve, and its standard error."""

    mean: float
    error: float


class Progress:
    """The training loss since the model or the task last changed.

    Attributes:
        setup: What `auto` noted at that time, or an empty dict.
        loss: Its finite points.
        broke_at: The step from which it, or else the weights, are never finite again, if there is one.
        guess: What a model scores that ignores its inputs, if that is known.
    """

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = weakref.proxy(evidence)
        if len(names := loss_names(evidence)) > 1:
            raise NotRecorded("the run has several losses and no total, and those of a GAN need not fall.")
        [self.name] = names
        evidence._numbers(_COMPANIONS)  # Together, since a log without an index is gone through for each request.
        whole = evidence.series(self.name)
        self.setup = _setup_of_stage(evidence, whole)
        self.first_step = self.setup.get("first_step", int(whole.steps[0]))
        own = since(whole, self.first_step)
        self.loss, self.guess = finite(own), best_guess(evidence)
        self.broke_at, self._what_broke = broke_at(own), "The loss is"
        if self.broke_at is None and (step := weights_broke_at(evidence)) is not None and step >= self.first_step:
            self.broke_at, self._what_broke = step, "The weights are"
        self.last_step = int(whole.steps[-1])
        self.steps = self.last_step - self.first_step + 1
        self.first = float(own.values[0]) if len(own.values) else math.nan

    def optional(self, name: str) -> Series | None:
        """Returns the finite points of a series in this stage, if it has any."""
        found = self._evidence._numbers([name]).get(name)
        own = found and finite(since(found, self.first_step))
        return own if own is not None and len(own.steps) else None

    def require_trend(self) -> None:
        """Raises unless the curve can show a trend."""
        if self.steps < _FEWEST_STEPS or len(self.loss.steps) < _FEWEST_POINTS:
            raise NotRecorded(f"a trend needs {_FEWEST_STEPS} steps, and {_FEWEST_POINTS} finite points of the loss.")
        if sum(name.startswith("learning_rate/") for name in self._evidence.run.names) > 1:
            raise NotRecorded("the run has several optimizers, and the loss of a GAN need not fall.")

    @functools.cached_property
    def _epochs(self) -> Series | None:
        """Keras's means count every step, and so are far less noisy than the sampled losses."""
        epochs = self.optional("epoch/loss") if self.name == "loss" else None
        return epochs if epochs is not None and len(epochs.steps) >= 3 else None

    def level(self, start: float, stop: float) -> Level:
        """Returns the level between two fractions of the stage, or at the nearest points if there are too few."""
        steps, values = self._epochs or self.loss
        places = (steps - self.first_step + 1) / self.steps
        if self._epochs:
            places = places - np.diff(places, prepend=0) / 2
        distances = np.maximum(0, np.maximum(start - places, places - stop))
        count = 1 if self._epochs else min(5, 1 + len(steps) // 10)
        if len(rows := np.flatnonzero(distances == 0)) < count:
            rows = np.sort(np.argsort(distances, kind="stable")[:count])
        if self._epochs and len(steps) < 12:
            return Level(float(values[rows].mean()), 0.0)
        # Second differences leave out the trend.
        near = values[max(0, rows[0] - 3) : rows[-1] + 4]
        noise = float(np.sqrt(np.mean(np.diff(near, 2) ** 2) / 6)) if len(near) > 2 else 0.0
        return Level(float(values[rows].mean()), noise / math.sqrt(len(rows)))

    def level_at(self, step: int) -> float:
        """Returns the mean of the points nearest to a step."""
        place = (step - self.first_step) / self.steps
        return self.level(place, place).mean

    @functools.cached_property
    def start(self) -> Level:
        """The level of the first few steps, which is that of the first alone if the loss changes at once."""
        steps, values = self.loss
        early = values[steps < steps[0] + min(10, self.steps / 10)]
        is_steady = len(early) > 2 and abs(early.mean() - early[0]) < 0.3 * abs(early[0])
        return Level(float(early.mean()), float(early.std() / len(early) ** 0.5)) if is_steady else Level(values[0], 0)

    @functools.cached_property
    def end(self) -> Level:
        return self.level(0.75, 1)

    @property
    def drop(self) -> float:
        return self.start.mean - self.end.mean

    @functools.cached_property
    def late_drop(self) -> float:
        """How far the loss fell in the last quarter, beyond what noise explains."""
        before = self.level(0.5, 0.75)
        drop = before.mean - self.end.mean
        # Each error is estimated from a few points, and one of the two is easily too small.
        return drop if drop > 2 * math.sqrt(2) * max(before.error, self.end.error) else 0.0

    @property
    def is_falling_fast(self) -> bool:
        """Whether the last quarter made a good part of all the progress, and a difference to the loss."""
        sizes = 0.05 * self.drop, 0.02 * abs(self.start.mean), 0.03 * abs(self.end.mean)
        return self.drop > 0 and self.late_drop > max(sizes)

    @functools.cached_property
    def has_no_gradient(self) -> bool:
        """Whether every recorded gradient is zero, so that no learning rate would help."""
        norms = self.optional("grad_norm")
        return norms is not None and not norms.values.any()

    @functools.cached_property
    def is_warming_up(self) -> bool:
        rate = self.optional("learning_rate")
        return rate is not None and len(rate.values) > 2 and rate.values[-1] > rate.values[:-1].max()

    @property
    def skill(self) -> float | None:
        """The share of the constant guess's loss that the model has removed, where the two can be compared."""
        if self.guess is None or self.end.mean < 0:
            return None
        skill = 1 - self.end.mean / self.guess.loss
        # A loss of unknown make may be a sum or have more terms, and then ends above the guess however well it does.
        is_comparable = self.guess.is_sure or skill > -0.1 - 2 * self.end.error / self.guess.loss
        return skill if is_comparable else None

    @property
    def is_flat(self) -> bool:
        """Whether the loss ends where it began, and is quiet enough for that to mean something."""
        error, size = math.hypot(self.start.error, self.end.error), abs(self.start.mean)
        return (
            abs(self.drop) <= max(0.02 * size, 2 * error) and error <= 0.1 * size and not self.late_drop > 0.01 * size
        )

    @property
    def is_below_simple_fit(self) -> bool:
        """Whether the model does clearly worse than a linear fit or nearest neighbours on the same data."""
        fit, skill = simple_fit(self._evidence)[0], self.skill
        return skill is not None and fit > 0.25 and skill < 0.7 * fit - 0.05

    @property
    def broke_suddenly(self) -> bool:
        """Whether it was learning well up to a NaN, which the settings that got it so far then do not explain."""
        values = self.loss.values
        if self.broke_at is None or self.broke_at - self.first_step < _FEWEST_STEPS or len(values) < _FEWEST_POINTS:
            return False
        return bool(values[-_FEWEST_POINTS:].min() >= 0 and values[-_FEWEST_POINTS:].max() < 0.3 * self.first)

    @functools.cached_property
    def is_poor(self) -> bool:
        """Whether training went badly. A setting that is merely unusual is a finding only then."""
        if self.broke_at is not None:
            return not self.broke_suddenly
        self.require_trend()
        if self.is_warming_up and self.drop > -abs(self.start.mean):
            return False
        if (skill := self.skill) is not None:
            return skill < 0.12 or self.is_below_simple_fit
        return self.is_flat or self.drop < -2 * math.hypot(self.start.error, self.end.error)

    def falls_short_of(self, skill: float) -> bool:
        """Returns whether training went badly, or is known to have removed less than this share of the guess's loss."""
        if self.is_poor:
            return True
        fit = simple_fit(self._evidence)[0]
        # On noisy data no model gets far, and one that matches a simple fit may have all there is.
        wanted = min(skill, 0.85 * fit) if fit > 0.15 else skill
        return not self.is_warming_up and self.skill is not None and self.skill < wanted

    def outcome(self) -> str:
        """Returns a sentence on how the loss went."""
        if self.broke_at is not None:
            return f"{self._what_broke} not finite from step {self.broke_at:,}."
        against = (
            f", where {self.guess.name} gives {self.guess.loss:.3g}" if self.guess and self.skill is not None else ""
        )
        start, end = self.start.mean, self.end.mean
        step, peak = (column[self.loss.values.argmax()] for column in self.loss)
        by = f", by way of {peak:.3g} at step {step:,}," if peak > 10 * max(abs(start), abs(end)) else ""
        return f"The loss went from about {start:.3g}{by} to a mean of {end:.3g} in the last quarter{against}."


def broke_at(series: Series) -> int | None:
    """Returns the step from which a series is never finite again. A step that loss scaling skips is not that."""
    good = np.flatnonzero(np.isfinite(series.values))
    first = good[-1] + 1 if len(good) else 0
    return int(series.steps[first]) if first < len(series.steps) else None


def weights_broke_at(evidence: Evidence) -> int | None:
    """Returns the step from which the weights' norm stays NaN. An infinity does not count, since it may be a mask."""
    norm = evidence._numbers(["param_norm"]).get("param_norm")
    return None if norm is None else broke_at(Series(norm.steps, np.where(np.isnan(norm.values), np.nan, 0)))


def _setup_of_stage(evidence: Evidence, loss: Series) -> Facts:
    """Goes back through the fits and resumptions that went on from where the one before had left the loss."""
    setups = [setup for setup in evidence._setups if setup["first_step"] <= loss.steps[-1]]
    while len(setups) > 1 and setups[-1].get("loss") == setups[-2].get("loss"):
        values = since(loss, setups[-2]["first_step"]).values
        if count := len(values) - len(since(loss, setups[-1]["first_step"]).values):
            before, after = np.median(values[:count][-3:]), np.median(values[count:][:3])
            if abs(after - before) > max(0.3 * abs(values[0] - before), 0.2 * abs(before)):
                break
        setups.pop()
    return setups[-1] if setups else {}


_known: weakref.WeakKeyDictionary[Evidence, Progress] = weakref.WeakKeyDictionary()


def progress_of(evidence: Evidence) -> Progress:
    if evidence not in _known:
        _known[evidence] = Progress(evidence)
    return _known[evidence]
