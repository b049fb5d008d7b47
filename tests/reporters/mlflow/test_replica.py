"""What a run looks like in MLflow."""

import json
import math
import os
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow import MlflowClient
from mlflow.utils import validation

import oscilloscope as osc
import reporters
from reporters._mlflow.keys import KeyMapper
from tests.processes import wait_until
from tests.reporters.logs import record
from tests.reporters.mlflow.databases import PASSWORD
from tests.reporters.mlflow.reading import feeders, logged, pairs, points, runs_of

pytestmark = pytest.mark.slow


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["store", "server", "file_store"])
def test_a_run_is_replicated(where, request, caplog, tmp_path):
    uri = request.getfixturevalue(where)
    params = {"optim": {"lr": 0.1, "betas": (0.9, 0.99)}, "odd[key]": None, "long": "x" * 7000}
    params |= {f"p{index}": index for index in range(120)}
    Path("notes.txt").write_text("hello")
    settings = {"experiment_name": "whole", "run_name": "it's [b]", "tags": {"team": "vision"}}
    with reporters.start_run("run", params=params, tracking_uri=uri, **settings) as run:
        for step in range(600):
            run.report_all(np.int64(step), {"loss": 1 / (step + 1), "norm": {"dense/kernel": np.float32(step)}})
        for step in (1, 2):
            run.report_all(step, {"text": "hi", "array": np.ones(129), "a[0]": 1, "a(0)": 2, "a_0_": 3, "flag": True})
            run.report_all(step, {"layers": step * np.arange(128), "one": np.float32([[step]]), "row": [[True, False]]})
        run.report_all(1, {"nan": math.nan, "inf": math.inf})
        run.report_all(1, {"w": osc.Histogram([1, 0, 3], [0.0, 1.0, 2.0, 4.0], 2, 2.5, 0.5), "w/mean": -7.0})
        run.report(599, "loss", 1 / 600)
        run.report_event(41, "loss spike", {"layers": ["dense"]})
        run.report_event(77, "loss spike", {"layers": ["head"]})
        run.log_artifact("notes.txt", "docs/notes.txt")

    client, run_id = MlflowClient(uri), run.mlflow_run_id
    held = client.get_run(run_id)
    assert (held.info.status, held.info.run_name) == ("FINISHED", "it's [b]")
    assert client.get_experiment(held.info.experiment_id).name == "whole"
    assert points(uri, run_id) == logged("run")[:600]
    assert pairs(uri, run_id, "norm/dense/kernel") == [(step, step) for step in range(600)]

    latest = held.data.metrics
    assert sorted(value for key, value in latest.items() if key.startswith("a_0_")) == [1, 2, 3]
    assert (latest["a_0_"], latest["flag"], latest["inf"] >= sys.float_info.max) == (3, 1, True)
    assert math.isnan(latest["nan"])
    summary = {"w/count": 4, "w/nonfinite": 2, "w/min": 0, "w/max": 4, "w/mean": 2.5, "w/std": 0.5}
    assert latest.items() >= summary.items()
    assert [value for key, value in latest.items() if key.startswith("w/mean-")] == [-7]
    assert not {"text", "array", "array/0", "layers", "one/0"} & latest.keys()
    assert [latest[f"layers/{index}"] for index in range(128)] == list(range(0, 256, 2))
    assert (pairs(uri, run_id, "layers/7"), pairs(uri, run_id, "one")) == ([(1, 7), (2, 14)], [(1, 1), (2, 2)])
    assert (latest["row/0"], latest["row/1"]) == (1, 0)
    assert [caplog.text.count(f"cannot hold '{name}'") for name in ("text", "array")] == [0, 1]

    assert held.data.params.items() >= {"optim/lr": "0.1", "optim/betas": "[0.9, 0.99]", "p119": "119"}.items()
    assert (len(held.data.params), len(held.data.params["long"])) == (124, 6000)
    assert "first 6,000 characters of 'long'" in caplog.text
    assert held.data.tags["team"] == "vision"
    assert pairs(uri, run_id, "events/loss spike") == [(41, 41), (77, 77)]
    assert json.loads(held.data.tags["events/loss spike"]) == {"step": 77, "count": 2, "details": {"layers": ["head"]}}

    mlflow.set_tracking_uri(uri)
    fetched = Path(client.download_artifacts(run_id, "", str(tmp_path)))
    assert (fetched / "docs/notes.txt").read_text() == "hello"
    assert json.loads((fetched / "config.json").read_text())["optim"] == {"lr": 0.1, "betas": [0.9, 0.99]}
    assert (fetched / "overview.png").read_bytes().startswith(b"\x89PNG")
    log = reporters.read_run("run")
    assert (log.mlflow_run_id, log.tracking_uri) == (run_id, uri.replace(f"ada:{PASSWORD}@", ""))


