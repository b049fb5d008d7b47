"""A TensorFlow model of the least-squares problem."""

import tensorflow as tf

from tests.support import RATE


class Line:
    def __init__(self, w):
        self.w = tf.Variable(w)
        self.traces = 0

    def step(self, x, y):
        self.traces += 1
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.linalg.matvec(x, self.w) - y) ** 2)
        gradient = tape.gradient(loss, self.w)
        self.w.assign_sub(RATE * gradient)
        return {"params": {"w": self.w}, "loss": loss, "grads": {"w": gradient}}


def run(step, xs, ys):
    return [step(tf.constant(x), tf.constant(y)) for x, y in zip(xs, ys, strict=True)]
