"""However a run ends, its process and its feeder end too."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import reporters
from tests.processes import run_script, script, wait_until
from tests.reporters.logs import curve
from tests.reporters.mlflow.reading import feeders, logged, points
from tests.reporters.mlflow.server import mlflow_server

pytestmark = pytest.mark.slow


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.oldest
def test_training_in_the_folder_of_a_dashboard_that_was_started_first(tmp_path):
    source = """
        open("notes.txt", "w").write("hello")
        with reporters.start_run(params={"lr": 0.1}, experiment_name=sys.argv[1] or None) as run:
            run.report(1, "loss", 1.0)
            run.log_artifact("notes.txt")
        print(run.mlflow_run_id)
    """
    with mlflow_server(tmp_path) as url:
        client = MlflowClient(url)
        client.create_experiment("made in the dashboard")
        for experiment in ("", "made in the dashboard"):
            code, output, errors = run_script(source, experiment)
            assert (code, "WARNING" in errors) == (0, False), errors
            held = client.get_run(run_id := output.strip())
            assert (held.info.status, held.data.metrics) == ("FINISHED", {"loss": 1})
            with urllib.request.urlopen(f"{url}/get-artifact?run_id={run_id}&path=notes.txt") as answer:
                assert answer.read() == b"hello"
            with urllib.request.urlopen(f"{url}/api/2.0/mlflow/artifacts/list?run_id={run_id}") as answer:
                names = [file["path"] for file in json.load(answer)["files"]]
            assert names == ["config.json", "notes.txt", "overview.png"]


@pytest.mark.parametrize("trouble", ["artifacts", "everything"])
def test_the_feeder_of_a_killed_process_ends_though_mlflow_keeps_failing(server, proxy, trouble):
    source = """
        run = reporters.start_run("run", tracking_uri=sys.argv[1], experiment_name="killed", mlflow_timeout=3)
        run.report(1, "loss", 1.0)
        run.log_artifact(sys.argv[2])
        run.flush()
        print(run.mlflow_run_id)
        time.sleep(300)
    """
    proxy.rule = lambda path, body: 503 if "mlflow-artifacts" in path else None
    with script(source, proxy.url, __file__) as job:
        run_id = job.stdout.readline().strip()
        [feeder] = feeders(job.pid)
        proxy.set("up" if trouble == "artifacts" else 503)
        job.kill()
    wait_until(lambda: has_ended(feeder))
    assert MlflowClient(server).get_run(run_id).info.status == ("KILLED" if trouble == "artifacts" else "RUNNING")


_TRAIN = """
import signal, sys, time, reporters
signal.signal(signal.SIGINT, signal.default_int_handler)
with reporters.start_run("run", tracking_uri=sys.argv[1]) as run:
    for step in range(6000):
        run.report(step, "loss", float(step))
    print(run.mlflow_run_id, flush=True)
    time.sleep(300)
"""


def test_ctrl_c_delivers_everything_though_it_also_ends_the_reader_of_the_output(server, proxy):
    proxy.delay = 0.7
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", _TRAIN, proxy.url], text=True, **pipes) as job:
        run_id = job.stdout.readline().strip()
        job.stdout.close()
        job.send_signal(signal.SIGINT)
    assert (len(points(server, run_id)), MlflowClient(server).get_run(run_id).info.status) == (6000, "KILLED")


_TERMINATED = "os.kill(os.getpid(), signal.SIGTERM)"


@pytest.mark.parametrize(
    ("closing", "number"),
    [
        ("with first, second: pass", signal.SIGINT),
        ("", signal.SIGINT),
        (_TERMINATED, signal.SIGINT),
        (_TERMINATED, signal.SIGTERM),
    ],
)
def test_one_more_signal_ends_the_wait_for_every_run_and_names_sync(server, proxy, closing, number):
    proxy.set("hang")
    source = f"""
        first, second = (reporters.start_run(name, tracking_uri=sys.argv[1], mlflow_timeout=500) for name in "ab")
        for step in range(100):
            first.plus(second).report(step, "loss", float(step))
        {closing}
    """
    with script(source, proxy.url) as job:
        while "Delivering to MLflow" not in job.stderr.readline():
            assert job.poll() is None
        processes = feeders(job.pid)
        job.send_signal(number)
        errors = job.communicate(timeout=120)[1]
    assert [f"oscilloscope sync {Path(name).absolute()}" in errors for name in "ab"] == [True, True]
    assert [len(curve(name)) for name in "ab"] == [100, 100]
    assert [reporters.read_run(name).status != "crashed" for name in "ab"] == [True, True]
    assert [has_ended(process) for process in processes] == [True, True]


def test_sigterm_inside_logging_while_mlflow_is_down(proxy):
    proxy.set("down")
    source = """
        import logging
        class Interrupted(logging.Handler):
            def emit(self, record):
                if record.msg == "training":
                    input()  # Until the run has a warning of its own to give.
                    for step in range(500):
                        run.report(step, "loss", float(step))
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(300)
        logging.root.addHandler(Interrupted())
        run = reporters.start_run("run", tracking_uri=sys.argv[1], mlflow_timeout=1)
        logging.warning("training")
    """
    with script(source, proxy.url) as job:
        wait_until(lambda: os.path.exists("run/log.mlflow.json"))
        job.communicate("\n", timeout=120)
    assert (job.returncode, len(logged("run")), reporters.read_run("run").status) == (-signal.SIGTERM, 500, "killed")


def test_sync_ends_though_the_run_keeps_growing(store):
    source = """
        import itertools
        run = reporters.start_run("run", mlflow=False)
        for step in itertools.count():
            run.report(step, "loss", 1.0)
            if step == 10:
                print(run.flush())
            time.sleep(0.005)
    """
    with script(source) as job:
        job.stdout.readline()
        run_id = reporters.sync("run", store)
    assert (len(points(store, run_id)) > 10, MlflowClient(store).get_run(run_id).info.status) == (True, "RUNNING")


def test_sigterm_delivers_everything_while_the_interrupted_code_holds_standard_error(server, proxy):
    proxy.delay = 0.7
    source = """
        import threading
        class Held:
            def write(self, text):
                threading.Event().wait()
        run = reporters.start_run("run", tracking_uri=sys.argv[1], mlflow_timeout=4)
        print(run.mlflow_run_id)
        for step in range(12_000):
            run.report(step, "loss", 1.0)
        sys.stderr = Held()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    run_id = run_script(source, proxy.url)[1].strip()
    assert (len(points(server, run_id)), MlflowClient(server).get_run(run_id).info.status) == (12_000, "KILLED")


def test_an_orphan_finishes_though_a_forked_child_holds_its_pipe_open_and_full(store):
    source = """
        run = reporters.start_run("run", tracking_uri=sys.argv[1])
        print(run.mlflow_run_id)
        if os.fork() == 0:
            time.sleep(600)
        input()
    """
    with script(source, store) as job:
        run_id = job.stdout.readline().strip()
        [feeder] = feeders(job.pid)
        job.kill()
        job.wait()
        with contextlib.suppress(OSError):  # Until the pipe is full, or the feeder is gone.
            pipe = os.open(f"/proc/{feeder.pid}/fd/3", os.O_WRONLY | os.O_NONBLOCK)
            while True:
                os.write(pipe, b"\n")
        wait_until(lambda: has_ended(feeder), 60)
    assert MlflowClient(store).get_run(run_id).info.status == "KILLED"
