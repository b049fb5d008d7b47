"""The whole programs under `auto`: training is unchanged, and the panel has an independent run's numbers."""

import numpy as np
import pytest

import reporters
from oscilloscope import auto
from tests.auto.test_keras import series

pytestmark = pytest.mark.slow


def by_step(values):
    return pytest.approx(dict(enumerate(map(float, values), start=1)), rel=2e-4, abs=1e-6)


@pytest.mark.parametrize("index", range(4))
def test_jax_programs(index):
    from tests.real_world.jax.programs import PROGRAMS

    plain = PROGRAMS[index](lambda step: step, check=True)
    with reporters.start_run("run", mlflow=False):
        watched = PROGRAMS[index](auto.jax_step)
    log = reporters.read_run("run")
    assert (series(log, "loss"), series(log, "grad_norm")) == (by_step(plain.losses), by_step(plain.grad_norms))
    for ours, theirs in zip(watched.weights, plain.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["wgan_gp", "tape_loop"])
def test_keras_programs(name):
    from tests.real_world.keras import programs, references

    program, expected = getattr(programs, name), []
    with reporters.start_run("run", mlflow=False):
        attach = auto.tensorflow_step if name == "tape_loop" else [auto.keras_callback()]
        watched = program(attach, before=lambda model: expected.extend(getattr(references, name)(model)))
    log = reporters.read_run("run")
    if name == "wgan_gp":
        rates = sorted(settings["learning_rate"] for settings in log.params["optimizers"].values())
        assert (rates, "optimizer" in log.params) == (pytest.approx([programs.RATE, 2 * programs.RATE]), False)
    for key in expected[0]:
        own = key if key in ("loss", "grad_norm") else f"loss/{key}"
        assert series(log, own) == by_step(values[key] for values in expected)
    layer = "critic/hidden/0" if name == "wgan_gp" else "classifier/hidden"
    assert series(log, f"layer_activation_rms/{layer}")[1] > 0
    for ours, theirs in zip(watched.get_weights(), program().get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
