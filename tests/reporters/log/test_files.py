"""What happens to a run's files while it is being written."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import reporters
from tests.processes import run_script, script, wait_until
from tests.reporters.logs import curve, raw, record

LOG = Path("run/log.jsonl")


def start(**settings):
    return reporters.start_run("run", mlflow=False, **settings)


def expected(steps):
    return {step: step for step in steps}


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("rm -r run", "REMOVED"),
        ("mv run elsewhere", "MOVED"),
        ("sed -i s/nothing/else/ run/log.jsonl", "REPLACED"),
        ("head -n 5 run/log.jsonl > stale && mv stale run/log.jsonl", "REPLACED"),
        ("head -c 500 run/log.jsonl > stale && mv stale run/log.jsonl", "REPLACED"),
    ],
)
def test_a_log_that_is_removed_or_replaced_comes_back_whole(command, said, caplog):
    with start(params={"rate": 0.1}) as run:
        record(run, range(20))
        run.flush()
        subprocess.run(command, shell=True, check=True)
        record(run, range(20, 40))
        run.flush()
        assert reporters.read_run("run").status == "running"
    log = reporters.read_run("run")
    assert (curve("run"), log.params, log.status, run.dropped) == (expected(range(40)), {"rate": 0.1}, "finished", 0)
    assert LOG.read_bytes().count(b'"loss":39.0') == LOG.read_bytes().count(b'"loss":0.0') == 1
    assert [said in entry.message for entry in caplog.records if entry.levelname == "ERROR"] == [True]


def test_an_edit_stands_and_a_reader_that_was_open_sees_it():
    with start() as run:
        record(run, range(5), name="lss")
        run.flush()
        reader = reporters.read_run("run")
        subprocess.run(["sed", "-i", "s/lss/loss/", LOG], check=True)
        record(run, range(5, 10))
    reader.refresh()
    assert (reader.names, reader.damaged_lines, list(reader.series("loss")[0])) == (["loss"], [], list(range(10)))


def test_a_log_that_is_emptied_in_place_keeps_what_follows(caplog):
    with start(run_name="mine") as run:
        record(run, range(5))
        run.flush()
        os.truncate(LOG, 0)
        record(run, range(5, 10))
    assert (curve("run"), reporters.read_run("run").name) == (expected(range(5, 10)), "mine")
    assert "CUT SHORT" in caplog.text


def test_a_run_whose_place_another_has_taken_goes_on_beside_it(caplog):
    with reporters.start_run("other", mlflow=False) as other:
        record(other, [100])
    with start() as run:
        record(run, [1])
        run.flush()
        os.replace("other/log.jsonl", LOG)
        record(run, [2])
    [beside] = Path("run").glob("log-*.jsonl")
    assert (curve("run"), curve(beside)) == ({100: 100}, {1: 1, 2: 2})
    assert beside.name in caplog.text


def test_a_notebook_cell_may_remove_its_run_and_start_again():
    record(first := start(), [1])
    first.flush()
    shutil.rmtree("run")
    with start() as second:
        record(second, [2])
    assert (curve("run"), os.listdir("run")) == ({2: 2}, ["log.jsonl"])


@pytest.mark.slow
def test_what_native_code_prints_to_a_closed_stream_reaches_none_of_our_files():
    source = """
        import ctypes, numpy as np
        def chatter():
            for descriptor in (0, 1, 2):
                ctypes.CDLL(None).write(descriptor, b"chatter\\n", 8)
        for descriptor in (0, 1, 2):
            os.close(descriptor)
        with reporters.start_run("run", mlflow=False) as run:
            chatter()
            run.report(1, "loss", 1.0)
            time.sleep(1)
    """
    assert run_script(source)[0] == 0
    assert [line["kind"] for line in raw("run")] == ["start", "values", "end"]


_SAVING = """
    import numpy as np
    def stall(descriptor):
        print("saving")
        input()
    run = reporters.start_run("run", mlflow=False)
    sync, os.fsync = os.fsync, lambda fd: (stall if "partial" in os.readlink(f"/proc/self/fd/{fd}") else sync)(fd)
    reporters.save_dict(eval(sys.argv[1]), {"w": np.ones(1000)}, "steps/final")
"""


@pytest.mark.slow
def test_what_a_kill_left_of_a_checkpoint_is_cleared_on_resume():
    with script(_SAVING, "{}") as job:
        job.stdout.readline()
        job.kill()
        job.wait()
    assert len(os.listdir("run/steps")) == 1
    Path("run/.notes.partial").write_text("the user's own")
    start(resume_from="last").close()
    assert (os.listdir("run/steps"), Path("run/.notes.partial").exists()) == ([], True)


@pytest.mark.slow
def test_saving_clears_what_the_dead_left_and_not_what_the_living_are_writing():
    config = {"save_location": "jobs", "job_name": "a"}
    with script(_SAVING, repr(config)) as job:
        job.stdout.readline()
        reporters.save_dict(config, {"w": np.zeros(1)}, "steps/other")
        assert len(list(Path("jobs/a/steps").glob(".*"))) == 1
        job.kill()
        job.wait()
    reporters.save_dict(config, {"w": np.zeros(1)}, "steps/other")
    assert os.listdir("jobs/a/steps") == ["other.npz"]


@pytest.mark.slow
def test_a_checkpoint_that_is_ahead_of_its_log_says_so():
    source = """
        import resource
        config = {"save_location": "jobs", "job_name": "a"}
        run = reporters.start_run("run", mlflow=False)
        reporters.save_dict(config, {"step": 0}, "first")
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
        run.report(1, "text", "x" * 10_000)
        reporters.save_dict(config, {"step": 1}, "second")
    """
    code, _, errors = run_script(source)
    [line] = [line for line in errors.splitlines() if "AHEAD OF THE LOG" in line]
    assert (code, "second.npz" in line) == (0, True)
    assert reporters.load_dict({"save_location": "jobs", "job_name": "a"}, "second") == {"step": 1}


@pytest.mark.parametrize("per_worker", [False, True])
def test_resuming_from_the_last_step_keeps_a_later_event(per_worker):
    config, folder = {"save_location": "jobs", "job_name": "a"}, "run/worker-0" if per_worker else "run"
    with start(per_worker=per_worker), reporters.build_reporters(config) as reporter:
        record(reporter, [10])
        reporter.report_event(14, "preempted")
    for _ in range(2):
        with start(resume_from="last", per_worker=per_worker) as run, reporters.build_reporters(config):
            assert (run.last_step, type(run.last_step)) == (10, int)
    assert [[event["step"] for event in reporters.read_run(path).events] for path in (folder, "jobs/a")] == [[14], [14]]
    start(resume_from=10, per_worker=per_worker).close()
    assert reporters.read_run(folder).events == []


def test_flush_puts_a_removed_log_back_and_an_idle_run_follows_an_edit():
    with start() as run:
        record(run, [1])
        run.flush()
        shutil.rmtree("run")
        run.flush()
        assert curve("run") == {1: 1}
        subprocess.run(["sed", "-i", "s/nothing/else/", LOG], check=True)
        wait_until(lambda: reporters.read_run("run").status == "running")
