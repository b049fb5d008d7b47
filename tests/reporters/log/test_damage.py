"""Logs that crashes, disks and people have damaged."""

import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oscilloscope as osc
import reporters
from tests.reporters.logs import curve, raw, record

LOG = Path("run/log.jsonl")


def start(directory="run", **settings):
    return reporters.start_run(directory, mlflow=False, **settings)


@pytest.fixture
def content():
    with start() as run:
        record(run, [1, 2, 3], name="é")
    return LOG.read_bytes()


@pytest.mark.parametrize("padding", [b"", b"\0" * 100], ids=["cut", "nul"])
def test_a_log_cut_at_any_byte_reads_and_resumes(content, padding):
    ends = [index for index, byte in enumerate(content) if byte == ord("\n")][1:4]
    for size in range(len(content) + 1):
        LOG.write_bytes(content[:size] + padding)
        whole = [step for step, end in enumerate(ends, start=1) if end <= size]
        assert reporters.read_run("run").last_step == max(whole, default=None)
        with start(resume_from="last") as run:
            record(run, [9], name="é")
        assert list(curve("run", "é")) == [line["step"] for line in raw("run", "values")] == [*whole, 9]


def _values(value):
    return b'{"kind":"values","time":1,"step":2,"values":{"x":' + value + b"}}"


@pytest.mark.parametrize(
    "damage",
    [
        b'{"kind":"values","ti',
        b"\xff\xfe\x00garbage",
        b"[1, 2]",
        b'{"kind":"Values","time":1,"step":2,"values":{}}',
        b'{"kind":"values","time":1,"step":"2","values":{}}',
        b'{"kind":"values","time":1,"step":2,"values":{"x":{"$array":[1],"dtype":"int8","shape":[5]}}}',
        b'{"kind":"start","time":1,"format":1,"tags":3}',
        b'{"kind":"rewind","time":1,"step":-1}',
        b'{"kind":"params","time":1,"params":' + b'{"a":' * 600 + b"1" + b"}" * 601,
        _values(b"[" * 600 + b"]" * 600),
        _values(b"[" * 100_000),
        _values(b'{"$array":[1],"dtype":"(20000,15000)f8","shape":[1]}'),
        _values(b'{"$array":["a"],"dtype":"U600000000","shape":[1]}'),
        _values(b'{"$array":[1],"dtype":"(1,","shape":[1]}'),
        _values(b'{"$array":[],"dtype":"int8","shape":[1000000000000,0]}'),
        _values(b'{"$histogram":{"counts":"many","edges":null}}'),
        b"x" * 3 * 2**20,
        _values(b"1") + b"\0" * 3 * 2**20 + b"x",
    ],
    ids=lambda damage: repr(damage[-50:]),
)
def test_a_damaged_line_is_reported_by_number_and_the_rest_is_read(content, damage, caplog):
    lines = content.splitlines()
    LOG.write_bytes(b"\n".join([*lines[:2], damage, *lines[3:], b""]))
    assert reporters.read_run("run").damaged_lines == [3]
    assert "damaged at line 3" in caplog.text
    with start(resume_from="last") as run:
        record(run, [4], name="é")
    assert list(curve("run", "é")) == [1, 3, 4]


@pytest.mark.parametrize("before", [b"", b'{"kind":"val', _values(b"7")], ids=["whole", "torn", "unended"])
def test_a_long_run_of_nul_bytes_is_read_in_little_memory(content, before):
    LOG.write_bytes(content + before)
    os.truncate(LOG, 200 * 2**20)
    tracemalloc.start()
    try:
        log = reporters.read_run("run")
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert (log.names, log.damaged_lines) == (["é", "x"] if b"7" in before else ["é"], [])
    with start(resume_from="last") as run:
        record(run, [4], name="é")
    assert (list(curve("run", "é")), LOG.stat().st_size < 2000) == ([1, 2, 3, 4], True)


def test_a_record_of_many_megabytes_is_read_after_padding_and_one_past_the_limit_is_split(monkeypatch):
    monkeypatch.setattr("reporters._log.format.MAX_LINE_BYTES", 5 * 2**19)
    monkeypatch.setattr("reporters._log.lines.MAX_LINE_BYTES", 5 * 2**19)
    texts = {name: name * 2**20 for name in "abcd"}
    with start() as run:
        run.report_all(1, texts)
    lines = LOG.read_bytes().splitlines()
    too_long = _values(b'"' + b"x" * 3 * 2**20 + b'"')
    LOG.write_bytes(b"\r\n".join([lines[0], b"\0" * 2**21 + lines[1], *lines[2:], too_long, b""]))
    log = reporters.read_run("run")
    assert ({name: log.series(name)[1][0] for name in log.names}, log.damaged_lines) == (texts, [5])


