"""With a run open, a signal does what it would do without one, and the records are kept."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import reporters
from tests.processes import run_script, script
from tests.real_world.distributed.launch import run_job
from tests.reporters.logs import curve

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

_RECORD = """
run = reporters.start_run("run", mlflow=False)
for step in range(3000):
    run.report(step, "loss", float(step))
"""
_ALL = {step: step for step in range(3000)}
_TERMINATE = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60); print('went on')\n"


def ending():
    return curve("run"), reporters.read_run("run").status


def test_a_hangup_loses_nothing():
    assert run_script(_RECORD + _TERMINATE.replace("SIGTERM", "SIGHUP"))[:2] == (-signal.SIGHUP, "")
    assert ending() == (_ALL, "killed")


def test_an_ignored_hangup_stays_ignored():
    source = "signal.signal(signal.SIGHUP, signal.SIG_IGN)" + _RECORD + "os.kill(os.getpid(), signal.SIGHUP)"
    assert run_script(source)[0] == 0
    assert ending() == (_ALL, "finished")


@pytest.mark.parametrize("order", ["jax first", "run first", "handler first"])
def test_jax_reaches_its_preemption_sync_point(tmp_path, order, monkeypatch):
    monkeypatch.setenv("ORDER", order)
    codes, printed = run_job("tests.reporting.preempted_job", tmp_path)
    assert (codes, printed.count("checkpoint saved")) == ([0], 1), printed[-4000:]
    assert "the user's handler ran" not in printed
    assert list(curve("run")) == list(range(len(curve("run"))))


def test_sigterm_ends_a_process_that_hangs_in_native_code():
    # Locking a mutex twice is a deadlock that no signal interrupts, like a collective whose peer has died.
    hang = """
import ctypes
mutex, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
libc.pthread_mutex_lock(mutex)
import threading; threading.Timer(0.1, print, ["hanging"]).start()
libc.pthread_mutex_lock(mutex)
"""
    with script(_RECORD + hang) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait(60) == -signal.SIGTERM
    assert ending() == (_ALL, "killed")


def test_a_handler_that_defers_sigterm_and_steps_aside_is_obeyed():
    source = """
earlier = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, earlier))
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(1.5)
print("went on")
"""
    assert run_script(_RECORD + source + _TERMINATE)[:2] == (-signal.SIGTERM, "went on\n")
    assert ending() == (_ALL, "killed")


def test_a_library_still_finds_no_handler_and_closing_leaves_none():
    source = """
import threading
print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
run.close()
print(signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGHUP) is signal.SIG_DFL)
caught = int([line for line in open("/proc/self/status") if line.startswith("SigCgt")][0].split()[1], 16)
print(caught & (1 << signal.SIGTERM - 1 | 1 << signal.SIGHUP - 1))
for thread in threading.enumerate()[1:]:
    thread.join()
"""
    assert run_script(_RECORD + source)[:2] == (0, "True\nTrue\n0\n")


def test_asyncios_handler_runs():
    source = """
        import asyncio
        async def main():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            with reporters.start_run("run", mlflow=False) as run:
                run.report(1, "loss", 1.0)
                os.kill(os.getpid(), signal.SIGTERM)
                await stop.wait()
        asyncio.run(main())
    """
    assert run_script(source)[0] == 0
    assert ending() == ({1: 1}, "finished")


@pytest.mark.parametrize("handler", ["", "signal.signal(signal.SIGTERM, lambda *_: (run.close(), os._exit(7)))"])
def test_a_signal_inside_logging_loses_nothing_while_the_writer_has_something_to_say(handler):
    source = f"""
import logging
from concurrent.futures import Future
{handler}
class Interrupted(logging.Handler):
    def emit(self, record):
        if record.msg == "training":
            failed = Future()
            failed.set_exception(OSError("gone"))
            run.report(0, "other", failed)
            for step in range(3000):
                run.report(step, "loss", float(step))
            {_TERMINATE}
logging.root.addHandler(Interrupted())
run = reporters.start_run("run", mlflow=False)
logging.warning("training")
"""
    assert run_script(source)[:2] == (7 if handler else -signal.SIGTERM, "")
    assert curve("run") == _ALL


def test_a_reporter_that_is_stuck_keeps_neither_the_process_nor_the_log_from_ending():
    stuck = """
