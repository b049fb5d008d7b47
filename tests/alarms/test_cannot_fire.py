"""An alarm that cannot fire says so, and why, on the first step."""

import logging
import math

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope import alarms
from tests.loops import LOOPS
from tests.support import Clock, Recorded


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


def armed(function, condition=None, trigger=None, on_error="raise", **options):
    recorded = Recorded(on_error=on_error)
    recorded.add("x", osc.every(100) if trigger is None else trigger, function)
    recorded.scope.add_alarm("x", condition or alarms.nonfinite(), **{"action": "stop", **options})
    return recorded


def one(state):
    return 1.0


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"function": lambda s: {}}, "gives no value"),
        ({"function": lambda s: s.get("los", {})}, "looked for 'los', which is not in the state"),
        ({"function": lambda s: None, "on_error": "warn"}, "lack a return"),
        ({"function": lambda s: 1 / 0, "on_error": "warn"}, "failed with ZeroDivisionError"),
        ({"function": one, "trigger": lambda step: 1 / 0, "on_error": "warn"}, "failed with ZeroDivisionError"),
        ({"function": lambda s: "nan"}, "is text"),
        ({"function": lambda s: "high", "condition": alarms.spike()}, "is text"),
        ({"function": lambda s: np.zeros(0), "condition": alarms.above(1)}, "empty array"),
        ({"function": lambda s: np.int32(3)}, "use above(0)"),
        ({"function": lambda s: np.ones(5000), "condition": alarms.spike()}, "5,000 entries"),
        ({"function": lambda s: osc.Histogram([1], [0, 1]), "condition": alarms.plateau(2)}, "by its mean"),
        ({"function": one, "trigger": osc.never(), "sample": osc.never()}, "no step of training"),
        ({"function": one, "trigger": osc.at(0), "sample": osc.never()}, "no step of training"),
        ({"function": one, "trigger": osc.at_end(), "sample": osc.never()}, "no step of training"),
        ({"function": measurements.steps_per_second(), "trigger": osc.never()}, "a rate is judged only when due"),
    ],
)
def test_it_is_said_on_the_first_step_and_once(options, why, caplog):
    recorded = armed(**options)
    recorded.scope.record(1, {"loss": 1.0})
    [message] = errors(caplog)
    assert "alarm on 'x' cannot fire, as of step 1" in message and why in message
    for step in range(2, 60):
        recorded.scope.record(step, {"loss": 1.0})
    recorded.scope.finish()
    assert errors(caplog) == [message]
    [event] = recorded.memory.events
    assert (event["step"], event["name"].rpartition("/")[0]) == (1, "cannot_fire/x")
    assert why in event["details"]["why"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_without_the_starter_sets_loss(loop, caplog):
    recorded = Recorded()
    measurements.add_starter_set(recorded.scope)
    if loop.name.startswith("keras"):  # Keras always has a loss.
        recorded.add("loss", osc.never(), lambda s: s.get("critic_loss", {}), replace=True)
    recorded.scope.add_alarm("loss", alarms.nonfinite(), action="stop")
    loop(recorded.scope, 1, with_loss=False)
    [message] = errors(caplog)
    why = "not available: the step returns no floating scalar" if "watch" in loop.name else "not in the state"
    assert "alarm on 'loss' cannot fire, as of step 1" in message and f"loss', which is {why}" in message


@pytest.mark.parametrize(
    "options",
    [
        {"function": measurements.successive_cosine()},
        {"function": measurements.steps_per_second(), "trigger": osc.every(2)},
        {"function": one, "trigger": osc.epoch_end(), "sample": osc.never()},
        {"function": one, "trigger": osc.at_end(), "sample": osc.never(), "action": "warn"},
        {"function": lambda s: {"loss": 1.0, "count": np.int32(3)}},
        {"function": lambda s: 1.0 if s["step"] % 5 == 1 else {}},
        {"function": lambda s: "text", "condition": lambda text: text == "diverged"},
    ],
)
def test_nothing_is_said_of_an_alarm_that_can_fire(options, caplog):
    scope = armed(**options).scope
    for step in range(1, 101):
        scope.record(step, {"grads": np.ones(2)})
    scope.end_epoch()
    scope.finish()
    assert not caplog.records


def test_a_measurement_with_memory_gets_a_few_steps_to_start(caplog):
    scope = armed(measurements.process_cpu(clock=Clock()), trigger=osc.every(1)).scope  # No time passes for a rate.
    for step in range(1, 6):
        scope.record(step, {})
    [message] = errors(caplog)
    assert "as of step 3" in message


def test_a_value_that_goes_away_is_noticed(caplog):
    scope = armed(lambda s: 1.0 if s["step"] <= 10 else {}).scope
    for step in range(1, 100):
        scope.record(step, {})
    [message] = errors(caplog)
    assert "as of step 60" in message


def test_a_condition_that_fails_is_said_with_its_first_step(caplog):
    scope = armed(one, lambda value: value["loss"] > 1).scope
    for step in (1, 2, 3):
        scope.record(step, {})
    scope.finish()
    [message] = errors(caplog)
    assert "as of step 1: its condition failed with TypeError" in message


def test_text_in_a_mapping_does_not_blind_the_alarm_to_the_numbers(caplog):
    scope = armed(lambda s: {"phase": "warm-up", "loss": math.nan}).scope
    scope.record(1, {})
    scope.finish()
    [message] = errors(caplog)
    assert scope.should_stop and "cannot fire on 'x/phase'" in message


def test_a_trigger_that_only_turns_out_never_to_fire_is_said_at_the_end(caplog):
    scope = armed(one, sample=lambda step: False).scope
    scope.record(1, {})
    scope.finish()
    assert "alarm on 'x' judged no value" in caplog.text
