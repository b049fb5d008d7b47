"""`watch` on tape loops, against the same training in NumPy."""

import gc
import subprocess
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.tensorflow import instrument, watch
from tests.adapters.keras import support
from tests.adapters.keras.reference import RATE, WEIGHTS, batches, loss_and_grads, norm, train, train_in_turns
from tests.adapters.keras.support import KEYS, assert_close, assert_recorded, assert_unavailable

pytestmark = pytest.mark.slow

DATA = batches(4)
EXPECTED = train(DATA)
SIGNATURE = [tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2])]


def around(step):
    return lambda x, y: step(x, y)


MODES = {
    "eager": lambda step: step,
    "graph": tf.function,
    "xla": tf.function(jit_compile=True),
    "signature": tf.function(input_signature=SIGNATURE),
    "graph in python": lambda step: around(tf.function(step)),
    "graph in graph": lambda step: tf.function(around(tf.function(step))),
}


def modes(*names):
    return pytest.mark.parametrize("compile_", [MODES[name] for name in names or MODES], ids=names or list(MODES))


def tape_step(optimizer=None):
    model, optimizer = support.network(), optimizer or keras.optimizers.SGD(RATE)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply_gradients(zip(tape.gradient(scaled, model.weights), model.weights, strict=True))
        return loss

    return step


def run(step, data=DATA):
    return [step(*map(tf.constant, batch)) for batch in data]


@pytest.mark.oldest
@modes()
def test_every_entry_on_the_first_a_later_and_the_last_step(compile_):
    scope = support.watch(osc.at(1, 4) | osc.at_end())
    step = watch(compile_(tape_step()), scope)
    assert_close(run(step), [state["loss"] for state in EXPECTED.values()])
    scope.finish()
    assert_recorded(scope, EXPECTED, [1, 4, 6])


@modes("eager", "graph")
def test_a_measurement_only_at_the_end_gets_the_updates(compile_):
    step = watch(compile_(tape_step()), scope := support.watch(osc.at_end()))
    run(step)
    scope.finish()
    assert_recorded(scope, EXPECTED, [6])


def test_the_weights_are_copied_only_for_a_measurement_that_reads_updates():
    scope = support.watch(osc.every(1) | osc.at_end(), ["loss"])
    for key in KEYS[1:]:
        scope.add_measurement(key, osc.at(99), measurements.value(key))
    step = watch(tf.function(tape_step()), scope)
    run(step)
    assert_unavailable(scope, "updates", "was not kept")
    scope.record(measurement_list=["grads", "params", "learning_rate"])
    assert_recorded(scope, EXPECTED, [6], ["grads", "params", "learning_rate"])


@pytest.mark.parametrize("scaling", ["dynamic", "fixed"])
def test_gradients_are_unscaled_and_unclipped_and_the_rate_follows_its_schedule(scaling):
    rate = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)
    optimizer = keras.optimizers.SGD(rate, global_clipnorm=0.01, loss_scale_factor=64.0, name="descent")
    if scaling == "dynamic":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 8.0, dynamic_growth_steps=1)
    scope = support.watch(keys=[*KEYS, "learning_rates"])
    run(watch(tf.function(tape_step(optimizer)), scope), DATA[:3])
    values, weights = scope.reporter.values, WEIGHTS
    for step in (1, 2, 3):
        assert_close(values["grads"][step], loss_and_grads(weights, *DATA[step - 1])[1])
        assert_close(values["learning_rates"][step], {"descent": RATE / 2 ** (step - 1)})
        assert_close(norm(values["updates"][step]), 0.01 * RATE / 2 ** (step - 1), 1e-3)
        weights = values["params"][step]