def test_fields_that_are_not_known_are_passed_over(content):
    LOG.write_bytes(content.replace(b'"step":2', b'"step":2,"more":1'))
    assert (list(curve("run", "é")), reporters.read_run("run").damaged_lines) == ([1, 2, 3], [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.replace(b'"format":1', b'"format":3'), "format 3.*Upgrade"),
        (lambda content: b"my notes", "not an Oscilloscope log"),
        (lambda content: b'{"loss": 1}\n{"loss": 2}\n', "not an Oscilloscope log"),
        (lambda content: content.decode().encode("utf-16"), "UTF-8"),
        (lambda content: content.replace(b"\n", b"\r"), "CR alone"),
    ],
)
def test_what_cannot_be_read_is_refused_and_left_alone(content, change, message):
    LOG.write_bytes(change(content))
    for call in (lambda: reporters.read_run("run"), lambda: start(resume_from=0), lambda: reporters.JSONReporter(LOG)):
        with pytest.raises(ValueError, match=message):
            call()
    assert LOG.read_bytes() == change(content)


def test_a_notebook_cell_run_again_takes_over_but_an_open_block_is_not_interrupted():
    first = start(resume_from=0)
    record(first, [1, 2])
    with pytest.raises(FileExistsError):
        start()
    record(first, [3])
    with start(resume_from="last") as second:
        with pytest.raises(osc.ReportRefused, match="closed"):
            record(first, [4])
        with pytest.raises(BlockingIOError, match="with block"):
            start(resume_from="last")
        record(second, [5])
    assert list(curve("run")) == [1, 2, 3, 5]


_ACTIONS = st.one_of(
    st.tuples(st.just("record"), st.integers(0, 12), st.sampled_from("ab")),
    st.tuples(st.just("record"), st.integers(5, 20), st.sampled_from("ab")),
    st.tuples(st.just("flush")),
    st.tuples(st.just("rewind"), st.integers(0, 12)),
    st.tuples(st.just("crash"), st.floats(0, 1), st.integers(0, 12) | st.just("last")),
)


def _replay(history):
    """The model: a dictionary by name and step, and the last step."""
    model, last = {}, None
    for step, name, value in history:
        if name is None:
            model, last = {key: x for key, x in model.items() if key[1] <= step}, step
        else:
            model[name, step], last = value, max(step, last or 0)
    return model, last


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(actions=st.lists(_ACTIONS, min_size=8, max_size=30))
def test_record_flush_crash_and_resume_agree_with_a_dictionary(tmp_path_factory, actions):
    directory = tmp_path_factory.mktemp("model")
    log, run = directory / "log.jsonl", start(directory)
    history, floor = [], 0
    safe_size = safe_count = 0
    for value, (action, *arguments) in enumerate(actions):
        if action == "record" and arguments[0] < floor:
            with pytest.raises(osc.ReportRefused):
                run.report(*arguments, value)
        elif action == "record":
            run.report(*arguments, value)
            history.append((*arguments, value))
        elif action == "rewind":
            run.rewind(floor := arguments[0])
            history.append((floor, None, None))
        elif action == "crash":
            # A crash keeps all that was flushed, and any number of the bytes after it.
            run.close()
            content = log.read_bytes()
            size = safe_size + int(arguments[0] * (len(content) - safe_size))
            os.truncate(log, size)
            survivors = content[safe_size : size + 1].split(b"\n")[:-1]
            del history[safe_count + sum(b'"values"' in line or b'"rewind"' in line for line in survivors) :]
            step = _replay(history)[1] if arguments[1] == "last" else arguments[1]
            run, floor = start(directory, resume_from=arguments[1]), step or 0
            history += [] if step is None else [(step, None, None)]
        if action in ("flush", "crash"):
            run.flush()
            safe_size, safe_count = log.stat().st_size, len(history)
        assert run.last_step == _replay(history)[1]
    run.close()
    read = reporters.read_run(directory)
    found = {(name, step): x for name in read.names for step, x in curve(directory, name).items()}
    assert (found, read.last_step) == _replay(history)
