"""Activations and their gradients in tape loops, against passes written by hand in NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import measurements
import oscilloscope as osc
from oscilloscope.adapters.tensorflow import instrument, watch
from tests.adapters.keras import support
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, inside, norm
from tests.adapters.keras.support import assert_close, assert_inside, assert_recorded, dense, watch_inside
from tests.adapters.tensorflow.test_watch import DATA, EXPECTED, modes, run, tape_step
from tests.inside import KEYS

pytestmark = pytest.mark.slow

INSIDE = inside(DATA)


def step_of(forward, weights, scale=1.0, optimizer=None):
    optimizer = optimizer or keras.optimizers.SGD(RATE)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((forward(x) - y) ** 2)
            target = scale * loss
        grads = tape.gradient(target, weights, unconnected_gradients="zero")
        with tf.control_dependencies(grads):  # Or TensorFlow may update a weight that it has yet to recompute with.
            optimizer.apply([grad / scale for grad in grads], weights)
        return {"loss": loss}

    return step


def first_step(step, keys=KEYS):
    run(watch(step, scope := support.watch(keys=keys)), DATA[:1])
    return [osc.arrays.leaves(scope.reporter.values[key][1]) for key in keys]


@pytest.mark.oldest
@modes("eager", "xla", "graph in python", "graph in graph")
def test_both_entries_on_a_due_and_the_last_step_beside_the_others(compile_):
    scope = watch_inside(osc.at(2) | osc.at_end())
    scope.add_measurement("grads", osc.every(1), measurements.value("grads"))
    run(watch(compile_(tape_step(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE)))), scope))
    scope.finish()
    assert_inside(scope, INSIDE, [2, 6])
    assert_recorded(scope, EXPECTED, keys=["grads"])


def test_a_subclassed_model_with_nested_and_shared_layers_and_its_dropout_mask():
    class Net(keras.Model):
        def __init__(self):
            super().__init__(name="net")
            self.inner = keras.Sequential([dense("hidden"), keras.layers.Dropout(0.5, name="drop")], name="inner")
            self.double, self.out = keras.layers.Rescaling(2.0, name="double"), dense("out")

        def call(self, x):
            return self.out(self.double(self.double(self.inner(x, training=True))))

    (model := Net())(X[:4])
    values, grads = first_step(tf.function(step_of(model, model.trainable_weights)))
    hidden, kept = INSIDE[1]["activations"]["hidden"], values["net/inner/drop"] != 0
    out = 8 * hidden * kept @ WEIGHTS["out/kernel"] + WEIGHTS["out/bias"]
    assert 0 < kept.mean() < 1
    assert_close(values["net/double/1"], 8 * hidden * kept)
    assert_close(values["net/out"], out)
    assert_close(grads["net/inner/hidden"], 8 * kept * ((out - Y[:4]) / 4 @ WEIGHTS["out/kernel"].T))


def test_an_update_of_several_calls_is_covered_whole():
    step = tf.function(tape_step(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2)))
    run(watch(step, scope := watch_inside(osc.at(1, 3))))
    assert_inside(scope, inside(DATA, parts=2), [1, 3])


@pytest.mark.oldest
@modes("eager", "graph")
def test_taps_in_plain_tensorflow_with_a_loss_that_is_scaled_by_hand(compile_, caplog):
    w = {path: tf.Variable(x, dtype=tf.float32, name=path) for path, x in WEIGHTS.items()}

    def forward(x):
        osc.tap("inputs", {"ragged": tf.RaggedTensor.from_tensor(x), "signs": x > 0})
        osc.tap("host", X[0])
        hidden = osc.tap("hidden", tf.tanh(x @ w["hidden/kernel"] + w["hidden/bias"]))
        out = hidden @ w["out/kernel"] + w["out/bias"]
        osc.tap("out", out)  # Its result is not used.
        return out

    values, grads = first_step(compile_(step_of(forward, list(w.values()), scale=128.0)))
    inputs = {"inputs/ragged": X[:4].ravel(), "inputs/signs": X[:4] > 0, "host": X[0]}
    assert_close(values, inputs | INSIDE[1]["activations"])
    assert_close(grads, INSIDE[1]["activation_grads"])
    assert "AutoGraph" not in caplog.text


@pytest.mark.oldest
@modes("eager", "graph")
@pytest.mark.parametrize(
    ("scaled", "unscaled", "shows_loss"),
    [
        (lambda loss, scale: scale * loss, lambda grad, scale: grad * tf.math.reciprocal(scale), True),
        (lambda loss, scale: tf.multiply(loss, scale), lambda grad, scale: grad * tf.math.reciprocal(scale), True),
        (lambda loss, scale: tf.cast(loss, tf.float64) * 128, lambda grad, scale: grad * (1 / scale), True),
        (lambda loss, scale: loss * scale, lambda grad, scale: grad / scale, False),
        (lambda loss, scale: loss * scale, lambda grad, scale: grad * (1 / scale), False),
        (lambda loss, scale: 128 * loss, lambda grad, scale: grad * (1 / 128), False),
        (lambda loss, scale: loss / 10 * 10, lambda grad, scale: grad * 0.1, False),
    ],
    ids=["variable", "function", "cast", "divided", "inverse", "number", "a rate is no scale"],
)
def test_a_loss_scale_is_taken_out_however_it_is_written(compile_, scaled, unscaled, shows_loss):
    w, scale = tf.Variable([1.0, 2.0]), tf.Variable(128.0, trainable=not shows_loss)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(osc.tap("h", 3 * w) ** 2) / 2
            target = scaled(loss, scale)
        w.assign_sub(unscaled(tape.gradient(target, w), scale))
        return loss if shows_loss else None

    assert_close(first_step(compile_(step))[1], {"h": [3, 6]})


def test_a_tap_that_nothing_watches_adds_nothing():
    x = tf.constant([1.0])
    assert osc.tap("x", x) is x
    graphs = [tf.function(f).get_concrete_function(x).graph for f in (lambda x: osc.tap("x", x * 2), lambda x: x * 2)]
    assert [op.type for op in graphs[0].get_operations()] == [op.type for op in graphs[1].get_operations()]


def test_two_tapes_over_one_pass_give_each_layer_the_gradient_of_the_loss_that_trains_it():
    first, second = dense("hidden"), dense("out")
    optimizers = [keras.optimizers.SGD(RATE) for _ in range(2)]

    @tf.function
    def step(x, y):
        with tf.GradientTape() as one, tf.GradientTape() as other:
            out = second(first(x))
            losses = tf.reduce_mean((out - y) ** 2), tf.reduce_sum(out)
        for optimizer, tape, loss, layer in zip(optimizers, (one, other), losses, (first, second)):  # noqa: B905
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    _, grads = first_step(step)
    assert_close(grads, {"hidden": INSIDE[1]["activation_grads"]["hidden"], "out": np.ones((4, 2))})


def test_a_value_that_no_tape_recorded_has_no_gradient_rather_than_a_part_of_it():
    w = tf.Variable(tf.ones((3, 2)))
    values, grads = first_step(step_of(lambda x: osc.tap("out", (x := osc.tap("x", x)) @ w + tf.square(x) @ w), [w]))
    assert (list(values), list(grads)) == (["x", "out"], ["out"])


@pytest.mark.parametrize(
    ("wrap", "key", "reason"),
    [
        (lambda model: lambda x: tf.cond(x[0, 0] < 9, lambda: model(x), lambda: x[:, :2]), KEYS[0], "inside a tf.cond"),
        (tf.function, KEYS[1], "Remove that decorator"),
        (lambda model: tf.recompute_grad(lambda x: model(x)), KEYS[1], "recomputed"),
    ],
)
def test_what_cannot_be_had_says_why(wrap, key, reason):
    model, scope = support.network(), support.watch(keys=KEYS)
    with pytest.raises(ValueError, match=f"(?s)'hidden' cannot be had.*{reason}.*In measurement '{key}'"):
        run(watch(tf.function(step_of(wrap(model), model.weights)), scope))
    if key != "activations":
        assert_close(scope.reporter.values["activations"][1], INSIDE[1]["activations"])
    plain = support.network()
    run(tf.function(step_of(wrap(plain), plain.weights)), DATA[:1])
    support.assert_same_weights(model, plain)


def test_a_layer_that_is_recomputed_counts_once():
    model = support.network()
    step = tf.function(step_of(tf.recompute_grad(lambda x: model(x)), model.weights))
    assert_close(first_step(step, ["activations"])[0], INSIDE[1]["activations"])


@pytest.mark.oldest
@modes("eager", "graph", "xla", "graph in python")
def test_a_seeded_stream_and_the_weights_are_the_unwatched_steps(compile_, request):
    def train(scope):
        keras.utils.set_random_seed(0)
        model = support.network()
        step = compile_(step_of(lambda x: model(x + noise * tf.random.normal(x.shape)), model.weights))
        run(step if scope is None else watch(step, scope))
        return model

    # Under XLA, the stream is one for the whole process.
    noise, scope = float("xla" not in request.node.name), support.watch(keys=[], on_error="warn")
    scope.add_measurement("norm", osc.every(2), measurements.norm("activation_grads", per_layer=True))
    scope.add_measurement("whole", osc.at(4), measurements.value("activation_grads"))
    watched, plain = train(scope), train(None)
    if noise or not tf.__version__.startswith("2.19."):
        support.assert_same_weights(watched, plain)
    else:  # Its XLA fuses the step otherwise to return a whole gradient.
        for ours, theirs in zip(watched.weights, plain.weights, strict=True):
            assert_close(ours.numpy(), theirs.numpy(), 1e-6)
    if "python" in request.node.name:
        assert not scope.reporter.values
    else:
        whole = scope.reporter.values["whole"][4]
        assert_close(scope.reporter.values["norm"][4], {path: np.linalg.norm(x) for path, x in whole.items()})
        assert all(x.any() for x in whole.values())


def test_a_mask_from_the_batch_keeps_only_the_chosen_array():
    model, scope = support.network(), support.watch(keys=[])
    scope.add_measurement(
        "z", osc.at(1), measurements.log_z("activations/out", mask=lambda s: s["args"]["y"][:, :1] > 0)
    )
    run(watch(tf.function(step_of(model, model.weights)), scope), DATA[:1])
    log_z = np.log(np.exp(INSIDE[1]["activations"]["out"]).sum(1))
    assert_close(scope.reporter.values["z"][1], log_z[Y[:4, 0] > 0].mean())
    scope.add_measurement("other", osc.at(9), measurements.value("activations/hidden"))
    with pytest.raises(ValueError, match="did not keep this"):
        scope.measure(measurement_list=["other"])


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"accumulation_steps": 2}], ids=str)
def test_instrument(options):
    parts, model = options.get("accumulation_steps", 1), support.network()
    optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=options.get("accumulation_steps"))
    run(instrument(step_of(model, model.weights, optimizer=optimizer), scope := watch_inside(osc.at(2)), **options))
    assert_inside(scope, inside(DATA, parts), [2])


def test_a_step_that_returns_its_own_activations_is_traced_once():
    traces, scope = [], support.watch(keys=[])
    scope.add_measurement("norm", osc.at(2), measurements.norm("activations"))
    run(instrument(lambda x, y: traces.append(1) or {"activations": {"x": osc.tap("other", x)}}, scope))
    assert_close(scope.reporter.values["norm"], {2: norm({"x": DATA[1][0]})})
    assert traces == [1]


@pytest.mark.oldest
@modes("eager", "graph")
def test_what_a_concrete_function_hides_is_refused_by_name(compile_):
    model, inner = support.network(), tf.function(lambda x: osc.tap("inner", x))
    inner(X[:4])
    tapping = tf.function(lambda x: tf.cond(x[0, 0] < 9, lambda: inner(osc.tap("branch", x)), lambda: x))

    @tf.function
    def network(x):
        return model(x)

    first, second = (function.get_concrete_function(X[:4]) for function in (tapping, network))
    scope = support.watch(keys=[])
    scope.add_measurement("paths", osc.at(1), lambda state: " ".join(sorted(state["activations"])))
    scope.add_measurement("out", osc.at(1), measurements.value("activations/out"))
    scope.add_measurement("all", osc.at(1), measurements.norm("activations"))
    with pytest.raises(ValueError, match="inside a ConcreteFunction"):
        run(watch(compile_(step_of(lambda x: osc.tap("out", second(first(x))), model.weights)), scope), DATA[:1])
    assert scope.reporter.values["paths"][1] == "branch inner network out"
    assert_close(scope.reporter.values["out"][1], INSIDE[1]["activations"]["out"])


@pytest.mark.parametrize("attach", [watch, instrument])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_reader_that_is_not_recognised_gets_an_error_and_not_its_default(attach, compiled):
    model, scope = support.network(), support.watch(keys=[])
    scope.add_measurement("n", osc.at(1), lambda state: len(state.get("ACTIVATIONS".lower(), ())), compiled=compiled)
    with pytest.raises(KeyError, match="Write the key out"):
        run(attach(step_of(model, model.weights), scope), DATA[:1])
