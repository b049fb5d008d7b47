import math
import threading

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope import alarms
from tests.support import Clock, Recorded

NAN = math.nan


def watch(values, condition, **options):
    recorded = Recorded()
    recorded.add("loss", osc.every(100), measurements.value("loss"))
    recorded.scope.add_alarm("loss", condition, **options)
    for step, value in enumerate(values, start=1):
        recorded.scope.record(step, {"loss": value})
    recorded.scope.finish()
    return recorded


def alarm_steps(values, condition, **options):
    return [event["step"] for event in watch(values, condition, **options).memory.events]


@pytest.mark.parametrize(
    ("condition", "values", "expected"),
    [
        (alarms.nonfinite(), [1.0, 2, -math.inf], [3]),
        (alarms.nonfinite(), [np.ones(2), np.array([1, NAN])], [2]),
        (alarms.nonfinite(), [osc.Histogram([1], [0, 1]), osc.Histogram([1], [0, 1], nonfinite=1)], [2]),
        (alarms.above(2), [1, 2, 2.5], [3]),
        (alarms.above(2), [1, NAN], [2]),
        (alarms.below(0), [1, 0, np.array([1, -1])], [3]),
        (alarms.plateau(3), [5, 4, 3, 3, 3.5, 3, 3], [6]),
        (alarms.plateau(2, min_delta=0.5), [5, 4, 3.9, 3.8], [4]),
        (alarms.plateau(2, mode="max"), [1, 2, 3, 4, 5], []),
        (alarms.plateau(2, smooth=2), [9, 1, 8, 0.5, 7, 0.2], []),
        (alarms.spike(), [1.0] * 60 + [1.2, 1.0, 2.0], [63]),
        (alarms.spike(), [1.0] * 60 + [0.1], []),
        (alarms.spike(direction="down"), [1.0] * 60 + [0.1], [61]),
        (lambda value: value == 7, [1, 7], [2]),
    ],
)
def test_conditions(condition, values, expected):
    assert alarm_steps(values, condition) == expected


@pytest.mark.parametrize("sigma", [0.05, 0.3, 0.7])
def test_spike_ignores_noise_on_a_falling_loss_and_catches_a_real_one(sigma):
    steps = np.arange(5000)
    loss = (0.05 + 2 * np.exp(-steps / 200)) * np.random.default_rng(0).lognormal(0, sigma, len(steps))
    loss[4000] = 30
    assert alarm_steps(loss, alarms.spike()) == [4001]


def test_spike_catches_a_blow_up_that_takes_several_steps():
    [step] = alarm_steps([1.0] * 100 + [1 + 0.01 * 1.5**k for k in range(30)], alarms.spike())
    assert 105 <= step <= 115


def test_the_ring_is_stored_once_with_the_steps_after_it(caplog):
    values = [NAN if step == 237 else float(step) for step in range(1, 401)]
    recorded = watch(values, alarms.nonfinite(), before=50)
    assert sorted(recorded.steps("loss")) == [100, *range(187, 243), 300, 400]
    assert all(value == step for step, value in recorded.series("loss").items() if step != 237)
    [event] = recorded.memory.events
    assert (event["step"], event["name"], event["details"]["captured_from"]) == (237, "alarm/loss/nonfinite", 187)
    assert "at step 237" in caplog.text


def test_a_lasting_or_flickering_fault_gives_one_capture_and_a_new_one_another():
    values = [1.0] * 10 + [NAN] * 500 + [1.0, NAN] * 100 + [1.0] * 50 + [NAN]
    assert alarm_steps(values, alarms.nonfinite(), before=5) == [11, 761]


def test_the_event_names_the_layer_that_went_wrong_first():
    recorded = Recorded()
    recorded.add("loss", osc.never(), measurements.value("loss"))
    recorded.add("norm", osc.never(), measurements.norm("grads", per_layer=True))
    recorded.scope.add_alarm("loss", alarms.nonfinite(), before=20, after=0, capture=["norm"])
    for step in range(1, 61):
        grads = {"a": np.array(NAN if step == 60 else 1.0), "b": np.array(10.0 ** max(0, step - 56)), "c": np.ones(1)}
        recorded.scope.record(step, {"loss": NAN if step == 60 else 1.0, "grads": grads})
    recorded.scope.finish()
    details = recorded.memory.events[0]["details"]
    assert (details["first_step"], details["layers"]) == (57, ["norm/b"])
    assert recorded.steps("norm/c") == list(range(40, 61))


