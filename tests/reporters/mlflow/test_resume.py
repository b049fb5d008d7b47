"""MLflow cannot delete points, so a resumed run may have to move."""

import json
import signal
from pathlib import Path

import pytest
from mlflow import MlflowClient

import oscilloscope as osc
import reporters
from reporters._log.scan import Scan
from reporters._mlflow.lanes import MetricPoints
from reporters._mlflow.receipt import Receipt
from tests.processes import script, wait_until
from tests.reporters.logs import record
from tests.reporters.mlflow.reading import logged, pairs, points, runs_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _login(backend, request, monkeypatch):
    """A log holds no password, so going on to a database needs it again."""
    if backend != "sqlite":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue("store"))


@pytest.mark.oldest
def test_superseded_points_move_the_run_and_nothing_else_does(store, caplog):
    client = MlflowClient(store)
    with reporters.start_run("run", experiment_name="resumed", params={"lr": 1}, tracking_uri=store) as first:
        record(first, range(1, 121))
    log = Path("run/log.jsonl")
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n"))

    with reporters.start_run("run", params={"lr": 2}, resume_from="last") as second:
        record(second, range(121, 151))
    old = first.mlflow_run_id
    assert second.mlflow_run_id == old
    assert points(store, old) == logged("run")
    assert (client.get_run(old).data.params, client.get_run(old).data.tags["changed/lr"]) == ({"lr": "1"}, "2")
    assert "cannot change the param 'lr'" in caplog.text

    with reporters.start_run("run", resume_from=100) as third:
        record(third, range(101, 111), lambda step: -step)
        new = third.mlflow_run_id
        wait_until(lambda: len(points(store, new)) == 110)
        third.rewind(105)
        newest = third.mlflow_run_id
        record(third, [106], lambda step: 0.5)
    assert len({old, new, newest}) == len(runs_of(store, "resumed")) == 3
    assert pairs(store, newest) == [(s, s if s <= 100 else -s) for s in range(1, 106)] + [(106, 0.5)]
    assert len(points(store, old)) == 150
    assert client.get_run(old).data.tags["oscilloscope.superseded_by"] == new
    assert client.get_run(new).data.tags["oscilloscope.continues"] == old
    assert [client.get_run(run).info.status for run in (old, new, newest)] == ["FINISHED", "KILLED", "FINISHED"]
    assert client.get_run(newest).data.params == {"lr": "2"}

    held = points(store, newest)
    Path("run/log.mlflow.json").unlink()
    assert reporters.sync("run") == newest
    assert (len(runs_of(store, "resumed")), points(store, newest)) == (3, held)


def test_a_run_that_was_fed_without_its_arrays_keeps_its_keys(store):
    with reporters.start_run("run", tracking_uri=store) as run:
        run.report_all(1, {"a": "no", "a/0": 1})
    # As an earlier version left it, which passed over a vector as it did over text.
    log, receipts = Path("run/log.jsonl"), Path("run/log.mlflow.json")
    lines = log.read_text().splitlines(keepends=True)
    [index] = [index for index, line in enumerate(lines) if '"a/0"' in line]
    vector = json.loads(lines[index]) | {"values": {"a": {"$array": [5, 6], "dtype": "int64", "shape": [2]}}}
    log.write_text("".join([*lines[:index], json.dumps(vector) + "\n", *lines[index:]]))
    [receipt] = json.loads(receipts.read_text())
    del receipt["arrays_after"], receipt["headline_mark"]
    receipts.write_text(json.dumps([receipt]))
    for step in (2, 3):
        with reporters.start_run("run", resume_from="last") as resumed:
            resumed.report_all(step, {"a": [7, 8], "a/0": step})
    assert pairs(store, run.mlflow_run_id, "a/0") == [(1, 1), (2, 2), (3, 3)]
    assert pairs(store, run.mlflow_run_id, "a/1") == [(2, 8), (3, 8)]


