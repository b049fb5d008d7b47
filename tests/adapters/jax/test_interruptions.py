"""Loops that do not run straight through, and steps that are not of the simplest form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan
from tests.adapters.jax.steps import train_step
from tests.support import Recorded, descend, problem

W, XS, YS = problem()
EXPECTED = descend(W, XS, YS)


def adding(carry, batch):
    carry = carry + 1
    return carry, {"params": carry, "loss": jnp.mean(batch)}


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_an_exception_brings_the_carry_of_the_last_step(loop, error):
    def broken(state):
        raise error

    recorded = Recorded()
    recorded.add("broken", osc.at(5), broken)
    with pytest.raises(error) as caught:
        loop(train_step, recorded.scope, {"w": W}, (XS, YS))
    assert recorded.scope.last_step == 5
    np.testing.assert_allclose(caught.value.carry["w"], EXPECTED["weights"][5], rtol=1e-5)


@pytest.mark.parametrize("takes_carry", [False, True])
def test_steps_keep_their_numbers_whichever_carry_a_loop_goes_on_with(takes_carry):
    recorded = Recorded()
    recorded.add("count", osc.every(1), measurements.value("params"))
    recorded.add("picky", osc.every(1), lambda s: 1 / float(s["loss"]))
    step, carry = instrument(adding, recorded.scope), jnp.int32(0)
    for batch in (1.0, 0.0, 1.0, 1.0):
        try:
            carry = step(carry, batch)
        except ZeroDivisionError as error:
            carry = error.carry if takes_carry else carry
    assert recorded.series("count") == {k: k for k in range(1, 4 + takes_carry)}


@pytest.mark.parametrize("donate", [False, True])
def test_ending_partway_through_an_update_measures_the_last_whole_one(donate):
    recorded = Recorded()
    recorded.add("loss", osc.at_end(), measurements.value("loss"))
    recorded.add("calls", osc.at_end(), measurements.value("params"))
    step, carry = instrument(adding, recorded.scope, donate=donate, accumulation_steps=4), jnp.int32(0)
    for batch in range(10):
        carry = step(carry, jnp.full(2, batch))
    assert recorded.scope.finish() == {"loss": 5.5, "calls": 10}
    assert recorded.steps("loss") == [2]


def test_the_weights_can_be_measured_after_the_step_itself_fails():
    recorded = Recorded()
    recorded.add("weight_norm", osc.at_end(), measurements.norm("params"))
    step = instrument(train_step, recorded.scope)
    carry = step({"w": W}, (XS[0], YS[0]))
    with pytest.raises(TypeError):
        step(carry, (XS[1, :, :2], YS[1]))
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [1], names=["weight_norm"])


def test_a_rewind_abandons_a_partial_update():
    recorded = Recorded()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    step = instrument(adding, recorded.scope, accumulation_steps=2)
    for batch in (1.0, 1.0, 999.0, None, 2.0, 2.0):
        recorded.scope.rewind(1) if batch is None else step(0, batch)
    assert recorded.series("loss") == {1: 1, 2: 2}


def test_looking_does_not_move_an_adapters_count():
    recorded = Recorded()
    recorded.add("count", osc.every(1), measurements.value("params"))
    step, carry = instrument(adding, recorded.scope), 0
    for _ in range(3):
        carry = step(carry, 1.0)
        recorded.scope.measure(0, {"params": -1})
        recorded.scope.measure(1000, {"params": -1}, ["count"])
    assert recorded.series("count") == {1: 1, 2: 2, 3: 3}


def test_changing_the_returned_carry_changes_no_final_value(loop):
    def step(carry, batch):
        params, state = train_step(carry["params"], batch)
        return {"other": carry["other"], "params": params}, state

    recorded = Recorded().add_usual(osc.at_end())
    carry = loop(step, recorded.scope, {"other": jnp.full(3, 100.0), "params": {"w": W}}, (XS, YS))
    carry["epoch"] = 1
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [12])


def test_examples_are_not_counted_on_a_key_or_a_table():
    recorded = Recorded()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    step = instrument(lambda carry, key, table, x: adding(carry, x), recorded.scope, accumulation_steps=2)
    for x in (jnp.zeros((9, 2)), jnp.full((1, 2), 10.0)):
        step(0, jax.random.PRNGKey(0), jnp.ones(50), x=x)
    assert recorded.series("loss") == pytest.approx({1: 1.0})


def test_python_numbers_beside_a_string_do_not_compile_again():
    traces = []
    step = instrument(lambda n, rate, mode: traces.append(mode) or (n + rate, {}), osc.MetricCallback())
    assert [float(step(1.0, rate, "train")) for rate in (1.0, 2.0, 3.0)] == [2, 3, 4]
    assert traces == ["train"]


def test_scan_sees_a_methods_instance_as_it_is_now():
    class Trainer:
        def step(self, carry, batch):
            return carry + self.rate, {}

    trainer, scope, carry = Trainer(), osc.MetricCallback(), 0.0
    for trainer.rate in (1.0, 0.25):
        carry = scan(trainer.step, scope, carry, np.zeros(2))
    assert carry == 2.5


def test_training_on_after_a_stop_arms_the_alarm_again():
    recorded = Recorded()
    recorded.add("loss", osc.never(), measurements.value("loss"))
    recorded.scope.add_alarm("loss", osc.alarms.nonfinite(), action="stop")
    for _ in range(2):
        scan(adding, recorded.scope, 0, np.full(3000, np.nan))
        recorded.scope.finish()
    assert len(recorded.memory.events) == 2
    assert recorded.scope.last_step <= 2 * 257
