"""A program that trains well for each data set. The pairs start from these."""

from functools import partial

from keras import layers, regularizers

from benchmarks.faults import data
from benchmarks.faults.program import Program

regression = partial(Program, loss="mse")
binary = partial(Program, loss="binary_crossentropy", output="sigmoid", metrics=("accuracy",))
multiclass = partial(Program, loss="sparse_categorical_crossentropy", output="softmax", metrics=("accuracy",))


def l2(strength: float) -> dict[str, regularizers.L2]:
    return {"kernel_regularizer": regularizers.L2(strength)}


HOUSES = regression(data.houses, epochs=25, validation_split=0.2, metrics=("mae",))
FRIEDMAN = regression(data.friedman, learning_rate=3e-3, batch_size=64, epochs=40, validation_split=0.2)
PLANE = regression(data.plane, hidden=(16,), optimizer="sgd", learning_rate=0.02)
WAVE = regression(data.wave, activation="tanh", learning_rate=5e-3, epochs=40)
DIABETES = regression(
    data.diabetes, hidden=(16,), dense_options=l2(0.05), learning_rate=2e-3, epochs=60, validation_split=0.25
)
DEMAND = regression(
    data.demand, front=lambda: [layers.GRU(12)], hidden=(), learning_rate=0.01, epochs=25, validation_split=0.2
)
CANCER = binary(data.cancer, hidden=(16,), dense_options=l2(0.01), learning_rate=3e-3, epochs=50, validation_split=0.2)
MOONS = binary(data.moons, hidden=(16, 16), learning_rate=5e-3, epochs=35)
CIRCLES = binary(data.circles, hidden=(16, 16), learning_rate=3e-3, epochs=35, validation_split=0.2)
CHURN = binary(
    data.churn, hidden=(24, 12), dense_options=l2(1e-3), learning_rate=5e-3, batch_size=64, validation_split=0.2
)
LOANS = binary(data.loans, hidden=(16,), dense_options=l2(0.02), epochs=40, validation_split=0.2)
REVIEWS = binary(
    data.reviews,
    scale_inputs=False,
    front=lambda: [layers.Embedding(200, 8), layers.GlobalAveragePooling1D()],
    hidden=(),
    dense_options=l2(1e-3),
    learning_rate=5e-3,
    batch_size=64,
    epochs=20,
    validation_split=0.2,
)
IRIS = multiclass(data.iris, hidden=(16,), dense_options=l2(2e-3), learning_rate=0.01, batch_size=16, epochs=80)
WINE = multiclass(data.wine, hidden=(16,), dense_options=l2(0.01), learning_rate=0.01, batch_size=16, epochs=80)
BLOBS = multiclass(data.blobs, hidden=(24,), optimizer="sgd", learning_rate=0.1, epochs=45, validation_split=0.2)
DIGITS = multiclass(
    data.digits, hidden=(64, 32), dense_options=l2(2e-3), learning_rate=2e-3, epochs=40, validation_split=0.15
)
DIGITS_CONV = multiclass(
    data.digits,
    front=lambda: [layers.Conv2D(12, 3, activation="relu"), layers.MaxPooling2D()],
    hidden=(32,),
    dense_options=l2(2e-3),
    learning_rate=5e-3,
    epochs=35,
    validation_split=0.15,
)
