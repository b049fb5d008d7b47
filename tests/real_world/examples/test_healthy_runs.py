"""The default spike alarm has nothing to say about any step of these examples."""

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.cli import _digits
from tests.support import Recorded


def watching_the_loss():
    recorded = Recorded()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    recorded.scope.add_alarm("loss", osc.alarms.spike())
    return recorded


@pytest.mark.slow
def test_the_demo():
    def extend(session):
        session.scope.add_measurement("each_loss", osc.every(1), measurements.value("loss"))
        session.scope.add_alarm("each_loss", osc.alarms.spike())

    with reporters.start_run("run", mlflow=False):
        _digits.LOOPS["numpy"](extend, _digits.initial_weights(), *_digits.load().batches(2000), 0.03)
    log = reporters.read_run("run")
    assert (len(log.series("each_loss")[0]), log.events) == (2000, [])


@pytest.mark.slow
def test_the_sparse_embedding():
    import sparse_embedding

    rng, trained, recorded = np.random.default_rng(0), Recorded(), watching_the_loss()
    start, truth = rng.normal(size=(2, 10_000, 16)).astype("float32")
    batches = [(ids, truth[ids]) for ids in rng.zipf(1.5, (500, 64)) % 10_000]
    sparse_embedding.train(start, batches, 0.05, trained.memory, interval=1)
    for step, loss in trained.series("loss").items():
        recorded.scope.record(step, {"loss": loss})
    recorded.scope.finish()
    assert (len(recorded.steps("loss")), recorded.memory.events) == (500, [])
