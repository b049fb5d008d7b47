"""Settings that every test, and every process that a test starts, must have before a framework loads."""

import gc
import os

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["DO_NOT_TRACK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for name in (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_RUN_ID",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_WORKSPACE",
    "MLFLOW_ARTIFACTS_DESTINATION",
    "OSCILLOSCOPE_RANK",
    "TF_CONFIG",
):
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--store", default="sqlite", choices=["sqlite", "postgresql", "mysql"], help="MLflow's database")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """The frameworks keep every trace, and a collection that went through all earlier files' would take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    """Default run directories and MLflow stores are made under the working directory."""
    monkeypatch.chdir(tmp_path)
