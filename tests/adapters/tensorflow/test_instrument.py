import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import measurements
import oscilloscope as osc
from oscilloscope.adapters.tensorflow import instrument
from tests.adapters.tensorflow.steps import Line, run
from tests.support import RATE, Recorded, descend, problem

pytestmark = pytest.mark.slow

W, XS, YS = problem()
EXPECTED = descend(W, XS, YS)
SIGNATURE = [tf.TensorSpec([None, 3]), tf.TensorSpec([None])]
MODES = {
    "eager": {"run_eagerly": True},
    "graph": {},
    "xla": {"jit_compile": True},
    "signature": {"input_signature": SIGNATURE},
}
each_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


@each_mode
def test_compiled_host_and_final_measurements(options):
    line, recorded = Line(W), Recorded().add_usual((lambda step: step % 5 == 1) | osc.at_end())
    recorded.add("host", osc.at(2), lambda s: float(np.linalg.norm(s["grads"]["w"])))
    recorded.add("in_graph", osc.every(4), lambda s: s["step"] * int(not tf.executing_eagerly()), compiled=True)
    step = instrument(line.step, recorded.scope, keep=["loss"], **options)
    kept = run(step, XS, YS)
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [1, 6, 11, 12])
    assert recorded.series("host") == pytest.approx({2: EXPECTED["grad_norm"][2]}, rel=1e-5)
    assert recorded.series("in_graph") == {4: 4, 8: 8, 12: 12}
    np.testing.assert_allclose([one["loss"] for one in kept], list(EXPECTED["loss"].values()), rtol=1e-5)
    assert line.traces == (12 if "run_eagerly" in options else 1)


def test_traces_stay_few_as_batch_sizes_vary():
    line, recorded, traces = Line(W), Recorded(), []

    def rows(state):
        traces.append(state["batch"].shape)
        return tf.shape(state["batch"])[0]

    recorded.add("rows", osc.every(1), rows, compiled=True)
    step = instrument(lambda x, y: line.step(x, y) | {"batch": x}, recorded.scope, input_signature=SIGNATURE)
    for size in range(1, 9):
        step(XS[0, :size], YS[0, :size])
    assert recorded.series("rows") == {size: size for size in range(1, 9)}
    assert (line.traces, len(traces)) == (1, 2)


def test_a_tf_function_keeps_its_options_and_python_control_flow():
    class Model(Line):
        @tf.function(input_signature=SIGNATURE, jit_compile=True)
        def compiled_step(self, x, y):
            state = self.step(x, y)
            return state | {"sign": 1 if state["loss"] > 0 else -1}

    model, recorded = Model(W), Recorded().add_usual(osc.every(6))
    recorded.add("live", osc.at(1), lambda s: s["params"]["w"] is model.w and int(s["sign"]))
    step = instrument(model.compiled_step, recorded.scope)
    run(step, XS, YS)
    step(XS[0, :2], YS[0, :2])
    recorded.assert_matches(EXPECTED, [6, 12])
    assert (recorded.series("live"), model.traces) == ({1: 1}, 1)


def test_a_decorated_method_keeps_instances_independent():
    class Trainer(Line):
        def __init__(self, w):
            super().__init__(w)
            self.recorded = Recorded().add_usual(osc.every(4))

        @instrument(scope=lambda self: self.recorded.scope, input_signature=SIGNATURE)
        def train(self, x, y):
            return self.step(x, y)

    first, second = Trainer(W), Trainer(2 * W)
    for index in range(12):
        first.train(XS[index], YS[index])
        if index < 9:
            second.train(XS[index], YS[index])
    first.recorded.assert_matches(EXPECTED, [4, 8, 12])
    second.recorded.assert_matches(descend(2 * W, XS, YS), [4, 8])


def test_variables_made_during_the_trace():
    import keras

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    optimizer, recorded = keras.optimizers.SGD(RATE), Recorded().add_usual(osc.every(6))

    @instrument(scope=recorded.scope)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((layer(x)[:, 0] - y) ** 2)
        grads = tape.gradient(loss, layer.trainable_variables)
        optimizer.apply(grads, layer.trainable_variables)
        return {"params": layer.trainable_variables, "loss": loss, "grads": grads}

    run(step, XS, YS)
    recorded.assert_matches(descend(np.ones(3), XS, YS), [6, 12])


