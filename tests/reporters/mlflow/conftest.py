import os

import pytest
import sqlalchemy

from tests.reporters.mlflow.databases import SERVERS, database_server
from tests.reporters.mlflow.proxy import Proxy
from tests.reporters.mlflow.server import empty_store, mlflow_server


def pytest_itemcollected(item):
    names = {*item.fixturenames, *getattr(getattr(item, "callspec", None), "params", {}).get("where", "").split()}
    if names & {"store", "new_database"} or ("server" in names and "proxy" not in names):
        item.add_marker(pytest.mark.database)


@pytest.fixture(autouse=True)
def _forget_fluent_settings():
    """MLflow's fluent calls leave their settings in the environment, and in its modules."""
    # Not at the top: a conftest loads outside pytest's capture, whose stream MLflow 2 would then have absl close.
    import mlflow

    before = dict(os.environ)
    yield
    mlflow.end_run()
    mlflow.set_tracking_uri(None)
    mlflow.tracking.fluent._active_experiment_id = None
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def backend(request):
    return request.config.getoption("--store")


@pytest.fixture(scope="session")
def new_database(backend, tmp_path_factory):
    if backend not in SERVERS:
        pytest.skip("It needs a database server: make test-databases.")
    with database_server(backend, tmp_path_factory.mktemp(backend)) as new:
        yield new


@pytest.fixture(scope="session")
def _shared_database(new_database):
    import mlflow

    uri = new_database("shared")
    mlflow.MlflowClient(uri).search_experiments()
    return uri


@pytest.fixture
def store(backend, request, tmp_path_factory, tmp_path):
    """An empty store of the kind that --store names."""
    if backend == "sqlite":
        return empty_store(tmp_path_factory, tmp_path / "store.db")
    # Building the schema is slow, so the tests share one and empty it.
    uri = request.getfixturevalue("_shared_database")
    engine, schema = sqlalchemy.create_engine(uri), sqlalchemy.MetaData()
    with engine.begin() as connection:
        for table in ("latest_metrics", "metrics", "params", "tags", "runs", "experiment_tags"):
            connection.exec_driver_sql(f"DELETE FROM {table}")
        experiments = sqlalchemy.Table("experiments", schema, autoload_with=connection)
        connection.execute(experiments.delete().where(experiments.c.experiment_id != 0))
        connection.execute(experiments.update().values(artifact_location=str(tmp_path / "mlruns/0")))
    engine.dispose()
    return uri


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return str(tmp_path / "files")


@pytest.fixture(scope="session")
def server(backend, request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    if backend == "sqlite":
        uri = empty_store(tmp_path_factory, directory / "mlflow.db")
    else:
        uri = request.getfixturevalue("new_database")("served")
    with mlflow_server(directory, uri) as url:
        yield url


@pytest.fixture(scope="session")
def file_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("file-server")
    with mlflow_server(directory, str(directory / "mlruns")) as url:
        yield url


@pytest.fixture
def proxy(server):
    proxy = Proxy(server)
    yield proxy
    proxy.close()