def test_stop_acts_within_the_stated_bound_even_if_judging_is_slow():
    recorded, pause = Recorded(), threading.Event()
    recorded.add("loss", osc.never(), measurements.value("loss"))
    recorded.scope.add_alarm("loss", lambda value: pause.wait(0.001) or value == 200, action="stop")
    for step in range(1, 1000):
        recorded.scope.record(step, {"loss": step})
        if recorded.scope.should_stop:
            break
    recorded.scope.finish()
    assert 200 <= step <= 200 + 128


def test_actions_run_off_the_training_thread_and_one_that_fails_stops_no_other(caplog):
    seen = []
    actions = [lambda event: 1 / 0, lambda event: seen.append((threading.current_thread(), event["step"]))]
    watch([1.0, NAN], alarms.nonfinite(), action=actions)
    [(thread, step)] = seen
    assert (thread is threading.main_thread(), step) == (False, 2)
    assert "ZeroDivisionError" in caplog.text


def test_sample_never_judges_only_the_due_steps():
    assert alarm_steps([NAN] * 150, alarms.nonfinite(), sample=osc.never()) == [100]


def test_an_alarm_on_a_window_does_not_reset_it():
    recorded = Recorded()
    recorded.add("mean", osc.every(4), measurements.window(measurements.value("x")))
    recorded.scope.add_alarm("mean", alarms.nonfinite())
    for step in range(1, 9):
        recorded.scope.record(step, {"x": float(step)})
    recorded.scope.finish()
    assert recorded.series("mean") == {4: 2.5, 8: 6.5}


def test_copy_keeps_alarms_and_remove_drops_them():
    scope = watch([NAN], alarms.nonfinite(), action="stop").scope
    copy = scope.copy()
    assert (scope.should_stop, copy.should_stop) == (True, False)
    copy.record(1, {"loss": NAN})
    copy.finish()
    assert copy.should_stop
    copy.remove_measurement("loss")
    assert copy.record(2, {}) is None


def test_a_crash_before_finish_keeps_the_capture(tmp_path):
    with pytest.raises(FloatingPointError), reporters.start_run(tmp_path / "run", mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run.with_prefix("train"))
        scope.add_measurement("loss", osc.never(), measurements.value("loss"))
        scope.add_alarm("loss", alarms.nonfinite(), before=2)
        for step, loss in enumerate([4.0, 3.0, 2.0, NAN], start=1):
            scope.record(step, {"loss": loss})
        raise FloatingPointError
    stored = reporters.read_run(tmp_path / "run")
    np.testing.assert_array_equal(stored.series("train/loss"), [[2, 3, 4], [3, 2, NAN]])
    assert len(stored.events) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "los"}, "Did you mean 'loss'"),
        ({"condition": alarms.nonfinite}, "must be called"),
        ({"condition": 3}, "needs a condition"),
        ({"action": "stpo"}, "Did you mean 'stop'"),
        ({"capture": "loss"}, "not a string"),
        ({"capture": ["norm"]}, "no measurement 'norm'"),
        ({"before": -1}, "between 0 and"),
    ],
)
def test_misuse(arguments, message):
    scope = osc.MetricCallback()
    scope.add_measurement("loss", osc.every(10), measurements.value("loss"))
    with pytest.raises((TypeError, ValueError), match=message):
        scope.add_alarm(**{"name": "loss", "condition": alarms.nonfinite(), **arguments})
    assert scope.record(1, {}) is None


def test_one_layers_lasting_fault_hides_no_later_one_in_another():
    values = [{"a": NAN, "b": NAN if step > 5 else 1.0, "c": NAN if step == 200 else 1.0} for step in range(1, 301)]
    assert alarm_steps(values, alarms.nonfinite()) == [1, 200]


def test_looking_at_a_value_leaves_no_hole_in_the_capture():
    recorded = Recorded()
    recorded.add("loss", osc.never(), measurements.value("loss"))
    recorded.scope.add_alarm("loss", alarms.nonfinite(), before=3)
    for step, loss in enumerate([1.0, 1.0, 1.0, NAN], start=1):
        recorded.scope.record(step, {"loss": loss})
        recorded.scope.measure(step, {"loss": loss}, ["loss"])
    recorded.scope.finish()
    assert recorded.steps("loss") == [1, 2, 3, 4]


