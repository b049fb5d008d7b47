"""`auto` around a JAX or TensorFlow step, on the problem of `tests.loops`."""

import itertools
from pathlib import Path

import pytest

import oscilloscope as osc
import reporters
from oscilloscope import auto
from tests import loops
from tests.auto.test_keras import series
from tests.processes import run_script

pytestmark = pytest.mark.slow


def jax_training(returns_loss=True, rate=1 - loops.DECAY, **options):
    """Returns the watched step, and a function that calls it a number of times."""
    import jax
    import jax.numpy as jnp
    import optax
    from flax.training.train_state import TrainState

    @jax.jit
    def train_step(state):
        loss, grads = jax.value_and_grad(lambda params: osc.tap("out", params["w"])[0] ** 2 / 2)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss, "double": 2 * loss} if returns_loss else None

    step = auto.jax_step(train_step, **options)
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(1)}, tx=optax.sgd(rate))

    def train(steps):
        nonlocal state
        for _ in range(steps):
            state, _ = step(state)

    return step, train


def tensorflow_training(returns_loss=True, rate=1 - loops.DECAY, **options):
    import keras
    import tensorflow as tf

    w, optimizer = keras.Variable([1.0], name="w"), keras.optimizers.SGD(rate)

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = osc.tap("out", w * 1)[0] ** 2 / 2
        optimizer.apply_gradients(zip(tape.gradient(loss, [w]), [w], strict=True))
        return {"loss": loss, "double": 2 * loss} if returns_loss else None

    step = auto.tensorflow_step(train_step, **options)
    return step, lambda steps: [step() for _ in range(steps)]


both = pytest.mark.parametrize("training", [jax_training, tensorflow_training])


def losses(steps):
    return pytest.approx({step: loops.loss(step) for step in steps}, rel=1e-4)


@both
@pytest.mark.oldest
def test_the_panel_has_the_true_numbers_and_the_last_step(training):
    step, train = training(mlflow=False)
    train(103)
    step.close()
    log = reporters.read_run(step.run.directory)
    steps = [*range(1, 51), *range(52, 103, 2), 103]
    assert (log.status, series(log, "loss")) == ("finished", losses(steps))
    assert series(log, "outputs/double")[103] == pytest.approx(2 * loops.loss(103), rel=1e-4)
    for name in ("grad_norm", "layer_grad_norm/w", "layer_activation_rms/out"):
        assert series(log, name)[100] == pytest.approx(loops.weight(99), rel=1e-4)
    assert series(log, "param_norm")[103] == pytest.approx(loops.weight(103), rel=1e-4)
    assert series(log, "update_ratio")[100] == pytest.approx(0.01, rel=0.02)
    assert series(log, "layer_dead_units/out")[100] == 0
    assert {"steps_per_second", "system/memory_bytes"} <= set(log.names)


@both
def test_an_enclosing_run_gets_the_last_step_as_it_closes(training):
    with reporters.start_run("mine", mlflow=False):
        training()[1](101)
    assert series(reporters.read_run("mine"), "loss") == losses([*range(1, 51), *range(52, 101, 2), 101])


def test_two_steps_side_by_side_in_one_run_keep_their_own_series():
    with reporters.start_run("mine", mlflow=False):
        trainings = [jax_training()[1], jax_training()[1]]
        for train in itertools.islice(itertools.cycle(trainings), 6):
            train(1)
    log = reporters.read_run("mine")
    assert (series(log, "loss"), series(log, "train_step/loss")) == (losses([1, 2, 3]), losses([1, 2, 3]))


def test_each_trial_of_a_sweep_has_a_run_which_the_next_closes():
    first, train_first = jax_training(mlflow=False)
    train_first(2)
    second, train_second = jax_training(mlflow=False)
    assert reporters.read_run(first.run.directory).status == "finished"
    train_second(3)
    train_first(1)
    first.close(), second.close()
    found = [series(reporters.read_run(step.run.directory), "loss") for step in (first, second)]
    assert found == [losses([1, 2, 3])] * 2 and len(list(Path("runs").iterdir())) == 2


