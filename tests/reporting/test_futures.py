"""A value that is still a Future holds up no other."""

import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import oscilloscope as osc
import reporters
from tests.processes import run_script, wait_until
from tests.reporters.logs import curve, raw, record


def stored(name="loss"):
    return curve("run", name) if name in reporters.read_run("run").names else {}


@pytest.mark.parametrize(
    "wrap", [lambda run: run, lambda run: run.map_values(lambda step, x: x), osc.BackgroundReporter]
)
def test_later_values_are_written_without_a_flush_and_the_future_follows_at_its_step(wrap):
    slow = Future()
    with reporters.start_run("run", mlflow=False) as run, wrap(run) as reporter:
        scope = osc.MetricCallback(reporter=reporter)
        scope.add_measurement("loss", osc.every(1), lambda state: state["step"])
        scope.add_measurement("score", osc.at(5), lambda state: slow)
        scope.add_alarm("loss", osc.alarms.above(290), before=2, capture=["score"], sample=osc.never())
        for step in range(1, 301):
            scope.record(step, {})
        wait_until(lambda: len(stored()) == 300 and reporters.read_run("run").events)
        slow.set_result({"top": 0.5})
    assert stored("score/top") == {5: 0.5}
    times = {name: line["time"] for line in raw("run", "values") for name in line["values"] if line["step"] == 5}
    assert times["loss"] == times["score/top"]


def test_close_waits_for_a_future_and_a_function_before_two_stores_sees_each_value_once():
    seen, release = [], threading.Event()
    with ThreadPoolExecutor(1) as pool, reporters.start_run("run", mlflow=False) as run:
        reporter = run.plus(reporters.JSONReporter("other.jsonl")).map_values(lambda step, x: seen.append(x) or x)
        reporter.report_all(1, {"loss": 1.0, "score": pool.submit(lambda: release.wait() and 2.0)})
        threading.Thread(target=lambda: wait_until(stored) and release.set()).start()
        reporter.close()
    assert (stored("score"), curve("other.jsonl", "score"), seen) == ({1: 2}, {1: 2}, [1, 2])


def test_a_rewind_supersedes_a_future_of_a_later_step():
    early, late = Future(), Future()
    with reporters.start_run("run", mlflow=False) as run:
        run.report(2, "score", early)
        run.report(8, "score", late)
        run.rewind(5)
        record(run, [6])
        wait_until(stored)
        early.set_result(1.0)
        late.set_result(2.0)
    assert stored("score") == {2: 1}


def test_a_future_that_never_resolves_is_given_up_and_named(monkeypatch, caplog):
    monkeypatch.setattr("oscilloscope._util.futures._IDLE_FUTURE_WAIT", 0.05)
    memory = reporters.MemoryReporter()
    with reporters.start_run("run", mlflow=False) as run:
        run.report_all(1, {"loss": 1.0, "score": Future()})
        memory.report_all(1, {"loss": 1.0, "unheard": Future()})
    assert (stored(), reporters.read_run("run").status, run.dropped) == ({1: 1}, "finished", 1)
    assert memory.store == {"loss": [1]}
    assert "'score'" in caplog.text
    assert "'unheard' could not be computed" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_cost_an_evaluation_that_is_about_to_finish(number):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool, reporters.start_run("run", mlflow=False) as run:
            run.report(1, "score", pool.submit(lambda: time.sleep(0.8) or 0.5))
            os.kill(os.getpid(), {int(number)})
            time.sleep(60)
    """
    assert (run_script(source)[0], stored("score")) == (-number, {1: 0.5})


def test_a_future_that_read_a_donated_array_is_told_to_copy_it(caplog):
    import jax.numpy as jnp

    weights = jnp.ones(2)
    weights.delete()
    with ThreadPoolExecutor() as pool:
        reporters.MemoryReporter().report(1, "score", pool.submit(jnp.sum, weights))
    assert "arrays.snapshot" in caplog.text
