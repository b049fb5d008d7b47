"""The gradients of activations in a step that takes a tape for each micro-batch, against their closed form."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import oscilloscope as osc
from oscilloscope.adapters.tensorflow import instrument, watch
from tests.adapters.keras import support
from tests.adapters.tensorflow.test_watch import modes

X = np.float32([[1, 2], [3, 5]])
KEY = "activation_grads"
pytestmark = pytest.mark.slow


def each(combine):
    return lambda grads: [combine(list(parts)) for parts in zip(*grads, strict=True)]


def mean(xs):
    return tf.add_n(xs) / 2


def running_mean(xs):
    return xs[0] + (xs[1] - xs[0]) / 2


def by_size(xs):
    sizes = tf.cast(tf.shape(xs[0][None])[0], tf.float32) * tf.constant([1.0, 3.0])
    return (xs[0] * sizes[0] + xs[1] * sizes[1]) / tf.reduce_sum(sizes)


def in_variable(total):
    def combine(grads):
        total.assign(tf.zeros(2))
        for grad, _ in grads:
            total.assign_add(grad)
        return [total / 2, tf.zeros(2)]

    return combine


def step_of(combine, show=lambda losses: None, optimizer=None, inner=lambda f: f, parts=2):
    """The gradient of each micro-batch's own loss with respect to "h" is its row of X."""
    weights = [keras.Variable(np.ones(2, "float32"), name="w"), keras.Variable(np.zeros(2, "float32"), name="b")]
    optimizer = optimizer or keras.optimizers.SGD(0.1)
    optimizer.build(weights)

    @inner
    def of_part(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(osc.tap("h", x * weights[0] + weights[1]) ** 2) / 2
            target = optimizer.scale_loss(loss)
        return loss, tape.gradient(target, weights)

    def step(x):
        losses, grads = zip(*[of_part(x[i]) for i in range(parts)], strict=True)
        optimizer.apply(combine(grads), weights)
        return show(list(losses))

    return step


def gradients(step, attach=watch):
    attach(step, scope := support.watch(keys=[KEY]))(tf.constant(X))
    return np.stack(list(osc.arrays.leaves(scope.reporter.values[KEY][1]).values()))


WAYS = {
    "mean": (each(mean), [0.5, 0.5]),
    "sum": (each(sum), [1, 1]),
    "stack": (each(lambda xs: tf.reduce_mean(tf.stack(xs, -1), -1)), [0.5, 0.5]),
    "list": (each(lambda xs: tf.reduce_mean(xs, 0)), [0.5, 0.5]),
    "running sum": (each(lambda xs: tf.zeros(2) + 0.5 * xs[0] + tf.multiply(xs[1], 0.5)), [0.5, 0.5]),
    "by size": (each(by_size), [0.25, 0.75]),
    "weighted stack": (each(lambda xs: tf.reduce_sum(tf.stack(xs) * [[0.25], [0.75]], 0)), [0.25, 0.75]),
    "clipped": (each(lambda xs: tf.clip_by_norm(mean(xs), 0.3)), [0.5, 0.5]),
    "clipped together": (lambda grads: tf.clip_by_global_norm(each(mean)(grads), 0.3)[0], [0.5, 0.5]),
}


@pytest.mark.oldest
@modes("eager", "graph")
@pytest.mark.parametrize("way", WAYS)
def test_a_micro_batch_counts_for_what_its_gradients_do(compile_, way):
    combine, shares = WAYS[way]
    support.assert_close(gradients(compile_(step_of(combine))), X * np.c_[shares])


@pytest.mark.oldest
@modes("eager", "graph")
@pytest.mark.parametrize("inner", [lambda f: f, tf.function], ids=["plain", "inner function"])
@pytest.mark.parametrize("is_seen", [True, False], ids=["by gradient", "by loss"])
def test_with_a_loss_scale_and_with_accumulator_variables(compile_, inner, is_seen):
    combine = each(mean) if is_seen else in_variable(tf.Variable(tf.zeros(2)))
    optimizer = keras.optimizers.SGD(0.1, loss_scale_factor=64.0)
    step = step_of(combine, (lambda _: None) if is_seen else tf.reduce_mean, optimizer, inner)
    support.assert_close(gradients(compile_(step)), X / 2)


def test_a_dynamic_loss_scale_is_taken_out():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
    support.assert_close(gradients(tf.function(step_of(each(mean), mean, optimizer))), X / 2)


def test_one_pass_whose_sum_is_divided_afterwards():
    step = step_of(each(lambda xs: xs[0] / 4), lambda losses: losses[0] / 4, parts=1)
    support.assert_close(gradients(step), X[:1] / 4)


@modes("eager", "xla")
def test_sparse_gradients_are_followed(compile_):
    table, optimizer = keras.Variable(X), keras.optimizers.SGD(0.1)
    optimizer.build([table])

    def step(x):
        grads = []
        for i in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(osc.tap("h", tf.gather(table.value, [i])[0]) ** 2) / 2
            grads += tape.gradient(loss, [table])
        optimizer.apply([mean(grads)], [table])

    support.assert_close(gradients(compile_(step)), X / 2)


def test_a_mean_over_calls_is_put_in_once():
    w, optimizer, pending = keras.Variable(np.ones(2, "float32")), keras.optimizers.SGD(0.1), []

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(osc.tap("h", x * w) ** 2) / 2
        pending.extend(tape.gradient(loss, [w]))
        if len(pending) == 2:
            optimizer.apply([mean(pending)], [w])

    step = watch(step, scope := support.watch(keys=[KEY]), accumulation_steps=2)
    for row in X:
        step(tf.constant(row))
    support.assert_close(scope.reporter.values[KEY][1], {"h": X.ravel() / 2})


def test_instrument_goes_by_the_gradients_that_the_step_returns():
    w = tf.Variable(tf.ones(2))

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            losses = [tf.reduce_sum(osc.tap("h", x[i] * w) ** 2) / 2 for i in range(2)]
        return {"grads": {"w": mean([tape.gradient(loss, w) for loss in losses])}}

    support.assert_close(gradients(step, instrument), X / 2)


@modes("eager", "graph")
@pytest.mark.parametrize("by", ["hand", "optimizer", "inner function"])
def test_passes_with_an_update_between_them_keep_their_own_losses(compile_, by):
    w, optimizer = keras.Variable(np.ones(2, "float32")), keras.optimizers.SGD(0.0)
    optimizer.build([w])
    apply = (lambda grad: w.assign_sub(0 * grad)) if by == "hand" else lambda grad: optimizer.apply([grad], [w])
    apply = tf.function(apply) if by == "inner function" else apply

    def step(x):
        losses = []
        for i in range(2):
            with tf.GradientTape() as tape:
                losses.append(tf.reduce_sum(osc.tap("h", x[i] * w) ** 2) / 2)
            apply(tape.gradient(losses[-1], [w])[0])
        return mean(losses)

    support.assert_close(gradients(compile_(step)), X)


@pytest.mark.parametrize("combine", [running_mean, lambda xs: mean([tf.clip_by_norm(x, 1.0) for x in xs])])
def test_a_share_that_cannot_be_told_is_refused(combine):
    with pytest.raises(ValueError, match="share in the update is unknown"):
        gradients(step_of(each(combine)))


def test_a_compiled_loop_is_refused_with_what_to_do():
    w = tf.Variable(tf.ones(2))

    @tf.function
    def step(x):
        for row in x:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(osc.tap("h", row * w))
            w.assign_sub(tape.gradient(loss, w))

    with pytest.raises(ValueError, match=r"Python's range.*accumulation_steps="):
        gradients(step)