def test_what_a_step_cannot_supply_is_named_once_and_the_rest_is_recorded(caplog):
    import jax

    step = auto.jax_step(jax.jit(lambda w: (w * loops.DECAY, w[0] ** 2 / 2)), mlflow=False)
    w = jax.numpy.ones(1)
    for _ in range(30):
        w, _ = step(w)
    step.close()
    assert series(reporters.read_run(step.run.directory), "loss") == losses(range(1, 31))
    first, second = [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
    assert "observe" in first and "osc.tap" in second


@pytest.mark.parametrize(("ending", "status"), [("", "finished"), ("1 / 0", "failed")])
def test_the_end_of_the_process_records_the_last_step(ending, status):
    source = "from tests.auto.test_steps import jax_training\njax_training(directory='run', mlflow=False)[1](101)\n"
    run_script(source + ending, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    log = reporters.read_run("run")
    assert (log.status, series(log, "loss")) == (status, losses([*range(1, 51), *range(52, 101, 2), 101]))


def test_a_run_can_be_closed_and_continued_many_times():
    step, train = jax_training(mlflow=False)
    for _ in range(25):
        train(1)
        step.close()
    assert series(reporters.read_run(step.run.directory), "loss") == losses(range(1, 26))


@both
def test_without_a_loss_one_warning_says_so_and_the_alarm_watches_the_gradients(training, caplog):
    step, train = training(returns_loss=False, rate=1e10, mlflow=False)
    train(8)
    step.close()
    # The gradient is the weight, which grows by 1e10 a step, and so leaves float32 in the fourth update.
    [event] = reporters.read_run(step.run.directory).events
    assert (event["step"], event["name"]) == (5, "alarm/layer_grad_norm/nonfinite")
    gap, _ = [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
    assert "Return the loss, or pass loss=" in gap and "watches the gradients" in gap


@pytest.mark.parametrize("action", ["warn", lambda event: None])
def test_an_added_alarm_on_the_loss_tells_of_a_fault_once(action, caplog):
    step, train = jax_training(rate=1e10, mlflow=False)
    step.scope.add_alarm("loss", osc.alarms.nonfinite(), action=action)
    train(8)
    step.close()
    # The weight grows by 1e10 a step, so its square leaves float32 after two updates.
    events = reporters.read_run(step.run.directory).events
    assert [event["step"] for event in events if event["name"] == "alarm/loss/nonfinite"] == [3]
    assert caplog.text.count("'alarm/loss/nonfinite' at step 3") == 1


def test_the_alarm_still_moves_to_the_gradients_once_a_measurement_that_it_captures_is_removed():
    step, train = jax_training(returns_loss=False, rate=1e10, mlflow=False)
    step.scope.remove_measurement("outputs")
    train(8)
    step.close()
    [event] = reporters.read_run(step.run.directory).events
    assert (event["step"], event["name"]) == (5, "alarm/layer_grad_norm/nonfinite")


def test_a_watched_step_still_has_what_a_compiled_function_has():
    import jax

    assert "multiply" in auto.jax_step(jax.jit(lambda x: x * x), mlflow=False).lower(1.0).as_text()


def test_an_activation_that_cannot_be_had_is_named_and_costs_the_others_nothing(caplog):
    import jax

    @jax.jit
    def train_step(x):
        looped = jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: osc.tap("looped", 2 * y + 1), x)
        return osc.tap("out", jax.nn.relu(x)).sum() + looped.sum()

    step = auto.jax_step(train_step, mlflow=False)
    for _ in range(3):
        step(jax.numpy.array([[3.0, -1.0, 4.0, 0.0]]))
    step.close()
    log = reporters.read_run(step.run.directory)
    assert (series(log, "layer_activation_rms/out")[3], series(log, "layer_dead_units/out")[3]) == (2.5, 0.5)
    assert caplog.text.count("['looped']") == 1


def test_a_recurrent_cell_does_not_get_a_series_for_each_time_step(caplog):
    import jax

    def repeated(name, x, length):
        return jax.lax.scan(lambda h, _: (osc.tap(name, -h), None), x, length=length)[0]

    step = auto.jax_step(jax.jit(lambda x: repeated("block", repeated("cell", x, 500), 2).sum()), mlflow=False)
    for _ in range(2):
        step(jax.numpy.ones((2, 3)))
    step.close()
    names = [x.partition("/")[2] for x in reporters.read_run(step.run.directory).names if "activation_rms" in x]
    assert names == ["block/0", "block/1"] and caplog.text.count("one of 500 runs") == 1


def test_the_rms_of_attention_logits_leaves_out_their_mask_and_that_of_anything_else_nothing():
    import jax

    @jax.jit
    def train_step(x):
        masked = jax.numpy.where(x == 0, -1e9, x)
        osc.tap("block", {"attention_logits": masked, "out": masked, "score": 2})
        return x.sum()

    step = auto.jax_step(train_step, mlflow=False)
    step(jax.numpy.array([[1.0, 0.0], [-7.0, 0.0]]))
    step.close()
    log = reporters.read_run(step.run.directory)
    found = [series(log, f"layer_activation_rms/block/{name}")[1] for name in ("attention_logits", "out", "score")]
    assert found == pytest.approx([5, 1e9 / 2**0.5, 2])


def test_the_panel_changes_no_bit_of_a_step_whose_update_is_fused_with_its_gradient():
    import equinox as eqx
    import jax
    import numpy as np
    import optax

    keys, optimizer = jax.random.split(jax.random.key(0), 4), optax.adam(1e-3)
    x, y = jax.random.normal(keys[0], (16, 1, 8, 8)), np.arange(16) % 3
    model = eqx.nn.Conv2d(1, 4, 3, key=keys[1]), eqx.nn.Linear(144, 32, key=keys[2]), eqx.nn.Linear(32, 3, key=keys[3])

    def loss_fun(model):
        logits = jax.vmap(lambda x: model[2](jax.nn.relu(model[1](jax.nn.relu(model[0](x)).ravel()))))(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @eqx.filter_jit
    def train_step(model, opt_state):
        loss, grads = eqx.filter_value_and_grad(loss_fun)(model)
        updates, opt_state = optimizer.update(grads, opt_state, model)
        return eqx.apply_updates(model, updates), opt_state, loss

    watched = auto.jax_step(train_step, mlflow=False)
    ours = theirs = model, optimizer.init(model)
    for _ in range(20):
        ours, theirs = watched(*ours)[:2], train_step(*theirs)[:2]
    watched.close()
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