def test_the_users_own_calls_and_reporters_reach_the_enclosing_run_once(store):
    mlflow.set_tracking_uri(store)
    with pytest.raises(ZeroDivisionError), reporters.start_run("run", experiment_name="own") as run:
        with reporters.MLFlowReporter() as inner:
            record(run.plus(inner, reporters.MLflowReporter(run.mlflow_run_id, store)), [1, 2])
        with pytest.raises(osc.ReportRefused, match="closed"):
            inner.report_all(3, {"loss": 0.0})
        wait_until(lambda: len(points(store, run.mlflow_run_id)) == 2)
        assert MlflowClient(store).get_run(run.mlflow_run_id).info.status == "RUNNING"
        with mlflow.start_run(run_id=run.mlflow_run_id):
            mlflow.log_text("weights", "model/weights.txt")
        record(run, [3])
        raise ZeroDivisionError
    [held] = runs_of(store, "own")
    assert held.info.status == "FAILED"
    assert pairs(store, held.info.run_id) == [(1, 1), (2, 2), (3, 3)]
    assert len(logged("run")) == 3
    assert "model" in [artifact.path for artifact in MlflowClient(store).list_artifacts(held.info.run_id)]
    assert not os.path.exists("runs")


def test_a_reporter_inside_the_users_own_run_leaves_it_open(store):
    mlflow.set_tracking_uri(store)
    with mlflow.start_run(run_name="mine") as active:
        mlflow.log_param("lr", 1)
        with reporters.MLflowReporter() as reporter:
            reporter.report_params({"lr": 2, "depth": 3})
            record(reporter, [1, 2])
        [held] = runs_of(store, "Default")
        assert (held.info.run_id, held.info.status, held.info.run_name) == (active.info.run_id, "RUNNING", "mine")
    assert held.data.params == {"lr": "1", "depth": "3"}
    assert pairs(store, active.info.run_id) == [(1, 1), (2, 2)]


def test_a_child_is_nested_under_its_parent_and_an_interrupt_means_killed(store):
    where = {"experiment_name": "family", "tracking_uri": store}
    parent = reporters.start_run(**where)
    with parent, pytest.raises(KeyboardInterrupt), reporters.start_run(parent=parent, **where) as child:
        raise KeyboardInterrupt
    held = MlflowClient(store).get_run(child.mlflow_run_id)
    assert (held.data.tags["mlflow.parentRunId"], held.info.status) == (parent.mlflow_run_id, "KILLED")


def test_sync_uploads_an_offline_run_and_is_safe_to_repeat(store, monkeypatch):
    with reporters.start_run("run", experiment_name="offline", mlflow=False) as run:
        record(run, range(50))
    assert run.mlflow_run_id is None
    run_id = reporters.sync("run", store)
    with pytest.raises(ConnectionError, match="htp://"):
        reporters.sync("run", "htp://127.0.0.1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    assert reporters.sync("run", None if store.startswith("sqlite") else store) == run_id
    os.remove("run/log.mlflow.json")
    assert reporters.sync("run", store) == run_id
    assert [held.info.status for held in runs_of(store, "offline")] == ["FINISHED"]
    assert points(store, run_id) == logged("run")
    assert not os.path.exists("other.db")

    MlflowClient(store).delete_run(run_id)
    with pytest.raises(ConnectionError, match=f"{run_id} was deleted"):
        reporters.sync("run", store)


_NAMES = st.text("a/._ [é:-", min_size=1, max_size=6) | st.text(min_size=1) | st.text("ab/", min_size=245, max_size=260)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(_NAMES, unique=True, max_size=20))
def test_keys_are_valid_stable_and_distinct(names):
    keys = KeyMapper()
    mapped = [keys.key_for(name) for name in names]
    assert mapped == [KeyMapper().key_for(name) for name in names]
    # Names spelled like the keys of others, and summaries spelled like values.
    mapped += [keys.key_for(key) for key in set(mapped) - set(names)]
    mapped += [keys.key_for(name, "histogram") for name in names]
    assert len(set(mapped)) == len(mapped)
    for key in mapped:
        validation._validate_metric(key, 1.0, 1, 1)


def test_a_respelled_key_stays_in_its_dashboard_section():
    assert KeyMapper().key_for("grad_norm/blocks[0]").rpartition("/")[0] == "grad_norm"


@pytest.mark.skipif(os.getpriority(os.PRIO_PROCESS, 0) > 9, reason="no lower priority is left")
def test_the_feeder_yields_to_training():
    with reporters.start_run(tracking_uri="unknown://store"):
        [feeder] = feeders()
        assert feeder.nice() == os.getpriority(os.PRIO_PROCESS, 0) + 10
