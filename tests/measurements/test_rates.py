"""Tokens, FLOPs, and rates that are scaled or averaged. The clock is given, so every expected value is exact."""

import time

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from oscilloscope.arrays._compile_clock import first_call, note_compilation
from tests.measurements.helpers import FRAMEWORKS, by_step, convert, watched
from tests.support import Clock

IDS = np.int32([[5, 7, 0, 0], [1, 2, 3, 0]])


def rates(make, states, times=None, trigger=None):
    clock = Clock()
    scope, store = watched(make(clock), osc.every(2) if trigger is None else trigger)
    for step, state in enumerate(states):
        clock.now = step / 2 if times is None else times[step]
        scope.record(step, state)
    return by_step(store)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("tokens", "padding", "each"),
    [
        (IDS, 0, 5),
        (IDS, 7, 7),
        (IDS, None, 8),
        (IDS > 2, 0, 3),
        (np.float32(IDS > 0), 0, 5),
        (np.uint8(IDS) - 1, -1, 8),
        (np.int32(6), 0, 6),
    ],
)
def test_tokens_leave_out_padding(framework, tokens, padding, each):
    states = [convert(framework, {"batch": {"ids": tokens}})] * 3
    assert rates(lambda clock: m.tokens_per_second("batch/ids", padding=padding, clock=clock), states) == {2: 2 * each}


def test_each_steps_tokens_count_and_no_integer_wraps_round():
    counts = np.int32(2**30 + np.arange(601))
    states = [convert("jax", {"tokens": count}) for count in counts]
    found = rates(lambda clock: m.tokens_per_second("tokens", clock=clock), states, trigger=osc.at(600))
    assert found == {600: sum(map(int, counts[1:])) / 300}


def test_flop_utilization_takes_a_given_count_or_the_states():
    assert rates(lambda clock: m.flop_utilization(100, 10, clock=clock), [{}] * 3) == {2: pytest.approx(0.2)}
    assert rates(lambda clock: m.flop_utilization(100, clock=clock), [{"flops": 20.0}] * 3) == {2: pytest.approx(0.4)}
    with pytest.raises(KeyError) as caught:
        rates(lambda clock: m.flop_utilization(100), [{}])
    assert "as `flops=`" in caught.value.__notes__[0]


def test_a_rate_is_scaled():
    assert rates(lambda clock: m.examples_per_second(32, scale=1 / 8, clock=clock), [{}] * 3) == {2: 8}
    assert rates(lambda clock: m.steps_per_second(scale=3600, clock=clock), [{}] * 3) == {2: 7200}


@pytest.mark.parametrize("earlier", [0.1, 499.3, 1e17])
def test_what_was_compiled_before_does_not_round_a_rate(monkeypatch, earlier):
    monkeypatch.setattr("oscilloscope.arrays._compile_clock._total", earlier)
    found = rates(lambda clock: m.steps_per_second(clock=clock), [{}] * 2401)
    assert found == dict.fromkeys(range(2, 2401, 2), 2)


def test_a_window_of_a_rate_is_its_work_over_its_time():
    assert rates(lambda clock: m.window(m.steps_per_second(clock=clock)), [{}] * 3, [0, 1, 4]) == {2: 0.5}


@pytest.mark.parametrize(
    ("reduce", "expected"), [("min", {3: 2, 5: 1}), ("max", {3: 12, 5: 40}), ("mean", {3: 4, 5: 4.9})]
)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_window_of_a_rate_has_the_slowest_and_the_fastest_step(framework, reduce, expected):
    tokens, seconds = [9, 4, 6, 4, 20, 4.5], [1, 0.5, 2, 0.5, 4.5]
    states = [convert(framework, {"loss": np.float32(0), "n": np.float32(n)}) for n in tokens]
    window = lambda clock: m.window(m.tokens_per_second("n", clock=clock), reduce)  # noqa: E731
    assert rates(window, states, np.cumsum([0, *seconds]), osc.at(3, 5)) == pytest.approx(expected)


def test_scan_stops_at_every_step_for_the_extremes_of_a_rate():
    import jax

    from oscilloscope.adapters.jax import scan

    ran, seconds = [], [9, 1, 1, 4, 1, 1, 2, 1]

    def step(w, x):
        jax.debug.callback(ran.append, x, ordered=True)
        return w + x, {"loss": w}

    rate = m.steps_per_second(clock=lambda: float(sum(ran)) + osc.arrays.compile_seconds())
    scope, store = watched(m.window(rate, "min"), osc.every(4))
    scan(step, scope, convert("jax", np.float32(0)), np.float32(seconds))
    assert by_step(store) == pytest.approx({4: 1 / 4, 8: 1 / 2})


@pytest.mark.slow
def test_the_first_report_leaves_out_every_trace_of_the_measurements(monkeypatch):
    import keras
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import watch

    clock = Clock()
    clock.now = time.perf_counter()
    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr("oscilloscope.arrays._compile_clock._spans", [])
    weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD()

    def slow_to_trace(state):
        clock.now += 100
        return state["loss"] + m.norm("grads")(state)

    @tf.function
    def step():
        optimizer.apply([tf.constant(1.0)], [weight])
        return tf.identity(weight)

    scope, store = watched(m.steps_per_second(clock=clock), osc.every(3))
    scope.add_measurement("traced", osc.every(3), slow_to_trace, compiled=True)
    step = watch(step, scope)
    for _ in range(6):
        clock.now += 0.5
        step()
    assert by_step(store) == pytest.approx({3: 2, 6: 2})


@pytest.mark.parametrize(("compiles", "after", "counted"), [(True, 0.002, 2.002), (True, 1, 2.005), (False, 1, 0)])
def test_a_first_call_counts_its_setup_and_not_the_step(monkeypatch, compiles, after, counted):
    monkeypatch.setattr(time, "perf_counter", clock := Clock())
    monkeypatch.setattr("oscilloscope.arrays._compile_clock._spans", [])
    before = osc.arrays.compile_seconds()
    with first_call():
        clock.now += 2
        if compiles:
            note_compilation(1.5)
        clock.now += after
    assert osc.arrays.compile_seconds() - before == pytest.approx(counted)


@pytest.mark.parametrize("trigger", [osc.every(1), osc.at(1, 4, 6)])
def test_a_moving_average_of_a_rate_weights_each_step_by_its_age(trigger):
    seconds = np.array([1, 2, 2, 2, 0.5, 0.5])
    found = rates(
        lambda clock: m.moving_average(m.steps_per_second(clock=clock), 0.8), [{}] * 7, [0, *seconds.cumsum()], trigger
    )
    for step in (1, 4, 6):
        weights = 0.8 ** np.arange(step)[::-1]
        assert found[step] == pytest.approx(weights.sum() / (weights @ seconds[:step]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: m.steps_per_second(scale=0), "`scale` must be finite and above 0"),
        (lambda: m.flop_utilization("1e12"), "`peak` must be a number"),
        (lambda: m.tokens_per_second("batch", padding="<pad>"), "`padding` must be an integer"),
        (lambda: rates(lambda clock: m.tokens_per_second("batch"), [{"batch": {"ids": IDS}}]), "reach into it"),
    ],
)
def test_misuse_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
