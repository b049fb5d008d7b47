"""What `auto` costs the deep model, as the median over a run of some thousands of steps."""

import itertools

import reporters
from benchmarks import harness, workloads
from oscilloscope import auto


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
        return lambda: work.loop(lambda state, batch: step(state, batch)[0], 40)

    harness.compare("`auto.jax_step`, deep", loop(train_step), loop(auto.jax_step(train_step)), pairs=100, at_most=1.05)


def under_tensorflow() -> None:
    import tensorflow as tf

    from benchmarks.tensorflow_loops import make_step

    data = [tuple(map(tf.constant, batch)) for batch in zip(*workloads.batches(20), strict=True)]

    def loop(attach) -> harness.Trial:
        whole = make_step("deep")
        step = attach(tf.function(lambda x, y: whole(x, y)["loss"], autograph=False))

        def trial() -> None:
            for batch in itertools.chain(data, data):
                step(*batch)

        return trial

    label = "`auto.tensorflow_step`, deep"
    harness.compare(label, loop(lambda step: step), loop(auto.tensorflow_step), pairs=60, at_most=1.05)


def under_keras() -> None:
    import keras

    x, y = workloads.batches(200)
    *hidden, last = workloads.MODELS["deep"][1:]

    def fitting(callbacks) -> harness.Trial:
        layers = [*(keras.layers.Dense(width, "tanh") for width in hidden), keras.layers.Dense(last)]
        model = keras.Sequential([keras.Input((784,)), *layers])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

        def trial() -> None:
            model.fit(x.reshape(-1, 784), y.ravel(), workloads.BATCH, shuffle=False, verbose=0, callbacks=callbacks)

        return trial

    label = f"`auto.keras_callback` on {keras.config.backend()}, deep"
    harness.compare(label, fitting([]), fitting([auto.keras_callback()]), pairs=20, at_most=1.05)


def main() -> None:
    for benchmark in (under_jax, under_tensorflow, under_keras):
        with reporters.start_run(mlflow=False):
            benchmark()


if __name__ == "__main__":
    main()
