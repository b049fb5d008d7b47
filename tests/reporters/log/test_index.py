"""The index beside a log: reading through it gives what reading the lines gives."""

import json
import math
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import oscilloscope as osc
import reporters
from reporters._log import format as log_format
from reporters._log import indexer, points, scan
from reporters._log.index import columns, segment, summary, version
from tests.reporters.logs import curve, record

LOG, INDEX = Path("run/log.jsonl"), Path("run/log.jsonl.index")
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(autouse=True)
def _small_logs_are_indexed(monkeypatch):
    """Scales the index down, so that a few lines fill several files and row groups."""
    for module, name, size in (
        (version, "MIN_LOG_BYTES", 1),
        (summary, "MIN_GAIN_BYTES", 200),
        (columns, "MIN_LOG_BYTES", 1),
        (columns, "MIN_GAIN_BYTES", 200),
        (columns, "CHUNK_BYTES", 500),
        (segment, "MIN_GROUP_ROWS", 1),
        (segment, "MIN_GROUP_NAMES", 2),
    ):
        monkeypatch.setattr(module, name, size)


@pytest.fixture
def parsed(monkeypatch):
    """A list of the lines that are parsed."""
    lines = []
    for module in (scan, points):
        monkeypatch.setattr(module, "parse", lambda line, *more: lines.append(line) or log_format.parse(line, *more))
    return lines


def start(directory="run", **options):
    return reporters.start_run(directory, mlflow=False, **options)


def _value(spelled):
    if isinstance(spelled, dict):
        return float(spelled["$float"]) if "$float" in spelled else spelled["$array"]
    return spelled


def by_the_format(log):
    """Each name's value and time by step, and the events, as docs/run-format.md defines them."""
    series, events = {}, []
    for line in log.read_bytes().split(b"\n"):
        try:
            found = json.loads(line)
        except ValueError:
            continue
        if found["kind"] == "values":
            for name, value in found["values"].items():
                series.setdefault(name, {})[found["step"]] = _value(value), found["time"]
        elif found["kind"] == "event":
            events.append(found["step"])
        elif found["kind"] == "rewind":
            series = {name: {k: x for k, x in own.items() if k <= found["step"]} for name, own in series.items()}
            events = [step for step in events if step <= found["step"]]
    return {name: sorted(own.items()) for name, own in series.items() if own}, events


def comparable(value):
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return "NaN" if value != value else value


def check(log):
    (expected, events), run = by_the_format(log), reporters.read_run(log)
    assert (sorted(run.names), [event["step"] for event in run.events]) == (sorted(expected), events)
    summaries = run._summaries()
    for name, (steps, values, times) in run.histories().items():
        wanted = [(step, comparable(value), at) for step, (value, at) in expected[name]]
        assert list(zip(steps, map(comparable, values), times, strict=True)) == wanted
        finite = [(step, x) for step, x, _ in wanted if isinstance(x, int | float) and math.isfinite(x)]
        extremes = [pick(finite, key=lambda point: point[1], default=None) for pick in (min, max)]
        count, last, *found = summaries[name]
        assert (count, last.step, comparable(last.value), found) == (len(wanted), *wanted[-1][:2], extremes)


def wait_for_the_file_clock(log):
    """An edit that keeps the size shows only in the file's times, which tick every few milliseconds."""
    probe = log.with_name("clock")
    probe.touch()
    while probe.stat().st_ctime_ns <= log.stat().st_ctime_ns:
        probe.touch()


def edit_in_place(log, old, new):
    wait_for_the_file_clock(log)
    with open(log, "r+b") as file:
        content = file.read()
        assert old in content
        file.seek(0)
        file.write(content.replace(old, new))


VALUES = st.one_of(
    st.floats(width=32), st.integers(-3, 3), st.sampled_from([0.5, 1.5, True, "text", np.array([1.0, 2.0])])
)


