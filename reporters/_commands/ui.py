"""`oscilloscope ui`."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import orjson

from reporters._commands.runs import open_run
from reporters._common.credentials import public_uri, scrubbed
from reporters._common.text import escaped
from reporters._mlflow.receipt import link_to, receipt_for
from reporters._mlflow.remote_run import DIRECTORY_TAG
from reporters._mlflow.saved_view import EXPERIMENTS_PAGE, page_of, run_page, view_tag, view_text
from reporters._mlflow.settings import require_mlflow, served_artifacts, sqlite_file, store_for_sync

_HOST = "127.0.0.1"
_PORTS = range(5000, 5100)
_MAX_START_SECONDS = 600
# Background jobs would take a dozen more processes, and the other two reach out to the internet.
_SERVER_DEFAULTS = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run whose store to open, and whose charts to link to")
    parser.add_argument("--tracking-uri", metavar="URI", help="the store; default: the one MLflow itself would use")
    parser.add_argument("--port", type=int, help="default: the first free one from 5000; 0: any free one")


def run(arguments: argparse.Namespace) -> None:
    """Start MLflow's dashboard on 127.0.0.1, until Ctrl-C."""
    log = None if arguments.run is None else open_run(arguments.run)
    if log is not None and log.mlflow_run_id is None:
        raise ValueError(f"{arguments.run} is not in MLflow yet. Deliver it with oscilloscope sync.")
    store = store_for_sync(arguments.tracking_uri, log.tracking_uri if log else None)
    if store.startswith(("http:", "https:", "databricks")):
        name = public_uri(store)
        page = receipt_for(log.path, name).page if log else None
        print(escaped(f"That store is a server, and has its own dashboard: {(page and link_to(name, page)) or name}"))
        return
    place = sqlite_file(store) or (Path(store) if os.path.isabs(store) else None)
    if place is not None and not place.exists():
        raise FileNotFoundError(f"There is no MLflow store at {place}. Name a run, or give --tracking-uri.")
    require_mlflow("The dashboard")
    port = _free_port(arguments.port)
    print(escaped(f"Starting MLflow's dashboard on {public_uri(store)} ..."), flush=True)
    with contextlib.suppress(KeyboardInterrupt), _stopped_by_signals():
        _serve(store, port, log.mlflow_run_id if log else None)


def _free_port(wanted: int | None) -> int:
    if wanted is not None and not 0 <= wanted < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, not {wanted}.")
    for port in _PORTS if wanted is None else [wanted]:
        try:
            with socket.create_server((_HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            reason = os.strerror(error.errno or 0)
    raise OSError(f"Port {port} cannot be used: {reason}. Choose another with --port.")


@contextlib.contextmanager
def _stopped_by_signals() -> Iterator[None]:
    """Makes `kill` and a closed terminal act as Ctrl-C does, so that no server is left behind."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) == signal.SIG_DFL}
    for number in previous:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _serve(store: str, port: int, run_id: str | None) -> None:
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    # The store goes through the environment, since anyone can read a command line.
    environment = _SERVER_DEFAULTS | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": store}
    if artifacts := served_artifacts(store):  # Beside the store, from whichever folder this is started.
        environment["MLFLOW_ARTIFACTS_DESTINATION"] = artifacts
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + _MAX_START_SECONDS
            while server.poll() is None and _request(port, "/health") is None:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"MLflow's server has not answered in {_MAX_START_SECONDS} s.")
                time.sleep(0.25)
            if server.poll() is None:
                charts, *details = (f"http://{_HOST}:{port}/{page}" for page in _pages_of(port, run_id))
                print(f"The dashboard is at {charts}", *(f"The run's own page is {link}" for link in details), sep="\n")
                print("Press Ctrl-C to stop it.", flush=True)
            server.wait()
        finally:
            _stop(server)
        output.seek(0)
        last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise ChildProcessError(f"MLflow's server ended with status {server.returncode}: {scrubbed(last_line, store)}")


def _request(port: int, path: str, data: object = None) -> bytes | None:
    """Returns the server's answer, or None if it gives none or an error. With `data` the request is a POST."""
    import http.client

    try:
        with contextlib.closing(http.client.HTTPConnection(_HOST, port, timeout=30)) as connection:
            if data is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, orjson.dumps(data), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.read() if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


def _api(port: int, path: str, data: object = None) -> Any:
    answer = _request(port, f"/api/2.0/mlflow/{path}", data)
    return {} if answer is None else orjson.loads(answer)


def _latest_run(port: int) -> Any:
    experiments = _api(port, "experiments/search", {"max_results": 1000}).get("experiments", [])
    query = {"experiment_ids": [x["experiment_id"] for x in experiments], "max_results": 1}
    return next(iter(_api(port, "runs/search", query).get("runs", [])), None) if experiments else None


def _pages_of(port: int, run_id: str | None) -> list[str]:
    """Returns the charts and the overview of a run, by default the latest. One of ours that lacks its view gets one."""
    held = _latest_run(port) if run_id is None else _api(port, f"runs/get?run_id={quote(run_id)}").get("run")
    if held is None:
        return [EXPERIMENTS_PAGE]
    info, data = held["info"], held.get("data", {})
    experiment, run_id = info["experiment_id"], str(info["run_id"])
    tag = view_tag(run_id, int(info.get("start_time", 0)))
    tags = _api(port, f"experiments/get?experiment_id={quote(experiment)}").get("experiment", {}).get("tags", [])
    has_view = any(x["key"] == tag for x in tags)
    if not has_view and any(x["key"] == DIRECTORY_TAG for x in data.get("tags", [])):
        text = view_text(run_id, sorted(x["key"] for x in data.get("metrics", [])), {})
        fields = {"experiment_id": experiment, "key": tag, "value": text}
        has_view = bool(text and _request(port, "/api/2.0/mlflow/experiments/set-experiment-tag", fields))
    return [page_of(experiment, run_id, tag if has_view else None), run_page(experiment, run_id)]


def _stop(server: "subprocess.Popen[bytes]") -> None:
    """Ends the server and its workers."""
    import psutil

    processes = []
    if server.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)
        _, processes = psutil.wait_procs(processes, timeout=5)
    server.wait()
