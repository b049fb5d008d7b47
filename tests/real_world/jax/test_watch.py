"""Whole JAX programs, each watched by adding one line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import watch
from tests.real_world.jax.programs import PROGRAMS, STEPS
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


def check_watched(program):
    plain, recorded = program(lambda step: step, check=True), Recorded()
    recorded.add("loss", osc.every(2), measurements.value("loss"))
    recorded.add("grad_norm", osc.every(2), measurements.norm("grads"))
    recorded.add("weights", osc.at_end(), lambda state: len(osc.arrays.leaves(state["params"])))
    watched = program(lambda step: watch(step, recorded.scope))
    recorded.scope.finish()
    for ours, theirs in zip(watched.weights, plain.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    due = range(2, STEPS + 1, 2)
    assert recorded.series("loss") == pytest.approx({step: plain.losses[step - 1] for step in due}, rel=1e-5)
    assert recorded.series("grad_norm") == pytest.approx({step: plain.grad_norms[step - 1] for step in due}, rel=1e-5)
    assert recorded.series("weights")[STEPS] >= 2


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_watched_program_trains_the_same_and_records_its_true_loss_and_gradient(program):
    check_watched(program)


def test_so_do_programs_on_several_devices():
    command = [sys.executable, "-m", "tests.real_world.jax.devices_job"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "checked on 4 devices\n"), done.stderr
