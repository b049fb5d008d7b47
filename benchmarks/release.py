"""This checkout against the released code, each in a process of its own that waits while the other runs."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import reporters
from benchmarks import contenders, harness

RELEASE = "ec13e01"
_ROOT = Path(__file__).parents[1]


def write_wide_records() -> float:
    """Returns the CPU seconds, over all threads, to store 200 records of 1,000 series."""
    values = {f"layer{index}/norm": index / 7 for index in range(1000)}
    with tempfile.TemporaryDirectory() as directory:
        with reporters.start_run(directory, mlflow=False) as run:
            start = time.process_time()
            for step in range(200):
                run.report_all(step, values)
            run.flush()
            seconds = time.process_time() - start
        assert len(reporters.read_run(directory).series("layer999/norm")[0]) == 200
    return seconds


def serve() -> None:
    """Runs the trial that each line of input names, and prints its seconds."""
    from benchmarks.stores import Race

    race = Race("MLP")

    def record() -> float:
        with tempfile.TemporaryDirectory() as directory, contenders.ours(Path(directory)) as (log, _):
            return race.timed(race.logging(log), 400)

    print(Path(reporters.__file__).parents[1], flush=True)
    for line in sys.stdin:
        print({"record": record, "write": write_wide_records}[line.strip()](), flush=True)


@contextlib.contextmanager
def trials_in(source: Path) -> Iterator[Callable[[str], harness.Trial]]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [source, _ROOT]))}
    command = [sys.executable, "-m", "benchmarks.release", "serve"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert Path(child.stdout.readline().strip()) == source

        def run(name: str) -> float:
            print(name, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield lambda name: lambda: run(name)


def main() -> None:
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(
            ["git", "archive", RELEASE, "oscilloscope", "measurements", "reporters"], cwd=_ROOT
        )
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
        with trials_in(Path(released)) as then, trials_in(_ROOT) as now:
            label = "CPU to write a point at 1,000 series a record, against the release"
            harness.compare(label, then("write"), now("write"), pairs=20, at_most=1 / 3)
            label = "A JAX loop with `record` of 10 scalars a step, against the release"
            harness.compare(label, then("record"), now("record"), pairs=80, at_most=1)


if __name__ == "__main__":
    serve() if sys.argv[1:] else main()
