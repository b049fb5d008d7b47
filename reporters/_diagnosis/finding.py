"""What a rule returns."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import oscilloscope as osc
from reporters._diagnosis.evidence import Evidence

CAUSES = (
    *("learning_rate", "loss", "activation", "initialization", "data_scale", "data"),
    *("optimizer", "batch_size", "architecture", "too_few_steps", "overfitting"),
)
_KEYS = ("symptom", "step", "evidence", "causes", "advice")

Finding = dict[str, Any]
Rule = Callable[[Evidence], Finding | list[Finding] | None]


def finding(symptom: str, step: int, evidence: str, causes: list[str], advice: str) -> Finding:
    return dict(zip(_KEYS, (symptom, int(step), evidence, list(dict.fromkeys(causes)), advice), strict=True))


def may_follow(rule: Callable[[Evidence], Finding | None]) -> Rule:
    """Marks a rule whose symptom many faults bring. If an earlier rule has found one, that is the likely cause."""

    @functools.wraps(rule)
    def explained(evidence: Evidence) -> Finding | None:
        if (found := rule(evidence)) is None or not evidence.findings:
            return found
        if (cause := evidence.findings[0]["causes"][0]) == found["causes"][0]:
            return found
        advice = f"This probably follows from an earlier finding, so fix that first. If it stays: {found['advice']}"
        return found | {"causes": list(dict.fromkeys([cause, *found["causes"]])), "advice": advice}

    return explained


def unless_explained(rule: Callable[[Evidence], Finding | None]) -> Rule:
    """Marks a rule that reasons by elimination, and so holds only if no earlier rule has found anything."""

    @functools.wraps(rule)
    def remaining(evidence: Evidence) -> Finding | None:
        found = rule(evidence)
        return None if evidence.findings else found

    return remaining


def checked(found: object) -> Finding:
    """Returns a rule's finding as plain data, or raises what is wrong with it."""
    if not isinstance(found, Mapping) or set(found) != set(_KEYS):
        odd = sorted(map(str, set(found) ^ set(_KEYS))) if isinstance(found, Mapping) else []
        which = f" It lacks, or should not have, {odd}." if odd else ""
        raise TypeError(f"A finding is a dict of {', '.join(_KEYS)}, not {found!r}.{which}")
    for key in ("symptom", "evidence", "advice"):
        if not isinstance(found[key], str):
            raise TypeError(f"A finding's {key} must be text, not {found[key]!r}.")
    if not isinstance(found["step"], numbers.Integral):
        raise TypeError(f"A finding's step must be an integer, not {found['step']!r}.")
    if not isinstance(found["causes"], list | tuple) or not found["causes"]:
        raise TypeError(f"A finding's causes must be a list of one or more, not {found['causes']!r}.")
    for cause in (cause for cause in found["causes"] if cause not in CAUSES):
        raise ValueError(f"{cause!r} is not among the causes. {osc.did_you_mean(str(cause), CAUSES)}")
    return finding(*(found[key] for key in _KEYS))
