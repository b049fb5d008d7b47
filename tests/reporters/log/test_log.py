"""Writing a log and reading it back."""

import codecs
import math
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oscilloscope as osc
import reporters
from tests.reporters.logs import curve, raw, record

FIXTURE = Path(__file__).parents[2] / "fixtures" / "run-format-1"

_DTYPES = st.sampled_from(["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"])
_SCALARS = st.floats() | st.integers(-(2**63), 2**64 - 1) | st.booleans() | st.text()
_ARRAYS = arrays.arrays(_DTYPES, arrays.array_shapes(min_side=0, max_side=3))
_HISTOGRAMS = st.builds(
    osc.Histogram,
    arrays.arrays("int64", 3, elements=st.integers(0, 99)),
    arrays.arrays("float32", 4),
    st.integers(0, 9),
    st.none() | st.floats(),
    st.none() | st.floats(),
)
_KEYS = st.sampled_from(["$float", "$$", "$array", "kind", "format"]) | st.text('ab$"\\\n é', min_size=1, max_size=4)
_PLAIN = st.recursive(_SCALARS | st.none(), lambda x: st.lists(x, max_size=3) | st.dictionaries(_KEYS, x, max_size=3))
_QUICK = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@_QUICK
@given(values=st.dictionaries(_KEYS, _SCALARS | _ARRAYS | _HISTOGRAMS, min_size=1, max_size=4))
def test_every_kind_of_value_round_trips(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("log") / "a.jsonl"
    with reporters.JSONReporter(path) as log:
        log.report_all(7, values)
    assert len(raw(path, "values")) == 1
    run = reporters.read_run(path)
    assert run.names == list(values)
    for name, value in values.items():
        steps, [read] = run.series(name)
        assert steps.tolist() == [7]
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(read, value, strict=True)
        elif isinstance(value, osc.Histogram):
            assert read == value
        else:
            assert repr(read if isinstance(read, str) else read.item()) == repr(value)


@_QUICK
@given(data=st.dictionaries(_KEYS, _PLAIN, max_size=4))
def test_params_and_details_round_trip(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("log") / "a.jsonl"
    with reporters.JSONReporter(path) as log:
        log.report_params(data)
        log.report_event(3, "alarm", data)
    run = reporters.read_run(path)
    assert repr(run.params) == repr(data)
    assert repr(run.events) == repr([{"step": 3, "name": "alarm", "details": data}])
    assert len(raw(path)) == 4


def test_series_are_by_step_and_the_later_value_stands():
    before = time.time()
    with reporters.JSONReporter("a.jsonl") as log:
        for step, value in [(5, 1.0), (9, 2.0), (2, 3.0), (5, 4.0)]:
            log.report_all(step, {"loss": value, "norm": {"w": -value}})
    run = reporters.read_run("a.jsonl")
    assert list(curve("a.jsonl").items()) == [(2, 3.0), (5, 4.0), (9, 2.0)]
    assert (run.names, run.last_step, run.name, run.status) == (["loss", "norm/w"], 9, "a", "finished")
    times = run.histories()["norm/w"].times
    assert before <= times[2] <= times[0] <= times[1] <= time.time()
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        run.series("los")


def test_params_merge_at_every_depth_and_flatten_without_clashes():
    with reporters.start_run("run", params={"optim": {"lr": 1, "decay": 0}}, mlflow=False) as run:
        run.report_params({"optim": {"lr": 2}})
        run.report_params({"optim/decay": 5})
    assert reporters.read_run("run").params == {"optim": {"lr": 2}, "optim/decay": 5}


def test_a_live_log_is_followed_record_by_record():
    with reporters.start_run("run", mlflow=False) as run:
        record(run, [1])
        run.flush()
        live = reporters.read_run("run")
        assert (live.status, live.refresh()) == ("running", [])
        record(run, [2], lambda step: math.inf)
        run.flush()
        assert live.series("loss")[0].tolist() == [1]
        assert [(new["step"], new["values"]) for new in live.refresh()] == [(2, {"loss": math.inf})]
    assert [new["kind"] for new in live.refresh()] == ["end"]
    assert (live.status, live.last_step) == ("finished", 2)


def test_a_line_that_is_half_written_is_read_once_it_is_whole():
    shutil.copytree(FIXTURE, "run")
    content = Path("run/log.jsonl").read_bytes()
    Path("a.jsonl").touch()
    live, kinds = reporters.read_run("a.jsonl"), []
    with open("a.jsonl", "ab", buffering=0) as file:
        for index in range(len(content)):
            file.write(content[index : index + 1])
            kinds += [new["kind"] for new in live.refresh()]
    assert kinds == [line["kind"] for line in raw("run")]
    assert live.damaged_lines == []


def test_dataframes():
    with reporters.JSONReporter("a.jsonl") as log:
        assert reporters.read_run("a.jsonl").to_dataframe().empty
        log.report_all(2, {"loss": 0.5, "row": np.arange(2)})
        log.report_all(1, {"loss": 1.0, "note": "=1+1"})
    run = reporters.read_run("a.jsonl")
    wide, long = run.to_dataframe(), run.to_dataframe(["loss"], long=True)
    assert (wide.index.name, wide.index.tolist(), wide["loss"].tolist()) == ("step", [1, 2], [1.0, 0.5])
    assert (wide.loc[1, "note"], wide.loc[2, "row"].tolist(), wide["note"].isna().tolist()) == ("=1+1", [0, 1], [0, 1])
    assert long[["name", "step", "value"]].values.tolist() == [["loss", 1, 1.0], ["loss", 2, 0.5]]


@pytest.mark.skipif(shutil.which("jq") is None, reason="jq is not installed")
def test_jq_reads_a_log():
    query = "select(.values.loss | numbers) | .step"
    result = subprocess.run(["jq", query, FIXTURE / "log.jsonl"], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1", "2", "3", "3"]


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content,
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: codecs.BOM_UTF8 + content,
        lambda content: b"\n" + content.replace(b"\n", b"\n \n\n"),
        lambda content: content.rstrip(),
        lambda content: content.replace("é".encode(), b"\\u00e9").replace(b'":', b'": '),
    ],
    ids=["as written", "crlf", "bom", "blank lines", "no final newline", "reformatted"],
)
def test_the_fixture_of_format_1_reads_and_resumes(change):
    shutil.copytree(FIXTURE, "run")
    Path("run/log.jsonl").write_bytes(change((FIXTURE / "log.jsonl").read_bytes()))
    run = reporters.read_run("run")
    assert (run.name, run.experiment, run.tags) == ("fixture", "formats", {"team": "vision"})
    assert (run.status, run.last_step, run.damaged_lines) == ("finished", 4, [])
    assert run.params == {"optim": {"lr": 0.01, "clip": math.inf}, "$note": "text"}
    assert run.events == [{"step": 2, "name": "spike", "details": {"layers": ["dense"]}}]
    np.testing.assert_equal(curve("run"), {1: 1.0, 2: 0.5, 3: 0.25, 4: math.nan})
    assert curve("run", "résumé") == {2: "so far so good"}
    np.testing.assert_array_equal(run.series("row")[1], np.array([[1.5, -np.inf]], "float32"), strict=True)
    assert run.series("weights")[1][0] == osc.Histogram([1, 3], [0.0, 0.5, 1.0], 0, 0.6, 0.2)
    assert reporters.load_dict({"save_location": ".", "job_name": "run"}, "final")["w"][0].tolist() == [1, 2]

    with reporters.start_run("run", resume_from=2, mlflow=False) as resumed:
        record(resumed, [3])
    run = reporters.read_run("run")
    assert (curve("run"), run.name, run.damaged_lines) == ({1: 1.0, 2: 0.5, 3: 3.0}, "fixture", [])
