"""What is taken as an image, a sound or a table, and what is refused."""

import datetime

import numpy as np
import pandas as pd
import PIL.Image
import pytest

import oscilloscope as osc
import reporters
from oscilloscope import auto

BYTES = np.arange(2 * 5 * 6 * 4, dtype=np.uint8).reshape(2, 5, 6, 4)
RGB, GREY = BYTES[0, ..., :3], BYTES[0, ..., 0]


def stored(value):
    """The value as the in-memory reporter holds it, which must be what a log gives back."""
    memory = reporters.MemoryReporter()
    with reporters.JSONReporter("log.jsonl") as log:
        log.plus(memory).report(1, "name", value)
    [held], [read] = memory.store["name"], reporters.read_run("log.jsonl").series("name")[1]
    assert read == held
    return read


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x / 255, np.int64, lambda x: np.float16(x / 255)])
@pytest.mark.parametrize("pixels", [GREY, GREY[..., None], RGB, BYTES[0], BYTES[..., :1], BYTES[..., :3], BYTES])
def test_pixels_come_back_as_bytes_in_their_shape(pixels, form):
    np.testing.assert_array_equal(np.asarray(stored(osc.Image(form(pixels)))), pixels, strict=True)


def test_pictures_of_pillow_and_lists_of_pictures():
    picture = PIL.Image.fromarray(RGB)
    np.testing.assert_array_equal(stored(picture), RGB)
    np.testing.assert_array_equal(stored(picture.quantize(30)), picture.quantize(30).convert("RGB"))
    np.testing.assert_array_equal(stored(PIL.Image.fromarray(GREY > 50)), 255 * (GREY > 50))
    np.testing.assert_array_equal(stored([picture, picture]), [RGB, RGB])
    assert stored(osc.Image([GREY[:, :3]] * 2, np.array(["a", "b"]))).shape == (2, 5, 3, 1)
    batch = stored([osc.Image(GREY, "first"), osc.Image(GREY[::-1])])
    assert (batch.caption, batch.pixels[1, ..., 0].tolist()) == (["first", ""], GREY[::-1].tolist())


@pytest.mark.slow
def test_a_figure_is_drawn_as_it_was_when_it_was_reported():
    from matplotlib.figure import Figure

    figure = Figure((2, 1), dpi=10, facecolor="red")
    with reporters.JSONReporter("log.jsonl") as log:
        log.report(1, "figure", figure)
        figure.set_facecolor("blue")
    [image] = reporters.read_run("log.jsonl").series("figure")[1]
    np.testing.assert_array_equal(image, np.broadcast_to([255, 0, 0, 255], (10, 20, 4)))


def test_rows_that_were_picked_from_a_data_frame_keep_their_numbers():
    frame, memory = pd.DataFrame({"loss": [1.0, 9.0, 2.0, 7.0]}), reporters.MemoryReporter()
    memory.report_all(1, {"all": frame, "worst": frame.nlargest(2, "loss")})
    assert list(memory.store["all"][0].columns) == ["loss"]
    assert memory.store["worst"][0].columns == {"index": [1, 3], "loss": [9, 7]}


@pytest.mark.oldest
def test_a_data_frame_keeps_its_labels_its_types_and_its_gaps():
    columns = {"n": [1, 2**60], "x": [0.5, np.inf], "some": pd.array([1, None]), "kind": pd.Categorical(["a", "b"])}
    frame = pd.DataFrame({**columns, "day": [datetime.datetime(2026, 1, 2), pd.NaT]}, pd.Index(["p", "q"], name="id"))
    with reporters.JSONReporter("log.jsonl") as log:
        log.report(1, "frame", frame)
        frame.loc["p", "x"] = 9
    assert reporters.read_run("log.jsonl").series("frame")[1][0].columns == {
        "id": ["p", "q"],
        "n": [1, 2**60],
        "x": [0.5, np.inf],
        "some": [1, None],
        "kind": ["a", "b"],
        "day": ["2026-01-02T00:00:00", None],
    }


