"""The loss of an update that has several parts is the loss of the whole batch, or an error."""

import keras
import numpy as np
import pytest
from keras import ops

import oscilloscope as osc
from tests.adapters.keras import custom
from tests.adapters.keras.reference import X, Y, batches, train
from tests.adapters.keras.support import assert_close, assert_unavailable, fit, network, only_tensorflow, watch

# Two real tokens of loss 1, then eight of loss 3.
TOKENS = np.array([[1, 1, 0, 0], [0, 0, 0, 0], [3, 3, 3, 3], [3, 3, 3, 3]])
ZEROS = np.zeros((4, 4, 1), "float32")


def standing_still(model, loss="mae", parts=2):
    model.compile(keras.optimizers.SGD(0.0, gradient_accumulation_steps=parts), loss)
    return model


def echo(tokens, mask_zero=True):
    """A layer whose output is its token."""
    table = keras.initializers.Constant(np.arange(4.0)[:, None])
    return keras.layers.Embedding(4, 1, embeddings_initializer=table, mask_zero=mask_zero)(tokens)


def token_model(cls=keras.Model, mask_zero=True):
    tokens = keras.Input((None,), dtype="int32")
    return cls(tokens, echo(tokens, mask_zero))


def watched(model, x, y=None, **options):
    fit(model, scope := watch(osc.never(), ["loss", "batch"]), x, y, **options)
    return scope


def loss_of(scope):
    return scope.measure(measurement_list=["loss"])["loss"]


class Batches(keras.utils.PyDataset):
    def __init__(self, *items):
        super().__init__()
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.oldest
def test_a_masked_loss_is_weighted_by_its_tokens():
    assert_close(loss_of(watched(standing_still(token_model()), TOKENS, ZEROS, batch_size=2)), 2.6)


def test_a_mean_over_sample_weights_is_weighted_by_them():
    loss = keras.losses.MeanAbsoluteError(reduction="mean_with_sample_weight")
    model = standing_still(token_model(mask_zero=False), loss)
    assert_close(loss_of(watched(model, TOKENS, ZEROS, batch_size=2, sample_weight=(TOKENS > 0) * 0.5)), 2.6)


def test_sequences_of_two_lengths_are_weighted_by_their_tokens_and_cannot_be_joined():
    data = Batches((TOKENS[:1, :2], ZEROS[:1, :2]), (TOKENS[2:], ZEROS[2:]))
    scope = watched(standing_still(token_model(mask_zero=False)), data)
    assert_close(loss_of(scope), 2.6)
    assert_unavailable(scope, "batch", "shapes")


@pytest.mark.parametrize(("masked", "expected"), [(True, 5.2), (False, None)])
def test_two_terms_must_be_means_over_the_same_tokens(masked, expected):
    tokens = keras.Input((4,), dtype="int32")
    model = standing_still(keras.Model(tokens, [echo(tokens), echo(tokens, masked)]), ["mae", "mae"])
    scope = watched(model, TOKENS, [ZEROS, ZEROS], batch_size=2)
    if expected is None:
        assert_unavailable(scope, "loss", "means over different things.*sample_weight=n")
    else:
        assert_close(loss_of(scope), expected)


class WithTable(keras.Model):
    """Its first input is the same for every example. The loss is the mean of the second."""

    def __init__(self):
        super().__init__()
        self.scale = self.add_weight((), "ones")

    def call(self, inputs):
        return inputs["rows"] * self.scale


def nine_and_one(table):
    """Nine examples of loss 0, then one of loss 1."""
    rows = np.float32([[0]] * 9 + [[1]])
    return Batches(*(({"a_table": table, "rows": part}, 0 * part) for part in (rows[:9], rows[9:])))


def test_the_first_input_does_not_decide_the_number_of_examples():
    scope = watched(standing_still(WithTable()), nine_and_one(np.ones((8, 8), "float32")))
    assert_close(loss_of(scope), 0.1)
    assert_unavailable(scope, "batch", "one row for each example")


def test_a_loss_of_unknown_reduction_over_arrays_of_two_lengths_is_refused():
    model = standing_still(WithTable(), lambda y, predicted: ops.mean(abs(y - predicted)))
    scope = watched(model, nine_and_one(np.ones((8, 8), "float32")))
    assert_unavailable(scope, "loss", "differ in length.*sample_weight=n")


@only_tensorflow
@pytest.mark.parametrize("kind", ["scalar", "ragged"])
def test_scalar_and_ragged_inputs(kind):
    import tensorflow as tf

    rows = np.float32([[0]] * 9 + [[1]])
    ragged = tf.RaggedTensor.from_row_lengths(np.ones(20, "float32"), [1, 3] * 5)
    data = tf.data.Dataset.from_tensor_slices((ragged, rows)).batch(9)
    data = data.map(lambda ragged, rows: ({"rows": rows, "z": ragged if kind == "ragged" else 1.0}, 0 * rows))
    scope = watched(standing_still(WithTable(), lambda y, predicted: ops.mean(abs(y - predicted))), data)
    assert_close(loss_of(scope), 0.1)
    if kind == "scalar":
        assert_unavailable(scope, "batch", "one row for each example")
    else:
        scope.add_measurement("lengths", osc.never(), lambda s: s["batch"][0]["z"].row_lengths())
        assert_close(scope.measure(measurement_list=["lengths"])["lengths"], [1, 3] * 5)


def test_a_loss_of_the_steps_own_is_weighted_by_examples():
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    scope = watched(network(custom.OwnFormula, optimizer=optimizer), X[:10], Y[:10], batch_size=9)
    assert_close(loss_of(scope), train(batches(10))[1]["loss"])


@only_tensorflow
@pytest.mark.parametrize(("states_it", "compiled"), [(True, False), (True, True), (False, False)])
def test_a_step_that_masks_by_hand_states_its_weight(states_it, compiled):
    import tensorflow as tf

    class Masks(custom.Custom):
        train_step = tf.function(custom.Custom.train_step) if compiled else custom.Custom.train_step

        def loss_of(self, y, predicted):
            vars(self)["real"] = ops.sum(ops.cast(predicted > 0, "float32"))
            return ops.sum(keras.losses.MeanAbsoluteError(reduction=None)(y, predicted)) / self.real

        def report(self, loss):
            self.metrics[0].update_state(loss, sample_weight=self.real if states_it else None)
            return {"loss": self.metrics[0].result()}

    scope = watched(standing_still(token_model(Masks)), TOKENS, ZEROS, batch_size=2)
    if states_it:
        assert_close(loss_of(scope), 2.6)
    else:
        assert_unavailable(scope, "loss", "masks or weights its loss.*sample_weight=n")


def test_sparse_inputs_are_joined():
    import scipy.sparse

    inputs = keras.Input((3,), sparse=True)
    model = standing_still(keras.Model(inputs, keras.layers.Dense(2)(inputs)))
    scope = watched(model, scipy.sparse.csr_matrix(X[:8]), Y[:8])
    scope.add_measurement("x", osc.never(), lambda s: ops.convert_to_tensor(s["batch"][0], sparse=False))
    assert_close(scope.measure(measurement_list=["x"])["x"], X[:8])