@each_mode
def test_the_random_stream_is_that_of_the_plain_step(options):
    def train(compile_step):
        tf.random.set_seed(3)
        line = Line(W)
        # XLA ignores the global seed, so there only a generator's stream repeats, with or without the library.
        source = tf.random.Generator.from_seed(3) if "jit_compile" in options else tf.random
        run(compile_step(lambda x, y: line.step(x + source.normal(tf.shape(x)), y)), XS, YS)
        return line.w.numpy().tolist()

    scope = Recorded().add_usual(osc.every(3)).scope
    plain = (lambda step: step) if "run_eagerly" in options else (lambda step: tf.function(step, **options))
    assert train(lambda step: instrument(step, scope, **options)) == train(plain)


def test_accumulation_weights_micro_batches_by_example():
    w, total = tf.Variable(W), tf.Variable(tf.zeros(3))

    def micro_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.linalg.matvec(x, w) - y) ** 2)
        gradient = tape.gradient(loss, w)
        total.assign_add(gradient * len(x) / 8)
        if len(x) == 3:
            w.assign_sub(RATE * total)
            total.assign(tf.zeros(3))
        return {"params": w, "loss": loss, "grads": gradient, "batch": x}

    recorded = Recorded().add_usual(osc.every(5) | osc.at_end())
    recorded.add("inputs", osc.at(2), measurements.value("batch"))
    step = instrument(micro_step, recorded.scope, accumulation_steps=2)
    for x, y in zip(XS, YS, strict=True):
        run(step, [x[:5], x[5:]], [y[:5], y[5:]])
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [5, 10, 12])
    np.testing.assert_array_equal(recorded.series("inputs")[2], XS[1])


def test_sparse_gradients_accumulate():
    table, recorded = tf.Variable(tf.ones([5, 1])), Recorded()
    recorded.add("norm", osc.every(1), measurements.norm("grads"))

    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.gather(table, rows))
        return {"grads": tape.gradient(loss, table)}

    step = instrument(step, recorded.scope, accumulation_steps=2)
    step(tf.constant([0, 0])), step(tf.constant([0, 1]))
    assert recorded.series("norm") == pytest.approx({1: np.hypot(0.75, 0.25)})


def test_dropping_model_and_step_frees_the_variables_while_the_scope_lives():
    line, recorded = Line(W), Recorded().add_usual(osc.every(2))
    recorded.add("host", osc.every(2), measurements.norm("params"), compiled=False)
    step = instrument(line.step, recorded.scope)
    run(step, XS, YS)
    variable = weakref.ref(line.w)
    del line, step
    gc.collect()
    assert (variable(), recorded.scope.last_step) == (None, 12)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_exception_arrives_as_itself(compiled):
    error = LookupError("mine")

    def broken(state):
        raise error

    recorded = Recorded().add_usual(osc.every(1))
    recorded.add("broken", osc.at(2), broken, compiled=compiled)
    with pytest.raises(LookupError) as caught:
        run(instrument(Line(W).step, recorded.scope), XS, YS)
    assert caught.value is error
    recorded.assert_matches(EXPECTED, [1, 2])


def test_values_are_snapshots_and_steps_may_be_tensors():
    recorded, variable = Recorded(), tf.Variable([1.0, 2.0], dtype=tf.bfloat16)
    with osc.BackgroundReporter(recorded.memory) as reporter:
        reporter.report_all(tf.Variable(3), {"v": variable, "text": tf.constant("é")})
        variable.assign([0.0, 0.0])
    assert (recorded.series("v")[3].tolist(), recorded.series("text")) == ([1, 2], {3: "é"})


def test_misuse():
    scope = osc.MetricCallback()
    scope.add_measurement("m", osc.every(1), lambda s: s["x"])
    with pytest.raises(TypeError, match="use Probe"):
        tf.function(instrument(Line(W).step, scope))(XS[0], YS[0])
    with pytest.raises(TypeError, match="as a mapping"):
        instrument(lambda: tf.constant(1), scope)()
    with pytest.raises(TypeError, match="'m' is a tracer or symbolic tensor"):
        tf.function(lambda x: scope.record(1, {"x": x}), autograph=False)(tf.ones(1))
    with pytest.raises(TypeError, match="'m' is sparse"):
        scope.record(1, {"x": tf.IndexedSlices(tf.ones([1, 1]), tf.constant([0]))})


