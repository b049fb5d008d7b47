"""ConsoleReporter in a pipe, on a pseudo-terminal, and on a real screen."""

import contextlib
import io
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import tracemalloc
import uuid

import numpy as np
import pytest

import oscilloscope as osc
from reporters import ConsoleReporter
from tests.processes import wait_until
from tests.support import Clock

HOSTILE = "[bold]x\x1b[31m\x9b2J\n$a_b$"
SPELLED = r"[bold]x\x1b[31m\x9b2J\n$a_b$"


def at(seconds, **values):
    stamped = osc.Values(values)
    stamped.time = seconds
    return stamped


def piped(reports, *args, **options):
    """The lines that a console with no pause between lines writes, one for each report."""
    file = io.StringIO()
    with ConsoleReporter(*args, file=file, interval=0, **options) as console:
        for step, values in reports:
            console.report_all(step, values)
            console.flush()
    return file.getvalue().splitlines()


@pytest.fixture
def on_terminal(monkeypatch):
    """Runs reports through a console on a pseudo-terminal, and returns all that was written to it."""
    for name, value in {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "12"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)

    def run(reports, *args, encoding="utf-8"):
        master, slave = os.openpty()
        chunks = []

        def read():
            with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
                while chunk := os.read(master, 4096):
                    chunks.append(chunk)

        reader = threading.Thread(target=read)
        reader.start()
        with open(slave, "w", encoding=encoding) as file, ConsoleReporter(*args, file=file) as console:
            for step, values in reports:
                console.report_all(step, values)
        reader.join()
        os.close(master)
        assert not console.dropped
        return b"".join(chunks).decode()

    return run


