import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters import Driver
from tests.support import Recorded


def recording(trigger, **options):
    recorded = Recorded(**options)
    recorded.add("x", trigger, measurements.value("x"))
    return recorded


def test_plan_tells_which_steps_are_read_and_no_other_state_is_made():
    recorded, made = recording(osc.every(2)), []
    driver, answers = Driver(recorded.scope), []
    for _ in range(5):
        answers.append(driver.plan())
        driver.complete(lambda: made.append(driver.step) or {"x": driver.step})
    assert (answers, made) == ([False, True, False, True, False], [2, 4])
    assert recorded.scope.record(measurement_list=["x"]) == {"x": 5}


def test_it_continues_from_a_resumed_run(tmp_path):
    for _ in range(2):
        with reporters.JSONReporter(tmp_path / "log.jsonl") as log:
            scope = osc.MetricCallback(reporter=log)
            scope.add_measurement("x", osc.every(2), measurements.value("x"))
            driver = Driver(scope)
            for x in (1.0, 2.0, 3.0):
                driver.complete({"x": x})
            scope.finish()
    assert [list(column) for column in reporters.read_run(log.path).series("x")] == [[2, 4, 6], [2, 1, 3]]


def test_a_step_that_failed_is_begun_again():
    recorded = recording(osc.at(1))
    driver = Driver(recorded.scope)
    assert [driver.plan(), driver.plan(), driver.step] == [True, True, 0]
    driver.complete({"x": 1.0})
    assert recorded.series("x") == {1: 1}


def test_what_was_due_on_skipped_steps_is_due_on_the_next_that_is_shown():
    recorded = recording(osc.every(10))
    driver = Driver(recorded.scope)
    for planned, taken in [(4, 4), (8, 8), (12, 12), (16, 21), (31, 29), (33, 33)]:
        driver.plan(planned)
        driver.complete({"x": 1.0}, taken)
    assert recorded.steps("x") == [12, 21, 33]


def test_skipped_steps_count_from_the_start_and_from_a_rewind():
    recorded = recording(osc.at(0, 1, 10))
    driver = Driver(recorded.scope)
    for step in (4, 8, 12):
        driver.complete({"x": 1.0}, step)
    recorded.scope.rewind(8)
    driver.complete({"x": 2.0}, 12)
    assert [(point["step"], point["value"]) for point in recorded.store["x"]] == [(4, 1), (12, 1), (12, 2)]


def test_a_loop_may_count_from_zero():
    recorded = recording(osc.every(1))
    driver = Driver(recorded.scope)
    for step in (0, 0, 1):
        driver.complete({"x": 1.0}, step)
    assert recorded.steps("x") == [0, 1]


def test_a_window_refuses_skipped_steps():
    recorded = Recorded()
    recorded.add("mean", osc.every(4), measurements.window("x"))
    with pytest.raises(ValueError, match="must sample step 1"):
        Driver(recorded.scope).plan(4)


def test_the_count_follows_a_rewind():
    recorded = recording(osc.every(1))
    driver = Driver(recorded.scope, start_step=10)
    driver.complete({"x": 1.0})
    recorded.scope.rewind(4)
    driver.complete({"x": 2.0})
    assert (driver.step, recorded.store["x"][-1]) == (5, {"step": 5, "value": 2})


def test_the_users_static_state_overrides_the_adapters():
    recorded = Recorded({"a": 1})
    recorded.add("x", osc.every(1), lambda state: 10 * state["a"] + state["b"])
    Driver(recorded.scope, static_state={"a": 2, "b": 3}).complete({})
    assert recorded.series("x") == {1: 13}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda scope: Driver(None), "Expected a MetricCallback"),
        (lambda scope: Driver(scope, start_step=1.5), "start_step must be an integer"),
        (lambda scope: Driver(scope, static_state=[]), "static_state must be a mapping"),
        (lambda scope: Driver(scope).plan(-1), "between 0 and"),
        (lambda scope: Driver(scope).complete(0.5), "state must be a mapping"),
        (lambda scope: Driver(scope).complete(lambda: None), "state must be a mapping"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(recording(osc.every(1)).scope)
