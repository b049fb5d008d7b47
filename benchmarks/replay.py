"""What an alarm on the loss with `replay=True` costs the deep model while training is healthy.

A trial is 200 steps, so that each has one copy of the state in it.
"""

import itertools
from collections.abc import Callable

import keras

import measurements
import oscilloscope as osc
import reporters
from benchmarks import harness, workloads
from oscilloscope import auto

STEPS, PAIRS = 200, 24
# Makes a trial that is watched by a scope, or with None the plain one.
Loop = Callable[[osc.MetricCallback | None], harness.Trial]


def compare(label: str, loop: Loop) -> None:
    plain = loop(None)
    for replay in (True, False):
        with reporters.start_run(mlflow=False) as run:
            scope = osc.MetricCallback(reporter=run)
            scope.add_measurement("loss", osc.every(100), measurements.value("loss"))
            scope.add_alarm("loss", osc.alarms.nonfinite(), replay=replay)
            name = f"Armed replay, {label}" if replay else f"The same alarm without replay, {label}"
            harness.compare(name, plain, loop(scope), pairs=PAIRS, at_most=1.05 if replay else None)
            assert bool(scope._engine.replayer.tape.memory) == replay, "The tape has given up."
        assert not reporters.read_run(run.directory).events


def under_jax() -> None:
    import jax

    from oscilloscope.adapters.jax import instrument, scan, watch

    work, stacked = workloads.JaxWorkload("deep"), jax.device_put(workloads.batches(STEPS))

    def with_loss(carry, batch):
        carry, state = work.train_step(carry, batch)
        return carry, state["loss"]

    def stepping(step) -> harness.Trial:
        carry = [jax.tree.map(jax.numpy.copy, work.start)]

        def trial() -> None:
            for batch in itertools.islice(itertools.cycle(work.batches), STEPS):
                carry[0] = step(carry[0], batch)
            jax.block_until_ready(carry)

        return trial

    def watched(scope) -> harness.Trial:
        step = jax.jit(with_loss, donate_argnums=0)
        step = watch(step, scope) if scope else step
        return stepping(lambda carry, batch: step(carry, batch)[0])

    def instrumented(scope) -> harness.Trial:
        return stepping(instrument(work.train_step, scope, donate=True)) if scope else watched(None)

    def scanned(scope) -> harness.Trial:
        plain, train_step = jax.jit(lambda carry, xs: jax.lax.scan(with_loss, carry, xs)[0]), work.train_step

        def trial() -> None:
            jax.block_until_ready(scan(train_step, scope, work.start, stacked) if scope else plain(work.start, stacked))

        return trial

    compare("JAX `watch`, donating", watched)
    compare("JAX `instrument`, donating", instrumented)
    compare("`scan`", scanned)
    with reporters.start_run(mlflow=False):
        step = auto.jax_step(jax.jit(with_loss, donate_argnums=0))
        step.scope.add_alarm("loss", osc.alarms.nonfinite(), replay=True)
        trial = stepping(lambda carry, batch: step(carry, batch)[0])
        harness.compare("Armed replay, with all of `auto.jax_step`", watched(None), trial, pairs=PAIRS)
        assert step.scope._engine.replayer.tape.memory, "The tape has given up."


def under_tensorflow() -> None:
    import tensorflow as tf

    from benchmarks.tensorflow_loops import make_step
    from oscilloscope.adapters.tensorflow import watch

    data = [tuple(map(tf.constant, batch)) for batch in zip(*workloads.batches(20), strict=True)]

    def watched(scope) -> harness.Trial:
        whole = make_step("deep")
        step = tf.function(lambda x, y: whole(x, y)["loss"], autograph=False)
        step = watch(step, scope) if scope else step

        def trial() -> None:
            for batch in itertools.islice(itertools.cycle(data), STEPS):
                step(*batch)

        return trial

    compare("TensorFlow `watch`", watched)


def under_keras() -> None:
    from benchmarks.auto_loops import EpochClock, deep_keras_model
    from oscilloscope.adapters.keras import KerasCallback

    x, y = workloads.batches(STEPS)

    def fitting(scope) -> harness.Trial:
        model, ours = deep_keras_model(), [KerasCallback(scope)] if scope else []

        def trial() -> float:
            callbacks = [*ours, clock := EpochClock()]
            model.fit(x.reshape(-1, 784), y.ravel(), workloads.BATCH, shuffle=False, verbose=0, callbacks=callbacks)
            return clock.seconds

        return trial

    compare(f"Keras on {keras.config.backend()}", fitting)


if __name__ == "__main__":
    (under_jax if keras.config.backend() == "jax" else under_tensorflow)()
    under_keras()
