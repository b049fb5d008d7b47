"""Ways to log a step's scalars: this library's and its peers'. Each can count what it stored."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import measurements
import oscilloscope as osc
import reporters

NAMES = [f"scalar{index}" for index in range(10)]
Log = Callable[[int, dict[str, Any]], object]
# Opening one is set-up, and leaving it stores all. It gives what to call on each step, and what then counts the points.
Opened = Iterator[tuple[Log, Callable[[], int]]]


def points_in_mlflow(uri: str, run_id: str) -> int:
    import mlflow

    client = mlflow.MlflowClient(uri)
    return sum(len(client.get_metric_history(run_id, name)) for name in client.get_run(run_id).data.metrics)


def points_in_log(directory: Path) -> int:
    run = reporters.read_run(directory)
    return sum(len(run.series(name)[0]) for name in run.names)


def points_in_event_files(directory: Path, prefix: str = "scalar") -> int:
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    events = (event for file in directory.rglob("*tfevents*") for event in EventFileLoader(str(file)).Load())
    return sum(value.tag.startswith(prefix) for event in events for value in event.summary.value)


def _arrival(uri: str, run_id: str, step: int) -> float:
    """Points are sent in order, so all are there once each name has its last."""
    import mlflow

    client, deadline = mlflow.MlflowClient(uri), time.perf_counter() + 120
    while [metric.step for metric in client.get_run(run_id).data.to_proto().metrics] != [step] * len(NAMES):
        assert time.perf_counter() < deadline
        time.sleep(0.05)
    return time.perf_counter()


def _floats(values: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


@contextlib.contextmanager
def ours(directory: Path, uri: str | None = None, down: bool = False, arrivals: list[float] | None = None) -> Opened:
    """`arrivals` gets the time at which MLflow had every point. Closing goes on to draw and upload a plot."""
    options = {"mlflow": uri is not None, "tracking_uri": uri, "mlflow_timeout": 2 if down else 60}
    with ThreadPoolExecutor() as pool, reporters.start_run(directory, **options) as run:
        scope = osc.MetricCallback(reporter=run)
        for name in NAMES:
            scope.add_measurement(name, osc.every(1), measurements.value(name))
        run_id = run.mlflow_run_id  # Waits until the feeding process has started, and has reached MLflow or failed to.
        yield scope.record, lambda: points_in_mlflow(uri, run_id) if uri and not down else points_in_log(directory)
        if arrivals is not None:
            pool.submit(lambda: arrivals.append(_arrival(uri, run_id, run.last_step)))


@contextlib.contextmanager
def mlflow_client(directory: Path, uri: str, synchronous: bool) -> Opened:
    import mlflow

    mlflow.set_tracking_uri(uri)
    with mlflow.start_run() as run:
        yield (
            lambda step, values: mlflow.log_metrics(_floats(values), step, synchronous=synchronous),
            lambda: points_in_mlflow(uri, run.info.run_id),
        )
        mlflow.flush_async_logging()


@contextlib.contextmanager
def by_hand(directory: Path) -> Opened:
    path = directory / "log.jsonl"
    with path.open("w") as file:
        yield (
            lambda step, values: file.write(json.dumps({"step": step, **_floats(values)}) + "\n"),
            lambda: sum(len(json.loads(line)) - 1 for line in path.read_text().splitlines()),
        )


@contextlib.contextmanager
def tensorboardx(directory: Path) -> Opened:
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(directory)) as writer:
        yield (
            lambda step, values: [writer.add_scalar(name, x, step) for name, x in _floats(values).items()],
            lambda: points_in_event_files(directory),
        )


@contextlib.contextmanager
def clu(directory: Path) -> Opened:
    from clu import metric_writers

    writer = metric_writers.AsyncMultiWriter([metric_writers.SummaryWriter(str(directory))])
    yield writer.write_scalars, lambda: points_in_event_files(directory)
    writer.flush()
    writer.close()
