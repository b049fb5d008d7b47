"""The built-ins that remember: windows, the cosine and the distance from the start."""

import os
from pathlib import Path

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from tests.measurements.helpers import FRAMEWORKS, by_step, convert, f32, series, watched


def losses(*values):
    return [{"loss": np.float32(value)} for value in values]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("reduce", "first"), [("mean", 3), ("min", 1), ("max", 6)])
def test_a_window_restarts_at_each_report_and_shows_nan(framework, reduce, first):
    states = convert(framework, losses(2, 6, 1, 5, np.nan, 7, 4, 4, 4))
    np.testing.assert_equal(series(m.window("loss", reduce), states, osc.every(3)), {3: first, 6: np.nan, 9: 4})


def test_an_infinite_mean_stays_infinite():
    assert series(m.window("loss"), losses(1, np.inf, 2), osc.every(3)) == {3: np.inf}


def test_a_long_float32_mean_does_not_drift():
    values = [2.0**20] * 100 + [2.0**20 + 4] * 1900
    assert series(m.window("loss"), losses(*values), osc.at(2000)) == {2000: pytest.approx(np.mean(values), abs=0.13)}


def test_the_unfinished_window_is_reported_at_the_end():
    scope, store = watched(m.window(lambda state: state["step"] * 1.0), osc.every(4) | osc.at_end())
    for step in range(1, 7):
        scope.record(step, {})
    scope.finish(6, {})
    assert by_step(store) == {4: 2.5, 6: 5.5}


def test_windows_keep_keys_and_shapes():
    states = [{"v": {"a": {"b": f32(step, -step)}, "c": step}} for step in (1, 3)]
    np.testing.assert_array_equal(series(m.window("v"), states, osc.at(2), name="x/a/b")[2], [2, -2])
    with pytest.raises(ValueError, match=r"came or went: \['a/b'\]"):
        series(m.window("v"), [states[0], {"v": {"c": 1}}], osc.at(2))
    with pytest.raises(TypeError, match="gave a Histogram"):
        series(m.window(m.histogram("v")), states)


@pytest.mark.parametrize(("restart", "last"), [(False, (1 + 4 + 16 + 64) / 15), (True, (4 + 16) / 3)])
def test_moving_average(restart, last):
    found = series(m.moving_average("loss", 0.5, restart=restart), losses(1, 2, 4, 8), osc.every(2))
    assert found == pytest.approx({2: 5 / 3, 4: last})


def test_a_window_does_not_fetch_from_the_device(monkeypatch):
    states = convert("jax", losses(1, 2, 6))
    scope = osc.MetricCallback()
    scope.add_measurement("x", osc.at(3), m.window("loss"))
    with monkeypatch.context() as patch:
        for name in ("__array__", "__float__", "__bool__", "block_until_ready"):
            patch.setattr(type(states[0]["loss"]), name, lambda *args, **kwargs: pytest.fail("It waited."))
        *_, last = [scope.measure(step, state) for step, state in enumerate(states, 1)]
    assert last["x"] == 3


def test_the_cosine_reads_only_a_due_step_and_the_one_before():
    read, gradient = [], f32(0, 0)
    scope, store = watched(m.successive_cosine(), osc.every(5))
    for step in range(1, 11):
        gradient[:] = np.cos(step**2 / 10), np.sin(step**2 / 10)  # In place, so it must have been copied.
        scope.record(step, {"grads": osc.lazy(lambda step=step: read.append(step) or gradient)})
    assert read == [4, 5, 9, 10]
    assert by_step(store) == pytest.approx({5: np.cos(0.9), 10: np.cos(1.9)})


def test_the_cosine_does_not_compare_distant_steps(caplog):
    scope, store = watched(m.successive_cosine(), osc.every(5))
    for step in (5, 10):
        scope.record(step, {"grads": f32(1)})
    assert store == {}
    assert "did not see the step before" in caplog.text


def test_the_cosine_passes_over_a_step_on_which_layers_thaw_or_freeze():
    one, both = {"grads": {"a": f32(3)}}, {"grads": {"a": f32(3), "b": f32(4)}}
    assert series(m.successive_cosine(), [one, both, both, one, one]) == pytest.approx({3: 1, 5: 1})


def weights(step, start=1.0):
    return {"params": {"w": f32(start + 3 * step, 4 * step)}, "updates": {"w": f32(3, 4)}}


def test_distance_from_step_zero_needs_no_updates():
    assert series(m.distance(), [{"params": weights(t)["params"]} for t in range(3)], start=0) == {0: 0, 1: 5, 2: 10}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_distance_after_a_resume_and_a_rewind(framework):
    assert series(m.distance(file="run/start"), convert(framework, [weights(1), weights(2)]), osc.at(2)) == {2: 10}
    scope, store = watched(m.distance(file="run/start"), osc.every(2))
    for step in (7, 8, 3, 4):
        scope.record(step, convert(framework, weights(step)))
    assert by_step(store) == {8: 40, 4: 20}


@pytest.mark.parametrize("file", [None, "absent.npz"])
def test_later_weights_are_refused_as_the_start_at_once(file):
    with pytest.raises(ValueError, match="the first step seen is 7"):
        series(m.distance(file=file), [weights(7)], osc.every(1000), start=7)


def test_the_weights_after_the_first_update_are_not_the_start():
    with pytest.raises(ValueError, match="after its update"):
        series(m.distance(), [{"params": f32(1)}])


def test_the_file_of_another_run_is_neither_used_nor_replaced():
    for _ in range(2):
        assert series(m.distance(file="start"), [weights(1)]) == {1: 5}
    with pytest.raises(ValueError, match="other initial weights"):
        series(m.distance(file="start"), [weights(1, start=2.0)])
    assert series(m.distance(file="start"), [weights(2)], start=2) == {2: 10}


def test_a_reference_is_copied_or_read_from_the_state():
    params = f32(0, 0)
    measurement = m.distance(reference=params)
    params += f32(3, 4)
    assert series(measurement, [{"params": params}]) == {1: 5}
    assert series(m.distance(reference="teacher"), [{"params": params, "teacher": f32(3, 3)}]) == {1: 1}


def test_the_distance_file_clears_what_a_kill_left_and_refuses_one_that_expands():
    Path(".0123456789ab.partial").write_text("half")
    assert series(m.distance(file="start"), [weights(1), weights(2)], osc.at(2)) == {2: 10}
    assert os.listdir() == ["start"]
    np.savez_compressed("bomb.npz", np.zeros(10**8, "int8"), paths=["w"])
    with pytest.raises(ValueError, match="expands"):
        series(m.distance(file="bomb.npz"), [weights(7)], osc.every(1), start=7)