def test_a_rate_is_judged_on_due_steps_only(caplog):
    clock, seen, recorded = Clock(), [], Recorded()
    recorded.add("rate", osc.every(4), measurements.steps_per_second(clock=clock))
    recorded.scope.add_alarm("rate", seen.append, sample=osc.every(1))
    for step in range(1, 9):
        clock.now += 0.5
        recorded.scope.record(step, {"loss": np.ones(())})
    recorded.scope.finish()
    assert seen == [2, 2]
    assert caplog.text.count("ignores sample=every(1)") == 1


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: measurements.window(inner, "max")])
def test_a_distance_is_judged_on_every_step(wrap):
    seen, recorded = [], Recorded()
    recorded.add("distance", osc.every(4), wrap(measurements.distance()))
    recorded.scope.add_alarm("distance", seen.append, sample=osc.every(1))
    for step in range(7):
        recorded.scope.record(step, {"params": step * np.array([3.0, 4.0])})
    recorded.scope.finish()
    assert seen == [5 * step for step in range(7)]
    assert recorded.series("distance") == {0: 0, 4: 20}


def test_a_cosine_sees_the_step_before_each_that_an_alarm_samples():
    seen, recorded = [], Recorded()
    recorded.add("cosine", osc.never(), measurements.successive_cosine())
    recorded.scope.add_alarm("cosine", seen.append, sample=osc.every(3))
    for step in range(1, 10):
        recorded.scope.record(step, {"grads": np.array([math.cos(step), math.sin(step)])})
    recorded.scope.finish()
    assert seen == pytest.approx([math.cos(1)] * 3)


def fault_at_95(shape, index, wrong, falling=False):
    """Entries near 1 that fall for ever if asked to; from step 95 on, one of them is `wrong`."""
    values = [np.full(shape, 1 - step * 1e-3 * falling) for step in range(1, 101)]
    for value in values[94:]:
        value[index] = wrong
    return values


@pytest.mark.parametrize("before", [0, 20])
@pytest.mark.parametrize(("shape", "index", "name"), [(4, 2, "loss/2"), ((2, 3), (1, 2), "loss/1/2")])
@pytest.mark.parametrize(
    ("condition", "wrong"),
    [
        (alarms.above(100), 1e4),
        (alarms.below(0), -1e4),
        (alarms.nonfinite(), math.inf),
        (alarms.spike(), 1e4),
        (alarms.spike(direction="down"), -1e4),
        (alarms.plateau(1), 1e4),
        (lambda value: value > 100, 1e4),
    ],
)
def test_the_event_names_the_entry_of_an_array(condition, wrong, shape, index, name, before):
    [event] = watch(fault_at_95(shape, index, wrong, falling=True), condition, before=before).memory.events
    details = event["details"]
    assert (event["step"], details["first_step"]) == (95, 95)
    assert (details["values"], details["layers"]) == ({name: wrong}, [name])


def test_the_entries_of_a_captured_vector_are_blamed_too():
    recorded = Recorded()
    recorded.add("loss", osc.never(), measurements.value("loss"))
    recorded.add("logit", osc.never(), measurements.value("logit"))
    recorded.scope.add_alarm("loss", alarms.nonfinite(), before=20, capture=["logit"])
    for step, logit in enumerate(fault_at_95(4, 2, 1e4), start=1):
        recorded.scope.record(step, {"loss": NAN if step == 98 else 1.0, "logit": logit})
    recorded.scope.finish()
    [event] = recorded.memory.events
    assert (event["step"], event["details"]["first_step"], event["details"]["layers"]) == (98, 95, ["logit/2"])


def test_one_entrys_lasting_fault_hides_no_later_one_in_another():
    values = [np.array([NAN, NAN if step == 200 else 1.0]) for step in range(1, 301)]
    assert alarm_steps(values, alarms.nonfinite()) == [1, 200]


@pytest.mark.parametrize(
    ("condition", "wrong", "expected"),
    [
        (alarms.above(100), 1e4, {"loss/max": 1e4}),
        (alarms.below(0), -1e4, {"loss/min": -1e4}),
        (alarms.spike(), 1e4, {"loss/max": 1e4}),
        (alarms.spike(direction="down"), -1e4, {"loss/min": -1e4}),
        (alarms.plateau(1), 1e4, {"loss/mean": (1e4 + 3 * 0.905) / 4}),
        (alarms.nonfinite(), NAN, {"loss/nonfinite": 1}),
        (alarms.above(100), NAN, {"loss/nonfinite": 1}),
    ],
)
def test_the_event_names_what_is_wrong_in_a_histogram(condition, wrong, expected):
    def histogram(x):
        finite = x[np.isfinite(x)]
        return osc.Histogram(*np.histogram(finite), x.size - finite.size, finite.mean(), finite.std())

    [event] = watch(map(histogram, fault_at_95(4, 2, wrong, falling=True)), condition).memory.events
    assert (event["step"], event["details"]["values"]) == (95, pytest.approx(expected))
