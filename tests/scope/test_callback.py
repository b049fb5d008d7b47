import numpy as np
import pytest

import oscilloscope as osc
import reporters
from tests.support import Recorded


def one(state):
    return 1


def test_what_existing_callers_rely_on():
    store = {}
    scope = osc.MetricCallback({}, reporter=reporters.MemoryReporter(store).stepped())
    scope.add_measurement({"name": "a", "trigger": lambda step: step % 3 == 0, "function": lambda s: 3.14})
    scope.add_measurement({"name": "b", "trigger": lambda step: step == 0, "function": one})
    assert scope.measure(0, {}) == {"a": 3.14, "b": 1}
    assert scope.measure(1, {}) is None
    assert scope.measure(4, {}, ["a"]) == {"a": 3.14}
    assert scope.measure(6, {}, []) is None
    assert store == {}
    scope.record(4, {}, ["a"])
    assert store == {"a": [{"step": 4, "value": 3.14}]}


def test_forcing_does_not_consult_the_trigger():
    scope = osc.MetricCallback()
    scope.add_measurement("a", lambda step: 1 / 0, one)
    assert scope.measure(4, {}, ["a"]) == {"a": 1}


def test_measurements_are_listed_replaced_and_removed():
    scope, trigger = osc.MetricCallback(), osc.every(2)
    scope.add_measurement("b", trigger, one)
    scope.add_measurement("a", trigger, one)
    assert scope.measure(1, {}) is None
    assert list(scope.measurements) == ["b", "a"]
    assert scope.measurements["a"]["trigger"] is trigger
    assert scope.measurements["a"]["function"] is one
    with pytest.raises(ValueError, match="replace=True"):
        scope.add_measurement("a", trigger, one)
    scope.add_measurement("a", osc.every(1), lambda s: 2, replace=True)
    assert scope.measure(1, {}) == {"a": 2}
    scope.remove_measurement("a")
    assert scope.measure(2, {}) == {"b": 1}


def test_state_is_dynamic_over_static_and_read_only():
    scope = osc.MetricCallback({"x": 1, "y": 2})
    scope.add_measurement("seen", osc.every(1), dict)
    assert scope.measure(7, {"y": 3}) == {"seen": {"x": 1, "y": 3, "step": 7}}
    scope.add_measurement("writes", osc.every(1), lambda s: s.__setitem__("x", 0))
    with pytest.raises(AttributeError):
        scope.measure(8, {})


def test_lazy_is_computed_only_if_read_and_once_a_call():
    calls = []
    scope = osc.MetricCallback({"x": osc.lazy(lambda: calls.append(1) or len(calls))})
    scope.add_measurement("a", osc.every(2), lambda s: s["x"])
    scope.add_measurement("b", osc.every(2), lambda s: s.get("x"))
    scope.add_measurement("c", osc.every(1), lambda s: "x" in s)
    results = [scope.measure(step, {}) for step in range(3)]
    assert results == [{"a": 1, "b": 1, "c": True}, {"c": True}, {"a": 2, "b": 2, "c": True}]


def test_a_missing_key_names_measurement_step_and_keys_and_costs_no_other_value():
    recorded = Recorded({"test_set": 0})
    recorded.add("bad", osc.every(1), lambda s: s["los"])
    recorded.add("good", osc.every(1), one)
    with pytest.raises(KeyError, match=r"'bad' at step 5 read 'los'.*mean 'loss'.*\['loss', 'test_set', 'step'\]"):
        recorded.scope.record(5, {"loss": 1})
    assert recorded.series("good") == {5: 1}


def test_warn_logs_once_counts_and_goes_on(caplog):
    recorded = Recorded(on_error="warn")
    recorded.add("bad", osc.every(1), lambda s: 1 / 0)
    recorded.add("good", osc.every(1), one)
    for step in range(3):
        assert recorded.scope.record(step, {}) == {"good": 1}
    assert recorded.scope.failures == {"bad": 3}
    assert len(caplog.records) == 1
    recorded.scope.finish()
    assert "'bad' failed 3 times" in caplog.text


def test_finish_measures_afresh_and_warns_of_what_never_fired(caplog):
    recorded = Recorded()
    recorded.add("a", osc.every(5) | osc.at_end(), lambda s: s["x"])
    recorded.add("late", osc.at(99), one)
    recorded.add("only_forced", osc.never(), one)
    recorded.scope.record(5, {"x": 1})
    assert recorded.scope.finish(5, {"x": 2}) == {"a": 2}
    assert [point["value"] for point in recorded.store["a"]] == [1, 2]
    assert "['late']" in caplog.text


class Total(osc.Stateful):
    def initial(self):
        return 0

    def wants(self, step, may_be_due):
        return may_be_due(step + 1)

    def sample(self, state):
        return state["x"]

    def update(self, memory, step, sample):
        return memory + sample

    def read(self, memory):
        return memory or None, 0


