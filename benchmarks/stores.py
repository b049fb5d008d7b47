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
from oscilloscope.adapters.jax import instrument
from tests.reporters.mlflow.server import free_port, mlflow_server

Step = Callable[[Any, Any], Any]
_WARM_UP = 3


class Race:
    """Runs a contender between two bare loops of the same step, and compares it with their mean."""

    def __init__(self, model: str) -> None:
        self._work = work = workloads.JaxWorkload(model)

        def train_step(carry: Any, batch: Any) -> Any:
            carry, state = work.train_step(carry, batch)
            return carry, {name: state["loss"] * (1 + index) for index, name in enumerate(contenders.NAMES)}

        self._train_step, self._step = train_step, jax.jit(train_step)
        self._model = model
        self.bare = self.logging(lambda step, values: None)
        self.without_scalars = jax.jit(lambda carry, batch: train_step(carry, batch)[0])
        for step in (self.bare, self.without_scalars):
            self.timed(step, 10)
        gc.freeze()

    def logging(self, log: contenders.Log) -> Step:
        """Returns the step, followed by a call of `log` with its scalars."""
        counter = itertools.count(1)

        def logged(carry: Any, batch: Any) -> Any:
            carry, values = self._step(carry, batch)
            log(next(counter), values)
            return carry

        return logged

    def instrumented(self, record: Any) -> Step:
        """Returns the step under the adapter, for the scope whose `record` is given."""
        return instrument(self._train_step, record.__self__)

    def timed(self, step: Step, steps: int) -> float:
        return harness.seconds(lambda: self._work.loop(step, steps))

    def through_adapter(self, steps: int) -> None:
        """Reports the adapter's time, to the point where all is in the log. One run serves every pair."""
        with tempfile.TemporaryDirectory() as directory:
            with contenders.ours(Path(directory)) as (record, count):
                step, scope = self.instrumented(record), record.__self__

                def ours() -> None:
                    self._work.loop(step, steps)
                    scope.reporter.flush()

                label = f"`instrument`, 10 scalars a step to the log, {self._model}"
                harness.compare(label, lambda: self._work.loop(self.bare, steps), ours, pairs=100, at_most=1.0)
                label = "The same, against a step that returns no scalars"
                harness.compare(label, lambda: self._work.loop(self.without_scalars, steps), ours, pairs=60)
            assert count() == scope.last_step * len(contenders.NAMES)

    def run(
        self,
        label: str,
        contender: Callable[..., Any],
        steps: int,
        pairs: int,
        at_most: float | None = None,
        attach: Callable[[Any], Step] | None = None,
    ) -> tuple[list[float], list[float]]:
        """Reports the loop's time. Returns when each loop began, and the seconds from then until it was closed."""
        ratios, starts, stored, bare_times = [], [], [], []
        bare = functools.partial(self.timed, self.bare, steps)
        for _ in range(harness.scaled(pairs, least=2)):
            with tempfile.TemporaryDirectory() as directory:
                before = bare()
                with contender(Path(directory)) as (log, count):
                    step = (attach or self.logging)(log)
                    self.timed(step, _WARM_UP)  # It compiles.
                    gc.freeze()
                    loop = self.timed(step, steps)
                    starts.append(time.perf_counter() - loop)
                stored.append(time.perf_counter() - starts[-1])
                bare_times.append((before + bare()) / 2)
                assert count() == (steps + _WARM_UP) * len(contenders.NAMES), f"{label} stored {count()} points"
            ratios.append(loop / bare_times[-1])
        whole = statistics.median(a / b for a, b in zip(stored, bare_times, strict=True))
        note = f"closed after {whole:.2f}×; bare step {statistics.median(bare_times) / steps * 1000:.2f} ms"
        harness.report(f"{label}, {self._model}", ratios, at_most=at_most, note=note)
        return starts, stored


def against_mlflow(race: Race, store: str, uri: str) -> None:
    steps = harness.scaled(2000, least=100)
    ours = functools.partial(contenders.ours, uri=uri)
    race.run(f"`instrument`, to the log and MLflow on {store}", ours, steps, 20, 1.10, race.instrumented)
    label = f"`record`, to the log and MLflow on {store}"
    arrivals: list[float] = []
    starts, _ = race.run(label, functools.partial(ours, arrivals=arrivals), steps, 20, at_most=1.15)
    delays = [arrival - start for start, arrival in zip(starts, arrivals, strict=True)]
    client = functools.partial(contenders.mlflow_client, uri=uri)
    theirs = race.run(f"Peer: `mlflow.log_metrics` on {store}", functools.partial(client, synchronous=True), steps, 2)
    later = race.run("Peer: the same, `synchronous=False`", functools.partial(client, synchronous=False), steps, 2)
    best = min(statistics.median(theirs[1]), statistics.median(later[1]))
    label = f"How much sooner {store} holds {10 * steps:,} points than with MLflow's faster mode"
    harness.report(label, [best / seconds for seconds in delays], at_least=4, note=f"MLflow's client {best:.1f} s")


def main() -> None:
    for model, steps in (("deep", 100), ("MLP", 400)):
        race = Race(model)
        race.through_adapter(steps)
        race.run("`record`, 10 scalars a step to the log", contenders.ours, steps, 80, at_most=1.05)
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
