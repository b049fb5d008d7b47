"""Keys that reach into a state entry."""

import collections
import types

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests import loops
from tests.support import Recorded

Pair = collections.namedtuple("Pair", ["count", "mu"])
STATE = {
    "outputs": ({"accuracy": 0.5}, [1.0, 2.0]),
    "opt_state": osc.lazy(lambda: (Pair(7, {"w": 3.0}),)),
    "model": types.SimpleNamespace(head=types.SimpleNamespace(bias=4.0), _hidden=1.0),
    "params": {"dense/kernel": np.float32([3]), "dense/bias": np.float32([4]), "dense_1/bias": np.float32([9])},
    "a": {"b": 1.0, "items": 5.0},
    "a/b": 2.0,
    "loss": np.float32(1),
}


def read(measurement):
    scope = osc.MetricCallback({"static": {"x": 6.0}})
    scope.add_measurement("m", osc.every(1), measurement)
    return scope.measure(1, STATE)["m"]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("outputs/0/accuracy", 0.5),
        ("outputs/1/1", 2),
        ("outputs/accuracy", 0.5),
        ("opt_state/0/count", 7),
        ("opt_state/0/mu/w", 3),
        ("model/head/bias", 4),
        ("params/dense/bias", 4),
        ("a/b", 2),
        ("a/items", 5),
        ("static/x", 6),
    ],
)
def test_a_key_is_a_path(key, expected):
    assert read(measurements.value(key)) == expected
    assert read(lambda state: key in state)


def test_a_path_that_ends_inside_flat_names_gives_the_arrays_below_it():
    assert read(measurements.norm("params/dense")) == pytest.approx(5)
    assert dict(read(measurements.norm("params/dense", per_layer=True))) == {"kernel": 3, "bias": 4}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("outputs/0/acuracy", "in 'outputs', there is no 'acuracy'. Did you mean 'accuracy'"),
        ("outputs/2", "there is no '2'"),
        ("outputs/index", "there is no 'index'"),
        ("loss/mean", "a float32 has no 'mean'"),
        ("model/_hidden", "has no '_hidden'"),
        ("nothing/x", "is not in the state"),
    ],
)
def test_a_path_that_leads_nowhere_says_where_it_ends(key, message):
    with pytest.raises(KeyError, match=message):
        read(measurements.value(key))
    assert read(lambda state: state.get(key, -1)) == -1


@pytest.mark.parametrize("loop", loops.LOOPS)
def test_it_works_under_every_adapter(loop):
    def by_path(state):
        [path] = osc.arrays.leaves(state["grads"])
        return measurements.norm(f"grads/{path}")(state)

    recorded = Recorded()
    recorded.add("norm", osc.at(3), by_path, compiled=True)
    loop(recorded.scope, 4)
    assert recorded.series("norm") == pytest.approx({3: loops.weight(2)}, rel=1e-5)
