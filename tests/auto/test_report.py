"""The report among the MLflow artifacts of a run from `auto`."""

import os
from pathlib import Path

import pytest

import reporters
from tests.auto.test_steps import jax_training
from tests.cli.browser import CHROMIUM, open_page
from tests.reporters.mlflow.server import empty_store

pytestmark = pytest.mark.slow


@pytest.fixture
def client(tmp_path_factory, tmp_path):
    import mlflow

    return mlflow.MlflowClient(empty_store(tmp_path_factory, tmp_path / "mlflow.db"))


def trained(client, **options):
    """Trains for three steps, and returns the MLflow run's id and the names of its artifacts."""
    step, train = jax_training(tracking_uri=client.tracking_uri, **options)
    train(3)
    step.close()
    run_id = reporters.read_run(step.run.directory).mlflow_run_id
    assert len(client.get_metric_history(run_id, "loss")) == 3
    return run_id, {artifact.path for artifact in client.list_artifacts(run_id)}


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_a_finished_run_has_a_report_that_draws_in_a_frame_such_as_mlflows(client):
    run_id, names = trained(client)
    assert names == {"config.json", "overview.png", "text", "report.html"}
    report = Path(client.download_artifacts(run_id, "report.html", os.getcwd())).read_text(encoding="utf-8")
    with open_page() as page:
        page.set_content('<iframe sandbox="allow-scripts" width="1000" height="700"></iframe>')
        show = "(frame, text) => (frame.src = URL.createObjectURL(new Blob([text], {type: 'text/html'})))"
        page.locator("iframe").evaluate(show, report)
        frame = page.frame_locator("iframe")
        frame.locator("path.js-line").first.wait_for()
        assert frame.locator("h3").first.inner_text() == "loss"
        assert "finished · 3 steps" in frame.locator("#facts").inner_text()


def test_a_run_of_the_users_own_gets_it_under_a_name_that_is_not_theirs(client):
    own = client.create_run("0").info.run_id
    assert trained(client, mlflow_run_id=own) == (own, {"oscilloscope-report.html", "text"})


@pytest.mark.parametrize(
    ("fault", "said"), [("raise MemoryError('no room')", "no room"), ("import os; os.kill(os.getpid(), 9)", "-9")]
)
def test_a_failure_costs_only_the_report_and_is_said(client, monkeypatch, caplog, fault, said):
    Path("broken").mkdir()
    Path("broken/plotly.py").write_text(fault)
    monkeypatch.syspath_prepend(Path("broken").absolute())
    run_id, names = trained(client)
    assert (client.get_run(run_id).info.status, names) == ("FINISHED", {"config.json", "overview.png", "text"})
    [warning] = [text for text in caplog.messages if "The report" in text]
    assert said in warning and "oscilloscope report" in warning
