"""What the JAX adapters, an armed alarm and `budget` cost."""

import itertools
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import measurements
import oscilloscope as osc
import reporters
from benchmarks import harness, workloads
from oscilloscope.adapters.jax import instrument, scan, watch

_FIVE = ("params", "grads", "updates", "m", "v")


def nothing_due(model: str, work: workloads.JaxWorkload) -> None:
    plain = jax.jit(lambda carry, batch: work.train_step(carry, batch)[0])
    scope = osc.MetricCallback()
    scope.add_measurement("grad_norm", osc.every(10**9), measurements.norm("grads"))
    step = instrument(work.train_step, scope)
    if model == "MLP":
        harness.compare("Noise: the plain JAX step against itself", lambda: work.loop(plain), lambda: work.loop(plain))
    label = f"JAX `instrument`, nothing due, {model}"
    harness.compare(label, lambda: work.loop(plain), lambda: work.loop(step), at_most=1.03)


def watch_with_nothing_due(model: str, work: workloads.JaxWorkload) -> None:
    @jax.jit
    def train_step(carry: Any, batch: Any) -> Any:
        carry, state = work.train_step(carry, batch)
        return carry, state["loss"]

    scope = osc.MetricCallback()
    scope.add_measurement("grad_norm", osc.every(10**9), measurements.norm("grads"))
    watched = watch(train_step, scope)
    harness.compare(
        f"JAX `watch`, nothing due, {model}",
        lambda: work.loop(lambda carry, batch: train_step(carry, batch)[0]),
        lambda: work.loop(lambda carry, batch: watched(carry, batch)[0]),
        at_most=1.03,
    )


def scan_with_norms(model: str, work: workloads.JaxWorkload, run: reporters.Run) -> None:
    stacked = jax.device_put(workloads.batches(6 * work.steps))
    plain = jax.jit(lambda carry, xs: jax.lax.scan(lambda c, x: (work.train_step(c, x)[0], None), carry, xs)[0])
    scope, train_step = osc.MetricCallback(reporter=run), work.train_step
    for key in _FIVE:
        scope.add_measurement(f"{model}/{key}", osc.every(10), measurements.norm(key))

    def wait(result: Any) -> None:
        jax.block_until_ready(result)

    harness.compare(
        f"`scan`, five norms every 10 steps, {model}",
        lambda: wait(plain(work.start, stacked)),
        lambda: wait(scan(train_step, scope, work.start, stacked)),
        pairs=80,
        at_most=1.05,
    )

    def ten_steps(carry: Any, xs: Any) -> Any:
        carry = plain(carry, jax.tree.map(lambda x: x[:9], xs))
        carry, state = train_step(carry, jax.tree.map(lambda x: x[9], xs))
        return carry, [optax.tree.norm(state[key]) for key in _FIVE]

    by_hand = jax.jit(lambda carry, xs: jax.lax.scan(ten_steps, carry, xs))
    in_tens = jax.tree.map(lambda x: x.reshape(-1, 10, *x.shape[1:]), stacked)
    harness.compare(
        f"Peer: the same norms in a hand-written `lax.scan`, not stored, {model}",
        lambda: wait(plain(work.start, stacked)),
        lambda: wait(by_hand(work.start, in_tens)),
        pairs=40,
    )
    stored = reporters.read_run(run.flush() or run.directory).series(f"{model}/v")[0]
    assert len(stored) == scope.last_step // 10 - (stored[0] - 1) // 10


def armed_alarm(model: str, work: workloads.JaxWorkload, run: reporters.Run) -> None:
    @jax.jit
    def with_norms(carry: Any, batch: Any) -> Any:
        carry, state = work.train_step(carry, batch)
        return carry, state["loss"], jax.tree.map(jnp.linalg.norm, state["grads"])

    scope = osc.MetricCallback(reporter=run)
    scope.add_measurement("loss", osc.every(100), measurements.value("loss"))
    scope.add_measurement("grad_norm", osc.every(100), measurements.norm("grads", per_layer=True))
    scope.add_alarm("loss", osc.alarms.nonfinite(), before=50, capture=["grad_norm"])
    step, steps = instrument(work.train_step, scope), 4 * work.steps

    def armed() -> None:
        work.loop(step, steps)
        scope.reporter.flush()  # Counts the judging of the last samples, and keeps it out of the next trial.

    label = f"Armed capture of loss and per-layer gradient norms, {model}"
    harness.compare(label, lambda: work.loop(lambda c, b: with_norms(c, b)[0], steps), armed, pairs=80, at_most=1.05)


def budget_share(work: workloads.JaxWorkload) -> None:
    """The measurement's time over the time until it next starts, taken here and not by the scope."""
    measure, spans = measurements.sharpness(), []

    def timed(state: osc.State) -> Any:
        start = time.perf_counter()
        value = jax.block_until_ready(measure(state))
        spans.append((start, time.perf_counter()))
        return value

    scope = osc.MetricCallback({"loss_fun": work.loss_fun})
    scope.add_measurement("sharpness", osc.budget(0.02), timed)
    step = instrument(work.train_step, scope)
    while len(spans) < 2 + harness.scaled(12, least=2):
        work.loop(step)
    shares = [(end - start) / (after - start) for (start, end), (after, _) in itertools.pairwise(spans[1:])]
    harness.report(
        "Per cent of wall time in `budget(0.02)` sharpness", [100 * x for x in shares], at_least=1, at_most=3
    )


def main() -> None:
    for model in workloads.MODELS:
        work = workloads.JaxWorkload(model)
        nothing_due(model, work)
        watch_with_nothing_due(model, work)
        for benchmark in (scan_with_norms, armed_alarm):
            with tempfile.TemporaryDirectory() as directory, reporters.start_run(directory, mlflow=False) as run:
                benchmark(model, work, run)
    budget_share(workloads.JaxWorkload("MLP"))


if __name__ == "__main__":
    main()
