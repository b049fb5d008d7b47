"""What `auto` records for the diagnosis, and what it prints."""

import json

import numpy as np
import pytest

import reporters
from oscilloscope import auto
from oscilloscope.auto._data import Sample, batch_among, split_batch

X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
Y = (X.sum(1) > 0).astype("int32")


def described(*batches, **options):
    sample = Sample()
    for batch in batches:
        sample.add(batch, **options)
    return sample.describe()


def setups(run):
    return list(map(json.loads, reporters.read_run(run.directory).series("training_setup")[1]))


def test_batches_are_pooled():
    x, y = X * [1, 1, 1, 50] + 2, np.arange(256) // 64 % 3
    facts = described((x[:100], y[:100]), (x[100:], y[100:]))
    [inputs], [targets] = facts["inputs"], facts["targets"]
    expected = [x.mean(), x.std(), x.min(), np.sqrt(np.mean(x[:, 3] ** 2))]
    assert [inputs[key] for key in ("mean", "std", "min", "largest_feature")] == pytest.approx(expected)
    assert (targets["classes"], targets["entropy"]) == (3, pytest.approx(1.5 * np.log(2)))
    assert (facts["batch_size"], targets["repeats"], targets["repeats_by_chance"]) == (100, 252 / 255, 0.375)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_linear_fit_is_the_share_of_variance_that_a_line_explains(share):
    x, noise = np.random.default_rng(1).normal(size=(2, 1024, 40))
    y = share**0.5 * x[:, 0] + (1 - share) ** 0.5 * noise[:, 0]
    assert described((x, y))["linear_fit"] == pytest.approx(share, abs=0.05)


def test_neighbours_explain_a_circle_but_not_noise_that_comes_in_several_batches():
    x, noise = np.random.default_rng(1).normal(size=(2, 300, 2))
    circle = described((x, np.hypot(*x.T)))
    assert circle["linear_fit"] < 0.02 and circle["neighbour_fit"] > 0.8
    # The mean of 8 independent values adds an eighth to the variance of the error.
    assert described(*[(x, noise[:, 0])] * 3)["neighbour_fit"] == pytest.approx(-1 / 8, abs=0.1)


def test_one_missing_value_is_found_in_a_data_set_larger_than_the_sample():
    x = np.ones((50_000, 3))
    x[31_234, 1] = np.nan
    facts = described((x,), is_all=True)
    assert (facts["examples"], facts["inputs"][0]["nonfinite"], facts["inputs"][0]["mean"]) == (50_000, 1, 1)


def test_batches_of_changing_length_and_of_text():
    facts = described((np.ones((2, 3), int), ["a", "b"]), (np.full((2, 9), 5), ["a", "b"]))
    assert facts["inputs"][0]["mean"] == 4 and "targets" not in facts


@pytest.mark.parametrize(
    ("arguments", "inputs", "targets"),
    [
        ({"params": X, "x": X, "y": Y, "key": Y}, ["x"], ["y"]),
        ({"images": X, "y_true": Y, "target_mask": Y}, ["images"], ["y_true"]),
        ({"data": {"pixels": X, "label": Y, "mask": Y}}, ["pixels"], ["label"]),
        ({"state": X, "proxy": X}, [], []),
    ],
)
def test_a_steps_batch_is_told_by_its_arguments_names(arguments, inputs, targets):
    assert list(map(list, split_batch(batch_among(arguments)))) == [inputs, targets]


def classifier(loss="binary_crossentropy", output="sigmoid", units=1):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "sigmoid", name="hidden"), keras.layers.Dense(units, output, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers], name="net")
    model.compile(keras.optimizers.Adam(0.05), loss)
    return model


@pytest.mark.slow
@pytest.mark.oldest
def test_fit_records_the_evidence_and_a_sound_run_prints_nothing(capsys):
    import keras

    model = classifier(keras.losses.SparseCategoricalCrossentropy(from_logits=True), None, 2)
    (w, b, head, _), callback = model.get_weights(), auto.keras_callback(mlflow=False)
    model.set_weights([8 * w, b, head, _])
    for _ in range(2):
        model.fit(X, Y, 64, epochs=50, shuffle=False, verbose=0, callbacks=[callback])
    log, [setup] = reporters.read_run(callback.run.directory), setups(callback.run)
    hidden = 1 / (1 + np.exp(-8 * X[:64] @ w))
    assert log.series("layer_saturation/net/hidden")[1][0] == pytest.approx(np.mean(np.abs(hidden - 0.5) > 0.49))
    assert log.series("last_activation/max")[1][0] == pytest.approx((hidden @ head).max(), rel=1e-4)
    assert setup["weights"]["net/head/kernel"]["std"] == pytest.approx(head.std(), rel=1e-4)
    assert setup["inputs"][0]["std"] == pytest.approx(X.std(), rel=1e-4)
    assert (setup["loss"]["from_logits"], setup["output"]["activation"], setup["examples"]) == (True, "linear", 256)
    assert log.diagnose() == [] and "diagnosis" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_generator_is_described_without_a_draw_and_a_bad_end_is_printed_once(capsys):
    def batches():
        while True:
            yield X[:32], 5 * X[:32, :1]

    watched, plain, callback = classifier("mse"), classifier("mse"), auto.keras_callback(mlflow=False)
    for model, callbacks in [(watched, [callback]), (watched, [callback]), (plain, []), (plain, [])]:
        ramp = ((x + step / 100, y) for step, (x, y) in enumerate(batches()))
        model.fit(ramp, steps_per_epoch=5, shuffle=False, verbose=0, callbacks=callbacks)
    np.testing.assert_array_equal(watched.get_weights()[0], plain.get_weights()[0])
    assert setups(callback.run)[0]["inputs"][0]["mean"] == pytest.approx(X[:32].mean() + 0.02, rel=1e-4)
    assert capsys.readouterr().err.count("The output cannot reach the targets") == 1