@pytest.mark.oldest
@modes("eager", "graph", "graph in python")
def test_an_optimizer_that_accumulates_makes_one_step_of_several_calls(compile_):
    data = batches(10) * 2
    scope = support.watch(osc.at(1) | osc.at_end())
    scope.add_measurement("x", osc.at(1), lambda state: state["batch"][0])
    optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=2)
    step = watch(compile_(tape_step(optimizer)), scope, batch=["x", "y"])
    run(step, data)
    scope.finish()
    assert_recorded(scope, train(data, parts=2), [1, 3])
    assert_close(scope.reporter.values["x"][1], np.concatenate([x for x, _ in data[:2]]))


def test_accumulation_leaves_out_a_call_that_loss_scaling_withheld():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2))
    bad = (DATA[0][0] * np.nan, DATA[0][1])
    run(watch(tf.function(tape_step(optimizer)), scope := support.watch()), [DATA[0], bad, *DATA[1:]])
    assert_recorded(scope, train(DATA, parts=2))


def test_calls_that_overflow_make_an_attempted_update_in_the_middle_of_another():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2))
    bad = (DATA[0][0] * np.nan, DATA[0][1])
    scope = support.watch(osc.at(3, 4))
    scope.add_measurement("attempted", osc.at(2), measurements.value("loss"))
    run(watch(tf.function(tape_step(optimizer)), scope), [*DATA[:3], bad, bad, *DATA[3:]])
    assert np.isnan(scope.reporter.values["attempted"][2])
    assert_recorded(scope, {step + 1: state for step, state in train(DATA, parts=2).items()}, [3, 4])


def test_updates_follow_an_optimizer_that_was_moved_between_two_calls():
    plain = tape_step(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2))
    step = watch(plain, scope := support.watch(on_error="warn"))
    run(step, DATA[:2])
    run(plain, DATA[2:3])
    run(step, DATA[3:])
    assert_recorded(scope, train(DATA, parts=2), [1, 3], ["loss", "grads"])


def test_an_update_that_began_before_watch_has_no_loss_or_gradient():
    step = tape_step(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2))
    run(step, DATA[:1])
    run(watch(step, scope := support.watch(on_error="warn")), DATA[1:])
    assert_recorded(scope, train(DATA, parts=2), [2, 3], ["loss", "grads"])
    assert_recorded(scope, train(DATA, parts=2), keys=["params"])


@pytest.mark.parametrize("told", [True, False])
def test_a_step_that_accumulates_by_itself(told):
    model, optimizer = support.network(), keras.optimizers.SGD(RATE)
    sums = [tf.Variable(tf.zeros(weight.shape)) for weight in model.weights]

    @tf.function
    def step(x, y, applies):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        for total, grad in zip(sums, tape.gradient(loss, model.weights)):  # noqa: B905
            total.assign_add(grad / 2)
        if applies:
            optimizer.apply(sums, model.weights)
            for total in sums:
                total.assign(0 * total)
        return loss

    data = [(*batch, index % 2 == 1) for index, batch in enumerate(DATA)]
    if told:
        run(watch(step, scope := support.watch(), accumulation_steps=2), data)
        assert_recorded(scope, train(DATA, parts=2))
    else:
        with pytest.raises(KeyError, match="accumulation_steps="):
            run(watch(step, support.watch(keys=["grads"])), data)


def test_a_sparse_gradient_stays_sparse():
    table, optimizer = keras.layers.Embedding(5, 1, name="table"), keras.optimizers.SGD(RATE)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(table(ids))
        optimizer.apply(tape.gradient(loss, table.weights), table.weights)

    scope = support.watch(keys=[])
    scope.add_measurement("norm", osc.at(1), measurements.norm("grads"))
    scope.add_measurement("kind", osc.at(1), lambda state: type(state["grads"]["table/embeddings"]).__name__)
    assert watch(step, scope)(tf.constant([1, 1, 1, 3])) is None
    assert scope.reporter.values == {"norm": {1: pytest.approx(10**0.5)}, "kind": {1: "IndexedSlices"}}


