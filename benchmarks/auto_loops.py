"""What `auto` costs the deep model over the first 2,000 steps of a run, where it measures most often.

A watched and a plain loop take turns, and a figure is the ratio of their total times. A short run first compiles both.
"""

import gc
import itertools
import time
from collections.abc import Callable

import keras

import oscilloscope as osc
import reporters
from benchmarks import harness, workloads
from oscilloscope import auto

STEPS, TURN, RUNS = 2000, 40, 6
# Takes a number of steps, and gives the seconds of the plain and of the watched loop.
Race = Callable[[int], tuple[float, float]]


def report(label: str, scope: osc.MetricCallback, race: Race) -> None:
    race(15 * TURN)
    gc.freeze()
    times = []
    for _ in range(harness.scaled(RUNS)):
        scope.rewind(0)
        times.append(race(STEPS))
    note = f"baseline {times[0][0] / STEPS * 1000:.1f} ms a step"
    harness.report(f"{label}, {STEPS:,} steps", [watched / plain for plain, watched in times], at_most=1.05, note=note)


def in_turns(plain: harness.Trial, watched: harness.Trial) -> Race:
    def race(steps: int) -> tuple[float, float]:
        turns = [(harness.seconds(plain), harness.seconds(watched)) for _ in range(steps // TURN)]
        return sum(first for first, _ in turns), sum(second for _, second in turns)

    return race


def under_jax() -> None:
    import jax
    import optax
    from flax.training.train_state import TrainState

    work = workloads.JaxWorkload("deep")
    work.start = TrainState.create(apply_fn=None, params=work.start[0], tx=optax.adam(1e-3))

    @jax.jit
    def train_step(state, batch):
        loss, grads = jax.value_and_grad(work.loss_fun)(state.params, batch)
        return state.apply_gradients(grads=grads), loss

    def loop(step) -> harness.Trial:
        return lambda: work.loop(lambda state, batch: step(state, batch)[0], TURN)

    watched = auto.jax_step(train_step)
    report("`auto.jax_step`, deep", watched.scope, in_turns(loop(train_step), loop(watched)))


def under_tensorflow() -> None:
    import tensorflow as tf

    from benchmarks.tensorflow_loops import make_step

    data = [tuple(map(tf.constant, batch)) for batch in zip(*workloads.batches(20), strict=True)]

    def new_step():
        whole = make_step("deep")
        return tf.function(lambda x, y: whole(x, y)["loss"], autograph=False)

    def loop(step) -> harness.Trial:
        def trial() -> None:
            for batch in itertools.islice(itertools.cycle(data), TURN):
                step(*batch)

        return trial

    watched = auto.tensorflow_step(new_step())
    report("`auto.tensorflow_step`, deep", watched.scope, in_turns(loop(new_step()), loop(watched)))


class EpochClock(keras.callbacks.Callback):
    """Adds up the time of the epochs from their first batches, and calls a function after each.

    Before that, TensorFlow may wait a second or two as it replaces the iterator, with or without this library.
    """

    _never_stops = True

    def __init__(self, after: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self.seconds, self._after = 0.0, after

    def on_train_batch_begin(self, batch, logs=None) -> None:
        if not batch:
            self._start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None) -> None:
        self.seconds += time.perf_counter() - self._start
        self._after()


def deep_keras_model() -> keras.Model:
    *hidden, last = workloads.MODELS["deep"][1:]
    layers = [*(keras.layers.Dense(width, "tanh") for width in hidden), keras.layers.Dense(last)]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def under_keras() -> None:
    x, y = workloads.batches(5 * TURN)

    def fitting():
        model = deep_keras_model()
        return lambda **more: model.fit(
            x.reshape(-1, 784), y.ravel(), workloads.BATCH, shuffle=False, verbose=0, **more
        )

    plain, watched, callback = fitting(), fitting(), auto.keras_callback()

    def race(steps: int) -> tuple[float, float]:
        theirs = EpochClock()
        ours = EpochClock(after=lambda: plain(callbacks=[theirs]))
        watched(epochs=steps // len(x), callbacks=[callback, ours])
        return theirs.seconds, ours.seconds

    report(f"`auto.keras_callback` on {keras.config.backend()}, deep", callback.scope, race)


def main() -> None:
    for benchmark in (under_jax if keras.config.backend() == "jax" else under_tensorflow, under_keras):
        with reporters.start_run(mlflow=False):
            benchmark()


if __name__ == "__main__":
    main()