@pytest.mark.slow
def test_a_jax_step_that_donates_is_described_and_compiled_no_more_for_it(capsys, monkeypatch):
    import jax
    import optax

    optimizer, traces = optax.chain(optax.clip_by_global_norm(5.0), optax.sgd(0.1, momentum=0.5)), []

    def train():
        def train_step(params, state, x, y):
            def loss_of(params):
                return optax.softmax_cross_entropy_with_integer_labels(jax.nn.relu(x @ params[0]) @ params[1], y).mean()

            traces.append(x.shape)
            loss, grads = jax.value_and_grad(loss_of)(params)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(params, updates), state, loss

        traces.clear()
        step = auto.jax_step(jax.jit(train_step, donate_argnums=(0, 1)), mlflow=False)
        state = optimizer.init(params := [jax.numpy.zeros((4, 8)), jax.numpy.zeros((8, 2))])
        for _ in range(120):
            before, (params, state, _) = params, step(params, state, X, Y)
            assert before[0].is_deleted()
        step.close()
        return step.run, len(traces)

    run, count = train()
    [setup] = setups(run)
    assert setup["optimizer"] == {"name": "SGD", "momentum": 0.5, "global_clipnorm": 5.0}
    assert (setup["loss"]["name"], setup["batch_size"]) == ("softmax_cross_entropy_with_integer_labels", 256)
    assert "1. The weights are badly initialized" in capsys.readouterr().err
    assert "layers" in reporters.read_run(run.directory).diagnose().unchecked["no_nonlinearity"]

    monkeypatch.setattr(Sample, "add", lambda *_: 1 / 0)
    run, without = train()
    assert without == count and "ZeroDivision" in reporters.read_run(run.directory).diagnose().unchecked["batch_size"]


@pytest.mark.slow
@pytest.mark.parametrize("names_its_batch", [True, False])
def test_a_schedule_with_an_unassigned_variable_or_an_unnamed_batch_leaves_the_rest_described(names_its_batch):
    import jax
    import optax

    optimizer = optax.sgd(optax.exponential_decay(0.01, 100, 0.5), momentum=0.5)

    @jax.jit
    def train_step(params, opt_state, real):
        loss, grads = jax.value_and_grad(lambda w: optax.l2_loss(real @ w).mean())(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return params + updates, opt_state, loss

    step = auto.jax_step(train_step, batch="real" if names_its_batch else None, mlflow=False)
    state = jax.numpy.ones((4, 2)), optimizer.init(jax.numpy.ones((4, 2)))
    for _ in range(40):
        state = step(*state, X)[:2]
    step.close()
    [setup] = setups(step.run)
    assert (setup["optimizer"]["momentum"], setup["loss"]["name"], "gaps" in setup) == (0.5, "l2_loss", False)
    unchecked = reporters.read_run(step.run.directory).diagnose().unchecked
    assert ("batch=" in unchecked.get("unscaled_inputs", "")) != names_its_batch


@pytest.mark.slow
def test_a_step_of_which_nothing_can_be_told_is_not_said_to_lack_auto():
    import jax

    step = auto.jax_step(jax.jit(lambda real: real.sum()), mlflow=False)
    for _ in range(40):
        step(X)
    step.close()
    assert "batch=" in reporters.read_run(step.run.directory).diagnose().unchecked["unscaled_inputs"]


@pytest.mark.slow
def test_a_tensorflow_method_shows_its_model_and_its_loss():
    import keras
    import tensorflow as tf

    class Trainer:
        model, loss = classifier(output="relu"), keras.losses.BinaryCrossentropy()

        @tf.function
        def step(self, inputs, labels):
            with tf.GradientTape() as tape:
                loss = self.loss(labels, self.model(inputs))
            self.model.optimizer.apply(tape.gradient(loss, self.model.trainable_weights), self.model.trainable_weights)
            return loss

        step = auto.tensorflow_step(step, mlflow=False)

    trainer = Trainer()
    for _ in range(3):
        trainer.step(X, Y[:, None])
    Trainer.step.close()
    [found] = reporters.read_run(Trainer.step.run.directory).diagnose()
    assert found["evidence"] == "BinaryCrossentropy takes probabilities or logits, and a relu gives neither."


def test_weights_that_grow_from_zero_are_no_sign_of_a_high_rate_and_a_gap_is_named_once(caplog):
    import jax
    import optax

    @jax.jit
    def train_step(w, state, x, y):
        def loss_of(w):
            return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean()

        loss, grads = jax.value_and_grad(loss_of)(w)
        updates, state = optimizer.update(grads, state)
        return w + updates, state, loss

    rng, optimizer = np.random.default_rng(0), optax.MultiSteps(optax.sgd(0.1), 3)
    xs = rng.normal(size=(200, 8, 4)).astype("float32")
    ys = (xs.sum(-1) + rng.normal(size=(200, 8)) > 0).astype("int32")
    step, state = auto.jax_step(train_step, mlflow=False), optimizer.init(w := jax.numpy.zeros((4, 2)))
    for x, y in zip(xs[:159], ys[:159], strict=True):
        w, state, _ = step(w, state, x, y)
    step.close()
    assert reporters.read_run(step.run.directory).diagnose() == []
    assert caplog.text.count("auto does not record") == 1
