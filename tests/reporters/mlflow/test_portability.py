"""What Windows and macOS lack or forbid, taken away on this system. It is no substitute for running there."""

from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.processes import run_script
from tests.reporters.mlflow.reading import pairs

pytestmark = pytest.mark.slow

# Python runs this at start-up, in the feeding process too.
_RESTRICTIONS = """
import os, signal, socket, psutil
del os.set_blocking, os.setpriority, signal.SIGHUP, socket.SO_PASSCRED, psutil.Process.io_counters
unlink = os.unlink

def unlink_unless_open(path, **options):
    if str(path).endswith(".draft"):
        if any(file.path.endswith(".draft") for file in psutil.Process().open_files()):
            raise OSError(f"{path} is open")
        open("removed", "w").close()
    unlink(path, **options)

os.unlink = unlink_unless_open
"""


def test_a_new_store_is_fed_without_the_calls_that_only_linux_has(tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(_RESTRICTIONS)
    source = """
        with reporters.start_run(tracking_uri="sqlite:///mlflow.db") as run:
            run.report(1, "loss", 0.5)
            run.log_artifact("site/sitecustomize.py")
        print(run.mlflow_run_id)
    """
    code, output, errors = run_script(source, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (code, "WARNING" in errors, Path("removed").exists()) == (0, False, True), errors
    uri, run_id = f"sqlite:///{tmp_path}/mlflow.db", output.strip()
    assert pairs(uri, run_id) == [(1, 0.5)]
    assert "sitecustomize.py" in [file.path for file in MlflowClient(uri).list_artifacts(run_id)]


def test_a_colon_is_respelled_on_windows():
    source = """
        import reporters._mlflow
        os.name = "nt"
        from reporters._mlflow.keys import KeyMapper
        os.name = "posix"
        print(KeyMapper().key_for("dense/kernel:0").rpartition("-")[0])
    """
    assert run_script(source)[:2] == (0, "dense/kernel_0\n")
