"""A real server behind a proxy that fails in each way that servers do."""

import base64
import logging
from pathlib import Path

import pytest
from mlflow import MlflowClient

import reporters
from tests.processes import run_script, script, wait_until
from tests.reporters.logs import curve, record
from tests.reporters.mlflow.reading import feeders, logged, pairs, points, runs_of

pytestmark = pytest.mark.slow


def test_every_point_arrives_once_with_its_time_through_every_kind_of_outage(server, proxy, caplog):
    MlflowClient(server).create_experiment("outages")
    proxy.set("down")
    with reporters.start_run("run", experiment_name="outages", tracking_uri=proxy.url, mlflow_timeout=60) as run:
        record(run, range(100))
        run.flush()
        assert len(curve("run")) == 100
        wait_until(lambda: "is not accepting" in caplog.text)
        proxy.set("lose answers")
        wait_until(lambda: proxy.count("lose answers", "runs/create"))
        proxy.set("up")
        run_id = run.mlflow_run_id
        for index, mode in enumerate([429, 503, "lose answers", "hang"], start=1):
            wait_until(lambda: len(points(server, run_id)) == run.last_step + 1)
            proxy.set_at_next_points(mode)
            record(run, range(100 * index, 100 * index + 100))
            run.flush()
            # Once a batch has failed, the feeder asks whether the run is still there.
            wait_until(lambda mode=mode: proxy.count(mode, "log-batch") and proxy.count(mode, "runs/get"))
            accepted = proxy.count("up", "log-batch")
            proxy.set("up")
            wait_until(lambda accepted=accepted: proxy.count("up", "log-batch") > accepted)
        wait_until(lambda: len(points(server, run_id)) == 500)
        [feeder] = feeders()
        feeder.kill()
        record(run, range(500, 600))
    assert [(held.info.run_id, held.info.status) for held in runs_of(server, "outages")] == [(run_id, "FINISHED")]
    assert points(server, run_id) == logged("run")
    assert len(logged("run")) == 600
    assert not feeders()


@pytest.mark.parametrize("mode", ["hang", 500])
def test_the_process_exits_during_an_outage_and_says_how_to_deliver(server, proxy, mode):
    proxy.set(mode)
    source = """
        reporter = reporters.MLflowReporter(tracking_uri=sys.argv[1], mlflow_timeout=5)
        for step in range(1200):
            reporter.report(step, "loss", float(step))
        print(reporter.run.directory)
    """
    uri = proxy.url.replace("//", "//ada:hunter%402@")
    status, output, errors = run_script(source, uri)
    directory = output.strip()
    assert status == 0
    assert f"1,200 points are waiting for MLflow at {proxy.url} " in errors
    assert f"oscilloscope sync {directory}" in errors

    proxy.set("up")
    run_id = reporters.sync(directory, uri)
    assert points(server, run_id) == logged(directory)
    assert proxy.requests[-1][2] == "Basic " + base64.b64encode(b"ada:hunter@2").decode()
    written = b"".join(file.read_bytes() for file in Path().rglob("*") if file.is_file())
    assert "hunter" not in errors + written.decode(errors="replace") + str(MlflowClient(server).get_run(run_id))


def test_a_refusal_is_said_once_and_not_retried(proxy, caplog):
    proxy.set(401)
    uri = proxy.url.replace("//", "//ada:hunter2@")
    with reporters.start_run("run", tracking_uri=uri, params={"store": uri}) as run:
        [feeder] = feeders()
        assert "hunter2" not in str(feeder.cmdline())
        wait_until(lambda: "refuses this run" in caplog.text)
        wait_until(lambda: not feeders())
        record(run, range(10))
        assert run.mlflow_run_id is None
    assert len(proxy.requests) <= 3
    assert sum("401" in message.replace(proxy.url, "") for message in caplog.messages if "sync" not in message) == 1
    assert len(curve("run")) == 10
    assert "hunter2" not in caplog.text + Path("run/log.jsonl").read_text()


def test_a_run_deleted_midway_is_said_once(server, caplog):
    with reporters.start_run("run", tracking_uri=server) as run:
        run_id = run.mlflow_run_id
        with pytest.raises(ConnectionError, match="still training"):
            reporters.sync("run")
        MlflowClient(server).delete_run(run_id)
        record(run, range(10))
        wait_until(lambda: "refuses this run" in caplog.text)
        record(run, range(10, 20))
    assert caplog.text.count("was deleted") == 1
    assert len(curve("run")) == 20


def test_an_interrupted_sync_goes_on_from_where_it_was(server, proxy):
    with reporters.start_run("run", experiment_name="interrupted", mlflow=False) as run:
        record(run, range(5000))
    with script("reporters.sync('run', sys.argv[1])", proxy.url) as job:
        wait_until(lambda: proxy.count("up", "log-batch") >= 4)
        proxy.set("hang")
        wait_until(lambda: proxy.count("hang"))
        for process in (job, *feeders(job.pid)):
            process.kill()
    proxy.set("up")
    proxy.requests.clear()
    run_id = reporters.sync("run")
    assert proxy.count("up", "log-batch") <= 3
    assert len(runs_of(server, "interrupted")) == 1
    assert pairs(server, run_id) == [(step, step) for step in range(5000)]


def test_close_outlasts_its_timeout_while_mlflow_accepts_and_shows_progress(server, proxy, capsys, caplog):
    proxy.delay = 0.7
    with reporters.start_run("run", tracking_uri=proxy.url, mlflow_timeout=8) as run:
        for step in range(900):
            run.report_all(step, {f"v{index}": float(step) for index in range(10)})
    assert "points to go" in capsys.readouterr().err
    assert not [entry for entry in caplog.records if entry.levelno >= logging.WARNING]
    assert points(server, run.mlflow_run_id, "v9") == logged("run", "v9")
