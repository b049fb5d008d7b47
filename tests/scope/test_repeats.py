"""Steps in a row that differ only in their numbers, and so reach the log and the alarms many at a time."""

import math

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters


def stored(run, name):
    steps, values = reporters.read_run(run.directory).series(name)
    return dict(zip(map(int, steps), values, strict=True))


def test_each_keeps_its_own_names_and_type_and_is_returned():
    states = [{"a": np.int64(2**53 + step)} for step in range(5)] + [{"a": np.float32(0.5)}] * 5
    states += [{"b": np.float32(step)} for step in range(5)]
    memory = reporters.MemoryReporter()
    with reporters.start_run(mlflow=False) as run:
        for reporter in (run, memory):
            scope = osc.MetricCallback(reporter=reporter)
            scope.add_measurement("x", osc.every(1), measurements.value("x"))
            for step, state in enumerate(states, start=1):
                assert scope.record(step, {"x": state}) == {"x": state}
    assert memory.store["x/a"] + memory.store["x/b"] == [x for state in states for x in state.values()]
    written = (run.directory / "log.jsonl").read_text()
    assert all(f":{2**53 + step}" in written for step in range(5))
    assert stored(run, "x/b") == {11 + step: step for step in range(5)}


@pytest.mark.parametrize("bad", [2, 3, 4, 40])
def test_an_alarm_sees_each_and_what_is_only_judged_is_neither_stored_nor_returned(bad):
    with reporters.start_run(mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("loss", osc.every(25), measurements.value("loss"))
        scope.add_measurement("step", osc.every(1), lambda state: np.float32(state["step"]))
        scope.add_alarm("loss", osc.alarms.nonfinite(), before=1, after=0)
        for step in range(1, 51):
            values = scope.record(step, {"loss": np.float32(math.nan if step == bad else step)})
            assert values == ({"step": step} if step % 25 else {"loss": step, "step": step})
        scope.finish()
    assert [event["step"] for event in reporters.read_run(run.directory).events] == [bad]
    assert sorted(stored(run, "loss")) == sorted({bad - 1, bad, 25, 50})
    assert stored(run, "step") == {step: step for step in range(1, 51)}


def test_a_rewind_between_them_hides_the_later_ones():
    with reporters.start_run(mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("x", osc.every(1), measurements.value("x"))
        for step in range(1, 21):
            scope.record(step, {"x": np.float32(step)})
        assert run.last_step == 20
        scope.rewind(10)
        for step in range(11, 16):
            scope.record(step, {"x": np.float32(-step)})
    assert stored(run, "x") == {step: step if step <= 10 else -step for step in range(1, 16)}


def test_scattered_gaps_between_them_do_not_add_up_to_an_alarm_that_cannot_fire(caplog):
    scope = osc.MetricCallback(on_error="warn")
    scope.add_measurement("loss", lambda step: 1 / (step % 5) > 0, measurements.value("loss"))
    scope.add_alarm("loss", osc.alarms.nonfinite(), sample=osc.never())
    for step in range(1, 400):
        scope.record(step, {"loss": np.float32(step)})
    assert "ZeroDivisionError" in caplog.text and "cannot fire" not in caplog.text
