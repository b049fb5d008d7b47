"""Reads a store with MLflow's own client."""

import psutil
from mlflow import MlflowClient

from tests.reporters.logs import raw


def points(uri, run_id, key="loss"):
    """Every point held, duplicates included, as (step, value, milliseconds)."""
    return sorted((m.step, m.value, m.timestamp) for m in MlflowClient(uri).get_metric_history(run_id, key))


def pairs(uri, run_id, key="loss"):
    return [point[:2] for point in points(uri, run_id, key)]


def logged(directory, name="loss"):
    """The same from a log's raw records."""
    records = [record for record in raw(directory, "values") if name in record["values"]]
    return sorted((record["step"], record["values"][name], int(record["time"] * 1000)) for record in records)


def runs_of(uri, experiment):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def feeders(process=None):
    """The processes that feed MLflow for this one, or for the one with that id."""
    children = psutil.Process(process).children()
    return [child for child in children if "reporters._mlflow.feeder" in str(child.as_dict(["cmdline"]))]
