"""What it costs `model.fit` to log Keras's own 10 metrics on every batch, with this library and with its peers."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import mlflow
import mlflow.keras

import measurements
import oscilloscope as osc
import reporters
from benchmarks import contenders, harness, workloads
from oscilloscope.adapters.keras import KerasCallback

STEPS = 300
Fit = Callable[[list[Any]], float]


def fitting() -> Fit:
    """Gives a function that times one epoch with some callbacks."""
    x, y = workloads.batches(STEPS)
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(128, "tanh"), keras.layers.Dense(10)])
    metrics = [keras.metrics.SparseTopKCategoricalAccuracy(k, name=f"top{k}") for k in range(1, 10)]
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=metrics)

    def fit(callbacks: list[Any]) -> None:
        model.fit(x.reshape(-1, 784), y.ravel(), workloads.BATCH, shuffle=False, verbose=0, callbacks=callbacks)

    return lambda callbacks: harness.seconds(lambda: fit(callbacks))


def ours(fit: Fit, directory: Path) -> tuple[float, int]:
    with reporters.start_run(directory, mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("keras", osc.every(1), measurements.value("logs"))
        seconds = fit([KerasCallback(scope)])
    return seconds, contenders.points_in_log(directory)


def tensorboard(fit: Fit, directory: Path) -> tuple[float, int]:
    seconds = fit([keras.callbacks.TensorBoard(directory, update_freq="batch", write_graph=False)])
    return seconds, contenders.points_in_event_files(directory, "batch_")


def mlflow_callback(fit: Fit, directory: Path) -> tuple[float, int]:
    with mlflow.start_run() as run:
        seconds = fit([mlflow.keras.MlflowCallback(log_every_epoch=False, log_every_n_steps=1)])
        mlflow.flush_async_logging()
    return seconds, contenders.points_in_mlflow(mlflow.get_tracking_uri(), run.info.run_id)


def compare(
    label: str, contender: Callable[[Fit, Path], tuple[float, int]], pairs: int, at_most: float | None = None
) -> None:
    bare, fit = fitting(), fitting()

    def trial() -> float:
        with tempfile.TemporaryDirectory() as directory:
            seconds, points = contender(fit, Path(directory))
        assert points == 10 * STEPS, f"{label} stored {points} points"
        return seconds

    harness.compare(label, lambda: bare([]), trial, pairs=pairs, at_most=at_most)


def main() -> None:
    compare("Keras `fit`, 10 metrics a batch to the log", ours, 60, at_most=1.10)
    compare("Peer: Keras's `TensorBoard` callback", tensorboard, 6)
    with tempfile.TemporaryDirectory() as directory:
        mlflow.set_tracking_uri(f"sqlite:///{directory}/mlflow.db")
        compare("Peer: `mlflow.keras`'s callback, on SQLite", mlflow_callback, 3)


if __name__ == "__main__":
    main()
