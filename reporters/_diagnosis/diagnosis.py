"""Runs the rules, and gathers what they find."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import oscilloscope as osc
from reporters._common.text import escaped, story_of
from reporters._diagnosis.evidence import Evidence, NotRecorded
from reporters._diagnosis.finding import Finding, Rule, checked
from reporters._diagnosis.rules import RULES
from reporters._log.reader import LogReader

_WIDTH, _INDENT = 110, 13


class Diagnosis(list[Finding]):
    """The findings, the most likely first. As text it is what `oscilloscope diagnose` prints.

    Attributes:
        unchecked: For each rule that lacked its evidence, what that was.
        failed: For each rule that raised, the error.
        replays: For each replay of an alarm, its "step", its "name" and its "story", a list of sentences.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unchecked: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.replays: list[dict[str, Any]] = []
        self._passed = 0

    def _as_data(self) -> dict[str, Any]:
        return {"findings": list(self), "replays": self.replays, "unchecked": self.unchecked, "failed": self.failed}

    def _verdict(self) -> str:
        """Says what it means that there are no findings."""
        total = self._passed + len(self.unchecked) + len(self.failed)
        if not self._passed:
            return "No rule could check this run."
        none = "No other findings" if self.replays else "No findings"
        return f"{none}." if total == self._passed else f"{none}, by {self._passed} of {total} rules."

    def _gaps(self) -> list[str]:
        """Returns a sentence for each failure, and for each reason that rules could not check."""
        rules: dict[str, list[str]] = {}
        for name, reason in self.unchecked.items():
            rules.setdefault(reason, []).append(name)
        return [
            *(f"The rule {name} failed: {error}" for name, error in self.failed.items()),
            *(f"Could not check {', '.join(names)}: {reason}" for reason, names in rules.items()),
        ]

    def _paragraphs(self) -> Iterator[list[str]]:
        for replay in self.replays:  # What a replay has seen is surer than what a rule infers.
            title = escaped(f"{replay['name']} (step {replay['step']:,})")
            yield [title, *(_wrapped(line, "   ", 3) for line in replay["story"])]
        for number, found in enumerate(self, 1):
            parts = {"Evidence": found["evidence"], "Cause": ", or ".join(found["causes"]), "Try": found["advice"]}
            title = escaped(f"{number}. {found['symptom']} (step {found['step']:,})")
            yield [title, *(_wrapped(text, f"   {label}:".ljust(_INDENT), _INDENT) for label, text in parts.items())]
        if not self:
            yield [self._verdict()]
        if gaps := self._gaps():
            yield [_wrapped(line, "", 3) for line in gaps]

    def __str__(self) -> str:
        return "\n\n".join(map("\n".join, self._paragraphs()))


def _wrapped(text: str, start: str, indent: int) -> str:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(escaped(text), _WIDTH, initial_indent=start, subsequent_indent=" " * indent, **options)


def _named(rules: Iterable[Rule]) -> dict[str, Rule]:
    named: dict[str, Rule] = {}
    for rule in rules:
        if not callable(rule):
            raise TypeError(f"A rule is a function of the evidence, not {rule!r}.")
        name = own = getattr(rule, "__name__", type(rule).__name__)
        while name in named:
            name = f"{own}.{len(named) + 1}" if name == own else f"{name}'"
        named[name] = rule
    return named


def diagnose(run: LogReader, rules: Rule | Iterable[Rule] = ()) -> Diagnosis:
    """Applies the built-in rules, whose order puts causes before symptoms. The user's findings go ahead of theirs."""
    diagnosis, evidence = Diagnosis(), Evidence(run)
    for name, rule in _named([*RULES, *([rules] if callable(rules) else rules)]).items():
        try:
            with np.errstate(all="ignore"):
                found = rule(evidence)
            findings = list(map(checked, [] if found is None else found if isinstance(found, list) else [found]))
            (evidence.findings if rule in RULES else diagnosis).extend(findings)
            diagnosis._passed += 1
        except NotRecorded as error:
            diagnosis.unchecked[name] = str(error)
        except Exception as error:
            diagnosis.failed[name] = repr(error)
            osc.logging.warning("The rule %r of the diagnosis failed: %r.", name, error)
            osc.logging.debug("Its traceback:", exc_info=error)
    diagnosis += evidence.findings
    diagnosis.replays = [
        {"step": x["step"], "name": x["name"], "story": story_of(x["details"])} for x in evidence.replays
    ]
    return diagnosis
