"""Runs in a job of several processes, each of which runs the same script."""

import json
import os

import pytest

import oscilloscope as osc
import reporters
from tests.processes import run_script, script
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


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"master": 1, "worker": 2}, [(0, 3), (1, 3), (2, 3)]),
        ({"worker": 2, "ps": 0}, [(0, 2), (1, 2)]),
        ({"chief": 1, "worker": 1, "evaluator": 1}, [(0, 2), (1, 2), (2, 1)]),
        ({"chief": 1, "worker": 2, "ps": 1}, [(0, 1), (1, 1), (2, 1), (3, 1)]),
        ({"evaluator": 1}, [(0, 1)]),
    ],
)
def test_a_tensorflow_cluster_has_one_chief(counts, expected, monkeypatch, caplog):
    cluster, found = {role: ["127.0.0.1:1"] * count for role, count in counts.items()}, []
    for role, count in counts.items():
        for index in range(count):
            monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}))
            found.append(osc.current_process())
    assert found == expected
    assert ("evaluator is not the chief" in caplog.text) == (expected[-1] == (2, 1))


def test_a_launchers_rank_silences_no_process_and_a_stated_one_does(monkeypatch):
    for name in ("RANK", "SLURM_PROCID"):
        monkeypatch.setenv(name, "3")
    assert osc.current_process() == (0, 1)
    monkeypatch.setenv("OSCILLOSCOPE_RANK", "3")
    with pytest.raises(ValueError, match="OSCILLOSCOPE_WORLD_SIZE"):
        osc.current_process()
    monkeypatch.setenv("OSCILLOSCOPE_WORLD_SIZE", "4")
    monkeypatch.setenv("TF_CONFIG", place(0))
    with reporters.start_run("run", mlflow=False) as run:
        record(run, [1])
    assert (osc.current_process(), os.listdir()) == ((3, 4), [])


@pytest.mark.slow
def test_a_second_writer_is_told_how_to_state_its_rank():
    with reporters.start_run("run", mlflow=False):
        errors = run_script("reporters.start_run('run', mlflow=False)", env={"SLURM_PROCID": "1"})[2]
    assert "OSCILLOSCOPE_RANK=$SLURM_PROCID and OSCILLOSCOPE_WORLD_SIZE=$SLURM_NTASKS" in errors


@pytest.mark.slow
@pytest.mark.oldest
def test_jax_is_asked_once_it_has_started_and_is_never_started_by_the_question():
    source = """
        import jax
        print(tuple(osc.current_process()))
        jax.config.update("jax_num_cpu_devices", 2)  # Refused once JAX has started.
        jax.devices()
        print(tuple(osc.current_process()))
        # Only a TPU pod has several processes without `initialize`, so its answers are stood in for.
        jax.process_count, jax.process_index = lambda: 4, lambda: 2
        print(tuple(osc.current_process()))
    """
    assert run_script(source)[:2] == (0, "(0, 1)\n(0, 1)\n(2, 4)\n")