def last_panel(output):
    return re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", output.rpartition("\x1b[J")[2].lstrip("\r")).splitlines()


def test_a_line_has_progress_pace_and_time_left():
    lines = piped([(100, at(0, loss=2.0)), (300, at(100, loss=0.123456, norm={"a": 3}))], 1000)
    assert lines == [
        "step 100/1,000 (10%) | loss=2",
        "step 300/1,000 (30%) | 2 steps/s, 0:01:40 elapsed, 0:05:50 left | loss=0.12346  norm/a=3",
    ]


def test_lines_come_at_a_bounded_rate_and_the_last_values_are_not_lost():
    file, clock = io.StringIO(), Clock()
    with ConsoleReporter(file=file, clock=clock) as console:
        for step in range(1, 301):
            clock.now = step / 10
            console.report_all(step, {"loss": step} | ({"rare": 0.5} if step == 150 else {}))
            console.flush()
    lines = file.getvalue().splitlines()
    assert 3 <= len(lines) <= 7
    assert lines[-1].endswith("loss=300")
    assert file.getvalue().count("rare=0.5 (step 150)") == 1
    assert "\x1b" not in file.getvalue() and "\r" not in file.getvalue()


def test_late_steps_move_neither_the_progress_nor_the_latest_value():
    lines = piped([(10, at(0, loss=1.0)), (20, at(20, loss=2.0)), (15, at(15, loss=9.0, norm=4.0))])
    assert lines[-1] == "step 20 | 2.0 s/step, 0:00:20 elapsed | norm=4 (step 15)"


def test_a_rewind_restarts_the_pace_and_drops_later_values():
    file = io.StringIO()
    with ConsoleReporter(file=file, interval=0) as console:
        console.report_all(150, at(0, loss=1.0))
        console.rewind(100)
        console.report_all(110, at(100, loss=2.0))
        console.report_all(120, at(101, loss=3.0))
    assert file.getvalue().splitlines()[-1] == "step 120 | 10 steps/s, 0:01:41 elapsed | loss=3"


def test_every_kind_of_value_is_shown_and_names_choose_among_them():
    values = {"h": osc.Histogram(np.array([2, 1]), np.array([0.0, 1, 2]), 4), "a": np.ones((2, 3)), "n": math.nan}
    assert piped([(1, values)]) == ["step 1 | h=3 values in [0, 2], 4 non-finite  a=array of 2x3  n=nan"]
    values = {"loss": 1, "lossy": 2, "g": {"a": 3}, "val_acc": 4}
    assert piped([(1, values)], names=["loss", "g", "*acc"]) == ["step 1 | loss=1  g/a=3  val_acc=4"]


def test_layers_do_not_crowd_out_the_loss(on_terminal):
    values = {"norm": {str(layer): 1.0 for layer in range(100)}, "train": {"loss": 0.5}}
    assert piped([(1, values)])[0].endswith("train/loss=0.5  and 89 more")
    panel = last_panel(on_terminal([(1, values)]))
    assert len(panel) < 12 and panel[-2].startswith("train/loss") and panel[-1] == "and 94 more"


def test_an_alarm_is_shown_and_a_flood_of_events_is_counted():
    file = io.StringIO()
    with ConsoleReporter(file=file, clock=Clock()) as console:
        scope = osc.MetricCallback(reporter=console)
        scope.add_measurement("loss", osc.every(100), lambda state: math.nan if state["step"] == 7 else 1.0)
        scope.add_alarm("loss", osc.alarms.nonfinite(), before=3)
        for step in range(1, 10):
            scope.record(step, {})
        scope.finish(9, {})
        for _ in range(1019):
            console.report_event(9, HOSTILE, {HOSTILE: [HOSTILE]})
    assert re.search(r"^step 7: alarm/loss/nonfinite .*loss: nan", file.getvalue(), re.MULTILINE)
    assert file.getvalue().count(f"step 9: {SPELLED}  {SPELLED}=[{SPELLED}]\n") == 19
    assert "and 1,000 more events" in file.getvalue()


def test_a_terminal_gets_a_bar_and_sparklines(on_terminal):
    losses = [7.0, 6, 5, 4, 3, 2, 1, math.inf, 0]
    head, row = last_panel(on_terminal([(step, at(step, loss=x)) for step, x in enumerate(losses, start=1)], 18))
    assert re.fullmatch(r"step 9/18 \(50%\)  ━+[╸╺]━+  1 steps/s, 0:00:08 elapsed, 0:00:09 left *", head)
    assert row.split() == ["loss", "0", "█▇▆▅▄▃▂!▁"]


def test_no_color_is_honoured(on_terminal, monkeypatch):
    reports = [(1, {"loss": math.nan})]
    assert re.search(r"\x1b\[[\d;]*m", on_terminal(reports, 2))
    monkeypatch.setenv("NO_COLOR", "1")
    plain = on_terminal(reports, 2)
    assert "━" in plain and not re.search(r"\x1b\[[\d;]*m", plain)


def test_poor_terminals_get_what_they_can_show(on_terminal, monkeypatch):
    reports = [(1, {"é": 0.0}), (2, {"é": 1.0})]
    assert last_panel(on_terminal(reports, 2, encoding="ascii"))[1].split() == [r"\xe9", "1", "_#"]
    monkeypatch.setenv("COLUMNS", "20")
    assert max(map(len, last_panel(on_terminal([(1, {"long" * 20: 1.0})], 2)))) < 20
    monkeypatch.setenv("TERM", "dumb")
    assert "\x1b" not in on_terminal(reports, 2)


def test_text_stays_text(on_terminal):
    assert piped([(1, {HOSTILE: HOSTILE})]) == [f"step 1 | {SPELLED}={SPELLED}"]
    assert last_panel(on_terminal([(1, {HOSTILE: HOSTILE})]))[1].split() == [SPELLED, SPELLED]


def test_only_the_chief_shows_anything(monkeypatch, capsys):
    config = {"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with ConsoleReporter() as console:
        console.report(1, "loss", 1.0)
        console.report_event(1, "alarm")
        console.rewind(0)
    assert capsys.readouterr() == ("", "")


def test_memory_does_not_grow_with_the_run():
    with ConsoleReporter(file=io.StringIO()) as console:
        tracemalloc.start()
        for step in range(5000):
            console.report(step, "loss", step / 3)
        console.flush()
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/_console/board.py")])
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 150_000  # 5,000 points would be twice that.


@pytest.mark.parametrize(
    "options", [{"total_steps": 0}, {"total_steps": 1.5}, {"interval": -1}, {"file": "log.txt"}, {"names": [1]}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ConsoleReporter(**options)


_TRAINING = """
import logging, os, sys, time, reporters
logging.basicConfig(format="%(message)s")
streams = sys.stdout, sys.stderr
with reporters.ConsoleReporter(4) as console:
    for step in range(1, 5):
        console.report(step, "loss", 1 / step)
        console.flush()
        print(f"[/mine] {step}", end="", flush=True)
        console.flush()
        print(".")
        console.report(step, "loss", 1 / step)
        console.flush()
        if step == 2:
            logging.warning("one\\ntwo")
        if step == 3:
            os.write(2, b"from C\\n")
            input()
assert (sys.stdout, sys.stderr) == streams
print("the end")
input()
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("tmux") is None, reason="tmux is not on PATH")
def test_on_a_real_screen_the_panel_stays_below_the_programs_own_output(tmp_path):
    (tmp_path / "train.py").write_text(_TRAINING)
    socket = f"oscilloscope-{uuid.uuid4().hex}"

    def tmux(*arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-L", socket, *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout

    def screen_with(text):
        screen = wait_until(lambda: text in (shown := tmux("capture-pane", "-p")) and shown)
        return [line.split("  ")[0] for line in screen.splitlines() if line]

    tmux("new-session", "-d", "-x", "100", "-y", "30", shlex.join([sys.executable, "train.py"]))
    try:
        own = ["[/mine] 1.", "[/mine] 2.", "one", "two", "[/mine] 3.", "from C"]
        assert screen_with("from C") == [*own, "step 3/4 (75%)", "loss"]
        tmux("send-keys", "Enter")
        assert screen_with("the end")[-4:] == ["[/mine] 4.", "step 4/4 (100%)", "loss", "the end"]
    finally:
        tmux("kill-session")
