"""How soon a large run is read, how large its index is, and what keeping the index costs training."""

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson
import psutil
import pyarrow.parquet  # noqa: F401  The figures leave imports aside.

import reporters
from benchmarks import harness, workloads
from reporters._log import indexer

SERIES, RECORDS = 1000, 20_000
_QUANTITIES = ("grad_norm", "param_norm", "update_ratio", "activation_rms")


def names(count: int) -> list[str]:
    return ["loss", *(f"layer_{_QUANTITIES[i % 4]}/block_{i // 4}/kernel" for i in range(count - 1))]


_ONE = names(SERIES)[500]


def rows(series: int, records: int, seed: int = 0) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields float32 noise, which compresses worse than a real run's curves."""
    rng, keys = np.random.default_rng(seed), names(series)
    for step in range(1, records + 1):
        yield step, dict(zip(keys, rng.standard_normal(series, np.float32).tolist(), strict=True))


def write_run(directory: Path, series: int, records: int, seed: int = 0) -> Path:
    with reporters.start_run(directory, mlflow=False, params={"seed": seed}) as run:
        for step, values in rows(series, records, seed):
            run.report_all(step, values)
    return directory


def bare_pass(run: Path) -> None:
    with open(run / "log.jsonl", "rb") as file:
        for line in file:
            orjson.loads(line)


def one_series(run: Path, records: int) -> None:
    assert len(reporters.read_run(run).series(_ONE)[0]) == records


def command(*words: object) -> tuple[float, float]:
    """Returns the seconds and the peak megabytes of a whole process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    watched, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, watched.memory_info().rss)
        time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 1e6


def sooner(label: str, theirs: Callable[[], None], ours: Callable[[], None], pairs: int, at_least: float) -> None:
    ours()
    times = [(harness.seconds(theirs), harness.seconds(ours)) for _ in range(harness.scaled(pairs, least=2))]
    note = f"ours {statistics.median(b for _, b in times) * 1000:.1f} ms"
    harness.report(label, [a / b for a, b in times], at_least=at_least, note=note)


def large_runs(folder: Path) -> None:
    runs = {records: write_run(folder / str(records), SERIES, records) for records in (RECORDS // 10, RECORDS)}
    for records, run in runs.items():
        size = f"{SERIES:,} × {records:,}"
        theirs, ours = functools.partial(bare_pass, run), functools.partial(one_series, run, records)
        sooner(f"How much sooner one series is read than by an orjson pass, {size}", theirs, ours, 6, 100)
        stored = sum(file.stat().st_size for file in (run / "log.jsonl.index").iterdir())
        harness.report(f"Bytes of index a point, {size}", [stored / (SERIES * records)], at_most=5)
        shutil.rmtree(run / "log.jsonl.index")
        harness.report(f"Seconds for a first read that has to build the index, {size}", [harness.seconds(ours)])
    resume = "import sys, reporters; reporters.start_run(sys.argv[1], resume_from='last', mlflow=False).close()"
    quick = {"`ls`": ("-m", "oscilloscope", "ls"), "`show`": ("-m", "oscilloscope", "show"), "resuming": ("-c", resume)}
    for label, words in quick.items():
        command(*words, run)
        times = [[command(*words, run)[0] for run in runs.values()] for _ in range(harness.scaled(10, least=2))]
        harness.report(f"Seconds for {label}, {size}", [large for _, large in times], at_most=1)
        harness.report("The same, over that at a tenth", [large / small for small, large in times], at_most=2)
    for name, file in (("plot", "plot.png"), ("report", "report.html")):
        for records, run in runs.items():
            tries = [command("-m", "oscilloscope", name, run, "--out", folder / file) for _ in range(3)]
            harness.report(f"Seconds for `{name}`, {records:,} records", [x for x, _ in tries], at_most=10)
            harness.report("Its peak megabytes", [x for _, x in tries], at_most=500)


def many_runs(folder: Path) -> None:
    """Each has what `auto` records of a small model: 100 series, 120 times."""
    runs = [write_run(folder / str(seed), 100, 120, seed) for seed in range(1000)]
    for label, words in (("`ls`", ("ls", folder)), ("`compare --names loss`", ("compare", *runs, "--names", "loss"))):
        times = [command("-m", "oscilloscope", *words)[0] for _ in range(harness.scaled(6, least=2))]
        harness.report(f"Seconds for {label} over 1,000 runs", times, at_most=2)


def peers(folder: Path) -> None:
    """The same points in MLflow's SQLite store and in event files, at a size that those take in a few minutes."""
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    series, records, uri = 100, 2000, f"sqlite:///{folder}/mlflow.db"
    name = names(series)[50]
    with reporters.start_run(folder / "run", tracking_uri=uri, mlflow_timeout=60) as run:
        with reporters.TensorBoardReporter(folder / "events") as events:
            for step, values in rows(series, records):
                run.report_all(step, values)
                events.report_all(step, values)
        run_id, client = run.mlflow_run_id, mlflow.MlflowClient(uri)

    def ours() -> None:
        assert len(reporters.read_run(folder / "run").series(name)[0]) == records

    def from_mlflow() -> None:
        assert len(client.get_metric_history(run_id, name)) == records

    def from_events() -> None:
        loaded = EventAccumulator(str(folder / "events"), size_guidance={"scalars": 0, "tensors": 0}).Reload()
        assert len(loaded.Scalars(name) if name in loaded.Tags()["scalars"] else loaded.Tensors(name)) == records

    sooner(f"How much sooner than MLflow's `get_metric_history`, {series} × {records:,}", from_mlflow, ours, 20, 1)
    sooner(f"How much sooner than TensorBoard's loader, {series} × {records:,}", from_events, ours, 3, 1)


