"""A scope that is called from an alarm's action, or from any thread but its loop's."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import measurements
import oscilloscope as osc
from tests import loops
from tests.support import Recorded

pytestmark = pytest.mark.timeout(120)


def with_action_at_5(action):
    """An alarm fires on step 5, and step 6 waits for its action, which therefore runs in the middle of that step."""
    recorded, in_step_6, acted = Recorded(), threading.Event(), threading.Event()

    def act(event):
        in_step_6.wait(60)
        action(recorded.scope)
        acted.set()

    def hold(state):
        in_step_6.set()
        assert acted.wait(60)
        return {}

    recorded.add("step", osc.at(5), lambda state: state["step"])
    recorded.add("hold", osc.at(6), hold)
    recorded.add("grad", osc.never(), measurements.norm("grads"))
    recorded.add("final", osc.at_end(), lambda state: 1)
    recorded.scope.add_alarm("step", lambda value: True, sample=osc.never(), action=act)
    return recorded


@pytest.mark.parametrize("loop", loops.LOOPS)
def test_what_an_action_asks_for_holds_from_the_next_step(loop, caplog):
    def action(scope):
        scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
        scope.add_alarm("loss", osc.alarms.above(0), action=[])
        scope.remove_measurement("step")
        assert "loss" in scope.measurements
        scope.record(measurement_list=["grad"])
        scope.finish()

    recorded = with_action_at_5(action)
    loop(recorded.scope, 10)
    recorded.memory.flush()
    assert recorded.series("loss") == pytest.approx({step: loops.loss(step) for step in (7, 8, 9, 10)}, rel=1e-5)
    assert recorded.series("grad") == pytest.approx({7: loops.weight(6)}, rel=1e-5)
    assert [event["step"] for event in recorded.memory.events] == [5, 7]
    assert recorded.steps("final")[0] == 7
    assert "failed" not in caplog.text


@pytest.mark.parametrize("loop", loops.LOOPS)
def test_an_action_rewinds_after_the_next_step(loop):
    recorded = with_action_at_5(lambda scope: scope.rewind(2))
    recorded.add("count", osc.every(1), measurements.moving_average(lambda state: float(state["step"]), 0.5))
    loop(recorded.scope, 8)
    # Only a wrapped step leaves the counting to the scope. Either way, the average starts afresh.
    last = 3 if loop.name.endswith(("instrument", "donating", "watch")) else 8
    assert recorded.steps("count") == [*range(1, 8), last]
    assert recorded.store["count"][-1]["value"] == last


def test_what_an_action_asks_for_after_the_last_step_is_done_by_finish():
    recorded = Recorded()
    recorded.add("x", osc.never(), measurements.value("x"))
    recorded.scope.add_alarm("x", osc.alarms.above(1), action=lambda _: recorded.scope.record(measurement_list=["y"]))
    recorded.add("y", osc.never(), measurements.value("y"))
    recorded.scope.record(1, {"x": 2.0})
    recorded.scope.finish(1, {"y": 3.0})
    assert recorded.series("y") == {1: 3}


def test_an_actions_mistake_is_refused_at_once_or_logged_and_training_goes_on(caplog):
    def action(scope):
        with pytest.raises(ValueError, match="no measurement 'nope'"):
            scope.record(measurement_list=["nope"])
        scope.add_measurement("bad", osc.never(), lambda state: 1 / 0)
        scope.record(measurement_list=["bad"])

    scope = with_action_at_5(action).scope
    for step in range(1, 10):
        scope.record(step, {})
    assert "record, called from another thread, failed with ZeroDivisionError" in caplog.text


@contextlib.contextmanager
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def test_changes_from_another_thread_neither_disturb_the_loop_nor_get_lost():
    recorded = Recorded()
    scope = recorded.scope
    recorded.add("rare", osc.every(10**6), lambda state: 1)

    def change():
        for index in range(100):
            ran = threading.Event()
            scope.add_measurement(f"m{index}", osc.every(1), lambda state, ran=ran: ran.set() or 1.0)
            scope.add_alarm(f"m{index}", osc.alarms.nonfinite())
            assert ran.wait(60)
            scope.remove_measurement(f"m{index}")

    with switching_often(), ThreadPoolExecutor(1) as pool:
        changes, step = pool.submit(change), 0
        while not changes.done():
            scope.record(step := step + 1, {})
        changes.result()
    scope.finish()
    assert list(scope.measurements) == ["rare"]


# Without an adapter there is no state to read between steps.
@pytest.mark.parametrize("loop", loops.ADAPTERS)
def test_another_threads_calls_see_whole_steps(loop):
    def relative_weight(state):
        if "params" not in state:  # The loop has returned, and TensorFlow's variables went with it.
            return {}
        [weights] = osc.arrays.leaves(state["params"]).values()
        return osc.arrays.to_numpy(weights).item() / loops.weight(state["step"])

    recorded, began, called, ended = Recorded(), threading.Event(), threading.Event(), threading.Event()
    recorded.add("weight", osc.never(), relative_weight)
    recorded.add("meet", osc.at(1), lambda state: began.set() or called.wait(60))

    def call():
        began.wait(60)
        called.set()
        recorded.scope.record(measurement_list=["weight"])
        while not ended.wait(0.001):
            recorded.scope.record(measurement_list=["weight"])

    with switching_often(), ThreadPoolExecutor(1) as pool:
        calls = pool.submit(call)
        try:
            loop(recorded.scope, 200)
        finally:
            ended.set()
    calls.result()
    weights = [point["value"] for point in recorded.store["weight"]]
    assert weights == pytest.approx([1] * len(weights), rel=1e-4)


@pytest.mark.slow
def test_another_threads_rewind_sets_back_the_count_of_an_instrumented_step():
    from oscilloscope.adapters.jax import instrument

    scope = osc.MetricCallback()
    step = instrument(lambda n: (n + 1, {}), scope, start_step=10**9)
    with switching_often(), ThreadPoolExecutor(1) as pool:
        for back_to in range(9 * 10**8, 0, -(10**7)):
            rewound = pool.submit(scope.rewind, back_to)
            while not rewound.done():
                step(0)
            step(0)
            assert back_to < scope.last_step < back_to + 10**7


def test_a_loop_on_a_pools_thread_is_finished_from_another():
    recorded = Recorded()
    recorded.add("final", osc.at_end(), lambda state: state["step"])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [recorded.scope.record(step, {}) for step in (1, 2, 3)]).result()
        assert recorded.scope.finish() == {"final": 3}


def test_an_evaluation_on_another_thread_does_not_hold_up_the_loop():
    recorded, trained = Recorded(), threading.Event()
    recorded.add("loss", osc.every(1), lambda state: 1)
    recorded.add("test", osc.never(), lambda state: trained.wait(60))
    recorded.scope.record(1, {})
    with ThreadPoolExecutor(1) as pool:
        evaluation = pool.submit(recorded.scope.record, 1, {}, ["test"])
        for step in range(2, 50):
            recorded.scope.record(step, {})
        trained.set()
    assert (evaluation.result(), recorded.scope.last_step) == ({"test": True}, 49)


@pytest.mark.slow
@pytest.mark.parametrize(("call", "expected"), [("finish", {"final": 1}), ("end_epoch", None)])
def test_the_wait_for_a_step_that_does_not_end_has_an_end(call, expected):
    recorded, began, go_on = Recorded(), threading.Event(), threading.Event()
    recorded.add("slow", osc.at(1), lambda state: began.set() or go_on.wait(60))
    recorded.add("final", osc.at_end() | osc.epoch_end(), lambda state: 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [recorded.scope.record(step, {}) for step in (1, 2)])
        began.wait(60)
        assert getattr(recorded.scope, call)() == expected
        go_on.set()
    assert recorded.steps("final") == [1 if expected else 2]
