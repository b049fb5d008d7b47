"""Runs in a job of several processes, each of which runs the same script."""

import json
import os

import pytest

import oscilloscope as osc
import reporters
from tests.durability.processes import script
from tests.reporters.logs import curve, record


def place(rank):
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}  # Only counted; nothing connects.
    return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})


def test_a_process_that_is_not_the_chief_writes_nothing(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", place(1))
    with reporters.MLflowReporter() as alone, reporters.start_run("run", params={"a": 1}) as run:
        with reporters.JSONReporter("logs/a.jsonl") as log:
            for reporter in (alone, run, log):
                record(reporter, [1])
                reporter.report_event(1, "alarm")
        run.log_artifact(__file__)
        reporters.save_config({"a": 1})
        reporters.save_dict({}, {"a": 1}, "final")
        assert (run.mlflow_run_id, run.last_step) == (None, 1)
    assert os.listdir() == []


def test_each_worker_can_keep_its_own_series(monkeypatch):
    for rank in (1, 0):
        monkeypatch.setenv("TF_CONFIG", place(rank))
        with reporters.start_run("run", run_name="job", per_worker=True, mlflow=False) as run:
            scope = osc.MetricCallback(reporter=run)
            scope.add_measurement("loss", osc.every(1), lambda state: state["loss"])
            scope.record(1, {"loss": rank})
    assert (curve("run/worker-0"), curve("run/worker-1")) == ({1: 0}, {1: 1})
    assert reporters.read_run("run/worker-1").name == "job-worker-1"


@pytest.mark.slow
@pytest.mark.parametrize("per_worker", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_every_process_resumes_from_one_step_whichever_is_first(monkeypatch, per_worker, first):
    for rank, last in [(0, 7), (1, 5)]:
        monkeypatch.setenv("TF_CONFIG", place(rank))
        with reporters.start_run("run", per_worker=per_worker, mlflow=False) as run:
            record(run, range(last + 1))
    source = f"""
        run = reporters.start_run("run", resume_from="last", per_worker={per_worker}, mlflow=False)
        resumed = run.last_step
        run.report(resumed + 3, "loss", 0.0)
        run.flush()
        print(resumed)
        input()
    """
    with script(source, env={"TF_CONFIG": place(first)}) as early:
        assert early.stdout.readline() == "7\n"
        monkeypatch.setenv("TF_CONFIG", place(1 - first))
        with reporters.start_run("run", resume_from="last", per_worker=per_worker, mlflow=False) as late:
            assert late.last_step == 7
