"""Sends a real signal at every point of a step in turn, in loops whose one weight counts its updates."""

import contextlib
import inspect
import signal
import sys

import pytest

import measurements
import oscilloscope as osc
import reporters

_INTERRUPTED = ("oscilloscope.adapters", "oscilloscope._reporting.signal_hold")


@contextlib.contextmanager
def handled_by(number, handler):
    """Also checks that no stand-in is left in the handler's place."""
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def interrupted(scope, count, number):
    """Sends the signal as an adapter enters its function number `count`, once two more steps are done."""
    first, entered, caught = (scope.last_step or 0) + 2, [], []

    def trace(frame, event, arg):
        module, flags = frame.f_globals.get("__name__", ""), frame.f_code.co_flags
        if module.startswith(_INTERRUPTED) and not inspect.CO_GENERATOR & flags:
            entered.extend([None] * (bool(entered) or scope._engine.step >= first))
            if len(entered) == count:
                sys.settrace(None)
                signal.raise_signal(number)

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield caught
    except (KeyboardInterrupt, SystemExit) as error:
        caught.append(error)
    finally:
        sys.settrace(before)
    assert bool(caught) == (len(entered) >= count), "The signal was lost."


def check_each_point(loop, number=signal.SIGINT, after=lambda error: None):
    """`loop` gets a scope, and returns what takes three steps. The loss of step n is 1 - n. Returns the losses."""
    store = {}
    scope = osc.MetricCallback(reporter=reporters.MemoryReporter(store).stepped())
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    scope.add_measurement("weight", osc.at_end(), measurements.norm("params"))
    train = loop(scope)
    train()
    with handled_by(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: sys.exit()):
        for count in range(1, 2000):
            with interrupted(scope, count, number) as caught:
                train()
            if not caught:
                break
            after(caught[0])
            assert float(scope.finish()["weight"]) == pytest.approx(scope.last_step, abs=0.01), count
    assert 10 < count < 1999
    assert [x for x in store["loss"] if abs(x["value"] + x["step"] - 1) > 0.01] == []
    return store["loss"]
