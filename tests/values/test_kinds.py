"""What every kind of value must do. A kind without a row here fails."""

import json
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from oscilloscope._values.kinds import KINDS, kind_of
from tests.support import Recorded


class Case(NamedTuple):
    """`make` builds the value from the array [1, 3], and `stored` is its JSON as docs/run-format.md gives it."""

    make: Any
    on_host: Any
    stored: Any
    summary: dict
    too_large: Any


def floats(*numbers):
    return {"$array": list(numbers), "dtype": "float32", "shape": [len(numbers)]}


ONE_THREE = np.float32([1, 3])
CASES = {
    "NumberKind": Case(lambda x: -np.inf, -np.inf, {"$float": "-Infinity"}, {"": -np.inf}, 2**64),
    "TextKind": Case(lambda x: "$text <b>", "$text <b>", "$text <b>", {}, "a" * (2**20 + 1)),
    "ArrayKind": Case(lambda x: x, ONE_THREE, floats(1, 3), {"0": 1, "1": 3}, np.zeros(2**20 + 1)),
    "HistogramKind": Case(
        lambda x: osc.Histogram(x[:1], x, 2, np.nan),
        osc.Histogram(ONE_THREE[:1], ONE_THREE, 2, np.nan),
        {
            "$histogram": {
                "counts": floats(1),
                "edges": floats(1, 3),
                "nonfinite": 2,
                "mean": {"$float": "NaN"},
                "std": None,
            }
        },
        {"count": 1, "nonfinite": 2, "min": 1, "max": 3, "mean": np.nan},
        osc.Histogram(np.zeros(2**20), np.zeros(2**20 + 1)),
    ),
    "ImageKind": Case(
        lambda x: osc.Image(x[None] / 5, "<b>"),
        osc.Image(np.uint8([[51, 153]]), "<b>"),
        {"$image": {"file": mock.ANY, "shape": [1, 2], "caption": "<b>"}},
        {},
        osc.Image(np.broadcast_to(np.uint8(0), (2**13, 2**12 + 1))),
    ),
    "AudioKind": Case(
        lambda x: osc.Audio(x / 4, 8000),
        osc.Audio(np.float32([0.25, 0.75]), 8000),
        {"$audio": {"file": mock.ANY, "shape": [2], "rate": 8000}},
        {},
        osc.Audio(np.broadcast_to(0.0, 2**25 + 1), 8000),
    ),
    "TableKind": Case(
        lambda x: osc.Table({"x": x, "$text": ["a", np.nan]}),
        osc.Table({"x": [1.0, 3.0], "$text": ["a", np.nan]}),
        {"$table": {"file": mock.ANY, "shape": [2, 2], "chart": None}},
        {},
        osc.Table({"a": np.zeros(2**19 + 1), "b": np.zeros(2**19 + 1)}),
    ),
}
pytestmark = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: type(kind).__name__)


@pytest.fixture
def case(kind):
    return CASES[type(kind).__name__]


def assert_same(value, expected):
    assert type(value) is type(expected)
    assert np.array_equal(value, expected) if isinstance(value, np.ndarray) else value == expected


def test_it_is_recognised_and_checked(kind, case):
    assert kind_of(case.make(ONE_THREE)) is kind
    with pytest.raises(ValueError, match="The value of 'name'"):
        Recorded().memory.report(1, "name", case.too_large)


def test_it_is_stored_in_the_documented_form_and_read_back(case, tmp_path):
    with reporters.JSONReporter(tmp_path / "log.jsonl") as log:
        log.report(1, "name", case.make(ONE_THREE))
    records = [json.loads(line, parse_constant=pytest.fail) for line in log.path.read_text().splitlines()]
    [values] = [record["values"] for record in records if record["kind"] == "values"]
    assert values == {"name": case.stored}
    assert_same(osc.decode_value(values["name"], folder=tmp_path), case.on_host)
    assert_same(osc.decode_value(json.loads(json.dumps(osc.encode_value(case.on_host)))), case.on_host)
    assert len(reporters.read_run(log.path).series("name")[1]) == 1


def test_it_is_summarised(case):
    assert osc.summarize_value(case.on_host) == pytest.approx(case.summary, nan_ok=True)


def test_damaged_json_is_refused_and_a_users_key_is_no_tag(kind):
    if kind.tag is not None:
        with pytest.raises(ValueError, match="not an encoded value"):
            osc.decode_value({kind.tag: None})
    users = {kind.tag or "$": [1]}
    assert osc.decode_value(json.loads(json.dumps(osc.encode_value(users)))) == users


def assign(x):
    x[:] = 9


@pytest.mark.parametrize(
    "framework", ["numpy", pytest.param("jax.numpy", marks=[pytest.mark.slow, pytest.mark.oldest])]
)
def test_it_is_a_snapshot(case, framework):
    source, scope = pytest.importorskip(framework).array(ONE_THREE), osc.MetricCallback()
    scope.add_measurement("name", osc.every(1), lambda state: case.make(source))
    values = scope.measure(1, {})
    (assign if framework == "numpy" else type(source).delete)(source)
    assert_same(osc.Values.of(values)["name"], case.on_host)
