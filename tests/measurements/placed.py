"""Checks the built-ins wherever JAX may keep arrays on two devices, and prints each part that passed."""

import contextlib
import functools

import flax.jax_utils
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

import measurements as m
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan
from tests.measurements import least_squares as problem
from tests.measurements.helpers import once
from tests.support import Recorded

FIRST, SECOND = jax.devices()
MESH = Mesh(np.array([SECOND, FIRST]), ("data",))


def copies_under_pmap():
    def train_step(w, x):
        grads = jax.lax.pmean({"w": x, "b": 0 * x}, "data")
        return w, {"grads": grads, "loss": grads["w"][0]}

    spread, w, x = jax.pmap(train_step, "data"), np.ones(2), np.float32([[2, 5], [4, 3]])
    grads = spread(w, x)[1]["grads"]
    for tree in (grads, flax.core.freeze(grads), flax.jax_utils.replicate({"w": np.zeros(3)})):
        for measurement in (m.norm("g"), m.param_count("g"), m.distance("g", reference="g")):
            with pytest.raises(ValueError, match=r"lambda x: x\[0\]"):
                once(measurement, {"g": tree})
    assert once(m.norm("g"), {"g": jax.tree.map(lambda x: x[0], grads)}) == 5
    assert once(m.norm("g", kind="rms"), {"g": grads}) == 2.5  # Copies do not change a mean.

    # The same layout with rows that differ is a sharded array.
    sharded, norm = functools.partial(jax.device_put, device=NamedSharding(MESH, PartitionSpec("data"))), m.norm("g")
    assert once(norm, {"g": sharded([x, 0 * x])}) == pytest.approx(np.linalg.norm(x))
    assert once(norm, {"g": sharded([np.ones((2, 2))])}) == 2
    explicit = NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,)), PartitionSpec("data"))
    assert once(m.norm("g"), {"g": jax.device_put(x, explicit)}) == pytest.approx(np.linalg.norm(x))

    recorded = Recorded()
    recorded.add("norm", osc.every(1), m.norm("grads"))
    with pytest.raises(ValueError, match=r"lambda x: x\[0\]"):
        instrument(spread, recorded.scope)(w, x)
    instrument(spread, recorded.scope, population=2)(w, x)
    assert recorded.series("norm/1") == {2: 5}


def watching(names=None):
    recorded = Recorded({"loss_fun": problem.loss_fun, "orthogonal": problem.ORTHOGONAL})
    cases = problem.cases()
    cases = {name: cases[name] for name in names or [*problem.cases(False), "l2_per_layer", "distance_per_layer"]}
    for name, case in cases.items():
        recorded.add(name, osc.at(problem.STEPS), case.measurement)
    recorded.add("rate", osc.at(problem.STEPS), m.examples_per_second())
    recorded.add("final", osc.at_end(), m.norm("grads"))
    return recorded, cases


def check(recorded, cases):
    for name, case in cases.items():
        problem.check(recorded.store, name, case.expected)
    problem.check(recorded.store, "final", cases["l2"].expected)
    assert recorded.steps("rate") == [problem.STEPS]


def record(states, names=None):
    recorded, cases = watching(names)
    for step, state in enumerate(states, 1):
        recorded.scope.record(step, state)
    recorded.scope.finish(step, state)
    check(recorded, cases)


def placed(kernel, bias):
    """The states, with the kernels in one place, the biases in another, and all else in each by turns."""

    def place(step, path, x):
        name = jax.tree_util.keystr(path)
        return jax.device_put(x, kernel if "kernel" in name or ("bias" not in name and step % 2) else bias)

    return [jax.tree.map_with_path(functools.partial(place, step), s) for step, s in enumerate(problem.STATES)]


def placements():
    some = ["l2", "l2_per_layer", "histogram", "window_mean", "distance", "sharpness", "evaluate_jit"]
    record(placed(FIRST, SECOND), some)
    record(placed(NamedSharding(MESH, PartitionSpec()), FIRST), some[:4])
    if "pinned_host" in [memory.kind for memory in FIRST.addressable_memories()]:  # JAX 0.6 has none on a CPU.
        host = SingleDeviceSharding(FIRST, memory_kind="pinned_host")
        record(placed(host, FIRST), some)
        record(placed(host, host), ["l2", "value", "window_mean", "cosine"])


def train_step(params, batch):
    loss, grads = jax.value_and_grad(problem.loss_fun)(params, batch)
    updates = jax.tree.map(lambda g: -problem.RATE * g, grads)
    params = jax.tree.map(jnp.add, params, updates)
    return params, {"params": params, "grads": grads, "updates": updates, "loss": loss}


@contextlib.contextmanager
def guarded_everywhere():
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    yield
    jax.config.update("jax_transfer_guard", "allow")


def guards():
    states, start = placed(SECOND, SECOND), jax.device_put(problem.as_tree(problem.START))
    batches, stacked = jax.device_put((problem.BATCHES, (problem.INPUTS, problem.TARGETS)))
    members = jax.tree.map(lambda x: jnp.stack([x, x]), start)
    some = ["l2", "window_mean", "distance", "cosine"]
    for guard, names in ((jax.transfer_guard("disallow"), None), (guarded_everywhere(), some)):
        with guard:
            record(states, names)
            recorded, cases = watching(some)
            functools.reduce(instrument(train_step, recorded.scope), batches, start)
            recorded.scope.finish()
            check(recorded, cases)
            with pytest.raises(Exception, match="Disallowed host-to-device"):  # The user's own are still caught.
                instrument(train_step, osc.MetricCallback())(start, problem.BATCHES[0])

            recorded, cases = watching(some)
            scan(train_step, recorded.scope, start, stacked)
            recorded.scope.finish()
            check(recorded, cases)

            recorded = Recorded().add_usual(osc.every(1) | osc.at_end())
            step = instrument(jax.vmap(train_step, (0, None)), recorded.scope, accumulation_steps=3, population=2)
            functools.reduce(step, batches, members)
            assert recorded.series("loss/1") == pytest.approx({1: np.mean(problem.LOSSES)}, rel=1e-4)


if __name__ == "__main__":
    for name, part in {"pmap": copies_under_pmap, "placements": placements, "guards": guards}.items():
        part()
        print(name)
