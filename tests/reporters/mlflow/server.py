"""A real `mlflow server` on loopback, and quick copies of an empty store."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import filelock

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def empty_store(tmp_path_factory, file):
    """Puts an empty SQLite store at `file` and returns its URI. The schema is built once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    template = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "empty-store" / "mlflow.db"
    template.parent.mkdir(exist_ok=True)
    with filelock.FileLock(f"{template}.lock"):
        if not template.exists():
            script = "import mlflow; mlflow.MlflowClient('sqlite:///mlflow.db').search_experiments()"
            subprocess.run([sys.executable, "-c", script], cwd=template.parent, check=True, capture_output=True)
    shutil.copy(template, file)
    return f"sqlite:///{Path(file).absolute()}"


@contextlib.contextmanager
def mlflow_server(directory, store_uri=None):
    """Yields the URL of a server whose artifacts, output and (unless `store_uri` is given) store are in `directory`."""
    directory, port = Path(directory), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", store_uri] if store_uri else []
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    with open(directory / "server.log", "wb") as output:
        server = subprocess.Popen(
            command, cwd=directory, env=os.environ | settings, stdout=output, stderr=output, process_group=0
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 240
        while not _answers(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"mlflow server did not start:\n{(directory / 'server.log').read_text()}")
            time.sleep(0.25)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url):
    try:
        with _OPENER.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
