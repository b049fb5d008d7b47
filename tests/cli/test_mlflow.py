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
from reporters._commands.ui import _pages_of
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
    assert demo.log.series("loss")[0][:52].tolist() == [*range(1, 51), 52, 54]
    confusion, worst = (demo.log.series(name)[1][-1] for name in ("confusion", "worst_digits/images"))
    counts = np.array(list(confusion.columns.values())[1:])
    assert np.trace(counts) / counts.sum() == pytest.approx(accuracy[-1])
    assert worst.shape == (16, 8, 8, 1) and worst.caption[0][0] != worst.caption[0][-1]
    assert "oscilloscope:" not in demo.err


def test_the_demos_points_in_mlflow_equal_those_in_its_log(demo):
    from mlflow import MlflowClient

    expected = {}
    for line in demo.log.path.read_text().splitlines():
        record = json.loads(line)
        for name, value in record.get("values", {}).items():
            if isinstance(value, float | int):
                expected.setdefault(name, {})[record["step"]] = value
    client = MlflowClient(f"sqlite:///{demo.home}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("oscilloscope-demo").experiment_id])
    assert len(expected) > 20 and set(expected) == {key for key in run.data.metrics if not key.startswith("weights/")}
    for name, points in expected.items():
        assert sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, name)) == [*points.items()]
    assert run.info.status == "FINISHED" and run.data.params["learning_rate"] == "0.03"
    assert {x.path for x in client.list_artifacts(run.info.run_id)} >= {"config.json", "overview.png", "images"}


@pytest.fixture(scope="module")
def dashboard(demo):
    """The command that the demo prints, and the links that it prints in turn."""
    command = [*COMMAND, *re.search(r"Dashboard: +\S*oscilloscope (.*)", demo.out)[1].split(), "--port", "0"]
    with subprocess.Popen(command, cwd=demo.home, stdout=subprocess.PIPE, text=True) as ui:
        try:
            links = (found[0] for line in ui.stdout if (found := re.search(r"http://\S+", line)))
            charts, overview = next(links), next(links)
            servers = psutil.Process(ui.pid).children(recursive=True)
            listening = {c.laddr.ip for server in servers for c in server.net_connections() if c.status == "LISTEN"}
            assert listening == {"127.0.0.1"} and len(servers) <= 3
            yield types.SimpleNamespace(charts=charts, overview=overview, address=charts.partition("/#")[0])
        finally:
            ui.terminate()
    assert ui.returncode == 0 and not any(server.is_running() for server in servers)


@pytest.fixture
def page():
    """A laptop's window, which must see no error and ask for nothing off loopback."""
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    errors, requests = [], []
    with open_page(1440, 900) as page:
        page.on("console", lambda x: x.type == "error" and errors.append(f"{x.text} {x.location['url']}"))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert [url for url in requests if not re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url)] == []
    # MLflow's own, on any page: it asks for features that a plain server lacks.
    own = "users/current|presigned-download-url|mlflow/assistant/|ResizeObserver loop"
    assert [x for x in errors if not re.search(own, x)] == []


def lines_of(page, title, count):
    """The points of each line in a chart, once it has so many. Each is drawn twice, once smoothed."""
    heading = page.get_by_role("heading", name=title, exact=True).first
    heading.scroll_into_view_if_needed()
    card = page.get_by_test_id("experiment-view-compare-runs-card").filter(has=heading).first.element_handle()
    script = """([card, count]) => {
        const lines = (card.querySelector('.js-plotly-plot')?.data ?? []).filter(line => line.y?.length > 1);
        const points = new Set(lines.map(line => JSON.stringify([[...line.x], [...line.y]])));
        return points.size == count && [...points].map(text => JSON.parse(text));
    }"""
    return page.wait_for_function(script, arg=[card, count]).json_value()


@pytest.mark.oldest
def test_the_view_opens_in_the_oldest_dashboard_too(demo, dashboard, page):
    page.goto(dashboard.charts)
    page.wait_for_function("() => document.querySelector('.js-plotly-plot')?.data?.some(line => line.y?.length == 41)")
    assert (
        "Loss and validation" in page.get_by_test_id("experiment-view-compare-runs-section-header").first.inner_text()
    )


