import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import reporters
from tests.real_world import same_everywhere as ways
from tests.support import descend


@pytest.mark.slow
@pytest.mark.oldest
def test_every_adapter_records_the_same_series():
    environment = os.environ | {"KERAS_BACKEND": "jax", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-m", ways.__name__, "keras-jax.jsonl"], env=environment, check=True, timeout=300)
    trainers = {
        "keras-tensorflow": ways.with_keras,
        "tensorflow": ways.with_tensorflow,
        "jax": functools.partial(ways.with_jax, loop="instrument"),
        "scan": functools.partial(ways.with_jax, loop="scan"),
    }
    shared = ways.definitions()
    for name, train in trainers.items():
        with reporters.JSONReporter(f"{name}.jsonl") as reporter:
            train(shared.copy(reporter=reporter))

    truth = descend(ways.W, ways.XS, ways.YS)
    expected = {
        "loss": {step: truth["loss"][step] for step in range(2, 13, 2)},
        "mean_loss": {step: np.mean([truth["loss"][step - back] for back in range(4)]) for step in (4, 8, 12)},
        f"grad_norm/{ways.PATH}": {step: truth["grad_norm"][step] for step in (3, 6, 9, 12)},
        "weight_norm": {step: truth["weight_norm"][step] for step in (5, 12)},
        "on_host": {7: truth["loss"][7]},
    }
    for name in ("keras-jax", *trainers):
        run = reporters.read_run(f"{name}.jsonl")
        assert set(run.names) == set(expected), name
        for key, points in expected.items():
            assert dict(zip(*run.series(key), strict=True)) == pytest.approx(points, rel=1e-5), (name, key)
