"""Which measurements count as readers of activations, without being called."""

import functools
import types

import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters._tap_readers import TapReaders, keys_of
from oscilloscope.adapters._tracing_driver import TracingDriver

VALUES, GRADS = {"activations"}, {"activation_grads"}
settings = types.SimpleNamespace(key="activation_grads/head", other="activations")


def read(state, key="activations"):
    return {"largest": state[key]}


def stores(state):
    result = {}
    result["activations"] = state["loss"]
    return result


def keys(function, **static_state):
    scope = osc.MetricCallback(static_state)
    scope.add_measurement("one", osc.every(1), function)
    return keys_of(TapReaders(TracingDriver(scope, 0)).of_plan(None, False).registered)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (measurements.norm("activation_grads"), GRADS),
        (measurements.histogram("activations/head"), VALUES),
        (measurements.dead_units(window=True), VALUES),
        (lambda state: {"mean": state["activations"]["head"].mean()}, VALUES),
        (lambda state: {name: state[f"activations/{name}"] for name in "ab"}, VALUES),
        (lambda state: {key: state[key] for key in ("activations", "activation_grads")}, VALUES | GRADS),
        (lambda state: state.get("activations"), VALUES),
        (lambda state: {"n": len(state.get("activations", {})), "m": 1} | {state["step"]: 1}, VALUES),
        (lambda state: {"mean": read(state, "activation_grads", *())}, VALUES | GRADS),
        (lambda state: [state[key] for key in {"a": "activations"}.values()], VALUES),
        (lambda state: state[settings.key], GRADS),
        (lambda state: read(state), VALUES),
        (functools.partial(lambda key, state: state[key], "activation_grads"), GRADS),
        (measurements.norm("grads"), set()),
        (measurements.dead_units("params"), set()),
        (measurements.histogram("grads"), set()),
        (lambda state: {"activations": state["model"](state["batch"])}, set()),
        (lambda state: {"activations": state["loss"], "loss": state["loss"]}, set()),
        (lambda state: {"activations": 1}, set()),
        (stores, set()),
    ],
)
def test_a_reader_is_one_that_reads_the_key_and_not_one_that_writes_it(function, expected):
    assert keys(function) == expected


def test_an_entry_of_the_static_state_is_not_captured():
    assert keys(read, activations={}) == set()
