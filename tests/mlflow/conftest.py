import os

import pytest

from tests.mlflow.proxy import Proxy
from tests.mlflow.server import empty_store, mlflow_server


@pytest.fixture(autouse=True)
def _restore_environment():
    """MLflow's fluent calls leave their settings in the environment."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def store(tmp_path_factory, tmp_path):
    return empty_store(tmp_path_factory, tmp_path / "store.db")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with mlflow_server(directory, empty_store(tmp_path_factory, directory / "mlflow.db")) as url:
        yield url


@pytest.fixture
def proxy(server):
    proxy = Proxy(server)
    yield proxy
    proxy.close()
