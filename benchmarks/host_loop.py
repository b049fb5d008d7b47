"""What the core costs a hand-written loop: deciding, measuring many tensors, and being imported."""

import compileall
import itertools
import subprocess
import sys
import tempfile
from typing import Any

import measurements
import oscilloscope as osc
import reporters
from benchmarks import harness, workloads


def nothing_due() -> None:
    intervals, steps, state = [10**6 + n for n in range(20)], range(1, 100_000), {"loss": 0.0}
    lambdas = [lambda step, n=n: step % n == 0 for n in intervals]
    scope = osc.MetricCallback()
    for n in intervals:
        scope.add_measurement(f"loss{n}", osc.every(n), measurements.value("loss"))

    def by_hand() -> None:
        for step in steps:
            for is_due in lambdas:
                if is_due(step):
                    raise AssertionError

    def by_scope() -> None:
        for step in steps:
            if scope.record(step, state):
                raise AssertionError

    harness.compare("`record`, 20 triggers and none due, against 20 lambdas", by_hand, by_scope, pairs=20, at_most=1)


def idle_starter_set() -> None:
    state, counter = {"loss": 0.0, "learning_rate": 0.1, "params": workloads.weights("MLP")}, itertools.count(2)
    empty, starter = osc.MetricCallback(), osc.MetricCallback()
    measurements.add_starter_set(starter, osc.at(1) | osc.at_last_step())

    def idling(scope: osc.MetricCallback) -> harness.Trial:
        def trial() -> None:
            for step in itertools.islice(counter, 50_000):
                scope.record(step, state)

        scope.record(1, state)
        return trial

    harness.compare(
        "An idle step of the starter set, against none", idling(empty), idling(starter), pairs=40, at_most=2
    )


def per_layer_norms(framework: str, convert: Any, norm: Any) -> None:
    grads = {name: convert(value) for name, value in workloads.weights("deep").items()}
    scope = osc.MetricCallback()
    scope.add_measurement("norm", osc.every(1), measurements.norm("grads", per_layer=True))

    def repeated(norms: Any) -> Any:
        def trial() -> None:
            for _ in range(20):
                last = norms()
            assert sum(map(float, last.values())) > 0

        return trial

    harness.compare(
        f"Speed-up of 104 per-layer norms over eager ones, {framework}",
        repeated(lambda: scope.measure(1, {"grads": grads})["norm"]),
        repeated(lambda: {name: norm(x) for name, x in grads.items()}),
        pairs=60,
        at_least=5,
    )


def hand_fused_norms() -> None:
    """The most that one dispatch can gain in JAX."""
    import jax
    import jax.numpy as jnp

    grads = jax.device_put(workloads.weights("deep"))

    def eager(grads: Any) -> list[Any]:
        return [jnp.linalg.norm(x) for x in grads.values()]

    def repeated(norms: Any) -> Any:
        def trial() -> None:
            for _ in range(20):
                last = norms(grads)
            jax.block_until_ready(last)

        return trial

    fused = jax.jit(lambda grads: jnp.stack(eager(grads)))
    harness.compare("Peer: the same by a hand-written `jax.jit`", repeated(fused), repeated(eager), pairs=60)


def importing() -> None:
    for package in (osc, measurements, reporters):
        compileall.compile_dir(package.__path__[0], quiet=1)  # As installing does, and as NumPy's files are.

    def trial(modules: str) -> Any:
        code = f"import time; start = time.perf_counter(); import {modules}; print(time.perf_counter() - start)"
        return lambda: float(subprocess.check_output([sys.executable, "-c", code]))

    ours = trial("oscilloscope, measurements, reporters")
    harness.compare("Importing the three packages, against NumPy", trial("numpy"), ours, pairs=60, at_most=1.5)


def command_start_up() -> None:
    with tempfile.TemporaryDirectory() as directory:
        with reporters.start_run(directory, mlflow=False) as run:
            run.report(1, "loss", 1.0)

        def show() -> None:
            subprocess.run([sys.executable, "-m", "oscilloscope", "show", directory], check=True, capture_output=True)

        harness.report("Seconds for `oscilloscope show`", [harness.seconds(show) for _ in range(10)], at_most=0.5)


def main() -> None:
    nothing_due()
    idle_starter_set()
    importing()
    command_start_up()
    import jax.numpy as jnp
    import tensorflow as tf

    per_layer_norms("JAX", jnp.asarray, jnp.linalg.norm)
    hand_fused_norms()
    per_layer_norms("TensorFlow", tf.constant, tf.norm)


if __name__ == "__main__":
    main()