def training(folder: Path) -> None:
    """The deep model records 1,000 series every 10 steps. Two runs take turns, of which one is indexed as it grows.

    The indexing process starts in the indexed run's turn, and is suspended during the other's.
    """
    import jax

    work, keys = workloads.JaxWorkload("deep"), names(SERIES)
    step = jax.jit(lambda carry, batch: work.train_step(carry, batch)[0])
    values, period = np.random.default_rng(0).standard_normal((50, SERIES), np.float32), indexer.MIN_SECONDS
    indexer.MIN_SECONDS = 2 * period  # Half of the time is the other run's.

    def turn(run: reporters.Run) -> float:
        start = time.perf_counter()
        for row in values[:5]:
            work.loop(step, 10)
            run.report_all((run.last_step or 0) + 10, dict(zip(keys, row.tolist(), strict=True)))
        run.flush()
        return time.perf_counter() - start

    def signal_children(action: str) -> None:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                getattr(child, action)()

    with (
        reporters.start_run(folder / "a", mlflow=False) as plain,
        reporters.start_run(folder / "b", mlflow=False) as ours,
    ):
        plain._writer._indexer.follow = lambda log, size: None
        turn(plain)
        ratios = []
        for _ in range(harness.scaled(6, least=2)):
            totals, end = np.zeros(2), time.monotonic() + indexer.MIN_SECONDS
            while time.monotonic() < end:
                signal_children("resume")
                totals[0] += turn(ours)
                signal_children("suspend")
                totals[1] += turn(plain)
            ratios.append(totals[0] / totals[1])
    assert any((folder / "b" / "log.jsonl.index").glob("*.parquet"))
    harness.report("Training while the index is kept, deep, 1,000 series every 10 steps", ratios, at_most=1.02)


def backlog(folder: Path) -> None:
    """The deep model records 1,000 series every 10 steps, to MLflow on SQLite, which falls ever further behind."""
    import jax
    import mlflow

    work, uri = workloads.JaxWorkload("deep"), f"sqlite:///{folder}/mlflow.db"
    step, seconds = jax.jit(lambda carry, batch: work.train_step(carry, batch)[0]), harness.scaled(90, least=20)
    client = mlflow.MlflowClient(uri)
    for thinning in (False, True):
        run = reporters.start_run(folder / str(thinning), tracking_uri=uri, mlflow_thinning=thinning)
        run_id, ages, began = run.mlflow_run_id, [], time.time()
        for number, values in rows(SERIES, 10**9):
            work.loop(step, 10)
            run.report_all(number, values)
            if number % 25 == 0:
                held = {x.key: x.timestamp for x in client.get_run(run_id).data.to_proto().metrics}
                ages.append(time.time() - held.get("loss", 1000 * began) / 1000)
            if time.time() - began > seconds:
                break
        label, points = f"thinning {'on' if thinning else 'off'}", f"{number * SERIES:,} points in {seconds} s"
        harness.report(f"Seconds that MLflow's loss is old at the most, {label}", [max(ages)], at_most=10, note=points)
        if thinning:
            harness.report("Seconds that `close` then takes", [harness.seconds(run.close)])
        else:
            run._replica.abandon()  # It would take many minutes.
            run.close()


def main(chosen: list[str]) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    for benchmark in (large_runs, many_runs, peers, training, backlog):
        if benchmark.__name__ in (chosen or [benchmark.__name__]):
            with tempfile.TemporaryDirectory() as directory:
                benchmark(Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])
