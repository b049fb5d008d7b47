import argparse
import dataclasses
import enum
import pathlib
import pickle
from concurrent.futures import Future

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests.support import Recorded


def stored(value):
    recorded = Recorded()
    recorded.add("m", osc.every(1), lambda s: value)
    recorded.scope.record(1, {})
    return {name: points[0]["value"] for name, points in recorded.store.items()}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float16(0.5), 0.5),
        (np.longdouble(0.25), 0.25),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.array(3), 3),
        (np.True_, True),
        (np.str_("text"), "text"),
    ],
)
def test_scalars_become_python_values(value, expected):
    result = stored(value)["m"]
    assert (type(result), result) == (type(expected), expected)


def test_nested_values_flatten():
    histogram = osc.Histogram(*np.histogram([1, 2, 2], bins=2))
    result = stored({"a": {"b": 1, 2: [1, 2]}, "h": histogram})
    assert list(result) == ["m/a/b", "m/a/2", "m/h"]
    assert result["m/a/2"].tolist() == [1, 2]
    assert result["m/h"] == histogram


def test_a_summary_holds_only_what_is_known():
    summary = osc.Histogram([0, 2, 1, 0], [0, 1, 2, 3, 4], nonfinite=5).summary()
    assert summary == {"count": 3, "nonfinite": 5, "min": 1, "max": 3}


def test_a_value_is_a_snapshot():
    source = np.ones(2)
    scope = osc.MetricCallback()
    scope.add_measurement("m", osc.every(1), lambda s: {"x": source, "h": osc.Histogram(source, [0, 1, 2])})
    value = scope.measure(1, {})["m"]
    source[:] = 9
    assert value["x"].tolist() == value["h"].counts.tolist() == [1, 1]


def test_measurements_may_share_a_buffer():
    buffer, result, recorded = np.zeros(1), {}, Recorded()

    def filled(number):
        buffer[0] = result["number"] = number
        return result if number % 2 else buffer

    for number in range(4):
        recorded.add(str(number), osc.every(1), lambda s, number=number: filled(number))
    recorded.scope.record(1, {})
    assert [recorded.series(name)[1] for name in ("0", "1/number", "2", "3/number")] == [0, 1, 2, 3]


def test_futures_are_awaited_and_one_that_fails_costs_no_other(caplog):
    good, empty, bad = Future(), Future(), Future()
    good.set_result({"x": 2})
    empty.set_result(None)
    bad.set_exception(OSError("gone"))
    assert stored({"good": good, "empty": empty, "bad": bad}) == {"m/good/x": 2}
    assert "'m/bad' could not be computed" in caplog.text


def test_none_records_nothing_and_a_function_that_gives_nothing_else_is_named(caplog):
    recorded = Recorded()
    recorded.add("even", osc.every(1), lambda s: None if s["step"] % 2 else {"a": s["step"], "b": None})
    recorded.add("mean", osc.at(4), measurements.window(lambda s: None if s["step"] == 4 else s["step"]))
    recorded.add("forgot", osc.every(1), lambda s: None)
    assert [recorded.scope.record(step, {}) for step in (1, 2, 3)] == [None, {"even": {"a": 2}}, None]
    recorded.scope.record(4, {})
    recorded.scope.finish()
    assert {name: recorded.series(name) for name in recorded.store} == {"even/a": {2: 2, 4: 4}, "mean": {4: 2}}
    assert "only ever returned None. Does a function lack a return? ['forgot']" in caplog.text
    with pytest.raises(TypeError, match="'x' is a NoneType"):
        recorded.memory.report(5, "x", None)


def cycle():
    value = {}
    value["again"] = value
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "'m' is a object, which cannot be stored"),
        (1j, "complex"),
        (np.ones(2, complex), "dtype complex128"),
        ([[1], [1, 2]], "ragged"),
        ([1, "a"], "list holding a str"),
        ([None], "list holding a NoneType"),
        (2**70, "64 bits"),
        ("\ud800", "not valid Unicode"),
        (np.zeros(2**20 + 1), "limit is 1,048,576"),
        ({"a/b": 1, "a": {"b": 2}}, "both flatten to 'm/a/b'"),
        ({1: 1, "1": 2}, "both flatten to 'm/1'"),
        ({(1, 2): 1}, "key in 'm' must be a string"),
        (cycle(), "more than 32 deep"),
        (osc.Histogram([1, 2], [0, 1]), r"n \+ 1 edges"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_cannot_be_stored_is_refused(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stored(value)


@pytest.mark.parametrize(("first", "second"), [("a/b", "a"), ("a", "a/b")])
def test_names_that_flatten_to_one_are_refused_across_steps(first, second):
    recorded = Recorded()
    recorded.add(first, osc.at(1), lambda s: {"b": 1} if first == "a" else 1)
    recorded.add(second, osc.at(2), lambda s: {"b": 2} if second == "a" else 2)
    recorded.scope.record(1, {})
    with pytest.raises(ValueError, match=f"'{first}' and '{second}' both flatten to 'a/b'"):
        recorded.scope.record(2, {})
    assert recorded.series("a/b") == {1: 1}


def test_configs_become_plain_data():
    @dataclasses.dataclass
    class Model:
        widths: tuple = (np.int64(1), 2)
        dtype: type = np.float32

    mode = enum.Enum("Mode", ["FAST"]).FAST
    config = argparse.Namespace(model=Model(), path=pathlib.PurePosixPath("a/b"), mode=mode, seed=None)
    expected = {"model": {"widths": [1, 2], "dtype": "float32"}, "path": "a/b", "mode": "FAST", "seed": None}
    assert osc.plain_data(config) == expected


def test_a_histogram_that_the_first_release_pickled_still_loads():
    state = pickle.dumps({"counts": [1], "edges": [0, 1], "nonfinite": 0, "mean": None, "std": None}, 0)[:-1]
    assert pickle.loads(b"coscilloscope._histogram\nHistogram\n)\x81" + state + b"b.") == osc.Histogram([1], [0, 1])


def test_the_helpers_for_reporters_take_numpy_scalars():
    assert osc.encode_value([np.float32("nan"), np.int8(2)]) == [{"$float": "NaN"}, 2]
    assert osc.summarize_value(np.float32(0.5)) == {"": 0.5}
