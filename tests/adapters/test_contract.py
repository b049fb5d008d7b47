"""What every adapter must do, the one of docs/adapters.md included."""

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests import loops
from tests.support import Recorded

every_loop = pytest.mark.parametrize("loop", loops.LOOPS)
every_adapter = pytest.mark.parametrize("loop", loops.ADAPTERS)


def weight_of(state):
    [weights] = osc.arrays.leaves(state["params"]).values()
    return weights


@every_loop
def test_each_measurement_gets_the_state_of_its_own_steps(loop):
    recorded = Recorded()
    recorded.add("loss", osc.every(2), measurements.value("loss"))
    recorded.add("grad", osc.every(3), measurements.norm("grads"))
    recorded.add("on_host", osc.at(5), lambda state: osc.arrays.to_numpy(weight_of(state)).item())
    recorded.add("window", osc.every(4), measurements.window("loss"))
    loop(recorded.scope, 9)
    means = {end: np.mean([loops.loss(step) for step in range(end - 3, end + 1)]) for end in (4, 8)}
    assert recorded.series("loss") == pytest.approx({step: loops.loss(step) for step in (2, 4, 6, 8)}, rel=1e-5)
    assert recorded.series("grad") == pytest.approx({step: loops.weight(step - 1) for step in (3, 6, 9)}, rel=1e-5)
    assert recorded.series("on_host") == pytest.approx({5: loops.weight(5)}, rel=1e-5)
    assert recorded.series("window") == pytest.approx(means, rel=1e-5)
    assert recorded.scope.last_step == 9


@every_loop
def test_values_of_every_kind_and_dtype_arrive_exactly_and_in_order(loop):
    def scalars(state):
        ops = osc.arrays.ops_for(weight_of(state))
        one = ops.sum(weight_of(state)) > 0
        # 2**24 + 1 is the first integer that a float32 vector would round.
        return {
            "count": ops.asarray(one, "int32") * (2**24 + 1),
            "half": ops.asarray(one, "float16") / 2,
            "nested": {"flag": one},
        }

    recorded = Recorded()
    recorded.add("first", osc.every(2), scalars, compiled=True)
    recorded.add("text", osc.every(2), lambda state: "fine", compiled=True)
    recorded.add("bins", osc.every(2), measurements.histogram("params", bins=2))
    recorded.add("array", osc.every(2), weight_of, compiled=True)
    recorded.add("last", osc.every(2), measurements.value("loss"))
    loop(recorded.scope, 3)
    values = {name: points[0]["value"] for name, points in recorded.store.items()}
    assert list(values) == ["first/count", "first/half", "first/nested/flag", "text", "bins", "array", "last"]
    exact = [(type(x), x) for x in list(values.values())[:4]]
    assert exact == [(int, 2**24 + 1), (float, 0.5), (bool, True), (str, "fine")]
    assert values["bins"].counts.sum() == 1
    assert (values["array"].item(), values["last"]) == pytest.approx((loops.weight(2), loops.loss(2)), rel=1e-5)


@every_loop
@pytest.mark.parametrize("compiled", [False, True])
def test_a_measurements_error_is_raised_on_its_step_and_costs_no_other_value(loop, compiled):
    recorded = Recorded()
    recorded.add("bad", osc.at(3), lambda state: {}["nope"], compiled=compiled)
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    with pytest.raises(KeyError, match="nope") as caught:
        loop(recorded.scope, 3)
    assert "In measurement 'bad' at step 3." in caught.value.__notes__
    assert recorded.series("loss") == pytest.approx({step: loops.loss(step) for step in (1, 2, 3)}, rel=1e-5)


@every_loop
def test_two_measurements_cannot_share_a_name(loop):
    recorded = Recorded(on_error="warn")
    recorded.add("a/b", osc.every(1), measurements.value("loss"))
    recorded.add("a", osc.every(2), lambda state: {"b": 2 * state["loss"]}, compiled=True)
    recorded.add("c", osc.every(2), lambda state: {"": state["loss"]}, compiled=True)
    loop(recorded.scope, 4)
    assert recorded.series("a/b") == pytest.approx({step: loops.loss(step) for step in (1, 2, 3, 4)}, rel=1e-5)
    assert recorded.scope.failures == {"a": 2, "c": 2}


@every_loop
def test_an_alarm_stores_the_steps_around_a_fault_that_was_not_due(loop):
    recorded = Recorded()
    recorded.add("loss", osc.every(100), measurements.value("loss"))
    recorded.add("grad", osc.at(1), measurements.norm("grads"))
    threshold = (loops.loss(5) + loops.loss(6)) / 2
    recorded.scope.add_alarm("loss", osc.alarms.below(threshold), before=2, after=1, capture=["grad"], action=[])
    loop(recorded.scope, 9)
    recorded.memory.flush()
    assert [event["step"] for event in recorded.memory.events] == [6]
    assert recorded.series("loss") == pytest.approx({step: loops.loss(step) for step in (4, 5, 6, 7)}, rel=1e-5)
    assert recorded.series("grad") == pytest.approx({k: loops.weight(k - 1) for k in (1, 4, 5, 6, 7)}, rel=1e-5)


@every_adapter
def test_a_final_measurement_gets_the_last_step_and_its_weights(loop):
    recorded = Recorded()
    recorded.add("weight", osc.at_end(), measurements.norm("params"))
    still_alive = loop(recorded.scope, 7)
    recorded.scope.finish()
    del still_alive
    assert recorded.series("weight") == pytest.approx({7: loops.weight(7)}, rel=1e-5)
