"""What it costs a JAX loop to log 10 scalars on every step, with this library and with its peers."""

import functools
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks import contenders, harness, workloads
from tests.reporters.mlflow.server import free_port, mlflow_server


class Race:
    """Runs a contender between two bare loops of the same step, and compares it with their mean."""

    def __init__(self, model: str) -> None:
        self._work = work = workloads.JaxWorkload(model)

        @jax.jit
        def step(carry: Any, batch: Any) -> Any:
            carry, state = work.train_step(carry, batch)
            return carry, {name: state["loss"] * (1 + index) for index, name in enumerate(contenders.NAMES)}

        self._step = step
        self._model = model
        self._loop(lambda step, values: None, 10)
        gc.freeze()

    def _loop(self, log: contenders.Log, steps: int) -> float:
        counter = itertools.count(1)

        def logged(carry: Any, batch: Any) -> Any:
            carry, values = self._step(carry, batch)
            log(next(counter), values)
            return carry

        return harness.seconds(lambda: self._work.loop(logged, steps))

    def run(
        self, label: str, contender: Callable[..., Any], steps: int, pairs: int, at_most: float | None = None
    ) -> tuple[list[float], list[float]]:
        """Reports the loop's time. Returns when each loop began, and the seconds from then until it was closed."""
        ratios, starts, stored, bare_times = [], [], [], []
        bare = functools.partial(self._loop, lambda step, values: None, steps)
        for _ in range(harness.scaled(pairs, least=2)):
            with tempfile.TemporaryDirectory() as directory:
                before = bare()
                with contender(Path(directory)) as (log, count):
                    loop = self._loop(log, steps)
                    starts.append(time.perf_counter() - loop)
                stored.append(time.perf_counter() - starts[-1])
                bare_times.append((before + bare()) / 2)
                assert count() == steps * len(contenders.NAMES), f"{label} stored {count()} points"
            ratios.append(loop / bare_times[-1])
        whole = statistics.median(a / b for a, b in zip(stored, bare_times, strict=True))
        note = f"closed after {whole:.2f}×; bare step {statistics.median(bare_times) / steps * 1000:.2f} ms"
        harness.report(f"{label}, {self._model}", ratios, at_most=at_most, note=note)
        return starts, stored


def against_mlflow(race: Race, store: str, uri: str) -> None:
    steps = harness.scaled(2000, least=100)
    label = f"Log and MLflow on {store}"
    arrivals: list[float] = []
    starts, _ = race.run(label, functools.partial(contenders.ours, uri=uri, arrivals=arrivals), steps, 20, at_most=1.15)
    ours = [arrival - start for start, arrival in zip(starts, arrivals, strict=True)]
    client = functools.partial(contenders.mlflow_client, uri=uri)
    theirs = race.run(f"Peer: `mlflow.log_metrics` on {store}", functools.partial(client, synchronous=True), steps, 2)
    later = race.run("Peer: the same, `synchronous=False`", functools.partial(client, synchronous=False), steps, 2)
    best = min(statistics.median(theirs[1]), statistics.median(later[1]))
    label = f"How much sooner {store} holds {10 * steps:,} points than with MLflow's faster mode"
    harness.report(label, [best / seconds for seconds in ours], at_least=4, note=f"MLflow's client {best:.1f} s")


def main() -> None:
    for model, steps in (("deep", 100), ("MLP", 400)):
        race = Race(model)
        race.run("10 scalars a step to the log", contenders.ours, steps, 80, at_most=1.05)
        race.run("Peer: `float()` and a JSON line", contenders.by_hand, steps, 10)
        race.run("Peer: tensorboardX", contenders.tensorboardx, steps, 6)
        race.run("Peer: CLU's `AsyncMultiWriter`", contenders.clu, steps, 6)
    down = functools.partial(contenders.ours, uri=f"http://127.0.0.1:{free_port()}", down=True)
    race.run("Log, with the MLflow server down", down, 1000, 24, at_most=1.05)
    with tempfile.TemporaryDirectory() as directory:
        against_mlflow(race, "SQLite", f"sqlite:///{directory}/mlflow.db")
    with tempfile.TemporaryDirectory() as directory, mlflow_server(directory) as url:
        against_mlflow(race, "a server", url)


if __name__ == "__main__":
    main()
