"""`at_last_step()`, and the starter set, which ends its curves with it."""

import weakref

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests import loops
from tests.support import Recorded


def starter():
    recorded = Recorded()
    measurements.add_starter_set(recorded.scope)
    return recorded


# What is left of a step on which nothing was due.
LEFT = {"record": ["loss"]} | {
    name: ["loss", "param_norm"] for name in ("jax_donating", "jax_watch", "tensorflow_probe")
}


@pytest.mark.parametrize("loop", loops.LOOPS)
def test_the_starter_set_records_what_is_left_of_the_last_step(loop, caplog):
    recorded = starter()
    still_alive = loop(recorded.scope, 282)
    recorded.scope.finish()
    del still_alive
    expected = {"loss": loops.loss, "param_norm": loops.weight, "grad_norm": lambda step: loops.weight(step - 1)}
    for name, formula in expected.items():
        steps = [1, 100, 200, 282] if name in LEFT.get(loop.name, expected) else [1, 100, 200]
        assert recorded.steps(name) == steps
        assert recorded.series(name) == pytest.approx({step: formula(step) for step in steps}, rel=1e-4)
        assert f"no {name!r}" not in caplog.text
    assert "not recorded in full" not in caplog.text


def test_finish_may_bring_more_of_the_state():
    recorded = starter()
    for step in (1, 2):
        recorded.scope.record(step, {"loss": 1 / step, "params": np.ones(1)})
    recorded.scope.finish(2, {"params": np.array([3.0, 4.0])})
    assert (recorded.series("loss"), recorded.series("param_norm")) == ({1: 1, 2: 0.5}, {1: 1, 2: 5})


def test_a_last_step_that_was_due_is_recorded_once():
    recorded = starter()
    for step in range(1, 101):
        recorded.scope.record(step, {"loss": 1.0})
    recorded.scope.finish()
    assert recorded.steps("loss") == [1, 100]


@pytest.mark.parametrize("last", [osc.at_last_step(), osc.at_last_step() & osc.between(7)], ids=repr)
def test_a_last_step_that_two_joined_triggers_selected_is_recorded_once(last):
    recorded = Recorded()
    recorded.add("loss", (osc.every(2) & osc.every(3)) | last, measurements.value("loss"))
    for step in range(1, 7):
        recorded.scope.record(step, {"loss": 1.0})
    recorded.scope.finish(6, {"loss": 1.0})
    assert recorded.steps("loss") == [6]


def test_an_earlier_steps_loss_does_not_stand_in_for_the_last():
    recorded = starter()
    recorded.scope.record(1, {"loss": 1.0})
    recorded.scope.finish(7)
    assert recorded.steps("loss") == [1]


def test_no_tree_is_kept_alive_for_it():
    scope, grads = starter().scope, np.ones(3)
    alive = weakref.ref(grads)
    scope.record(2, {"loss": 1.0, "grads": grads})
    del grads
    assert alive() is None


def test_a_failure_on_the_last_step_is_a_warning_and_costs_nothing_else(caplog):
    recorded = Recorded()
    recorded.add("norm", osc.at_last_step(), measurements.norm("grads"))
    recorded.add("loss", osc.at_last_step(), measurements.value("loss"))
    recorded.add("both", osc.at_last_step() | osc.at_end(), lambda s: 1)
    for step in (1, 2, 3):
        recorded.scope.record(step, {"loss": step, "grads": np.ones(3)})
    assert recorded.scope.finish() == {"both": 1}
    assert (recorded.series("loss"), recorded.steps("both")) == ({3: 3}, [3])
    assert (
        "The last step, 3, is not recorded in full: 'grads' is not in the state. In measurement 'norm'" in caplog.text
    )
    assert "Traceback" not in caplog.text and "Did you mean" not in caplog.text


@pytest.mark.parametrize(("steps", "expected"), [(0, []), (2, []), (5, [5])])
def test_it_takes_conditions_and_needs_a_step(steps, expected):
    recorded = Recorded()
    recorded.add("a", osc.at_last_step() & ~osc.at(2), lambda s: 1)
    for step in range(1, steps + 1):
        recorded.scope.record(step, {})
    recorded.scope.finish(steps)
    assert recorded.steps("a") == expected


@pytest.mark.parametrize("first", [{}, {"grads": np.ones(2)}, {"learning_rate": 0.1}, {"loss": 9.0, "other": 0.1}])
def test_the_last_loss_is_found_whatever_earlier_states_held(first):
    recorded = starter()
    recorded.scope.record(2, first)
    recorded.scope.record(3, {"loss": 0.5})
    recorded.scope.finish()
    assert (recorded.series("loss"), recorded.steps("learning_rate")) == ({3: 0.5}, [])
