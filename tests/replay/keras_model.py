"""The planted regression as a Keras model."""

import keras

from tests.replay import planted


class Gate(keras.layers.Layer):
    def __init__(self, fault, **options):
        super().__init__(**options)
        self.fault = fault

    def call(self, h, x):
        return planted.gate(self.fault, h, x[:, :1], keras.ops, keras.ops.cast)


def model_for(fault, seed=0):
    keras.utils.set_random_seed(seed)
    x = keras.Input((5,))
    h = keras.layers.Dense(8, "tanh", name="first")(x[:, 1:])
    h = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(h))
    return keras.Model(x, keras.layers.Dense(1, name="last")(Gate(fault, name="middle")(h, x)))
