import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import measurements
import oscilloscope as osc
from oscilloscope.adapters.tensorflow import Probe
from tests.adapters.tensorflow.steps import Line
from tests.support import Recorded, descend, problem

pytestmark = pytest.mark.slow

W, XS, YS = problem()
EXPECTED = descend(W, XS, YS)


def whole_loop(probe, train_step, xs=XS, ys=YS, last=10**6, every=1):
    counter = tf.Variable(0, dtype=tf.int64)

    def loop():
        for x, y in tf.data.Dataset.from_tensor_slices((xs, ys)):
            state = train_step(x, y)
            step = counter.assign_add(1)
            if step % every == 0:  # noqa: SIM102
                if probe(step, state):
                    break
            if step == last:
                break

    return loop


@pytest.mark.parametrize("mode", ["eager", "graph", "xla step"])
def test_each_due_step_is_recorded_once_and_in_order_until_a_break(mode):
    line, recorded = Line(W), Recorded().add_usual(lambda step: step % 3 == 0)
    recorded.add("final", osc.at_end(), lambda s: {"w": s["params"]["w"], "loss": s["loss"]})
    step = tf.function(line.step, jit_compile=True) if mode == "xla step" else line.step
    loop = whole_loop(Probe(recorded.scope), lambda x, y: step(x, y) | {"params": {"w": line.w}}, last=10)
    (loop if mode == "eager" else tf.function(loop))()
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [3, 6, 9])
    np.testing.assert_allclose(recorded.series("final/w")[10], EXPECTED["weights"][10], rtol=1e-5)
    assert recorded.series("final/loss") == pytest.approx({10: EXPECTED["loss"][10]}, rel=1e-5)


def test_a_slow_host_measurement_sees_the_weights_of_its_own_step():
    line, recorded = Line(W), Recorded()
    recorded.add("weight_norm", osc.every(2), lambda s: time.sleep(0.02) or np.linalg.norm(line.w.numpy()))
    tf.function(whole_loop(Probe(recorded.scope), lambda x, y: {"loss": line.step(x, y)["loss"]}))()
    recorded.assert_matches(EXPECTED, range(2, 13, 2), names=["weight_norm"])


def test_hold_state_lets_final_measurements_read_gradients():
    held, dropped = Recorded().add_usual(osc.at_end()), Recorded().add_usual(osc.at_end())
    probes = [Probe(held.scope, hold_state=True), Probe(dropped.scope)]
    for probe in probes:
        tf.function(whole_loop(probe, Line(W).step))()
    held.scope.finish()
    held.assert_matches(EXPECTED, [12])
    with pytest.raises(KeyError, match="hold_state=True"):
        dropped.scope.finish()
    dropped.assert_matches(EXPECTED, [12], names=["loss", "weight_norm"])


def test_steps_passed_over_fire_once_at_the_step_reached():
    recorded = Recorded().add_usual(osc.at(5, 6))
    tf.function(whole_loop(Probe(recorded.scope), Line(W).step, every=4))()
    recorded.assert_matches(EXPECTED, [8])


def test_sparse_gradients_and_the_random_stream():
    def train(probe):
        tf.random.set_seed(1)
        table = tf.Variable(tf.ones([5, 1]))

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, [1, 1]))
            table.assign_add(tf.random.normal([5, 1]))
            return {"grads": tape.gradient(loss, table)}

        tf.function(whole_loop(probe, step))()
        return table.numpy().tolist()

    recorded = Recorded()
    recorded.add("norm", osc.every(6), measurements.norm("grads"))
    assert train(Probe(recorded.scope)) == train(lambda step, state: tf.constant(False))
    assert recorded.series("norm") == {6: 2, 12: 2}


@pytest.mark.parametrize("error", [LookupError("mine"), StopIteration()], ids=repr)
def test_an_exception_arrives_as_itself(error):
    def broken(state):
        raise error

    recorded = Recorded().add_usual(osc.every(2))
    recorded.add("broken", osc.at(4), broken)
    with pytest.raises(type(error)) as caught, Probe(recorded.scope) as probe:
        tf.function(whole_loop(probe, Line(W).step))()
    assert caught.value is error
    # Now and then tf.data's prefetching runs further steps before the error arrives.
    recorded.assert_matches(EXPECTED, range(2, max(4, recorded.scope.last_step) + 1, 2))


def test_an_alarm_breaks_the_loop():
    w, xs, ys = problem(steps=400)
    xs[20] = np.nan
    recorded = Recorded()
    recorded.add("loss", osc.never(), measurements.value("loss"))
    recorded.scope.add_alarm("loss", osc.alarms.nonfinite(), action="stop")
    tf.function(whole_loop(Probe(recorded.scope), Line(w).step, xs, ys))()
    recorded.scope.finish()
    assert 21 <= recorded.scope.last_step <= 21 + 128
    assert recorded.steps("loss") == [21]


def test_under_xla_the_error_names_what_works():
    probe = Probe(osc.MetricCallback())
    with pytest.raises(TypeError, match=r"instrument\(train_step, scope, jit_compile=True\)"):
        tf.function(lambda step: probe(step, {}), jit_compile=True)(tf.constant(1))


def test_one_inter_op_thread_is_enough():
    script = """
import tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)
from tests.adapters.tensorflow.test_probe import *
recorded = Recorded().add_usual(osc.every(6))
tf.function(whole_loop(Probe(recorded.scope), Line(W).step))()
recorded.assert_matches(EXPECTED, [6, 12])
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=Path(__file__).parents[3], check=True, timeout=120)
