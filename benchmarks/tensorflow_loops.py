"""What the TensorFlow adapters cost."""

import itertools
from typing import Any

import keras
import tensorflow as tf

import measurements
import oscilloscope as osc
from benchmarks import harness, workloads
from oscilloscope.adapters.tensorflow import Probe, instrument, watch


def make_step(model: str) -> Any:
    params = {name: keras.Variable(value, name=name) for name, value in workloads.weights(model).items()}
    variables, optimizer = list(params.values()), keras.optimizers.Adam(1e-5)
    optimizer.build(variables)

    def train_step(x: Any, y: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            scores = workloads.logits({name: variable.value for name, variable in params.items()}, x, tf.tanh)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, scores))
        grads = tape.gradient(loss, variables)
        optimizer.apply(grads, variables)
        return {"loss": loss, "params": params, "grads": grads}

    return train_step


def idle_scope() -> osc.MetricCallback:
    scope = osc.MetricCallback()
    scope.add_measurement("grad_norm", osc.every(10**9), measurements.norm("grads"))
    return scope


def nothing_due(model: str, jit_compile: bool) -> None:
    train_step, data = make_step(model), [tuple(map(tf.constant, b)) for b in zip(*workloads.batches(16), strict=True)]

    def loop(step: Any) -> None:
        for batch in itertools.islice(itertools.cycle(data), 40 if model == "MLP" else 8):
            step(*batch)

    plain = tf.function(lambda x, y: train_step(x, y)["loss"], jit_compile=jit_compile, autograph=False)
    steps = {
        "instrument": instrument(train_step, idle_scope(), jit_compile=jit_compile),
        "watch": watch(plain, idle_scope()),
    }
    for name, step in steps.items():
        label = f"TensorFlow `{name}`, nothing due, {model}{', XLA' * jit_compile}"
        harness.compare(label, lambda: loop(plain), lambda step=step: loop(step), at_most=1.03)


def probe() -> None:
    train_step, counter = make_step("MLP"), tf.Variable(0, dtype=tf.int64)
    data = tf.data.Dataset.from_tensor_slices(workloads.batches(150))

    def whole_loop(look: Any) -> Any:
        @tf.function
        def loop() -> None:
            for x, y in data:
                if look(counter.assign_add(1), train_step(x, y)):
                    break

        return loop

    harness.compare(
        "`Probe`, nothing due, MLP", whole_loop(lambda step, _: step < 0), whole_loop(Probe(idle_scope())), pairs=40
    )


def main() -> None:
    for model, jit_compile in itertools.product(workloads.MODELS, (False, True)):
        nothing_due(model, jit_compile)
    probe()


if __name__ == "__main__":
    main()
