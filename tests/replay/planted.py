"""A regression whose faults are planted at a known step, row, layer and line, and what a replay has to say of each."""

import inspect
from pathlib import Path

import numpy as np

import measurements
import oscilloscope as osc
import reporters

STEP, ROW, STEPS, BATCH = 57, 5, 64, 16
RATE, HIGH_RATE = 0.02, 3.0
FAULTS = ("nan_input", "log", "sqrt", "overflow", "label", "rate")
# The first column of the inputs is no feature. It is 1, but for the row that sets a fault off.
_FLAGS = {"log": 0.0, "sqrt": 0.0, "overflow": 1e9}


def data(fault, steps=STEPS, step=STEP):
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(steps, BATCH, 5)).astype(np.float32)
    ys = (xs[..., 1:2] - xs[..., 2:3] + 0.3 * rng.normal(size=(steps, BATCH, 1))).astype(np.float32)
    xs[..., 0] = 1
    xs[step - 1, ROW, 0] = _FLAGS.get(fault, 1)
    if fault == "nan_input":
        xs[step - 1, ROW, 3] = np.nan
    if fault == "label":
        ys[step - 1, ROW] = 30
    return xs, ys


def gate(fault, h, flag, ops, cast):
    """What the middle layer does. `ops` is a module like NumPy."""
    if fault == "log":
        return h + ops.log(flag)  # At this line: log.
    if fault == "sqrt":
        return h + 0.1 * ops.sqrt(flag * (1 + h * h))  # At this line: sqrt.
    if fault == "overflow":
        return cast(cast(h * flag, "float16"), "float32")  # At this line: overflow.
    return h


def line_of(marker, file=None):
    file = Path(file or inspect.stack()[1].filename)
    [number] = (i for i, text in enumerate(file.read_text().splitlines(), 1) if f"At this line: {marker}." in text)
    return f"{file}:{number}"


def armed(run, fault=None, replay=True, **options):
    scope = osc.MetricCallback(reporter=run)
    scope.add_measurement("loss", osc.every(10), measurements.value("loss"))
    condition = osc.alarms.spike() if fault in ("label", "rate") else osc.alarms.nonfinite()
    scope.add_alarm("loss", condition, replay=replay, **options)
    return scope


def replayed(train, fault=None, **options):
    """Runs `train(scope)`, and returns the one replay event as a dict of its details and its step."""
    with reporters.start_run("run", mlflow=False) as run:
        scope = armed(run, fault, **options)
        train(scope)
        scope.finish()
    [event] = (x for x in reporters.read_run("run").events if x["name"] == "replay/loss")
    return {"step": event["step"], **event["details"], "told": " ".join(event["details"]["story"])}


def assert_found(found, fault, first, middle, last):
    """The last three are the paths of the layers."""
    print(*found["story"], sep="\n")
    assert (found["step"], found["reproduced"], found["incident"]) == (STEP, True, f"incidents/{STEP}")
    assert found["examples"] == ([] if fault == "rate" else [ROW])
    assert "could not" not in found["told"]
    if fault in _FLAGS:
        assert found["operation"].lower() == {"overflow": "cast"}.get(fault, fault)
        assert found["source"] == line_of(fault, __file__)
        assert (found["layer"], found["direction"]) == (middle, "backward" if fault == "sqrt" else "forward")
        assert ("overflows float16" in found["told"]) == (fault == "overflow")
    elif fault == "nan_input":
        assert (found["layer"], found["direction"]) == (first, "forward")
        assert "already holds a NaN when the step begins" in found["told"]
    elif fault == "label":
        assert (found["layer"], found["direction"], found["operation"]) == (last, "backward", None)
    else:
        assert f"The learning rate went from {RATE} to 3 on that step." in found["told"]
        assert found["layer"] is None