def test_memory_samples_the_steps_it_asks_for_and_a_copy_starts_fresh():
    recorded = Recorded()
    recorded.add("total", osc.every(5) | osc.at_end(), Total())
    for step in range(1, 15):
        assert (recorded.scope.record(step, {"x": step}) is None) == bool(step % 5)
    assert recorded.scope.copy().measure(15, {"x": 100}) == {"total": 100}
    recorded.scope.finish(14, {})
    assert recorded.series("total") == {5: 4 + 5, 10: 9 + 10, 14: 14}


def test_going_back_forgets_memory():
    recorded = Recorded()
    recorded.add("total", osc.every(5), Total())
    recorded.scope.record(9, {"x": 100})
    assert recorded.scope.record(5, {"x": 1}) == {"total": 1}


@pytest.mark.parametrize("step", [np.int32(4), np.uint8(4), np.array(4)])
def test_numpy_steps_become_python_integers(step):
    recorded = Recorded()
    recorded.add("a", osc.every(2), one)
    recorded.scope.record(step, {})
    assert [(type(step), step) for step in recorded.steps("a")] == [(int, 4)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.add_measurement({"name": "x", "triger": one, "function": one}), "'x'.*'triger'.*mean 'trigger'"),
        (lambda s: s.add_measurement({"name": "x", "trigger": one}), r"'x' lacks \['function'\]"),
        (lambda s: s.add_measurement("x", 10, one), r"'x'.*must be callable.*every\(10\)"),
        (lambda s: s.add_measurement("x", osc.every(1), 3), "'x'.*function must be callable"),
        (lambda s: s.add_measurement("x", osc.every(1), lambda: 3), "'x'.*take the state"),
        (lambda s: s.add_measurement("", osc.every(1), one), "1 to 1000 characters"),
        (lambda s: s.record(2, {}, ["acuracy"]), "'acuracy'. Did you mean 'accuracy'"),
        (lambda s: s.record(2, {}, "accuracy"), "not a string"),
        (lambda s: s.record(2.5, {}), "must be an integer, not 2.5"),
        (lambda s: s.record(True, {}), "must be an integer"),
        (lambda s: s.record(-1, {}), "between 0 and"),
        (lambda s: s.record(2, [1]), "must be a mapping"),
        (lambda s: s.remove_measurement("x"), "no measurement 'x'"),
        (lambda s: osc.MetricCallback(on_error="ignore"), '"raise" or "warn"'),
        (lambda s: osc.MetricCallback(reporter=[]), r"join them with plus\(\)"),
    ],
)
def test_bad_input_is_refused_at_the_call_and_loses_nothing(call, message):
    recorded = Recorded()
    recorded.add("accuracy", osc.every(1), one)
    recorded.scope.record(1, {})
    with pytest.raises((TypeError, ValueError), match=message):
        call(recorded.scope)
    recorded.scope.record(3, {})
    assert recorded.store == {"accuracy": [{"step": 1, "value": 1}, {"step": 3, "value": 1}]}


def test_a_forced_look_leaves_memory_as_it_was():
    recorded = Recorded()
    recorded.add("total", osc.every(5), Total())
    recorded.scope.record(4, {"x": 4})
    assert recorded.scope.measure(5, {"x": 100}, ["total"]) == {"total": 104}
    assert recorded.scope.record(5, {"x": 5}) == {"total": 9}


def test_a_step_that_goes_back_is_said_once(caplog):
    recorded = Recorded()
    for step in (1, 2, 1, 2, 1):
        recorded.scope.record(step, {})
    assert caplog.text.count("The step went back from 2 to 1") == 1


def test_a_resumed_run_continues_from_where_training_finished(tmp_path):
    with reporters.start_run(tmp_path / "run", mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run.with_prefix("train"))
        scope.add_measurement("a", osc.every(5), one)
        for step in range(1, 14):
            scope.record(step, {})
        scope.finish()
    with reporters.start_run(tmp_path / "run", mlflow=False, resume_from="last") as run:
        assert osc.MetricCallback(reporter=run).last_step == 13


def test_a_stateful_gets_exactly_the_steps_it_wants_and_fails_on_the_step_that_it_fails_for():
    class Seen(osc.Stateful):
        def wants(self, step, may_be_due):
            return step in (3, 4, 300, 900) or may_be_due(step + 1) or (step == 1200 and 1 / 0)

        def sample(self, state):
            return None

        def update(self, memory, step, sample):
            return [*(memory or []), step]

        def read(self, memory):
            return memory, memory

    scope = osc.MetricCallback()
    scope.add_measurement("seen", osc.every(1000), Seen())
    results = {step: scope.record(step, {}) for step in range(1, 1200)}
    assert list(results[1000]["seen"]) == [3, 4, 300, 900, 999, 1000]
    with pytest.raises(ZeroDivisionError):
        scope.record(1200, {})
