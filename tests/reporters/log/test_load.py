"""Failing neighbours, many threads, large values and long runs."""

import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from reporters._log.scan import Scan
from reporters._mlflow import lanes
from reporters._mlflow.lanes import MetricPoints
from reporters._mlflow.receipt import Receipt
from tests.processes import run_script
from tests.reporters.logs import curve, raw, record


class Broken(osc.Reporter):
    def report_all(self, step, values):
        raise ConnectionError("no store")


@pytest.mark.parametrize("wrap", [lambda reporter: reporter, osc.BackgroundReporter])
def test_a_failing_reporter_stops_neither_training_nor_the_log(wrap, caplog):
    with wrap(Broken()).plus(reporters.JSONReporter("a.jsonl")) as reporter:
        record(reporter, range(20))
    assert len(curve("a.jsonl")) == 20
    assert "no store" in caplog.text
    assert "Broken failed 20 times" in caplog.text


def test_threads_can_report_and_flush_together():
    def work(name):
        for start in range(0, 1000, 250):
            record(log, range(start, start + 250), name=name)
            log.flush()

    with reporters.JSONReporter("a.jsonl") as log:
        threads = [threading.Thread(target=work, args=(name,)) for name in "abcdef"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    lines = raw("a.jsonl", "values")
    for name in "abcdef":
        assert [line["step"] for line in lines if name in line["values"]] == list(range(1000))


def test_a_backlog_for_mlflow_stays_on_disk(monkeypatch):
    monkeypatch.setattr(lanes, "WINDOW", 2000)
    with reporters.JSONReporter("a.jsonl") as log:
        for step in range(500):
            log.report_all(step, {f"v{index:02}": float(step) for index in range(100)})
    tracemalloc.start()
    try:
        points = MetricPoints(Scan(log.path).advance(), Receipt(""), pytest.fail)
        assert (points.waiting(), points.headline.peek()) == (50_000, [])
        assert points.crowded.peek() == points.crowded.peek()  # As when sending fails.
        assert points.waiting() == 50_000
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    points.crowded.confirm(1000)
    assert (points.waiting(), points.crowded.peek()[0][::3]) == (49_000, ("v50", 0))


def _nested(depth):
    return {"a": _nested(depth - 1)} if depth else 1.0


@pytest.mark.parametrize(
    ("largest", "too_large", "message"),
    [
        ({"x": np.zeros(2**20, "int8")}, {"x": np.broadcast_to(0.0, 2**20 + 1)}, "limit is 1,048,576"),
        ({"x": "a" * 2**20}, {"x": "a" * (2**20 + 1)}, "limit is 1,048,576"),
        (_nested(33), _nested(34), "more than 32 deep"),
        ({"n" * 1000: 1}, {"n" * 1001: 1}, "1 to 1000 characters"),
    ],
    ids=["array", "text", "depth", "name"],
)
def test_the_limits_are_where_the_docs_say(largest, too_large, message):
    with reporters.JSONReporter("a.jsonl") as log:
        log.report_all(1, largest)
        with pytest.raises(ValueError, match=message):
            log.report_all(2, too_large)
    assert reporters.read_run("a.jsonl").last_step == 1


@pytest.mark.slow
def test_ten_million_points_keep_memory_flat_and_one_series_reads_alone():
    source = """
        import psutil
        values = {f"v{index}": 0.5 for index in range(1000)}
        with reporters.JSONReporter("a.jsonl") as log:
            sizes = []
            for step in range(10_000):
                log.report_all(step, values)
                if step % 100 == 0:
                    sizes.append(psutil.Process().memory_info().rss >> 20)
        print(max(sizes[:25]), max(sizes))
    """
    code, output, errors = run_script(source)
    assert code == 0, errors
    early, peak = map(int, output.split())
    # Keeping even eight bytes a point would add 57 MiB after the first quarter.
    assert peak - early < 50
    assert Path("a.jsonl").stat().st_size > 10**8

    with open("a.jsonl", "r+b") as file:
        file.truncate(10**7)
    tracemalloc.start()
    try:
        reporters.read_run("a.jsonl").series("v6")
        indexing = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        steps, _ = reporters.read_run("a.jsonl").series("v7")
        most = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        Path("a.jsonl").unlink()
    assert len(steps) > 900
    assert indexing < 2**26 and most < 2**22
