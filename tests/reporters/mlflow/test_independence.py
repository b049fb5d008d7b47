"""Metrics, params, tags, artifacts and status reach MLflow independently."""

import logging
import os
from pathlib import Path

import pytest
import sqlalchemy
from mlflow import MlflowClient

import reporters
from tests.processes import wait_until
from tests.reporters.logs import record
from tests.reporters.mlflow.databases import PASSWORD
from tests.reporters.mlflow.reading import feeders, logged, pairs, points
from tests.reporters.mlflow.server import free_port

pytestmark = pytest.mark.slow


def warnings_of(caplog):
    return [entry.message for entry in caplog.records if entry.levelno >= logging.WARNING and entry.name == "absl"]


def train(uri, **settings):
    """A run with something for every channel."""
    Path("notes.txt").write_text("hello")
    settings = {
        "params": {"lr": 0.1, "bad": 1},
        "tags": {"team": "vision", "bad": 1},
        "experiment_name": "a",
    } | settings
    with reporters.start_run("run", tracking_uri=uri, **settings) as run:
        run.log_artifact("notes.txt", "more/notes.txt")
        run.log_artifact("notes.txt")
        for step in range(100):
            run.report_all(step, {"loss": float(step), "bad": -1.0})
    return run.mlflow_run_id


def arrived(uri, run_id, artifacts=True):
    client = MlflowClient(uri)
    held = client.get_run(run_id)
    found = {
        "metrics": points(uri, run_id) == logged("run"),
        "params": held.data.params.get("lr") == "0.1",
        "tags": held.data.tags.get("team") == "vision",
        "status": held.info.status == "FINISHED",
    }
    if artifacts:
        found["artifacts"] = {"notes.txt", "config.json"} <= {file.path for file in client.list_artifacts(run_id)}
    return {name for name, is_there in found.items() if is_there}


_ALL = {"metrics", "params", "tags", "status", "artifacts"}


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["store", "server", "file_store", "file_server"])
def test_names_that_a_store_would_confuse_all_arrive(where, request, backend, caplog):
    uri = request.getfixturevalue(where)
    names = ["loss", "Loss", "résumé", "resume", "pad", "pad ", "a", "a/b", "a/c/d", "x/y", "x", "é" * 200]
    numbered = {name: index for index, name in enumerate(names)}
    with reporters.start_run("run", tracking_uri=uri, params=numbered | {"T": 20, "t": 21}, tags=numbered) as run:
        run.report(0, "loss", 0.0)
        for step in (1, 2):
            run.report_all(step, numbered)
    with reporters.start_run("run", resume_from="last", tracking_uri=uri) as run:
        run.report_all(3, dict(reversed(numbered.items())))
    held = MlflowClient(uri).get_run(run.mlflow_run_id)
    assert sorted(map(int, held.data.params.values())) == [*range(len(names)), 20, 21]
    assert sorted(int(text) for key, text in held.data.tags.items() if text.isdigit()) == list(range(len(names)))
    curves = {value: pairs(uri, run.mlflow_run_id, key)[-4:] for key, value in held.data.metrics.items()}
    assert curves == {index: [(step, index) for step in range(bool(index), 4)] for index in range(len(names))}
    assert (held.info.status, warnings_of(caplog)) == ("FINISHED", [])
    assert not [key for key in held.data.tags if "probe" in key.lower()]
    # A name is respelled only where the store makes that necessary.
    kept = {name for name in names if held.data.metrics.get(name) == numbered[name]}
    if "file" in where:
        assert set(names) - kept == {"a/b", "a/c/d", "x", "é" * 200}
    else:
        assert set(names) - kept == ({"Loss", "resume", "pad "} if backend == "mysql" else set())


@pytest.mark.oldest
@pytest.mark.parametrize("location", ["s3://bucket/folder", "under a file"])
def test_artifacts_that_cannot_be_stored_cost_only_themselves(store, location, caplog, tmp_path):
    if location.startswith("s3"):
        Path("boto3.py").write_text("raise ModuleNotFoundError(\"No module named 'boto3'\")")  # Whatever is installed.
    else:
        Path("file").touch()
        location = str(tmp_path / "file/artifacts")
    MlflowClient(store).create_experiment("stuck", location)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        run_id = train(store, experiment_name="stuck")
        cause = "boto" if location.startswith("s3") else "Not a directory"
        [warning] = warnings_of(caplog)
        assert (cause in warning, "oscilloscope sync" in warning) == (True, True)
        assert arrived(store, run_id, artifacts=False) == _ALL - {"artifacts"}
        with pytest.raises(ConnectionError, match=cause):
            reporters.sync("run", store)
    if not location.startswith("s3"):
        os.remove("file")
        assert arrived(store, reporters.sync("run", store)) == _ALL
    assert not feeders()


