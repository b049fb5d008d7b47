import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import public_api

pytestmark = pytest.mark.slow

WITHOUT_EXTRAS = """
import sys
for name in ("jax", "keras", "tensorflow", "mlflow", "pandas", "matplotlib", "sklearn"):
    sys.modules[name] = None
"""


def run(code):
    Path("script.py").write_text(code)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_public_signatures_are_those_on_record():
    assert public_api.listing() == public_api.LISTING.read_text().splitlines()


def test_the_core_and_an_adapter_work_beside_a_users_own_modules():
    for name in ("reporters", "measurements"):
        Path(f"{name}.py").write_text("raise SystemExit('mine')")
    code = """
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument
scope = osc.MetricCallback()
scope.add_measurement("a", osc.at_end(), lambda s: s["x"])
instrument(lambda carry, batch: (carry, {"x": carry + batch}), scope)(1, 2)
print(scope.finish()["a"])
"""
    assert run(code) == "3\n"


def test_a_missing_framework_names_its_extra():
    code = """
import importlib
for name in ("jax", "keras", "tensorflow"):
    try:
        importlib.import_module(f"oscilloscope.adapters.{name}")
    except ModuleNotFoundError as error:
        print(str(error).split()[-1])
"""
    assert run(WITHOUT_EXTRAS + code).split() == ["'.[jax]'.", "'.[keras]'.", "'.[tensorflow]'."]