def test_the_dashboard_opens_on_loss_and_validation_and_then_overlays_the_layers(demo, dashboard, page):
    page.goto(dashboard.charts)
    titles = page.get_by_test_id("experiment-view-compare-runs-card").get_by_role("heading")
    titles.first.wait_for()
    assert titles.all_inner_texts()[:4] == ["loss", "accuracy", "layer_grad_norm", "layer_param_norm"]
    for box in (titles.nth(index).bounding_box() for index in range(4)):
        assert box["y"] + box["height"] < 900
    for drawn, name in zip(lines_of(page, "loss", 2), ["loss", "test_loss"], strict=True):
        np.testing.assert_allclose(drawn, demo.log.series(name))
    layers = [name for name in demo.log.names if name.startswith("layer_grad_norm/")]
    np.testing.assert_allclose(lines_of(page, "layer_grad_norm", 4), [demo.log.series(name) for name in layers])
    assert page.get_by_test_id("experiment-view-compare-runs-section-header").count() == 5

    card = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text="worst_digits.images")
    page.get_by_test_id("experiment-view-compare-runs-section-header").nth(2).evaluate("x => x.scrollIntoView()")
    page.wait_for_function("image => image.naturalWidth > 400", arg=card.locator("img").first.element_handle())
    assert card.get_by_role("spinbutton").input_value() == "2000"
    with page.expect_response(re.compile(r"worst_digits.*step.{1,3}1500.{1,3}timestamp")):
        card.get_by_role("slider").press("ArrowLeft")

    page.goto(dashboard.overview)
    page.get_by_role("tab", name="System metrics").click()
    np.testing.assert_allclose(lines_of(page, "memory_bytes", 1)[0][1], demo.log.series("system/memory_bytes")[1])


def test_a_run_from_before_views_gets_one_and_markup_in_it_stays_text(demo, dashboard, page):
    from mlflow import MlflowClient

    markup, store = "<img src=x onerror=alert(1)>*a*", f"sqlite:///{demo.home}/mlflow.db"
    series = {"loss": {1: 2.0, 2: 1.0}, "rows": {1: [{"n": 1, "text": markup}]}}
    logged("run", series, [(2, f"alarm/{markup}")], run_name=markup, experiment_name="other")
    client, run_id = MlflowClient(store), reporters.sync("run", dashboard.address)
    experiment = client.get_experiment_by_name("other")
    [view] = [key for key in experiment.tags if "sharedViewState" in key]
    client.delete_experiment_tag(experiment.experiment_id, view)
    charts, overview = _pages_of(int(dashboard.address.rpartition(":")[2]), None)
    assert run_id in overview

    page.goto(f"{dashboard.address}/{charts}")
    assert lines_of(page, "loss", 1) == [[[1, 2], [2, 1]]]
    page.get_by_text("Loss and validation").wait_for()
    page.goto(f"{dashboard.address}/{overview}")
    assert page.get_by_role("listitem").filter(has_text="at step 2").inner_text() == f"{markup} at step 2, once."
    page.goto(f"{dashboard.address}/{overview.replace('?', '/artifacts/tables/rows/step-00000001.csv?')}")
    page.get_by_role("cell", name=markup, exact=True).wait_for()
    assert page.locator("img[src=x]").count() == 0


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "keras"])
def test_each_adapter_gives_the_numbers_of_the_numpy_loop(cli, framework):
    for name in ("numpy", framework):
        out = cli("demo", "--framework", name, "--steps", "60", "--no-mlflow", "--directory", name)
    assert f"oscilloscope sync {framework} && " in out
    expected, found = (reporters.read_run(name) for name in ("numpy", framework))
    names = [x for x in expected.names if not x.startswith(("system", "steps_", "weights", "confusion", "worst"))]
    for name in names:  # Under `fit`, fewer steps are measured.
        (steps, values), (our_steps, ours) = found.series(name), expected.series(name)
        shared, rows, our_rows = np.intersect1d(steps, our_steps, return_indices=True)
        assert (shared[0], shared[-1]) == (1, 60)
        np.testing.assert_allclose(values[rows], ours[our_rows], rtol=1e-3, atol=1e-6)
    assert list(found.series("confusion")[1]) == list(expected.series("confusion")[1])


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