@pytest.mark.parametrize("status", [400, 500])
def test_an_entry_that_is_refused_costs_only_itself_and_arrives_once_it_is_not(server, proxy, status, caplog):
    proxy.rule = lambda path, body: status if "log-batch" in path and b'"bad"' in body else None
    run_id = train(proxy.url)
    assert arrived(server, run_id) == _ALL
    assert sorted(warning.partition(" (")[0] for warning in warnings_of(caplog)) == [
        f"MLflow refuses the {what} 'bad'" for what in ("metric", "param", "tag")
    ]
    proxy.rule = None
    assert reporters.sync("run") == run_id
    held = MlflowClient(server).get_run(run_id)
    assert (held.data.params["bad"], held.data.tags["bad"]) == ("1", "1")
    assert (points(server, run_id, "bad"), points(server, run_id)) == (logged("run", "bad"), logged("run"))


@pytest.mark.parametrize(
    ("path", "answer", "missing"),
    [
        ("log-batch", 403, {"metrics", "params", "tags"}),
        ("log-batch", 503, {"metrics", "params", "tags"}),
        ("runs/update", 403, {"status"}),
        ("mlflow-artifacts", "hang", {"artifacts"}),
    ],
)
def test_a_whole_kind_that_fails_costs_no_other(server, proxy, path, answer, missing, caplog):
    proxy.rule = lambda asked, body: answer if path in asked else None
    run_id = train(proxy.url, mlflow_timeout=5)
    assert _ALL - arrived(server, run_id) == missing
    cause = "notes.txt" if answer == "hang" else str(answer)
    assert [cause in text.replace(proxy.url, "") for text in warnings_of(caplog) if "sync" in text] == [True]
    proxy.rule = None
    assert arrived(server, reporters.sync("run")) == _ALL


def test_a_batch_too_large_for_a_proxy_goes_in_parts(server, proxy, caplog):
    proxy.rule = lambda path, body: 413 if "log-batch" in path and len(body) > 5000 else None
    assert (arrived(server, train(proxy.url)), warnings_of(caplog)) == (_ALL, [])


def test_a_file_store_holds_each_point_once_after_its_receipt_is_lost(file_store):
    with reporters.start_run("run", tracking_uri=file_store) as run:
        record(run, range(1500))
    with reporters.start_run("run", resume_from="last", mlflow=False) as offline:
        record(offline, range(1500, 2600))
    os.remove("run/log.mlflow.json")
    assert points(file_store, reporters.sync("run")) == logged("run")


def test_a_token_that_is_renewed_is_used(server, proxy, monkeypatch, caplog):
    def renew(token):
        proxy.token = f"Bearer {token}"

    renew("first")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "first")
    with reporters.start_run("run", tracking_uri=proxy.url) as run:
        run_id = run.mlflow_run_id
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "second")
        renew("second")
        record(run, range(10))
        wait_until(lambda: len(points(server, run_id)) == 10)
        assert warnings_of(caplog) == []
        renew("third")
        record(run, range(10, 20))
        wait_until(lambda: "refuses this run" in caplog.text)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "third")
    assert (points(server, run_id), len(warnings_of(caplog))) == (logged("run"), 1)
    assert MlflowClient(server).get_run(run_id).info.status == "FINISHED"


@pytest.mark.parametrize("change", ["rm -r run", "sed -i 2d run/log.jsonl"])
def test_feeding_goes_on_after_the_log_is_removed_or_edited(store, change):
    with reporters.start_run("run", tracking_uri=store) as run:
        run_id = run.mlflow_run_id
        record(run, range(50))
        wait_until(lambda: len(points(store, run_id)) == 50)
        wait_until(lambda: os.system(change) == 0)
        record(run, range(50, 100))
    assert pairs(store, run_id) == [(step, step) for step in range(100)]
    assert (reporters.read_run("run").mlflow_run_id, MlflowClient(store).get_run(run_id).info.status) == (
        run_id,
        "FINISHED",
    )


@pytest.mark.parametrize("wrong", ["password", "database", "port"])
def test_a_wrong_database_login_is_said_once_with_its_cause(new_database, store, wrong, caplog):
    url = sqlalchemy.make_url(store)
    url = url.set(**{wrong: free_port() if wrong == "port" else "mistaken"})
    with reporters.start_run("run", tracking_uri=url.render_as_string(False), mlflow_timeout=3) as run:
        record(run, [1])
    causes = {"password": ("authentication failed", "Access denied"), "port": ("refused",)}
    text = " ".join(warnings_of(caplog))
    assert sum(map(text.count, causes.get(wrong, ("does not exist", "Unknown database")))) == 1, text
    assert (PASSWORD in text, "mistaken" in text) == (False, wrong == "database")


def test_runs_that_start_together_on_a_new_database_build_it_once(new_database):
    uri = new_database("fresh")
    runs = [reporters.start_run(tracking_uri=uri, experiment_name="first") for _ in range(2)]
    for run in runs:
        record(run, [1])
        run.close()
    assert [pairs(uri, run.mlflow_run_id) for run in runs] == [[(1, 1)]] * 2


@pytest.mark.parametrize("unlucky", ["more/notes.txt", "overview.png"])
def test_a_file_that_always_meets_an_outage_holds_up_no_other(server, proxy, unlucky):
    proxy.rule = lambda path, body: 504 if path.endswith(unlucky) else None
    assert arrived(server, train(proxy.url, mlflow_timeout=4)) == _ALL