def test_spellings_of_one_call_share_a_trace():
    class Model(Line):
        @tf.function(input_signature=SIGNATURE)
        def compiled_step(self, x, y):
            return self.step(x, y)

    line, model, scope = Line(W), Model(W), osc.MetricCallback()
    step = instrument(lambda x, y, training=True: line.step(x, y), scope)
    step(XS[0], YS[0]), step(XS[0], YS[0], True), step(XS[0], y=YS[0], training=True)
    model.compiled_step(XS[0], YS[0])
    instrument(model.compiled_step, scope)(y=YS[1], x=XS[1])
    assert line.traces == 1
    np.testing.assert_allclose(model.w, EXPECTED["weights"][2], rtol=1e-5)


def test_ending_partway_through_an_update_measures_the_last_whole_one():
    recorded = Recorded()
    recorded.add("loss", osc.at_end(), measurements.value("loss"))
    step = instrument(lambda x: {"loss": tf.reduce_mean(x)}, recorded.scope, accumulation_steps=4)
    for batch in range(10):
        step(tf.fill([2], float(batch)))
    recorded.scope.finish()
    assert recorded.series("loss") == {2: 5.5}


def test_the_weights_can_be_measured_after_the_step_itself_fails():
    recorded = Recorded().add_usual(osc.at_end())
    step = instrument(Line(W).step, recorded.scope)
    step(XS[0], YS[0])
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        step(XS[1, :, :2], YS[1])
    with pytest.raises(KeyError, match="that step failed"):
        recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [1], names=["weight_norm"])


def test_defaults_are_read_on_every_call():
    settings = {"scale": 1.0}

    def train_step(batch, settings=settings, *, offset=tf.constant(0.5)):  # noqa: B008
        return {"loss": batch[0] * settings["scale"] + offset}

    recorded = Recorded()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    step = instrument(train_step, recorded.scope)
    for settings["scale"] in (1.0, 1.0, 1.0, 2.0, 2.0, 2.0):
        step((tf.constant(3.0), tf.constant(0.0)))
    assert list(recorded.series("loss").values()) == [3.5] * 3 + [6.5] * 3


def test_a_measurement_that_fails_inside_the_graph_costs_those_of_its_call_nothing():
    recorded = Recorded(on_error="warn")
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    recorded.add("checked", osc.every(1), lambda s: tf.debugging.check_numerics(1 / s["loss"], "zero"), compiled=True)
    recorded.add("text", osc.every(1), lambda s: "fixed", compiled=True)
    step = instrument(lambda x: {"loss": x}, recorded.scope)
    for x in (2.0, 1.0, 0.0, 4.0):
        step(tf.constant(x))
    assert recorded.series("loss") == {1: 2, 2: 1, 3: 0, 4: 4}
    assert recorded.series("checked") == {1: 0.5, 2: 1, 4: 0.25}
    assert (recorded.steps("text"), dict(recorded.scope.failures)) == ([1, 2, 3, 4], {"checked": 1})


def test_a_measurement_that_changes_a_container_of_the_state_changes_no_other():
    recorded = Recorded()
    recorded.add("head", osc.every(1), lambda state: state["grads"].pop("head"), compiled=True)
    recorded.add("norm", osc.every(1), measurements.norm("grads"))
    instrument(lambda x: {"grads": {"body": 3 * x, "head": 4 * x}}, recorded.scope)(tf.constant(1.0))
    assert (recorded.series("head"), recorded.series("norm")) == ({1: 4}, {1: 5})


@pytest.mark.oldest
def test_rare_traces_are_not_taken_for_frequent_retracing(caplog):
    step = instrument(tf.function(lambda x: {"loss": tf.reduce_sum(x)}, autograph=False), Recorded().scope)
    for rank in range(8):
        for _ in range(12):
            step(tf.ones([1] * rank))
    assert "retracing" not in caplog.text
