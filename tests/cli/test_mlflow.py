"""The main job from end to end: the demo, its replica in MLflow, the dashboard, and `sync`."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import psutil
import pytest

import reporters
from tests.cli.browser import CHROMIUM, open_page
from tests.reporters.mlflow.server import empty_store
from tests.reporters.runs import logged

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "oscilloscope"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo as a user first runs it: no arguments, in an empty directory."""
    home = tmp_path_factory.mktemp("demo")
    done = subprocess.run([*COMMAND, "demo"], cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = reporters.read_run(home / re.search(r"Run directory: (.*)", done.stdout)[1])
    return types.SimpleNamespace(home=home, log=log, out=done.stdout, err=done.stderr)


def test_the_demo_learns_and_records_on_different_triggers(demo):
    steps, accuracy = demo.log.series("test_accuracy")
    assert accuracy[-1] >= 0.95 and accuracy[0] < 0.5
    assert f"Test accuracy: {accuracy[-1]:.4f}" in demo.out and "step 2,000/2,000 (100%)" in demo.err
    assert steps.tolist() == [1, *range(50, 2001, 50)]
    assert demo.log.series("loss")[0].tolist() == list(range(10, 2001, 10))
    assert demo.log.series("grad_norm/hidden/kernel")[0].tolist() == list(range(25, 2001, 25))
    assert demo.log.series("weight_norm")[0][:4].tolist() == [1, 2, 3, 4]
    assert demo.log.series("train_accuracy")[0].tolist() == [2000]
    assert "oscilloscope:" not in demo.err


def test_the_demos_points_in_mlflow_equal_those_in_its_log(demo):
    from mlflow import MlflowClient

    expected = {}
    for line in demo.log.path.read_text().splitlines():
        record = json.loads(line)
        for name, value in record.get("values", {}).items():
            if isinstance(value, float):
                expected.setdefault(name, {})[record["step"]] = value
    client = MlflowClient(f"sqlite:///{demo.home}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("oscilloscope-demo").experiment_id])
    assert len(expected) == 8 and set(expected) == {key for key in run.data.metrics if not key.startswith("weights/")}
    for name, points in expected.items():
        assert sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, name)) == [*points.items()]
    assert run.info.status == "FINISHED" and run.data.params["learning_rate"] == "0.03"
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {"config.json", "overview.png"}


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_the_command_that_the_demo_prints_opens_a_dashboard_with_its_curves(demo):
    arguments = re.search(r"Dashboard: +\S*oscilloscope (.*)", demo.out)[1].split()
    with subprocess.Popen(
        [*COMMAND, *arguments, "--port", "0"], cwd=demo.home, stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            url = next(found[0] for line in ui.stdout if (found := re.search(r"http://\S+", line)))
            servers = psutil.Process(ui.pid).children(recursive=True)
            listening = {c.laddr.ip for server in servers for c in server.net_connections() if c.status == "LISTEN"}
            with open_page(1400, 2400) as page:
                page.goto(url)
                page.get_by_role("heading", name="digits-numpy").wait_for()
                page.get_by_text("grad_norm/hidden", exact=True).wait_for()
                page.get_by_placeholder("Search metric charts").fill("loss")
                drawn = page.wait_for_function(
                    "() => [...document.querySelectorAll('.js-plotly-plot')].flatMap(chart => chart.data)"
                    ".filter(line => line.y?.length == 200).map(line => [[...line.x], [...line.y]])[0]"
                ).json_value()
        finally:
            ui.terminate()
    np.testing.assert_allclose(drawn, demo.log.series("loss"))
    assert listening == {"127.0.0.1"} and len(servers) <= 3
    assert ui.returncode == 0 and not any(server.is_running() for server in servers)


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "keras"])
def test_each_adapter_gives_the_numbers_of_the_numpy_loop(cli, framework):
    for name in ("numpy", framework):
        out = cli("demo", "--framework", name, "--steps", "60", "--no-mlflow", "--directory", name)
    assert f"oscilloscope sync {framework} && " in out
    expected, found = (reporters.read_run(name).to_dataframe().drop(columns="weights") for name in ("numpy", framework))
    assert set(found) == set(expected) and found.index.equals(expected.index)
    np.testing.assert_allclose(found[expected.columns], expected, rtol=1e-3)


def test_sync_delivers_a_run_once_however_often_it_is_asked(cli, tmp_path_factory):
    from mlflow import MlflowClient

    logged("run", {"loss": {1: 0.5, 2: 0.25}})
    store = empty_store(tmp_path_factory, Path("store.db"))
    out = cli("sync", "run", "--tracking-uri", store, "--timeout", "120")
    assert cli("sync", "run", "--timeout", "120") == out
    history = MlflowClient(store).get_metric_history(re.search(r"MLflow run (\w+)", out)[1], "loss")
    assert [(x.step, x.value) for x in history] == [(1, 0.5), (2, 0.25)]


def test_sync_fails_in_one_line_without_the_password(cli):
    logged("run", {"loss": {1: 0.5}})
    with contextlib.closing(socket.socket()) as refusing:
        refusing.bind(("127.0.0.1", 0))
        uri = f"http://me:secret@127.0.0.1:{refusing.getsockname()[1]}"
        err = cli("sync", "run", "--tracking-uri", uri, "--timeout", "0.5", status=1)
    assert re.match(r"oscilloscope: run: .* waiting for MLflow", err.splitlines()[-1]) and "secret" not in err