class Stuck(osc.Reporter):
    def report_all(self, step, values):
        time.sleep(1000)
osc.BackgroundReporter(Stuck()).report(1, "a", 1)
"""
    assert run_script(_RECORD + stuck + _TERMINATE)[:2] == (-signal.SIGTERM, "")
    assert ending() == (_ALL, "killed")


def test_one_ctrl_c_ends_a_close_that_waits_for_a_stuck_reporter():
    source = """
class Stuck(osc.Reporter):
    def report_all(self, step, values):
        pass
    def close(self):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1000)
with run, osc.BackgroundReporter(Stuck()):
    pass
"""
    code, _, errors = run_script(_RECORD + source)
    assert (code, "is not waited for" in errors) == (-signal.SIGINT, True)
    assert ending() == (_ALL, "killed")


def test_a_training_thread_does_not_fail_on_the_reporter_that_the_signal_closed():
    source = """
        import itertools, threading
        class Slow(osc.Reporter):
            def report_all(self, step, values):
                pass
            def close(self):
                time.sleep(0.5)
        slow, run = osc.BackgroundReporter(Slow()), reporters.start_run("run", mlflow=False)
        def train():
            for step in itertools.count():
                run.report(step, "loss", float(step))
                if step == 100:
                    os.kill(os.getpid(), signal.SIGTERM)
        threading.Thread(target=train).start()
        time.sleep(60)
    """
    code, _, errors = run_script(source)
    assert (code, "Traceback" in errors) == (-signal.SIGTERM, False)
    assert list(curve("run")) == list(range(max(101, len(curve("run")))))


def test_terminating_a_child_at_once_ends_the_child_alone():
    source = """
import multiprocessing
for _ in range(30):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join(20)
    assert child.exitcode == -signal.SIGTERM
time.sleep(1)
"""
    assert run_script(_RECORD + source)[0] == 0
    assert ending() == (_ALL, "finished")


def test_the_first_process_of_a_container_ignores_sigterm_as_it_would():
    isolated = ["unshare", "-rpf", sys.executable, "-c"]
    if subprocess.run([*isolated, ""], capture_output=True).returncode:
        pytest.skip("No process namespace can be made.")
    source = f"import os, signal, reporters\n{_RECORD}os.kill(1, signal.SIGTERM)\nrun.report(2999, 'loss', 2999.0)"
    assert subprocess.run([*isolated, source], timeout=120).returncode == 0
    assert ending() == (_ALL, "finished")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_gets_the_status_of_its_ending(method):
    source = f"""
        import multiprocessing, sys, reporters
        def train(ending):
            reporters.start_run(ending, mlflow=False).report(1, "loss", 1.0)
            {{"raises": lambda: 1 / 0, "exits": lambda: sys.exit(3), "returns": int, "quits": sys.exit}}[ending]()
        if __name__ == "__main__":
            for ending in ("raises", "exits", "returns", "quits"):
                child = multiprocessing.get_context({method!r}).Process(target=train, args=(ending,))
                child.start()
                child.join()
    """
    with open("job.py", "w") as file:
        file.write(textwrap.dedent(source))
    subprocess.run([sys.executable, "job.py"], capture_output=True, check=True, timeout=120)
    statuses = {name: reporters.read_run(name).status for name in os.listdir() if os.path.isdir(name)}
    assert statuses == {"raises": "failed", "exits": "failed", "returns": "finished", "quits": "finished"}


def test_scopes_that_are_never_finished_leave_no_thread():
    source = """
        import threading
        fired = []
        for _ in range(200):
            scope = osc.MetricCallback()
            scope.add_measurement("loss", osc.every(1), lambda state: state["loss"])
            scope.add_alarm("loss", osc.alarms.nonfinite(), action=fired.append)
            scope.record(1, {"loss": float("nan")})
        for thread in threading.enumerate()[1:]:
            thread.join()
        print(len(fired), threading.active_count())
        scope.add_alarm("loss", osc.alarms.above(5), action=lambda event: print("judged at exit"))
        scope.record(2, {"loss": 9.0})
    """
    assert run_script(source)[:2] == (0, "200 1\njudged at exit\n")