def test_lists_of_strings_and_of_dicts_are_tables():
    assert stored(["a", "<b>"]).columns == {"text": ["a", "<b>"]}
    assert stored([{"a": np.float32(1)}, {"b": True}]).columns == {"a": [1.0, None], "b": [None, True]}
    assert stored(osc.Table({"a": np.array(["x"]), 2: range(1)})).columns == {"a": ["x"], "2": [0]}
    assert stored(osc.Table({"a": []})).shape == (0, 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (osc.Image(GREY * 1.0), r"values from 0 to 116, and those of float64 must lie in \[0, 1\]"),
        (osc.Image(GREY / 255 - 0.5), "from -0.5"),
        (osc.Image(GREY * np.nan), "has NaN"),
        (osc.Image(np.int32(GREY) * 3), r"\[0, 255\]"),
        (osc.Image(RGB.transpose(2, 0, 1)), "ambiguous"),
        (osc.Image(BYTES[..., 0]), "ambiguous"),
        (osc.Image(BYTES.transpose(0, 3, 1, 2)), "1, 3 or 4 channels"),
        (osc.Image(GREY[:0]), "not empty"),
        (osc.Image(np.zeros((1025, 1, 1, 1))), "the limit is 1,024"),
        (osc.Image([GREY, GREY.T]), "differ in size"),
        (osc.Image(BYTES, ["one"]), "one for each"),
        (osc.Audio([0, 1.5], 8000), r"\[-1, 1\]"),
        (osc.Audio(np.zeros((2, 100)), 8000), r"\(time, channels\)"),
        (osc.Audio(np.int32([1]), 8000), "full scale"),
        (osc.Audio([0.0], 0), "The rate"),
        (osc.Table({"a": [1], "b": []}), "differ in length"),
        (osc.Table({"a": [object()]}), "holds a object"),
        (osc.Table({"a": ["x"], "b": ["y"]}, chart="line"), "needs numbers"),
    ],
)
def test_what_would_need_a_guess_is_an_error_that_names_the_value(value, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        reporters.MemoryReporter().report(1, "name", value)
    assert "'name" in str(caught.value)


def test_an_alarm_keeps_the_pictures_before_a_fault_through_a_checkpoint():
    def scope_of(log):
        scope = osc.MetricCallback(reporter=log)
        scope.add_measurement("loss", osc.never(), lambda state: state["loss"])
        scope.add_measurement("batch", osc.never(), lambda s: {"x": osc.Image(GREY + s["n"], "a"), "y": [str(s["n"])]})
        scope.add_alarm("loss", osc.alarms.nonfinite(), before=2, capture=["batch"])
        return scope

    with reporters.JSONReporter("log.jsonl") as log:
        first, second = scope_of(log), scope_of(log)
        for step in (1, 2, 3):
            first.record(step, {"loss": 1.0, "n": step})
        second.load_state_dict(first.state_dict())
        second.record(4, {"loss": np.nan, "n": 4})
    run = reporters.read_run("log.jsonl")
    assert [(x.pixels[0, 0], x.caption) for x in run.series("batch/x")[1]] == [(2, "a"), (3, "a"), (4, "a")]
    assert [x.columns["text"] for x in run.series("batch/y")[1]] == [["2"], ["3"], ["4"]]


def media_of(state):
    [w] = osc.arrays.leaves(state["params"]).values()
    return {"image": osc.Image(w, "w"), "audio": osc.Audio(w[0], 8000), "table": osc.Table({"w": w[0], "t": ["a"] * 2})}


def train_jax(add):
    import jax
    import optax

    optimizer, w = optax.sgd(0.25), jax.numpy.ones((1, 2), "bfloat16")

    def step(w):
        loss, grads = jax.value_and_grad(jax.numpy.sum)(w)
        return w + optimizer.update(grads, optimizer.init(w), w)[0], loss

    step = add(auto.jax_step(jax.jit(step, donate_argnums=0)))
    for _ in range(3):
        w, _ = step(w)


def dense():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.25), lambda _, y: keras.ops.sum(y))
    return model


def train_keras(add):
    dense().fit(np.ones((3, 1)), np.ones(3), 1, verbose=0, callbacks=[add(auto.keras_callback())])


def train_tensorflow(add):
    import tensorflow as tf

    model = dense()

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step = add(auto.tensorflow_step(tf.function(step)))
    for _ in range(3):
        step(tf.ones((1, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("train", [train_jax, train_keras, train_tensorflow])
def test_every_adapter_gives_each_steps_own_media_compiled_or_not(train):
    def add(watching):
        for compiled in (False, True):
            watching.scope.add_measurement(str(compiled), osc.every(1), media_of, compiled=compiled)
        return watching

    with reporters.start_run("run", mlflow=False):
        train(add)
    run = reporters.read_run("run")
    for name in ("False", "True"):
        images, sounds, tables = (run.series(f"{name}/{kind}")[1] for kind in ("image", "audio", "table"))
        assert [x.pixels.tolist() for x in images] == [[[191] * 2], [[128] * 2], [[64] * 2]]
        expected = [[0.75] * 2, [0.5] * 2, [0.25] * 2]
        assert [x.samples.tolist() for x in sounds] == [x.columns["w"] for x in tables] == expected


@pytest.mark.slow
def test_a_column_of_tensorflows_strings():
    import tensorflow as tf

    assert stored(osc.Table({"a": tf.constant(["x", "é"])})).columns == {"a": ["x", "é"]}
