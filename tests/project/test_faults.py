"""The pairs of faulty and fixed programs in `benchmarks.faults`."""

import dataclasses
import importlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import reporters
from benchmarks.faults.program import CAUSES

pytestmark = pytest.mark.slow


@pytest.fixture
def subsets():
    return [importlib.import_module(f"benchmarks.faults.{name}").PAIRS for name in ("development", "held_out")]


def test_a_third_of_each_cause_is_held_out(subsets):
    development, held_out = (Counter(pair.cause for pair in pairs) for pairs in subsets)
    assert (development.total(), held_out.total()) == (32, 16)
    assert set(development + held_out) == set(CAUSES)
    for cause, count in (development + held_out).items():
        assert abs(held_out[cause] - count / 3) < 1


def test_pairs_have_their_own_names_and_differ_in_one_setting(subsets):
    pairs = [pair for subset in subsets for pair in subset]
    assert len({pair.name for pair in pairs}) == len(pairs)
    for pair in pairs:
        settings = [field.name for field in dataclasses.fields(pair.fixed)]
        assert sum(getattr(pair.faulty, name) != getattr(pair.fixed, name) for name in settings) == 1


def test_the_fixed_program_scores_better_and_its_run_is_reused(subsets, tmp_path):
    name = next(pair.name for pair in subsets[0] if pair.fixed.loop == "jax")
    command = [sys.executable, "-m", "benchmarks.faults", "development", f"--runs={tmp_path}", f"--only={name}"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "KERAS_BACKEND": "jax"}
    first, second = (
        subprocess.run([*command, "--train-only"], env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    faulty, fixed = map(float, first.stdout.splitlines()[-1].split("|")[3:5])
    assert fixed > 0.8 and not faulty > fixed - 0.03  # A program that diverges scores NaN.
    assert reporters.read_run(tmp_path / name / "fixed").series("loss")[0][-1] > 100
    assert "Training" in first.stderr and "Training" not in second.stderr and second.stdout == first.stdout