class Life(RuleBasedStateMachine):
    """Whatever writers, crashes, editors and readers do, in any order."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.log, self.index = self.folder / "log.jsonl", self.folder / "log.jsonl.index"
        self.run, self.step, self.floor, self.old_files = start(self.folder), 0, 0, {}
        self.write([(1, {"a": 0.5, "b": 1.5, "c": 0.5})] * 4)

    def teardown(self):
        if self.run:
            self.run.close()
        check(self.log)

    @rule(rows=st.lists(st.tuples(st.integers(-3, 3), st.dictionaries(st.sampled_from("abcdé"), VALUES)), max_size=8))
    def write(self, rows):
        if self.run is None:
            self.run = start(self.folder, resume_from="last")
            self.step = self.floor = self.run.last_step or 0
        for ahead, values in rows:
            self.run.report_all(max(self.floor, self.step + ahead), values)
            self.step += max(0, ahead)
        self.run.report_event(self.step, "seen")
        self.run.flush()

    @precondition(lambda self: self.run)
    @rule(back=st.integers(0, 6))
    def rewind(self, back):
        self.step = self.floor = max(0, self.step - back)
        self.run.rewind(self.step)
        self.run.flush()

    @precondition(lambda self: self.run)
    @rule(cut=st.sampled_from([0, 1, 10, 100]), padding=st.sampled_from([b"", b"\0" * 9]))
    def close_or_crash(self, cut, padding):
        self.run.close()
        self.run = None
        if cut:
            os.truncate(self.log, self.log.stat().st_size - cut)
            with open(self.log, "ab") as file:
                file.write(padding if cut > 1 else b"")

    @rule()
    def edit_a_number(self):
        if b":0.5" in self.log.read_bytes():
            edit_in_place(self.log, b":0.5", b":0.7")

    @precondition(lambda self: self.run is None)
    @rule(place=st.integers(1, 30), how=st.sampled_from(["remove", "repeat", "spoil", "CRLF"]))
    def edit_a_line(self, place, how):
        lines = self.log.read_bytes().splitlines(keepends=True)
        if place < len(lines) - 1:
            line = lines[place]
            changes = {"remove": b"", "repeat": line * 2, "spoil": b"?" + line[1:], "CRLF": line[:-1] + b"\r\n"}
            lines[place] = changes[how] if not line.endswith(b"\r\n") else line
            wait_for_the_file_clock(self.log)
            self.log.write_bytes(b"".join(lines))

    @rule(pick=st.integers(0, 9), place=st.floats(0, 1), how=st.sampled_from(["remove", "cut", "byte", "old"]))
    def damage_the_index(self, pick, place, how):
        files = sorted(file for file in self.index.glob("*") if file.stat().st_size)
        if how == "old":
            for file, content in list(self.old_files.items())[pick % 2 :: 1 + pick % 2]:
                file.write_bytes(content)
        elif files:
            file = files[pick % len(files)]
            content = file.read_bytes()
            at = int(place * (len(content) - 1))
            file.unlink()
            if how != "remove":
                file.write_bytes(content[:at] + (b"" if how == "cut" else bytes([content[at] ^ 1]) + content[at + 1 :]))

    @rule()
    def keep_a_copy_of_the_index(self):
        self.old_files = {file: file.read_bytes() for file in self.index.glob("*")}

    @rule()
    def index_as_a_writer_has_it_done(self):
        indexer.update_index(self.log)

    @rule()
    def read(self):
        check(self.log)


@pytest.mark.slow
def test_indexed_reads_equal_plain_ones_whatever_happens():
    options = settings(max_examples=60, stateful_step_count=25, deadline=None, suppress_health_check=list(HealthCheck))
    # Shrinking an example would take minutes.
    run_state_machine_as_test(Life, settings=settings(options, phases=[Phase.reuse, Phase.generate]))


@pytest.fixture
def indexed():
    with start() as run:
        for step in range(1, 101):
            run.report_all(step, {"loss": step + 0.5, "count": step, "note": f"at {step}"})
    reporters.read_run("run").histories()


LOSS = {step: step + 0.5 for step in range(1, 101)}


def test_an_indexed_run_is_opened_read_and_resumed_without_its_lines(indexed, parsed):
    assert curve("run") == LOSS
    assert reporters.read_run("run").series("count")[1].dtype == np.int64
    assert curve("run", "note")[7] == "at 7"
    with start(resume_from="last") as run:
        assert (run.last_step, parsed) == (100, [])


def test_a_live_run_reads_as_the_index_and_the_lines_after_it(indexed, parsed):
    with start(resume_from="last") as run:
        record(run, [101])
        run.flush()
        assert curve("run") == LOSS | {101: 101.0}
        assert {json.loads(line)["step"] for line in parsed} == {100, 101}


def test_a_copy_of_a_run_keeps_its_index(indexed, parsed):
    shutil.copytree("run", "copy")
    assert (curve("copy"), parsed) == (LOSS, [])


@pytest.mark.parametrize("is_live", [False, True])
def test_an_edit_that_keeps_the_size_is_read(indexed, is_live):
    run = start(resume_from="last") if is_live else None
    edit_in_place(LOG, b":7.5,", b":9.5,")
    assert curve("run") == LOSS | {7: 9.5}
    if is_live:
        edit_in_place(LOG, b":8.5,", b":1.5,")
        record(run, [101])
        run.close()
        assert curve("run") == LOSS | {7: 9.5, 8: 1.5, 101: 101.0}


def test_any_byte_of_a_parquet_file_may_be_wrong():
    with start() as run:
        record(run, [1, 2, 3], lambda step: step / 8)
    curve("run")
    [file] = INDEX.glob("*.parquet")
    content = file.read_bytes()
    for at in range(0, len(content), 7):
        file.write_bytes(content[:at] + bytes([content[at] ^ 0x12]) + content[at + 1 :])
        assert curve("run") == {1: 1 / 8, 2: 2 / 8, 3: 3 / 8}


def test_a_reader_sees_the_run_as_it_was_though_the_index_is_further_on(indexed):
    earlier = reporters.read_run("run")
    with start(resume_from=50) as run:
        record(run, range(51, 200))
    assert len(curve("run")) == 199
    assert earlier.series("loss")[1].tolist() == list(LOSS.values())


def test_files_stay_few_as_a_run_grows():
    for first in range(1, 160, 4):
        with start(resume_from="last") as run:
            record(run, range(first, first + 4))
        assert len(curve("run")) == first + 3
        assert len(list(INDEX.glob("*.parquet"))) <= 4


@pytest.mark.parametrize("released", ["run-format-1", "run-format-2"])
def test_a_stored_run_gets_an_index_on_its_first_read(released, monkeypatch):
    [log] = Path(shutil.copytree(FIXTURES / released, "old")).rglob("log.jsonl")

    def content():
        run = reporters.read_run(log)
        series = {name: [osc.encode_value(x) for x in history.values] for name, history in run.histories().items()}
        return series, osc.encode_value(run.params), osc.encode_value(run.events), run.status, run.last_step

    with monkeypatch.context() as patch:
        patch.setattr(version, "MIN_LOG_BYTES", math.inf)
        patch.setattr(columns, "MIN_LOG_BYTES", math.inf)
        plain = content()
    assert not list(log.parent.glob("*.index"))
    assert content() == content() == plain
    assert list(log.parent.glob("*.index/*.parquet"))


def test_a_folder_that_cannot_take_an_index_is_read_without_one(indexed, caplog):
    shutil.rmtree(INDEX)
    INDEX.write_text("In the way, which stops root too.")
    check(LOG)
    with start(resume_from="last") as run:
        record(run, [101])
    assert curve("run") == LOSS | {101: 101.0}
    assert [x.getMessage() for x in caplog.records if x.levelname in ("WARNING", "ERROR")] == []


def test_without_pyarrow_there_is_a_summary_and_series_come_from_the_log(indexed, monkeypatch, parsed):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert (reporters.read_run("run").last_step, parsed) == (100, [])
    check(LOG)
    shutil.rmtree(INDEX)
    check(LOG)
    assert not list(INDEX.glob("*.parquet"))


def test_a_file_system_without_locks_is_read_without_parquet_files(indexed, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("FileSystem does not appear to support flock")

    shutil.rmtree(INDEX)
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    assert curve("run") == LOSS


def test_what_a_user_does_to_params_and_events_is_not_saved(indexed):
    with start(resume_from=50, params={"optim": {"lr": 0.1}}) as run:
        run.report_event(50, "spike", {"size": 3})
    log = reporters.read_run("run")
    log.params["optim"].clear()
    log.events[0]["details"].clear()
    log._summaries()
    log = reporters.read_run("run")
    assert (log.params, log.events[0]["details"]) == ({"optim": {"lr": 0.1}}, {"size": 3})
    assert log._scan.totals["loss"].count == 50


def test_damage_is_named_on_every_read(indexed, caplog):
    edit_in_place(LOG, b'"step":7,', b'"step"?7,')
    assert [reporters.read_run("run").damaged_lines for _ in range(2)] == [[8], [8]]
    assert len(re.findall("damaged at line 8", caplog.text)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["pandas", "polars", "duckdb"])
def test_other_tools_read_the_files(indexed, tool):
    library, files = pytest.importorskip(tool), f"{INDEX}/*.parquet"
    if tool == "pandas":
        rows = library.read_parquet(INDEX, filters=[("name", "==", "loss")])[["step", "value"]].to_numpy().tolist()
    elif tool == "polars":
        rows = library.read_parquet(files).filter(name="loss").select("step", "value").rows()
    else:
        rows = library.sql(f"SELECT step, value FROM '{files}' WHERE name = 'loss'").fetchall()
    assert dict(rows) == LOSS


@pytest.mark.slow
def test_the_index_grows_in_another_process_that_ends_with_the_run(monkeypatch):
    monkeypatch.setattr(indexer, "MIN_SECONDS", 0)
    names, before = [f"layer/{index}" for index in range(1000)], set(psutil.Process().children())
    with start() as run:
        for step in range(1, 151):
            run.report_all(step, dict.fromkeys(names, step / 7))
        deadline = time.monotonic() + 120
        while not (INDEX / "_segments.jsonl").exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        for step in range(151, 301):
            run.report_all(step, dict.fromkeys(names, step / 7))
    assert set(psutil.Process().children()) <= before
    monkeypatch.undo()
    assert curve(run.directory, "layer/7") == {step: step / 7 for step in range(1, 301)}
