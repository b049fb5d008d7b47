"""Times two things in alternation, and reports their ratio with its uncertainty."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence

# Runs once, and returns the seconds that count; or None, and then the whole call counts.
Trial = Callable[[], float | None]

# BENCH_SCALE=0.1 gives a rough answer in a tenth of the time.
_SCALE = float(os.environ.get("BENCH_SCALE", "1"))


def scaled(count: int, least: int = 1) -> int:
    return max(least, round(count * _SCALE))


def seconds(trial: Trial) -> float:
    gc.collect()
    start = time.perf_counter()
    own = trial()
    return time.perf_counter() - start if own is None else own


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Order statistics that hold the true median with 95% confidence; below 6 values, the whole range."""
    ordered, count = sorted(values), len(values)
    skip = 0
    while 2 * sum(math.comb(count, k) for k in range(skip + 2)) <= 0.05 * 2**count:
        skip += 1
    return ordered[skip], ordered[-1 - skip]


def report(
    label: str, ratios: Sequence[float], *, at_most: float | None = None, at_least: float | None = None, note: str = ""
) -> float:
    """Prints one row of a Markdown table: the median ratio, its interval, the number of pairs and the target."""
    median, (low, high) = statistics.median(ratios), median_interval(ratios)
    targets = [f"≥ {at_least:g}"] if at_least else []
    targets += [f"≤ {at_most:g}"] if at_most else []
    met = (at_least or 0) <= median <= (at_most or math.inf)
    verdict = f"{', '.join(targets)}: {'met' if met else 'MISSED'}" if targets else ""
    print(f"| {label} | {median:.3f} | {low:.3f}–{high:.3f} | {len(ratios)} | {verdict} | {note} |", flush=True)
    return median


def compare(
    label: str,
    baseline: Trial,
    candidate: Trial,
    *,
    pairs: int = 200,
    at_most: float | None = None,
    at_least: float | None = None,
) -> float:
    """Reports candidate time over baseline time. Each runs once untimed first; then the order alternates."""
    baseline(), candidate()
    gc.freeze()  # Or each collection between trials would walk through the frameworks' objects.
    ratios, base_times = [], []
    for pair in range(scaled(pairs, least=2)):
        if pair % 2:
            top, bottom = seconds(candidate), seconds(baseline)
        else:
            bottom, top = seconds(baseline), seconds(candidate)
        ratios.append(top / bottom)
        base_times.append(bottom)
    note = f"baseline {statistics.median(base_times) * 1000:.1f} ms"
    return report(label, ratios, at_most=at_most, at_least=at_least, note=note)
