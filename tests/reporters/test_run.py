"""Opening, ending and resuming runs."""

import json
import os
import sys
import threading
from pathlib import Path

import pytest

import measurements
import oscilloscope as osc
import reporters
from tests.reporters.logs import curve, raw, record


def start(directory="run", **settings):
    return reporters.start_run(directory, mlflow=False, **settings)


def test_default_directories_are_new_and_no_run_name_leads_outside():
    with start(None, run_name="../../x") as one, start(None, run_name="../../x") as two:
        assert one.directory != two.directory
        assert one.directory.parent == two.directory.parent == Path.cwd() / "runs"
    assert reporters.read_run(one.directory).name == "../../x"
    with pytest.raises(FileNotFoundError, match="has runs in it"):
        reporters.read_run("runs")


@pytest.mark.parametrize(
    ("error", "status"),
    [(OSError(), "failed"), (KeyboardInterrupt(), "killed"), (SystemExit(0), "finished"), (SystemExit(2), "failed")],
)
def test_a_run_ends_as_its_block_did(error, status):
    with pytest.raises(type(error)), start() as run:
        record(run, [1])
        raise error
    assert (reporters.read_run("run").status, curve("run")) == (status, {1: 1})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"directory": "https://ada:secret@localhost/x"}, ValueError, "not the URL 'https://localhost/x'"),
        ({"directory": Path("sqlite:///store.db")}, ValueError, "not the URL 'sqlite:"),
        ({"directory": ""}, ValueError, "empty"),
        ({"directory": 3}, TypeError, "must be a path"),
        ({"resume_from": "latest"}, ValueError, 'a step or "last"'),
        ({"resume_from": 1.5}, TypeError, "must be an integer"),
        ({"resume_from": True}, TypeError, "must be an integer"),
        ({"directory": None, "resume_from": "last"}, ValueError, "needs the directory"),
        ({"tags": ["a"]}, TypeError, "mapping"),
        ({"run_name": 3}, TypeError, "run_name"),
        ({"experiment_name": "x" * 300}, ValueError, "experiment_name"),
        ({"parent": 3}, TypeError, "parent"),
        ({"tracking_uri": 5000}, TypeError, "tracking_uri"),
        ({"tracking_uri": "sqlite:///:memory:"}, ValueError, "in memory"),
        ({"mlflow_timeout": -1}, ValueError, "timeout"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(settings, error, message):
    with pytest.raises(error, match=message):
        start(**settings)
    assert os.listdir() == []


def test_a_missing_mlflow_is_named_with_the_way_round(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ModuleNotFoundError, match=r"mlflow=False.*'mlflow' extra"):
        reporters.start_run()


def test_bad_reports_raise_at_the_call_and_keep_what_came_before():
    with start() as run:
        record(run, [1])
        for step, values, message in [
            (1.5, {"loss": 1}, "integer"),
            (2, {"model": object()}, "'model'"),
            (2, {"a/b": 1, "a": {"b": 2}}, "'a/b'"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                run.report_all(step, values)
    for call in (lambda: record(run, [2]), lambda: run.report_params({"a": 1}), lambda: run.log_artifact("run")):
        with pytest.raises(osc.ReportRefused, match="closed"):
            call()
    assert curve("run") == {1: 1}


def test_resuming_gives_one_curve_and_keeps_the_superseded_records():
    with start(resume_from=0, run_name="first", experiment_name="e") as run:
        record(run, range(1, 151))
        record(run, [140], name="late")
        run.report_event(100, "kept")
        run.report_event(101, "superseded")
    before = Path("run/log.jsonl").read_bytes()
    with pytest.raises(FileExistsError, match="resume_from"):
        start()
    assert Path("run/log.jsonl").read_bytes() == before

    with start(resume_from=100) as run:
        assert run.last_step == 100
        with pytest.raises(osc.ReportRefused, match=r"rewind\(99\)"):
            record(run, [99])
        record(run, range(101, 121), lambda step: -step)
    log = reporters.read_run("run")
    assert curve("run") == {step: step if step <= 100 else -step for step in range(1, 121)}
    assert (log.names, [event["name"] for event in log.events]) == (["loss"], ["kept"])
    assert (log.last_step, log.name, log.experiment) == (120, "first", "e")
    assert Path("run/log.jsonl").read_bytes().startswith(before)
    assert len(raw("run", "values")) == 171


def test_a_scope_is_refused_below_the_resumed_step_until_it_rewinds():
    with reporters.JSONReporter("a.jsonl") as log:
        record(log, range(5))
    with reporters.JSONReporter("a.jsonl") as log:
        scope = osc.MetricCallback(reporter=log.plus(reporters.MemoryReporter()))
        scope.add_measurement("loss", osc.every(1), lambda state: -1.0)
        assert scope.last_step == 4
        with pytest.raises(osc.ReportRefused, match="resume_from=2"):
            scope.record(2, {})
        log.rewind(1)
        scope.record(2, {})
    assert curve("a.jsonl") == {0: 0, 1: 1, 2: -1}


def test_timers_restart_on_a_rewind():
    now = [0.0]
    with start() as run:
        scope = osc.MetricCallback(reporter=run, clock=lambda: now[0])
        scope.add_measurement("loss", osc.every_seconds(10), lambda state: now[0])

        def due(steps):
            for step in steps:
                now[0] += 4
                if scope.record(step, {}):
                    yield step

        fresh = list(due(range(1, 9)))
        run.rewind(2)
        assert list(due(range(3, 11))) == [step + 2 for step in fresh] != []


def test_a_rate_does_not_span_a_rewind():
    now = [0.0]
    with start() as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("loss", osc.every(2), measurements.steps_per_second(clock=lambda: now[0]))
        for steps, seconds in [(range(1, 11), 1.0), (range(5, 13), 0.25)]:
            for step in steps:
                now[0] += seconds
                scope.record(step, {})
            if seconds == 1:
                now[0] += 1000
                run.rewind(4)
    assert {rate for step, rate in curve("run").items() if step > 4} == {4.0}


def test_artifacts_are_copied_and_cannot_lead_outside():
    Path("model/deep").mkdir(parents=True)
    Path("model/deep/w.txt").write_text("before")
    with start() as run:
        run.log_artifact("model")
        Path("model/deep/w.txt").write_text("after")
        for name in ("../log.jsonl", "/tmp/x", "a/../../x", "..\\x", ""):
            with pytest.raises(ValueError, match="stays inside"):
                run.log_artifact("model/deep/w.txt", name)
        with pytest.raises(FileNotFoundError):
            run.log_artifact("missing.txt")
        with pytest.raises(ValueError, match="own artifacts"):
            run.log_artifact("run")
    assert Path("run/artifacts/model/deep/w.txt").read_text() == "before"
    assert [line["name"] for line in raw("run", "artifact")] == ["model/deep/w.txt"]


def test_each_thread_reports_to_its_own_enclosing_run():
    both = threading.Barrier(2)

    def trial(index):
        with start(f"run{index}"):
            both.wait(60)
            record(reporters.MLflowReporter(), [index])
            both.wait(60)

    threads = [threading.Thread(target=trial, args=(index,)) for index in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (curve("run1"), curve("run2")) == ({1: 1}, {2: 2})


@pytest.mark.parametrize(
    ("uri", "kept"),
    [
        ("https://ada:s3c/r@t@host:5000/mlflow", "https://***@host:5000/mlflow"),
        ("postgresql://host/db?user=ada&password=s3cret", "postgresql://host/db?user=ada&password=***"),
        ("https://host:5000/@ada", "https://host:5000/@ada"),
    ],
)
def test_passwords_in_a_config_are_not_stored(uri, kept):
    with start(params={"uri": uri}, tags={"uri": uri}):
        saved = reporters.save_config({"uri": uri})
    log = reporters.read_run("run")
    assert log.params == log.tags == json.loads(saved.read_text()) == {"uri": kept}
