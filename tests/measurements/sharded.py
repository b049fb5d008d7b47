"""Checks the built-ins on arrays split over two devices, and prints each kind of mesh that passed."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import measurements as m
from tests.measurements import least_squares as problem
from tests.measurements.helpers import once


def reduce_all(x):
    state = {"g": x}
    histogram = m.histogram("g", bins=5)(state)
    return m.norm("g")(state), m.nonfinite("g")(state), m.summary("g")(state)["std"], histogram.counts


def check_inside(x, split):
    """The same as with NumPy, which other tests check."""
    panel = [m.dead_units("g", threshold=1.2), m.attention_entropy("g"), m.overflow("g", dtype="float16", scale=1e5)]
    for measurement in [*panel, m.spectral_norm("g"), m.norm("g", True, stacked="*")]:
        ours, theirs = (once(measurement, {"g": given}) for given in (split, x))
        np.testing.assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(theirs), rtol=1e-5)
    if jax.__version_info__ < (0, 7) and split.sharding.spec[0]:
        return  # Its vmap does not shard a constant along an explicit axis.
    found = once(m.log_z("g", True, stacked="*"), {"g": split})
    np.testing.assert_allclose(list(found.values()), np.log(np.exp(x).sum(1)), rtol=1e-5)
    found = once(m.spectral_norm("g", True, stacked="*"), {"g": split[:, :, None]})
    np.testing.assert_allclose(list(found.values()), np.linalg.norm(x, axis=1), rtol=1e-5)


def main():
    x = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
    cases = problem.cases()
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("devices",), axis_types=(axis_type,))
        columns, rows = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in ([None, "devices"], ["devices"]))
        split = jax.device_put(x, columns)
        program = jax.jit(reduce_all).lower(split).compile()
        assert "all-reduce" in program.as_text()
        assert "all-gather" not in program.as_text()
        expected = [np.linalg.norm(x), 0, x.std(), *np.histogram(x, 5)[0]]
        np.testing.assert_allclose(np.hstack(program(split)), expected, rtol=1e-5)

        for sharding in (columns, rows):
            check_inside(x, jax.device_put(x, sharding))

        state = {"params": split, "batch": np.float32(3), "loss_fun": lambda w, c: c * (w**2).sum() / 2}
        np.testing.assert_allclose(once(m.sharpness(iterations=3), state), 3, rtol=1e-5)

        state = problem.STATES[-1] | {"loss_fun": problem.loss_fun, "batch": jax.device_put(problem.BATCHES[-1], rows)}
        state["params"] = jax.device_put(state["params"], NamedSharding(mesh, PartitionSpec()))
        with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
            for name in ("sharpness", "norm_test"):
                np.testing.assert_allclose(once(cases[name].measurement, state), cases[name].expected, rtol=1e-4)
        print(axis_type.name)


if __name__ == "__main__":
    main()
