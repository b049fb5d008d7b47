import asyncio
import faulthandler
import signal
import threading
import time

import pytest

import reporters
from oscilloscope._reporting import signal_hold
from oscilloscope._reporting.native_signals import native_handler
from oscilloscope._reporting.signal_hold import SignalHold
from tests.adapters.interrupting import handled_by
from tests.processes import run_script


@pytest.fixture
def seen():
    """What handlers of SIGINT and SIGTERM have been called with."""
    seen = []

    def note(number, frame):
        seen.append(number)

    with handled_by(signal.SIGINT, note), handled_by(signal.SIGTERM, note):
        yield seen


def test_each_signal_is_handled_once_at_the_end_of_the_step(seen):
    with SignalHold():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
        assert seen == []
    assert seen == [signal.SIGTERM, signal.SIGINT]


def test_a_wait_that_runs_out_in_native_code_begins_again(seen, monkeypatch):
    monkeypatch.setattr(signal_hold, "_MAX_SECONDS", 0.5)
    with SignalHold():
        signal.raise_signal(signal.SIGINT)
        # Blocked, the reminder waits as it would for a compiled step.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        time.sleep(0.8)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        assert seen == []
    assert seen == [signal.SIGINT]


def test_an_event_loop_gets_its_signal_once(seen, monkeypatch):
    monkeypatch.setattr(signal_hold, "_MAX_SECONDS", 0.05)

    async def train():
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, seen.append, "hup")
        with SignalHold():
            signal.raise_signal(signal.SIGHUP)
            time.sleep(0.2)
        await asyncio.sleep(0.05)

    asyncio.run(train())
    assert seen == ["hup"]


def test_a_step_inside_another_leaves_the_signal_to_the_outer_one(seen):
    with SignalHold():
        with SignalHold():
            signal.raise_signal(signal.SIGINT)
        assert seen == []
    assert seen == [signal.SIGINT]


def test_a_stuck_step_is_interrupted(monkeypatch):
    monkeypatch.setattr(signal_hold, "_MAX_SECONDS", 0.05)
    woke = []
    with handled_by(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt), SignalHold():
        signal.raise_signal(signal.SIGINT)
        woke.append(threading.Event().wait(60))
    assert woke == []


def test_a_handler_that_the_step_sets_stays(seen):
    own = signal.getsignal(signal.SIGINT)
    with SignalHold():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.signal(signal.SIGINT, own) is signal.SIG_IGN


def test_a_native_handler_is_left_alone(seen):
    with open("stacks.txt", "w") as file:
        faulthandler.register(signal.SIGTERM, file, chain=True)
        try:
            native = native_handler(signal.SIGTERM)
            with SignalHold():
                pass
            assert native_handler(signal.SIGTERM) == native
        finally:
            faulthandler.unregister(signal.SIGTERM)


def test_a_run_that_opens_inside_a_step_puts_back_the_users_handler(seen):
    with SignalHold():
        run = reporters.start_run(mlflow=False)
    signal.raise_signal(signal.SIGTERM)
    run.close()
    assert seen == [signal.SIGTERM]


def test_a_run_that_closes_inside_a_step_does_so_too(seen):
    own, run = signal.getsignal(signal.SIGTERM), reporters.start_run(mlflow=False)
    with SignalHold():
        run.close()
    assert signal.getsignal(signal.SIGTERM) is own


def test_a_step_on_another_thread_holds_nothing(seen):
    thread = threading.Thread(target=SignalHold().__enter__)
    thread.start()
    thread.join()
    signal.raise_signal(signal.SIGINT)
    assert seen == [signal.SIGINT]


@pytest.mark.slow
def test_auto_records_the_step_in_which_a_handler_exited():
    source = """
    import keras, tensorflow as tf
    from oscilloscope import auto
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    w, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)

    def train_step(is_last):
        with tf.GradientTape() as tape:
            loss = -1.0 * w
        optimizer.apply(tape.gradient(loss, [w]), [w])
        if is_last:
            signal.raise_signal(signal.SIGTERM)
        return loss

    step = auto.tensorflow_step(train_step, directory="run", mlflow=False)
    for number in range(1, 30):
        step(number == 13)
    """
    status, _, errors = run_script(source)
    assert status == 7, errors
    steps, norms = reporters.read_run("run").series("param_norm")
    assert (steps[-1], norms[-1]) == (13, 13)
