"""Rates, the machine's figures and the starter set."""

import itertools
import os
import threading

import numpy as np
import psutil
import pytest

import measurements as m
import oscilloscope as osc
import reporters
from tests.measurements.helpers import by_step, convert, f32, once, watched
from tests.processes import run_script


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def timed_series(measurement, clock, times, sizes):
    scope, store = watched(measurement, osc.every(2) | osc.at_end())
    for step, (clock.now, size) in enumerate(zip(times, sizes, strict=True), 1):
        state = {"loss": np.float32(0), "batch": (np.zeros((size, 3)), np.zeros(size))}
        scope.record(step, state)
    scope.finish(step, state)
    return by_step(store)


def test_rates_cover_the_steps_since_the_last_report(clock):
    times, sizes = [100, 100.5, 101, 104.5, 104.75], [8, 8, 8, 2, 8]
    assert timed_series(m.steps_per_second(clock=clock), clock, times, sizes) == {2: 2, 4: 0.5, 5: 4}
    assert timed_series(m.examples_per_second(clock=clock), clock, times, sizes) == {2: 16, 4: 2.5, 5: 32}
    assert timed_series(m.examples_per_second(10, clock=clock), clock, times, sizes) == {2: 20, 4: 5, 5: 40}


def test_only_the_first_step_and_due_steps_are_sampled():
    read = []
    scope, _ = watched(m.steps_per_second(), osc.every(10))
    for step in range(4, 21):
        scope.record(step, {"params": osc.lazy(lambda step=step: read.append(step) or f32(1, 2))})
    assert read == [4, 10, 20]


def test_compilation_is_left_out(clock):
    import jax

    scope, store = watched(m.steps_per_second(clock=clock))
    scope.record(1, {})
    before = osc.arrays.compile_seconds()
    jax.jit(lambda x: x * 3)(1.0)
    compiling = osc.arrays.compile_seconds() - before
    clock.now = compiling + 0.001
    scope.record(2, {})
    assert compiling > 0.001
    assert by_step(store) == {2: pytest.approx(1000)}


def test_the_time_is_when_the_device_finished_and_training_does_not_wait(clock):
    import jax

    @jax.jit
    def work(x, repeats):
        return jax.lax.fori_loop(0, repeats, lambda _, x: jax.numpy.tanh(x @ x), x).sum()

    x, stamped = jax.numpy.ones((200, 200)), []

    def device_clock():
        stamped.append((threading.current_thread() is threading.main_thread(), loss.is_ready()))
        return clock()

    scope = osc.MetricCallback()
    scope.add_measurement("rate", osc.every(1), m.steps_per_second(clock=device_clock))
    loss = work(x, 0).block_until_ready()
    scope.measure(1, {"loss": loss})
    loss, clock.now = work(x, 1500), 4.0
    rate = scope.measure(2, {"loss": loss})["rate"]
    assert float(rate) == pytest.approx(0.25)
    assert stamped[1] == (False, True)


def test_process_memory_sees_an_allocation():
    before = once(m.process_memory(), {})
    held = np.ones(2**27, np.uint8)
    assert once(m.process_memory(), {}) - before == pytest.approx(held.nbytes, rel=0.25)


@pytest.mark.slow
def test_process_memory_follows_a_fork():
    source = """
import os, measurements
measure = measurements.process_memory()
measure({})
if os.fork() == 0:
    before, held = measure({}), b"x" * 2**27
    print(measure({}) - before, flush=True)
    os._exit(0)
os.wait()
"""
    assert int(run_script(source)[1]) == pytest.approx(2**27, rel=0.25)


def test_process_cpu_is_cpu_time_over_elapsed_time(clock):
    scope, store = watched(m.process_cpu(clock=clock))
    start = sum(os.times()[:2])
    scope.record(1, {})
    while sum(os.times()[:2]) < start + 0.2:
        psutil.cpu_count()
    clock.now = 0.5
    scope.record(2, {})
    assert by_step(store) == {2: pytest.approx(100 * (sum(os.times()[:2]) - start) / 0.5, abs=8)}


def test_device_memory_is_recorded_only_where_the_device_keeps_it(monkeypatch):
    import jax

    state = convert("jax", {"params": f32(1)})
    scope, store = watched(m.device_memory())
    scope.record(1, state)
    assert store == {}
    # A CPU keeps no such figures, so these stand in for an accelerator's.
    stats = {"bytes_in_use": 5, "peak_bytes_in_use": 9, "num_allocs": 1}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: stats)
    assert once(m.device_memory(), state) == {"cpu_0": {"in_use": 5, "peak": 9}}


def test_overhead_is_given_for_each_measurement():
    scope, store = watched(lambda state: threading.Event().wait(0.02))
    scope.add_measurement("overhead", osc.at(3), m.overhead())
    for step in (1, 2, 3):
        scope.record(step, {})
    assert by_step(store, "overhead/x")[3] >= 0.06


def test_the_starter_set(caplog):
    memory = reporters.MemoryReporter().stepped()
    scope = osc.MetricCallback(reporter=memory)
    m.add_starter_set(scope, batch_size=8)
    for step in range(1, 101):
        scope.record(step, {"loss": 0.5, "params": f32(6, 8), "grads": f32(3, 4), "updates": f32(0, 1)})
    expected = {"loss": 0.5, "grad_norm": 5, "param_norm": 10, "update_ratio": 0.1}
    assert set(memory.store) == {*expected, "steps_per_second", "examples_per_second"}
    for name, value in expected.items():
        assert by_step(memory.store, name) == pytest.approx({1: value, 100: value})
    assert caplog.text.count("lacks 'learning_rate'") == 1


def test_the_starter_set_adds_all_or_nothing():
    scope = osc.MetricCallback()
    scope.add_measurement("update_ratio", osc.never(), m.value("x"))
    with pytest.raises(ValueError, match="update_ratio"):
        m.add_starter_set(scope)
    assert list(scope.measurements) == ["update_ratio"]


def _scanned(scope):
    from oscilloscope.adapters.jax import scan

    scan(lambda w, x: (w + x.sum(), {"loss": w, "batch": x}), scope, convert("jax", f32(0)), np.ones((24, 2), "f"))


def _fitted(scope):
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=4)
    model.fit(np.ones((48, 1)), np.ones((48, 1)), batch_size=2, verbose=0, callbacks=[KerasCallback(scope)])


@pytest.mark.parametrize(("train", "first"), [(_scanned, 1), pytest.param(_fitted, 4, marks=pytest.mark.slow)])
def test_rates_in_loops_that_run_many_steps_at_once(train, first):
    ticks = itertools.count(step=100)
    scope, store = watched(
        m.examples_per_second(2, clock=lambda: next(ticks) + osc.arrays.compile_seconds()), osc.every(12)
    )
    train(scope)
    assert by_step(store) == pytest.approx({12: 2 * (12 - first) / 100, 24: 0.24}, rel=0.02)
