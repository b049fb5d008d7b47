"""`oscilloscope diagnose`."""

import json
import math
from pathlib import Path

import pytest

import reporters

NAME, STORY = "<img src=x>\x1b[2J/loss", ["It broke again.", "<b>Row 3</b>\x1b[31m is to blame."]


def broken_run(directory="run"):
    with reporters.start_run(directory, mlflow=False) as run:
        for step, loss in enumerate([2.0, 90.0, 1e9, math.inf], 1):
            run.report(step, NAME, loss)
        run.report_event(4, "replay/loss", {"reproduced": True, "story": STORY})
        run.report_event(4, "replay/other", {"story": None})
    return reporters.read_run(directory)


def test_it_prints_findings_replays_and_what_it_could_not_check(cli):
    broken_run()
    out = cli("diagnose", "run")
    assert out.startswith("run: finished, 4 steps\n\nreplay/loss (step 4)\n") and "\x1b" not in out
    assert "\n\n1. Training diverged (step 4)\n" in out
    assert "Cause:    learning_rate, or " in out and "Could not check overfitting: " in out
    assert "replay/loss (step 4)\n   It broke again.\n   <b>Row 3</b>\\x1b[31m is to blame.\n" in out


def test_json_has_what_python_has(cli):
    diagnosis, found = broken_run().diagnose(), json.loads(cli("diagnose", "run", "--json"))
    assert (found["findings"], found["unchecked"], found["failed"]) == (diagnosis, diagnosis.unchecked, {})
    assert found["replays"] == [{"step": 4, "name": "replay/loss", "story": STORY}]


def test_a_rule_comes_from_a_file(cli):
    broken_run()
    Path("mine.py").write_text(
        "def odd(_): return dict(symptom='Odd', step=2, evidence='', causes=['data'], advice='')"
    )
    assert "1. Odd (step 2)" in cli("diagnose", "run", "--rule", "mine.py:odd")
    assert "Did you mean 'odd'" in cli("diagnose", "run", "--rule", "mine.py:od", status=1)
    assert "rules.py:my_rule" in cli("diagnose", "run", "--rule", "mine.py", status=1)
    assert "no run" in cli("diagnose", "missing", status=1)


@pytest.mark.parametrize(("options", "causes"), [((), []), (("--learning-rate", "30"), ["learning_rate"])])
def test_the_demo_is_healthy_unless_its_rate_is_wrong(cli, options, causes):
    cli("demo", "--no-mlflow", "--directory", "demo", *options)
    found = json.loads(cli("diagnose", "demo", "--json"))
    assert ([x["causes"][0] for x in found["findings"][:1]], found["failed"]) == (causes, {})
