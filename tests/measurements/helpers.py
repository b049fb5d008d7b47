"""What the tests of the built-ins share."""

import numpy as np
import pytest

import oscilloscope as osc
import reporters

TENSORFLOW = pytest.param("tensorflow", marks=pytest.mark.slow)
DIFFERENTIABLE = ["jax", TENSORFLOW]
FRAMEWORKS = ["numpy", *DIFFERENTIABLE]


def convert(framework, tree):
    if framework == "jax":
        import jax.numpy as jnp

        return osc.arrays.map_arrays(jnp.asarray, tree)
    if framework == "tensorflow":
        import tensorflow as tf

        return osc.arrays.map_arrays(tf.constant, tree)
    return tree


def once(measurement, state, step=1):
    """The measurement's value as a store would get it."""
    return osc.Values.of({"x": measurement({"step": step, **state})})["x"]


def watched(measurement, trigger=None, static_state=None):
    """A scope with this one measurement as "x", and the store of its stepped values."""
    memory = reporters.MemoryReporter().stepped()
    scope = osc.MetricCallback(static_state, reporter=memory)
    scope.add_measurement("x", osc.every(1) if trigger is None else trigger, measurement)
    return scope, memory.store


def by_step(store, name="x"):
    return {point["step"]: point["value"] for point in store.get(name, [])}


def series(measurement, states, trigger=None, start=1, name="x"):
    scope, store = watched(measurement, trigger)
    for step, state in enumerate(states, start):
        scope.record(step, state)
    return by_step(store, name)


def f32(*values):
    return np.array(values, np.float32)