@pytest.mark.oldest
@pytest.mark.parametrize("loop", [range, tf.range])
@modes("eager", "graph")
def test_two_optimizers_of_which_one_is_applied_three_times(compile_, loop):
    model = support.network()
    optimizers = {"hidden": keras.optimizers.SGD(0.2, name="sgd"), "out": keras.optimizers.SGD(0.1, name="sgd")}

    def update(name, x, y):
        weights = model.get_layer(name).weights
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizers[name].apply(tape.gradient(loss, weights), weights)

    def step(x, y):
        for _ in loop(3):
            update("hidden", x, y)
        update("out", x, y)

    scope = support.watch(keys=["grads", "updates", "params", "learning_rates"])
    scope.add_measurement("learning_rate", osc.never(), measurements.value("learning_rate"))
    watched = watch(compile_(step), scope)
    run(watched, DATA[:2])
    assert_recorded(scope, train_in_turns(DATA[:2], 3), keys=["grads", "updates", "params"])
    assert_close(scope.reporter.values["learning_rates"][2], {"sgd": 0.2, "sgd.2": 0.1})
    assert_unavailable(scope, "learning_rate", "Read 'learning_rates'")


@pytest.mark.parametrize("flag", [bool, tf.constant])
def test_a_weight_that_a_step_does_not_update_has_no_gradient_on_it(flag):
    a, b = tf.Variable(1.0), tf.Variable(1.0)
    first, second = keras.optimizers.SGD(0.5, name="first"), keras.optimizers.SGD(0.25, name="second")

    @tf.function
    def step(both):
        first.apply([a * 1], [a])
        if both:
            second.apply([b * 1], [b])

    watched = watch(step, scope := support.watch(keys=["grads", "updates", "learning_rates"]))
    for both in (False, True, False):
        watched(flag(both))
    values = scope.reporter.values
    assert values["grads"] == {1: {"Variable": 1}, 2: {"Variable": 0.5, "Variable.2": 1}, 3: {"Variable": 0.25}}
    assert values["updates"][2] == {"Variable": -0.25, "Variable.2": -0.25}
    assert values["learning_rates"][3] == {"first": 0.5}


def test_it_returns_what_the_function_does_and_names_its_arguments():
    w, optimizer = keras.Variable(2.0, name="w"), keras.optimizers.SGD(0.5, momentum=0.5, name="sgd")

    @tf.function
    def step(batch, *, scale=3.0):
        optimizer.apply([batch["x"] * scale], [w])
        return w, {"loss": batch["x"] + 1, "count": 7, "none": None}

    scope = support.watch(keys=["loss", "batch", "args", "opt_state"])
    scope.add_measurement("count", osc.at(1), lambda state: state["outputs"][1]["count"])
    weight, logs = watch(step, scope)(batch={"x": tf.constant(1.0)})
    assert all(isinstance(x, tf.Tensor) for x in (weight, logs["count"]))
    assert (weight, logs) == (0.5, {"loss": 2, "count": 7, "none": None})
    values = {name: points[1] for name, points in scope.reporter.values.items()}
    assert values.pop("opt_state") == {"sgd/iteration": 1, "sgd/learning_rate": 0.5, "sgd/w_momentum": -1.5}
    assert values == {"loss": 2, "batch": {"x": 1}, "args": {"batch": {"x": 1}, "scale": 3}, "count": 7}


@pytest.mark.oldest
@pytest.mark.parametrize("bound", [False, True])
def test_a_method_keeps_its_options_and_its_control_flow(bound):
    scope = support.watch()

    class Trainer:
        def __init__(self):
            self.inner = tape_step()

        @tf.function(input_signature=SIGNATURE)
        def step(self, x, y):
            assert x.shape[0] is None
            if tf.size(x) == 0:
                x = x + 1
            return self.inner(x, y)

        if not bound:
            step = watch(step, scope)

    trainer = Trainer()
    run(watch(trainer.step, scope) if bound else trainer.step)
    assert_recorded(scope, EXPECTED)


