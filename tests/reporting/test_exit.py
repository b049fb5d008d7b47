"""However a process ends, its records are in the log."""

import signal

import pytest

import reporters
from tests.processes import run_script, script
from tests.reporters.logs import curve, raw

pytestmark = pytest.mark.slow

_RECORD = """
run = reporters.start_run("run", mlflow=False)
for step in range(3000):
    run.report(step, "loss", float(step))
"""
_ALL = {step: step for step in range(3000)}


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("", 0, "finished"),
        ("1 / 0", 1, "failed"),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT, "killed"),
        ("run._before_closing(lambda: exec('1')); raise KeyboardInterrupt", -signal.SIGINT, "killed"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM, "killed"),
        ("run.flush(); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "crashed"),
        ("time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "crashed"),
    ],
)
def test_no_record_is_lost_without_close(ending, code, status):
    assert run_script(_RECORD + ending)[0] == code
    assert (curve("run"), reporters.read_run("run").status) == (_ALL, status)


@pytest.mark.parametrize("installed", ["before", "after"])
@pytest.mark.parametrize("leaves", ["sys.exit(7)", "os._exit(7)"])
def test_the_users_own_handler_runs(installed, leaves):
    handler = f"earlier = signal.signal(signal.SIGTERM, lambda *caught: (print('mine'), {leaves}))\n"
    if (installed, leaves) == ("after", "os._exit(7)"):
        handler = handler.replace("print('mine')", "print('mine'), earlier(*caught)")  # It has replaced ours.
    source = handler + _RECORD if installed == "before" else _RECORD + handler
    assert run_script(source + "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)")[:2] == (7, "mine\n")
    assert curve("run") == _ALL


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_the_middle_of_reporting_loses_nothing_that_was_reported(number):
    source = """
        run = reporters.start_run("run", mlflow=False)
        for step in range(10**7):
            run.report(step, "loss", float(step))
            os.write(1, b"%d\\n" % step)
            if step % 50 == 0:
                run.flush()
    """
    with script(source) as job:
        for _ in range(200):
            job.stdout.readline()
        job.send_signal(number)
        last = int(["199", *job.stdout.read().split()][-1])
    steps = [line["step"] for line in raw("run", "values")]
    assert steps in (list(range(last + 1)), list(range(last + 2)))


def test_forked_workers_neither_duplicate_nor_hang():
    ending = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
if os.fork() == 0:
    run.flush()
    try:
        run.report(3000, "loss", 0.0)
    except osc.ReportRefused:
        run.close()
        sys.exit(5)
print(os.waitstatus_to_exitcode(os.wait()[1]), reporters.read_run("run").status)
"""
    assert run_script(_RECORD + ending)[:2] == (0, "5 running\n")
    assert [line["step"] for line in raw("run", "values")] == list(_ALL)
    assert len(raw("run", "end")) == 1


def test_a_second_writer_is_refused_until_the_first_dies_though_its_fork_lives_on():
    with script(_RECORD + "run.flush()\nif os.fork() == 0: print('forked')\ntime.sleep(100)") as job:
        job.stdout.readline()
        with pytest.raises(BlockingIOError, match="Another process is writing"):
            reporters.start_run("run", resume_from="last", mlflow=False)
        assert reporters.read_run("run").status == "running"
        job.kill()
        job.wait()
        with reporters.start_run("run", resume_from="last", mlflow=False) as run:
            assert run.last_step == 2999


# A limit on file size makes writes fail part-way, as a full disk does, and needs no privilege.
_FULL = """
import resource
def room(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
run = reporters.start_run("run", mlflow=False)
room(5000)
for step in range(400):
    run.report_all(step, {"loss": float(step), "text": "x" * (10 if step < 100 else 100_000)})
run.flush()
"""


def test_writing_resumes_when_the_disk_has_room_and_drops_are_counted():
    ending = (
        "room(resource.RLIM_INFINITY); run.flush(); run.report(400, 'loss', 400.0); run.close(); print(run.dropped)"
    )
    code, output, errors = run_script(_FULL + ending)
    kept, dropped = [line["step"] for line in raw("run", "values")], int(output)
    assert (code, errors.count("CANNOT WRITE"), errors.count("works again")) == (0, 1, 1)
    assert 0 < dropped < 300
    assert kept == [*range(400 - dropped), 400]
    assert f"{dropped} records were dropped" in errors
    assert reporters.read_run("run").dropped == dropped


def test_a_disk_that_stays_full_leaves_a_whole_log_and_the_count():
    code, _, errors = run_script(_FULL)
    assert code == 0
    assert f"{400 - len(raw('run', 'values'))} records were dropped" in errors
