"""What needs a process of its own: the other backend, several devices, and the example."""

import os
import pathlib
import re
import subprocess
import sys

import keras
import numpy as np
import pytest

import reporters
from tests.adapters.keras.support import only_tensorflow

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parents[2]


def run(*arguments, backend=None, timeout=500):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["KERAS_BACKEND"] = backend or keras.config.backend()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
    return done.stdout


def run_tests(*arguments, **options):
    run("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp=child", *arguments, **options)


@only_tensorflow
@pytest.mark.oldest
@pytest.mark.timeout(1900)
def test_all_of_this_directory_on_jax(request):
    run_tests(HERE, "-m", request.config.option.markexpr, backend="jax", timeout=1800)


@only_tensorflow
def test_a_keras_that_is_too_old_is_named():
    program = """
import keras
keras.__version__ = "3.9.2"
try:
    import oscilloscope.adapters.keras
except ImportError as error:
    print(error)
"""
    assert "needs Keras 3.10 or later, but 3.9 is installed" in run("-c", program)


def test_data_parallelism():
    run_tests(HERE / "on_devices.py")


def test_the_example_records_the_same_three_ways():
    output = run(ROOT / "examples" / "keras_accumulation.py", "--epochs=3", "--output=out")
    whole, *others = (reporters.read_run(f"out/{name}") for name in ("whole", "optimizer", "train_step"))
    for name, steps in {"loss": range(5, 46, 5), "grad_norm": range(5, 46, 5), "test/accuracy": [20, 40, 45]}.items():
        for record in (whole, *others):
            assert list(record.series(name)[0]) == list(steps)
            np.testing.assert_allclose(record.series(name)[1], whole.series(name)[1], rtol=1e-4)
    accuracy = whole.series("test/accuracy")[1][-1]
    assert accuracy > 0.8
    assert re.findall(r"after loading (\S+)", output) == [f"{accuracy:.4f}"] * 3
