"""Whether the cost of a point depends on how many steps or names a run has."""

import functools
import resource
import subprocess
import sys
import tempfile
import time

import reporters
from benchmarks import harness


def write(steps: int, names: int) -> float:
    """Seconds until all points are on disk."""
    values = {f"layer{index}/norm": index / 7 for index in range(names)}
    with tempfile.TemporaryDirectory() as directory:
        with reporters.start_run(directory, mlflow=False) as run:
            start = time.perf_counter()
            for step in range(steps):
                run.report_all(step, values)
            run.flush()
            seconds = time.perf_counter() - start
        assert run.last_step == steps - 1
    return seconds


def ten_small_runs() -> float:
    return sum(write(10_000, 10) for _ in range(10))


def peak_memory(steps: int) -> float:
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.scaling", str(steps)]))


def main() -> None:
    for label, size in (("steps", (100_000, 10)), ("names", (10_000, 100))):
        label = f"Time for a million points with ten times the {label}"
        harness.compare(label, ten_small_runs, functools.partial(write, *size), pairs=20, at_most=1.2)
    small = harness.scaled(100_000)
    peaks = [(peak_memory(10 * small), peak_memory(small)) for _ in range(2)]
    label = f"Peak memory, {100 * small:,} points against {10 * small:,}"
    harness.report(label, [a / b for a, b in peaks], at_most=1.1, note=f"{peaks[0][0] / 1024:.0f} MiB")


if __name__ == "__main__":
    if sys.argv[1:]:
        write(int(sys.argv[1]), 10)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    else:
        main()
