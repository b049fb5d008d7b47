"""Scalars on every step, which travel to the log and to the alarms many steps at a time."""

import threading

import jax
import jax.numpy as jnp
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import instrument
from tests.processes import wait_until


def counting(count, scale):
    count = count + 1
    half = (count % 64).astype(jnp.bfloat16) / 2
    return count, {"count": count, "parts": {"half": half, "odd": count % 2 == 1}, "loss": scale * count}


def training(run, step_function=counting):
    """Returns the scope, and a function that runs the steps from `start` up to `stop`."""
    scope = osc.MetricCallback(reporter=run)
    for name in ("count", "parts", "loss"):
        scope.add_measurement(name, osc.every(1), measurements.value(name))
    step = instrument(step_function, scope)

    def train(start, stop, scale=1.0):
        count = jnp.int32(start)
        for _ in range(start, stop):
            count = step(count, scale)

    return scope, train


def series(name):
    return list(zip(*(column.tolist() for column in reporters.read_run("run").series(name)), strict=True))


@pytest.mark.oldest
def test_every_value_arrives_once_with_its_step_through_a_rewind_and_other_reports():
    with reporters.start_run("run", mlflow=False) as run:
        scope, train = training(run)
        train(0, 700)
        assert run.last_step == 700
        scope.rewind(650)
        assert run.last_step == 650
        train(650, 660, scale=2.0)
        run.report(660, "loss", -1.0)
        train(660, 1000, scale=2.0)
    steps = range(1, 1001)
    assert series("count") == [(n, n) for n in steps]
    assert series("parts/half") == [(n, n % 64 / 2) for n in steps]
    assert series("parts/odd") == [(n, n % 2) for n in steps]
    assert series("loss") == [(n, -1 if n == 660 else n if n <= 650 else 2 * n) for n in steps]


def test_a_closed_run_refuses_the_very_next_step():
    with reporters.start_run("run", mlflow=False) as run:
        _, train = training(run)
        train(0, 10)
    with pytest.raises(osc.ReportRefused, match="step 11"):
        train(10, 11)


def test_finished_steps_are_written_while_the_device_is_busy_with_a_later_one():
    go_on = threading.Event()

    def stalling(count, scale):
        jax.debug.callback(lambda count: count < 19 or go_on.wait(60), count)
        return counting(count, scale)

    with reporters.start_run("run", mlflow=False) as run:
        loop = threading.Thread(target=training(run, stalling)[1], args=(0, 20))
        loop.start()
        try:
            wait_until(lambda: "count" in reporters.read_run("run").names and len(series("count")) == 19)
        finally:
            go_on.set()
            loop.join()
    assert len(series("count")) == 20


def test_an_alarm_names_the_very_step_keeps_those_before_and_is_at_most_128_late():
    with reporters.start_run("run", mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run)
        for name in ("loss", "parts"):
            scope.add_measurement(name, osc.never(), measurements.value(name))
        scope.add_alarm("loss", osc.alarms.above(500.5), before=40, after=0, capture=["parts"], action="stop")
        step, count = instrument(counting, scope), jnp.int32(0)
        while not scope.should_stop and scope.last_step < 2000:
            count = step(count, 1.0)
    assert 501 <= scope.last_step <= 501 + 128 + 1
    assert [event["step"] for event in reporters.read_run("run").events] == [501]
    assert series("parts/half") == [(n, n % 64 / 2) for n in range(461, 502)]
