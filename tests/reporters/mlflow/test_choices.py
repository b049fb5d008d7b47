"""The store, workspace, experiment and run are those that MLflow itself would choose."""

import os
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

import reporters
from tests.processes import run_script
from tests.reporters.logs import record
from tests.reporters.mlflow.reading import pairs

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


def train(**settings):
    with reporters.start_run(**settings) as run:
        record(run, [1])
    return run.mlflow_run_id


@pytest.mark.parametrize("folder", ["plain", "50%25 off"])
def test_with_no_uri_the_run_is_where_this_mlflow_looks(folder, monkeypatch):
    Path(folder).mkdir()
    monkeypatch.chdir(folder)
    source = """
        with reporters.start_run(run_name="mine") as run:
            run.report(1, "loss", 1.0)
        import mlflow
        print(mlflow.MlflowClient().get_run(run.mlflow_run_id).info.run_name)
    """
    code, output, errors = run_script(source)
    assert (code, output) == (0, "mine\n"), errors
    assert {store.parent.name for store in Path.cwd().parent.rglob("mlflow.db")} <= {folder}


def test_mlflows_functions_go_before_its_variables(store):
    mlflow.set_tracking_uri(store)
    mlflow.set_experiment("a")
    os.environ.update(MLFLOW_EXPERIMENT_NAME="b", MLFLOW_TRACKING_URI="sqlite:///other.db")
    with mlflow.start_run() as theirs:
        assert mlflow.get_experiment(theirs.info.experiment_id).name == "a"
    assert MlflowClient(store).get_run(train()).info.experiment_id == theirs.info.experiment_id
    assert not os.path.exists("other.db")


def test_the_first_run_is_the_one_that_a_launcher_made(store):
    client = MlflowClient(store)
    assigned = client.create_run(client.create_experiment("launched"), run_name="theirs").info.run_id
    os.environ.update(MLFLOW_TRACKING_URI=store, MLFLOW_RUN_ID=assigned)
    assert client.get_run(train(per_worker=True)).data.tags["mlflow.parentRunId"] == assigned
    assert train(experiment_name="mine") != assigned
    assert (train(run_name="first") == assigned, train() == assigned) == (True, False)
    held = client.get_run(assigned).info
    assert (held.status, held.run_name, pairs(store, assigned)) == ("FINISHED", "first", [(1, 1)])
    with mlflow.start_run() as theirs:
        assert theirs.info.run_id == assigned


def test_a_later_sync_goes_to_the_experiment_that_was_set(store):
    mlflow.set_tracking_uri(store)
    experiment = mlflow.set_experiment("a").experiment_id
    train(directory="run", mlflow=False)
    assert MlflowClient(store).get_run(reporters.sync("run")).info.experiment_id == experiment


@pytest.mark.skipif(not hasattr(mlflow, "set_workspace"), reason="this MLflow has no workspaces")
def test_a_later_sync_goes_to_the_workspace_that_the_run_was_made_in(server, proxy, monkeypatch):
    proxy.set(403)
    monkeypatch.setenv("MLFLOW_WORKSPACE", "vision")
    train(directory="run", tracking_uri=proxy.url, mlflow=False)
    monkeypatch.setenv("MLFLOW_WORKSPACE", "speech")
    with pytest.raises(ConnectionError):
        reporters.sync("run")
    assert proxy.workspaces - {None} == {"vision"}