def test_superseded_points_that_never_arrived_leave_the_run_where_it_is(store):
    with reporters.start_run("run", experiment_name="kept", tracking_uri=store) as run:
        record(run, range(1, 91))
    with reporters.start_run("run", resume_from="last", mlflow=False) as offline:
        record(offline, range(91, 151))
    with reporters.start_run("run", resume_from=100) as resumed:
        record(resumed, range(101, 111), lambda step: -step)
    assert [held.info.run_id for held in runs_of(store, "kept")] == [run.mlflow_run_id]
    assert pairs(store, run.mlflow_run_id) == [(s, s if s <= 100 else -s) for s in range(1, 111)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_is_delivered_and_marked(store, number):
    source = """
        run = reporters.start_run("run", tracking_uri=sys.argv[1])
        for step in range(20):
            run.report(step, "loss", float(step))
        run.flush()
        print(run.mlflow_run_id)
        run.report(20, "loss", 20.0)
        run.flush()
        os.kill(os.getpid(), int(sys.argv[2]))
        time.sleep(100)
    """
    with script(source, store, int(number)) as job:
        run_id = job.stdout.readline().strip()
        assert job.wait(200) == -number
    wait_until(lambda: MlflowClient(store).get_run(run_id).info.status == "KILLED")
    assert pairs(store, run_id) == [(step, step) for step in range(21)]


def test_values_of_one_step_and_millisecond_keep_their_order():
    with reporters.JSONReporter("log.jsonl") as log:
        for number in (2.0, 9.0, 9.0, 2.0):
            values = osc.Values({"loss": number})
            values.time = 5.0
            log.report_all(1, values)
    batch = MetricPoints(Scan(log.path).advance(), Receipt(""), pytest.fail).headline.peek()
    assert batch == [("loss", 2, 5000, 1), ("loss", 9, 5001, 1), ("loss", 2, 5002, 1)]


def test_an_amendment_reaches_the_same_run_and_an_undoing_leaves_no_mistaken_point(store):
    with reporters.start_run("run", tracking_uri=store) as first:
        record(first, range(1, 9))
    before = MlflowClient(store).get_run(first.mlflow_run_id).info
    with reporters.amend_run("run") as amended:
        amended.report(2, "accuracy", 0.5)
    after = MlflowClient(store).get_run(first.mlflow_run_id).info
    assert (amended.mlflow_run_id, after.status, after.end_time) == (first.mlflow_run_id, "FINISHED", before.end_time)
    assert points(store, first.mlflow_run_id) == logged("run")
    assert pairs(store, first.mlflow_run_id, "accuracy") == [(2, 0.5)]

    with reporters.start_run("run", resume_from=3) as mistaken:
        record(mistaken, [4, 5], lambda step: -step)
    with reporters.amend_run("run", undo_rewind=3) as undone:
        pass
    assert pairs(store, undone.mlflow_run_id) == [(step, step) for step in range(1, 9)]


def test_a_run_in_a_bucket_keeps_its_mlflow_run_on_another_machine_and_the_old_one_stops(store, tmp_path, monkeypatch):
    url = f"file://{tmp_path}/bucket/job"
    monkeypatch.setenv("OSCILLOSCOPE_CACHE", "first")
    zombie = reporters.start_run(url, tracking_uri=store)
    record(zombie, [1, 2])
    run_id = zombie.mlflow_run_id
    zombie.flush()
    monkeypatch.setenv("OSCILLOSCOPE_CACHE", "second")
    with reporters.start_run(url, resume_from=2) as successor:
        zombie.report_params({"noticed": True})
        zombie.flush()
        record(zombie, [3], lambda step: -1.0)
        zombie.close()
        record(successor, [3, 4])
    assert successor.mlflow_run_id == reporters.read_run(url).mlflow_run_id == reporters.sync(url) == run_id
    assert pairs(store, run_id) == [(step, step) for step in range(1, 5)]
