"""What needs a process of its own: several devices, and the example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.oldest
def test_sharded_arrays_are_reduced_where_they_live():
    output = run("-m", "tests.measurements.sharded", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert output.split() == ["Auto", "Explicit"]


@pytest.mark.oldest
def test_arrays_may_be_anywhere_and_transfers_guarded():
    output = run("-m", "tests.measurements.placed", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert output.split() == ["pmap", "placements", "guards"]


def test_sharpness_rises_to_the_edge_of_stability_and_stays():
    output = run(ROOT / "examples/edge_of_stability.py", "--steps=800", "--every=50", "--plot=plot.png")
    assert float(re.search(r"began at ([\d.]+)", output)[1]) < 6
    assert float(re.search(r"stayed within ([\d.]+)%", output)[1]) < 10  # The oscillation is chaotic.
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