@pytest.mark.oldest
@modes("eager", "graph", "xla")
def test_random_numbers_and_weights_are_the_unwatched_steps(compile_):
    def train_with(attach):
        keras.utils.set_random_seed(3)
        layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        model, optimizer = keras.Sequential([*layers, keras.layers.Dense(2)]), keras.optimizers.Adam(0.01)

        def step(x, y):
            with tf.GradientTape() as tape:
                noise = tf.random.normal(tf.shape(x)) if compile_ is not MODES["xla"] else 0
                loss = tf.reduce_mean((model(x + noise, training=True) - y) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        return [*run(attach(compile_(step))), *model.get_weights()]

    scope = support.watch(osc.at(1, 3, 4))
    for ours, theirs in zip(train_with(lambda step: watch(step, scope)), train_with(lambda step: step), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert scope.reporter.steps["updates"] == [1, 3, 4]


def test_a_seeded_stream_that_has_begun_goes_on():
    def make():
        tf.random.set_seed(1)
        return tf.function(lambda: tf.random.normal([]))

    plain, step = make(), make()
    expected = [float(plain()) for _ in range(3)]
    first = float(step())
    watched = watch(step, scope := support.watch(keys=["loss"]))
    scope.add_measurement("grads", osc.never(), measurements.value("grads"))
    assert [first, float(watched()), float(watched())] == expected
    assert scope.reporter.values["loss"] == {1: expected[1], 2: expected[2]}
    assert_unavailable(scope, "grads", "before its first call")


@pytest.mark.parametrize("kind", ["current", "legacy", "scaled"])
def test_optimizers_of_keras_2(kind):
    import tf_keras

    w = tf.Variable(1.0, name="w")
    rate = tf_keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    optimizer = (tf_keras.optimizers.legacy if kind == "legacy" else tf_keras.optimizers).SGD(rate)
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(optimizer) if kind == "scaled" else optimizer
    scope = support.watch(keys=KEYS[1:])
    step = watch(tf.function(lambda: optimizer.minimize(lambda: w**2 / 2, [w]) is None), scope)
    step(), step()
    second = {key: points[2] for key, points in scope.reporter.values.items()}
    assert second == {"grads": {"w": 0.5}, "updates": {"w": -0.125}, "params": {"w": 0.375}, "learning_rate": 0.25}


@pytest.mark.parametrize("name", ["accuracy", "train_acc", "top1", "lr", "grad_norm", "PPL"])
def test_an_only_scalar_whose_name_says_otherwise_is_not_the_loss(name):
    watch(lambda x: {name: x}, scope := support.watch(osc.never(), ["loss"]))(tf.constant(0.5))
    assert_unavailable(scope, "loss", f"no loss.*loss='{name}'")
    watch(lambda x: {name: x}, scope := support.watch(keys=["loss"]), loss=name)(tf.constant(0.5))
    assert scope.reporter.values == {"loss": {1: 0.5}}


@pytest.mark.parametrize("name", ["mse", "iou_loss", "normalized_error", "accumulated"])
def test_an_only_scalar_of_any_other_name_is(name):
    watch(lambda x: {name: x}, scope := support.watch(keys=["loss"]))(tf.constant(0.5))
    assert scope.reporter.values == {"loss": {1: 0.5}}


def test_what_cannot_be_had_names_the_option():
    step = watch(lambda x: (x, 2 * x), scope := support.watch(osc.never(), ["loss", "batch", "grads", "params"]))
    step(tf.constant(1.0))
    assert_unavailable(scope, "loss", "several candidates.*loss=")
    assert_unavailable(scope, "batch", "batch=")
    for key in ("grads", "params"):
        assert_unavailable(scope, key, "no Keras optimizer.*`instrument`")
    for loss in (1, lambda outputs: outputs[1]):
        watch(lambda x: (x, 2 * x), scope := support.watch(keys=["loss", "batch"]), loss=loss, batch="x")(1.0)
        assert scope.reporter.values == {"loss": {1: 2}, "batch": {1: 1}}


def test_a_step_that_is_given_its_weights_and_its_optimizer():
    w, optimizer = tf.Variable(1.0, name="w"), keras.optimizers.SGD(0.5)
    step = tf.function(lambda optimizer, w: optimizer.apply([w * 1], [w]))
    watch(step, scope := support.watch(keys=["grads", "params"]))(optimizer, w)
    assert scope.reporter.values == {"grads": {1: {"w": 1}}, "params": {1: {"w": 0.5}}}


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_instrument_names_lists_of_variables_on_request(options):
    model, unused = support.network(), keras.Variable(1.0, name="unused")

    def step(x, y, order=1):
        weights = [*model.weights, unused]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        return {"params": weights, "grads": tape.gradient(loss, weights)[::order], "head": model.layers[-1].weights}

    scope = support.watch(keys=["grads", "params", "head"])
    named = instrument(step, scope, name_weights=True, **options)
    run(named, DATA[:1])
    assert_recorded(scope, EXPECTED, [1], ["grads"])
    assert list(scope.reporter.values["params"][1]) == [*WEIGHTS, "unused"]
    assert list(scope.reporter.values["head"][1]) == ["out/kernel", "out/bias"]
    with pytest.raises(ValueError, match="'grads' cannot be named"):
        named(*DATA[0], order=-1)
    with pytest.raises(ValueError, match="its list of variables"):
        instrument(lambda: {"loss": tf.ones([])}, scope, name_weights=True, **options)()


def test_bad_arguments_are_refused():
    scope = support.watch()
    with pytest.raises(TypeError, match="callable"):
        watch(None, scope)
    with pytest.raises(TypeError, match="MetricCallback"):
        watch(tape_step(), {})
    with pytest.raises(ValueError, match="no argument of the step"):
        watch(tape_step(), scope, batch="z")
    with pytest.raises(TypeError, match="loss must be"):
        watch(tape_step(), scope, loss=1.5)
    with pytest.raises(TypeError, match="outermost function"):
        run(tf.function(watch(tape_step(), scope)))


def test_a_step_that_fails_is_not_counted_and_leaves_no_hook():
    apply = keras.Optimizer.apply
    step = watch(tape_step(), scope := support.watch(), start_step=0)
    with pytest.raises(ValueError):
        step(tf.zeros([4, 9]), tf.zeros([4, 2]))
    run(step)
    assert_recorded(scope, EXPECTED)
    assert keras.Optimizer.apply is apply


def test_the_scope_does_not_keep_the_optimizer_alive():
    optimizer, scope = keras.optimizers.SGD(RATE), support.watch(keys=["loss"])
    run(watch(tf.function(tape_step(optimizer)), scope), DATA[:1])
    held = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert held() is None


@pytest.mark.oldest
def test_a_step_that_runs_on_two_replicas():
    done = subprocess.run(
        [sys.executable, "-m", "tests.adapters.tensorflow.mirrored"], capture_output=True, text=True, cwd=support.ROOT
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert done.stdout.count("agrees") == 4


def test_a_measurement_that_only_picks_a_scalar_needs_no_graph_after_its_first_step():
    memory, calls = reporters.MemoryReporter(), {"picked": [], "doubled": []}

    def noting(name, function):
        return lambda state: calls[name].append(tf.executing_eagerly()) or function(state["loss"])

    scope = osc.MetricCallback(reporter=memory)
    scope.add_measurement("picked", osc.every(1), noting("picked", lambda x: x), compiled=True)
    scope.add_measurement("doubled", osc.every(2), noting("doubled", lambda x: 2 * x), compiled=True)
    step = watch(tf.function(lambda x: x * x), scope)
    for x in (1.0, 2.0, 3.0, 4.0):
        step(tf.constant(x))
    assert (memory.store["picked"], memory.store["doubled"]) == ([1, 4, 9, 16], [8, 32])
    assert (sum(calls["picked"]), sum(calls["doubled"])) == (3, 0)


@modes("graph", "xla")
@pytest.mark.oldest
@pytest.mark.parametrize("accumulation", [None, 2])
def test_each_of_many_gradients_keeps_its_name_and_value(compile_, accumulation):
    weights = [keras.Variable(np.ones(size, "float32"), name=f"w{size}") for size in range(1, 41)]
    optimizer, store = keras.optimizers.SGD(0.5, gradient_accumulation_steps=accumulation), {}

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = sum(w.shape[0] * tf.reduce_sum(w) for w in weights) * tf.reduce_mean(batch)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    scope = osc.MetricCallback(reporter=reporters.MemoryReporter(store))
    scope.add_measurement("grads", osc.at(2) | osc.at_end(), lambda s: {k: x[-1] for k, x in s["grads"].items()})
    step = watch(compile_(train_step), scope)
    for number in (1.0, 2.0, 3.0):
        for _ in range(accumulation or 1):
            step(tf.fill([2], number))
    scope.finish()
    assert store == {f"grads/w{size}": [2 * size, 3 * size] for size in range(1, 41)}


@modes("eager", "graph")
def test_under_accumulation_returned_metrics_are_averaged(compile_):
    inner, store = tape_step(keras.optimizers.SGD(RATE, gradient_accumulation_steps=2)), {}
    scope = osc.MetricCallback(reporter=reporters.MemoryReporter(store))
    scope.add_measurement("hits", osc.at(1) | osc.at_last_step(), measurements.value("outputs/hits"))
    step = watch(compile_(lambda x, y: {"loss": inner(x, y), "hits": tf.reduce_mean(y)}), scope, batch=["x", "y"])
    for rows, hit in [(2, 1.0), (6, 0.0), (2, 0.0), (2, 1.0)]:
        step(tf.ones((rows, 3)), tf.fill((rows, 2), hit))
    scope.finish()
    assert store["hits"] == pytest.approx([2 / 8, 2 / 4])


@modes("graph", "xla")
def test_a_known_trace_gets_each_part_of_a_nested_batch_in_its_own_place(compile_):
    weight, optimizer = keras.Variable(0.0, name="w"), keras.optimizers.SGD(1.0)

    def train_step(batch, negates):
        with tf.GradientTape() as tape:
            digits = 1000 * batch["z"] + 100 * batch["a"][1] + 10 * batch["a"][0]["y"] + batch["a"][0]["b"]
            loss = weight * (-digits if negates else digits)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])
        return loss

    store = {}
    scope = osc.MetricCallback(reporter=reporters.MemoryReporter(store))
    scope.add_measurement("grad", osc.every(1), measurements.value("grads/w"))
    step = watch(compile_(train_step), scope)
    one, two, three, four = map(tf.constant, (1.0, 2.0, 3.0, 4.0))
    for _ in range(4):
        step({"z": one, "mask": None, "a": [{"y": three, "b": four}, two]}, False)
        step({"a": [{"b": one, "y": two}, two], "z": four, "mask": None}, True)
    assert store["grad"] == [1234, -4221] * 4
    assert weight.numpy() == 4 * (4221 - 1234)


def test_measurements_that_read_different_entries_do_not_each_start_the_trace_again():
    traced, store = [], {}

    def largest(key):
        def measure(state):
            value = tf.reduce_max([tf.reduce_max(x) for x in state[key].values()])
            traced.append(key)
            return value

        return measure

    scope = osc.MetricCallback(reporter=reporters.MemoryReporter(store))
    for key in ("grads", "params", "updates"):
        scope.add_measurement(key, osc.every(1), largest(key), compiled=True)
    weight, optimizer = keras.Variable(5.0, name="w"), keras.optimizers.SGD(0.5)

    @tf.function
    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = weight * batch
        optimizer.apply(tape.gradient(loss, [weight]), [weight])
        return loss

    watch(train_step, scope)(tf.constant(2.0))
    assert store == {"grads": [2], "params": [4], "updates": [-1]}
    assert traced == ["grads", "params", "updates"]
