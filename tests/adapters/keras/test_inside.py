"""Activations and their gradients under `fit` and `train_on_batch`, against passes written by hand in NumPy."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops

import measurements
import oscilloscope as osc
from oscilloscope.adapters import keras as adapter
from tests.adapters.keras import custom
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, batches, inside, norm, predict, train_in_turns
from tests.adapters.keras.support import (
    ON_JAX,
    OnBatch,
    assert_close,
    assert_inside,
    assert_same_weights,
    dense,
    fit,
    network,
    only_jax,
    only_tensorflow,
    watch,
    watch_inside,
)
from tests.adapters.keras.test_optimizers import InTurns
from tests.adapters.test_inside import keras_fit
from tests.inside import KEYS, Inside

if ON_JAX:
    import jax
else:
    import tensorflow as tf


def first_step(model, x=X[:4], y=Y[:4], keys=KEYS, loss="mse", **options):
    """Both entries of one step, whole."""
    model.compile(keras.optimizers.SGD(RATE), loss, **options)
    fit(model, scope := watch(keys=keys), x, y)
    return [scope.reporter.values[key][1] for key in keys]


def flat(tree):
    return osc.arrays.leaves(tree)


class Calls(keras.Model):
    """A subclassed model around the reference layers."""

    def __init__(self, function):
        super().__init__(name="net")
        self.hidden, self.out, self.function = dense("hidden"), dense("out"), function

    def call(self, x):
        return self.function(self, x)


@only_jax
@pytest.mark.oldest
def test_the_network_that_all_frameworks_share():
    keras_fit((recorded := Inside()).scope)
    recorded.check()


@pytest.mark.oldest
@pytest.mark.parametrize(
    "options", [{"jit_compile": not ON_JAX}, {"run_eagerly": True}, {"steps_per_execution": 2}], ids=str
)
def test_the_values_are_those_of_the_due_steps_whatever_the_options(options):
    model, plain = network(**options), network(**options)
    fit(model, scope := watch_inside(osc.at(2) | osc.at_end()), batch_size=7)
    assert_inside(scope, inside(batches(7)), [2, 4])
    fit(plain, None, batch_size=7)
    assert_same_weights(model, plain)


def test_a_loop_over_train_on_batch():
    train_on_batch = adapter.watch(network().train_on_batch, scope := watch_inside(osc.every(2)))
    for batch in batches(6):
        train_on_batch(*batch)
    assert_inside(scope, inside(batches(6)), [2, 4])


@pytest.mark.parametrize("by", ["optimizer", "train_step"])
def test_an_update_of_several_scaled_batches_is_covered_whole(by):
    scope = watch_inside(osc.every(2))
    if by == "optimizer":
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2))
        fit(network(optimizer=optimizer), scope, batch_size=3)
    else:
        fit(network(custom.Accumulating), scope, batch_size=3, callback={"accumulation_steps": 2})
    assert_inside(scope, inside(batches(3), parts=2), [2, 4])


def test_with_two_optimizers_each_pass_has_the_gradient_of_its_own_loss():
    fit(network(InTurns), scope := watch(osc.at(1), KEYS), X[:4], Y[:4])
    after = WEIGHTS | {path: x for path, x in train_in_turns(batches(4), 1)[1]["params"].items() if "hidden" in path}
    passes = [inside(batches(4), weights=weights)[1] for weights in (WEIGHTS, after)]
    for key in KEYS:
        found = flat(scope.reporter.values[key][1])
        for layer, number in [("out", 0), ("hidden", 0), ("out", 1)]:
            assert_close(found[f"{layer}/{number}"], passes[number][key][layer])


@pytest.mark.oldest
def test_paths_are_those_of_the_weights_for_nested_shared_and_repeated_layers():
    def block(name):
        inputs = keras.Input((3,))
        return keras.Model(inputs, layers.ReLU(name="relu")(layers.Dense(3, name="dense")(inputs)), name=name)

    class Halves(layers.Layer):
        def call(self, x):
            return {"sum": x[:, :2] + x[:, 1:], "unused": x * 2, "signs": ops.cast(x > 0, "int32")}

    inner = keras.Sequential([layers.Dense(3, name="dense"), layers.Dropout(0.0, name="drop")], name="inner")
    inputs, shared = keras.Input((3,)), layers.Dense(3, name="shared")
    halves = Halves(name="halves")(shared(shared(inner(block("b")(block("a")(inputs))))))
    model = keras.Model(inputs, halves["sum"])
    weights = dict(zip(["dense", "dense.2", "inner/dense", "shared"], np.split(np.arange(8), 4), strict=True))
    weights = {path: [model.weights[index].numpy() for index in pair] for path, pair in weights.items()}
    values, grads, params = map(flat, first_step(model, keys=[*KEYS, "params"]))

    x, expected = X[:4], {}
    for path, weight in [
        *[("dense", "dense"), ("relu", "relu"), ("a", None), ("dense.2", "dense.2"), ("relu.2", "relu"), ("b", None)],
        *[("inner/dense", "inner/dense"), ("inner/drop", None), ("inner", None)],
        *[("shared/0", "shared"), ("shared/1", "shared")],
    ]:
        x = np.maximum(x, 0) if weight == "relu" else x @ weights[weight][0] + weights[weight][1] if weight else x
        expected[path] = x
    expected |= {"halves/sum": x[:, :2] + x[:, 1:], "halves/unused": 2 * x}
    assert_close(values, expected)
    assert {path.rpartition("/")[0] for path in params} == weights.keys()
    assert list(grads) == list(expected)[:-1]
    assert_close(grads["halves/sum"], (expected["halves/sum"] - Y[:4]) / 4)
    assert_close(grads["shared/0"], grads["shared/1"] @ weights["shared"][0].T)


@pytest.mark.oldest
def test_dropout_masks_are_the_steps_own_and_training_is_unchanged():
    def make():
        keras.utils.set_random_seed(0)
        stack = [dense("hidden"), layers.BatchNormalization(name="norm"), layers.Dropout(0.5, name="drop")]
        model = keras.Sequential([keras.Input((3,)), *stack, dense("out")], name="net")
        model.compile("adam", "mse")
        return model

    fit(model := make(), scope := watch(osc.every(2), [*KEYS, "grads", "loss"]), epochs=2)
    for step, found in scope.reporter.values["activations"].items():
        found, grads = flat(found), flat(scope.reporter.values["activation_grads"][step])
        assert 0 < np.mean(found["net/drop"] == 0) < 1
        assert_close(
            scope.reporter.values["loss"][step], np.mean((found["net/out"] - batches(4)[(step - 1) % 6][1]) ** 2)
        )
        assert_close(scope.reporter.values["grads"][step]["net/out/kernel"], found["net/drop"].T @ grads["net/out"])
    fit(plain := make(), None, epochs=2)
    assert_same_weights(model, plain)


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_probabilities_have_a_gradient_though_the_loss_may_take_their_logits(kind):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, layers.Activation(kind, name="p")(dense("out")(dense("hidden")(inputs))))
    y = np.eye(2, dtype="float32")[[0, 1, 1, 0]]
    _, grads = first_step(model, y=y, loss="categorical_crossentropy" if kind == "softmax" else "binary_crossentropy")
    odds = np.exp(predict(WEIGHTS, X[:4])[1])
    p = odds / (odds.sum(1, keepdims=True) if kind == "softmax" else 1 + odds)
    # Keras's categorical loss divides the probabilities by their sum, which adds the 1.
    assert_close(grads["p"], (1 - y / p) / 4 if kind == "softmax" else ((1 - y) / (1 - p) - y / p) / 8, 1e-4)
    assert_close(grads["out"], (p - y) / (4 if kind == "softmax" else 8))


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:Layer 'lstm'")
def test_masks_pass_through_taps_and_layers_and_an_rnn_is_one_layer():
    class Tapping(layers.Layer):
        supports_masking = True

        def call(self, x):
            return osc.tap("embedded", x)

    tokens = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [1, 1, 2, 3], [2, 3, 1, 0]])
    inputs = keras.Input((4,), dtype="int32")
    embed, lstm = layers.Embedding(4, 3, mask_zero=True, name="embed"), layers.LSTM(2, return_state=True, name="lstm")
    model = keras.Model(inputs, lstm(osc.tap("symbolic", Tapping(name="same")(embed(inputs))))[0])
    unpadded = np.concatenate([lstm(embed(row[row > 0][None]))[0] for row in tokens])
    values, grads = map(flat, first_step(model, tokens))
    assert list(values) == ["embed", "embedded", "same", "symbolic", "lstm/0", "lstm/1", "lstm/2"]
    assert_close(values["lstm/0"], unpadded)
    assert (np.abs(grads["embed"]).sum(-1) > 0).tolist() == (tokens > 0).tolist()


def test_dead_units_are_the_channels_wherever_the_model_has_them():
    x = np.ones((4, 3, 4), "float32")  # Of three channels, one is negative; so is one position of another.
    x[:, 0], x[:, 1, 0] = -1, -1
    model = keras.Sequential(
        [
            keras.Input((3, 4)),
            layers.ReLU(name="before"),
            layers.ZeroPadding1D((0, 1), data_format="channels_first", name="pad"),
            layers.ReLU(name="relu"),
            layers.Permute((2, 1), name="last"),
            layers.Flatten(),
            layers.Dense(2),
        ]
    )
    model.compile("sgd", "mse")
    scope, paths = watch(keys=[]), ["before", "pad", "relu", "last"]
    for name, axis in (("found", None), ("given", -1)):
        scope.add_measurement(
            name, osc.at(1), measurements.dead_units(per_layer=True, paths=[f"*/{x}" for x in paths], axis=axis)
        )
    fit(model, scope, x, Y[:4])
    found, given = (
        {x: scope.reporter.values[name][1][f"{model.name}/{x}"] for x in sorted(paths)} for name in ("found", "given")
    )
    assert_close(found, {"before": 0, "last": 1 / 3, "pad": 1 / 3, "relu": 1 / 3})
    assert_close(given, {"before": 0, "last": 1 / 3, "pad": 1 / 5, "relu": 1 / 5})


def test_the_logits_of_stock_attention_come_from_its_queries_and_keys():
    largest = measurements.max_attention_logit("logits", causal=True)

    def largest_logit(state):
        query, key = state["activations/attention/query"], state["activations/attention/key"]
        return largest({"logits": ops.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5})

    inputs, attention, x = keras.Input((6, 3)), layers.MultiHeadAttention(2, 4, name="attention"), X.reshape(4, 6, 3)
    model = keras.Model(inputs, attention(inputs, inputs, use_causal_mask=True))
    model.compile("sgd", "mse")
    logits = np.einsum("bqi,ihd,bkj,jhd->bhqk", x, attention.weights[0].numpy(), x, attention.weights[2].numpy()) / 2
    (scope := watch(keys=[])).add_measurement("top", osc.at(1), largest_logit, compiled=True)
    fit(model, scope, x, x)
    assert_close(scope.reporter.values["top"][1], logits[..., np.tri(6, dtype=bool)].max())


def test_a_tap_has_the_gradient_of_its_own_uses_and_repeats_are_numbered():
    def call(model, x):
        x = model.hidden(x)
        parts = osc.tap("parts", {"a": x * 0.25})
        return model.out(parts["a"] + osc.tap("branch", x) * 0.5 + osc.tap("branch", x) * 0.25)

    values, grads = map(flat, first_step(Calls(call)))
    expected = inside(batches(4))[1]
    assert list(values) == ["net/hidden", "parts/a", "branch/0", "branch/1", "net/out"]
    assert_close(values["parts/a"], expected["activations"]["hidden"] / 4)
    for path, share in {"net/hidden": 1, "parts/a": 1, "branch/0": 0.5, "branch/1": 0.25}.items():
        assert_close(grads[path], expected["activation_grads"]["hidden"] * share)


@pytest.mark.oldest
def test_a_symbolic_tap_is_saved_with_the_model_and_an_unused_one_is_refused():
    inputs = keras.Input((3,))
    hidden = dense("hidden")(inputs)
    osc.tap("forgotten", hidden)
    model = keras.Model(inputs, dense("out")(osc.tap("the layer/é", osc.tap("the layer/é", hidden))))
    assert_close(model.predict(X, verbose=0), predict(WEIGHTS, X)[1])
    model.save("model.keras")
    with pytest.raises(ValueError, match=r"'forgotten' cannot be had.*x = osc.tap"):
        first_step(model)
    for found, key in zip(first_step(keras.saving.load_model("model.keras")), KEYS, strict=True):
        assert list(flat(found)) == ["hidden", "the layer/é/0", "the layer/é/1", "out"]
        assert_close(flat(found)["the layer/é/1"], inside(batches(4))[1][key]["hidden"])


@only_jax
def test_a_layer_that_a_step_skips_has_no_value_on_that_step():
    class Skipping(layers.Layer):
        def __init__(self):
            super().__init__(name="skip")
            self.relu = layers.ReLU(name="relu")

        def call(self, x):
            return keras.ops.cond(x[0, 0] > 0, lambda: self.relu(x), lambda: x)

    model, scope = keras.Sequential([keras.Input((3,)), Skipping(), dense("hidden"), dense("out")]), watch(keys=[])
    model.compile("sgd", "mse")
    scope.add_measurement("top", osc.every(1), measurements.norm("activations", kind="max", paths="*relu"))
    fit(model, scope, np.repeat(np.float32([[2, 1, -5], [-1, 3, 3], [1, 4, 0]]), 4, 0), Y[:12])
    assert scope.reporter.values["top"] == {1: 2, 3: 4}


def test_a_layer_in_a_while_loop_is_refused_and_can_be_left_out():
    extra = layers.Activation("tanh", name="looped")

    def call(model, x):
        looped = ops.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, extra(x)), (0, x))[1]
        return model.out(model.hidden(x + 0 * looped))

    model, scope = Calls(call), watch(keys=[])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    scope.add_measurement("all", osc.every(1), measurements.norm("activations"))
    scope.add_measurement("chosen", osc.every(1), measurements.norm("activations", paths=["*/hidden", "*/out"]))
    with pytest.raises(ValueError, match=r"looped' cannot be had.*loop.*paths="):
        fit(model, scope, X[:4], Y[:4])
    assert_close(scope.reporter.values["chosen"][1], norm(inside(batches(4))[1]["activations"]))


def test_only_what_is_asked_is_reduced_and_kept_and_nothing_else_is_called_or_traced():
    shapes, calls, traces = [], itertools.count(), []

    def total(ops, x):
        shapes.append(x.shape[-1])
        return ops.sum(x)

    def measure(state):
        return state["activations"].reduce(total, ["net/hidden"])[0].results[0, 0]

    def call(model, x):
        traces.append(1)
        return model.out(model.hidden(x))

    def run(*specs):
        model, scope = Calls(call), watch(keys=[])
        model.compile(keras.optimizers.SGD(RATE), "mse")
        scope.add_measurement("calls", osc.at(2, 6), lambda state: state["loss"] * 0 + next(calls), compiled=True)
        for spec in specs:
            scope.add_measurement(*spec, compiled=True)
        traces.clear()
        fit(model, scope)
        return scope, len(traces)

    (without, usual), (_, never_due) = run(), run(("total", osc.at(100), measure))
    assert without.reporter.values["calls"] == {2: 0, 6: 1}
    assert (never_due, shapes) == (usual, [])
    scope, with_taps = run(("total", osc.every(2), measure))
    assert (with_taps, set(shapes)) == (usual + 1, {4})
    assert_close(scope.reporter.values["total"][4], inside(batches(4))[4]["activations"]["hidden"].sum())
    scope.add_measurement("late", osc.at(100), lambda state: state["activations/net/hidden"])
    with pytest.raises(ValueError, match="did not keep this"):
        scope.measure(measurement_list=["late"])


def test_a_measurement_that_is_not_compiled_gets_whole_arrays_if_it_names_the_key():
    class Mean:
        key = "activations/hidden"

        def __call__(self, state):
            return float(np.mean(state[self.key]))

    scope = watch(keys=[])
    scope.add_measurement("mean", osc.at(2), Mean())
    scope.add_measurement("hidden", osc.at(3), lambda state: state["snoitavitca"[::-1]])
    with pytest.raises(KeyError, match="Write the key out"):
        fit(network(), scope)
    assert_close(scope.reporter.values["mean"][2], inside(batches(4))[2]["activations"]["hidden"].mean())


@pytest.mark.parametrize("fault", ["raises", "draws"])
def test_training_goes_on_unchanged_if_the_step_cannot_be_traced_again(fault, caplog):
    def make():
        def call(model, x):
            if fault == "draws":
                x = x * np.random.uniform(1, 2)
            elif osc.tap("x", hidden := model.hidden(x)) is not hidden:
                raise NotImplementedError("no copies")
            return model.out(model.hidden(x))

        np.random.seed(0)
        model = Calls(call)
        model.compile(keras.optimizers.SGD(RATE), "mse")
        return model

    scope = watch(keys=["loss"], on_error="warn")
    scope.add_measurement("grads", osc.every(2), measurements.norm("activation_grads"))
    fit(model := make(), scope)
    assert ("no copies" if fault == "raises" else "random numbers") in caplog.text
    fit(plain := make(), None)
    assert_same_weights(model, plain)
    assert scope.reporter.steps["loss"] == [1, 2, 3, 4, 5, 6]


def noisy(**options):
    keras.utils.set_random_seed(0)
    model = Calls(lambda model, x: model.out(model.hidden(osc.tap("x", x + tf.random.normal(tf.shape(x))))))
    model.compile(keras.optimizers.SGD(RATE), "mse", **options)
    return model


@only_tensorflow
@pytest.mark.oldest
@pytest.mark.parametrize("per_execution", [1, 2])
def test_a_seeded_stream_goes_on_through_due_steps_and_a_later_fit(per_execution):
    model, scope = noisy(steps_per_execution=per_execution), watch_inside(osc.every(2))
    scope.add_measurement("grads", osc.every(2), measurements.value("grads"))
    fit(model, scope, batch_size=5, epochs=2)
    fit(model, None, batch_size=5)
    fit(plain := noisy(steps_per_execution=per_execution), None, batch_size=5, epochs=3)
    assert_same_weights(model, plain)
    values, grads = (flat(scope.reporter.values[key][4]) for key in KEYS)
    assert_close(scope.reporter.values["grads"][4]["net/out/kernel"], values["net/hidden"].T @ grads["net/out"])
    assert_close(scope.reporter.values["norm/activation_grads"][4], norm(grads))


@only_tensorflow
def test_a_measurement_that_comes_after_a_seeded_stream_has_begun_is_refused():
    scope = watch(keys=["loss"])
    add = OnBatch(2, lambda _: scope.add_measurement("norm", osc.every(1), measurements.norm("activations")))
    with pytest.raises(KeyError, match=r"seeded tf.random stream.*before the first step"):
        fit(noisy(), scope, after=[add])


@only_tensorflow
def test_a_layer_that_is_frozen_without_compiling_again_trains_on_as_it_would():
    def run(scope):
        freeze = OnBatch(2, lambda model: setattr(model.layers[1], "trainable", False))
        fit(model := network(), scope, after=[freeze])
        return model

    scope = watch(osc.at(4), ["activations"], on_error="warn")
    assert_same_weights(run(scope), run(None))
    assert not scope.reporter.values


@only_tensorflow
def test_a_train_step_that_is_a_tf_function_of_its_own():
    class Compiled(custom.Custom):
        @tf.function
        def train_step(self, data):
            return self.tensorflow_step(data)

    scope = watch_inside(osc.every(3))
    scope.add_measurement("grads", osc.every(1), measurements.norm("grads"))
    fit(network(Compiled), scope)
    assert_inside(scope, inside(batches(4)), [3, 6])
    assert len(scope.reporter.values["grads"]) == 6


@only_jax
def test_a_step_that_calls_the_host_does_so_once():
    calls = []

    def call(model, x):
        jax.debug.callback(lambda: calls.append(1))
        return model.out(model.hidden(x))

    with pytest.raises(KeyError, match="calls back to the host"):
        first_step(Calls(call))
    jax.effects_barrier()
    assert calls == [1]
