import itertools

import numpy as np
import pytest

from tests.real_world.examples.running import run_example
from tests.support import Recorded

pytestmark = pytest.mark.slow


def losses(weights, xs, ys, rates):
    hidden, output = (w.astype(np.float64) for w in weights.values())
    for x, y, rate in zip(xs, ys, rates, strict=True):
        active = np.maximum(x @ hidden, 0)
        scores = active @ output
        scores -= scores.max(axis=1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        yield -scores[np.arange(len(y)), y].mean()
        error = (np.exp(scores) - np.eye(10)[y]) / len(y)
        hidden, output = hidden - rate * x.T @ (error @ output.T * (active > 0)), output - rate * active.T @ error


@pytest.mark.parametrize("fault", ["batch", "rate"])
@pytest.mark.parametrize("framework", ["jax", "tensorflow", "keras"])
def test_the_report_names_the_step_and_shows_the_fifty_before(framework, fault):
    import catch_a_fault

    recorded = Recorded()
    catch_a_fault.watch(recorded.memory, framework, fault, 137, 600)
    event = recorded.memory.events[0]
    assert (event["step"], event["details"]["first_step"]) == (137, 137)
    blamed = {layer.split("/")[0] for layer in event["details"]["layers"]}
    assert blamed == ({"update_norm"} if fault == "rate" else {"update_norm", "grad_norm"})
    expected = list(itertools.islice(losses(*catch_a_fault.plan(fault, 137, 600)), 86, 137))
    np.testing.assert_allclose([recorded.series("loss")[step] for step in range(87, 138)], expected, rtol=1e-3)
    assert min(recorded.steps("loss")) == 87
    assert max(recorded.steps("loss")) <= 137 + 256


def test_a_healthy_run_is_silent():
    printed, run = run_example("catch_a_fault.py", "--fault=none", "--steps=5000", "--nomlflow")
    assert "No alarm fired." in printed and run.diagnose() == []
    assert list(run.series("loss")[0]) == list(range(100, 5001, 100))
