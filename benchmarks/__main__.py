"""Runs the named benchmarks, or all, each in a process of its own, and prints one Markdown table."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = [
    ("stores", {}),
    ("jax_loops", {}),
    ("inside", {}),
    ("tensorflow_loops", {}),
    ("keras_fit", {"KERAS_BACKEND": "tensorflow"}),
    ("keras_fit", {"KERAS_BACKEND": "jax"}),
    ("keras_inside", {"KERAS_BACKEND": "tensorflow"}),
    ("keras_inside", {"KERAS_BACKEND": "jax"}),
    ("keras_peers", {"KERAS_BACKEND": "tensorflow"}),
    ("auto_loops", {"KERAS_BACKEND": "tensorflow"}),
    ("auto_loops", {"KERAS_BACKEND": "jax"}),
    ("replay", {"KERAS_BACKEND": "tensorflow"}),
    ("replay", {"KERAS_BACKEND": "jax"}),
    ("host_loop", {}),
    ("scaling", {}),
    ("reading", {}),
    ("report", {}),
    ("release", {}),
]

if unknown := set(sys.argv[1:]) - dict(RUNS).keys():
    sys.exit(f"There is no benchmark {sorted(unknown)}. Choose from {list(dict(RUNS))}.")
print("| Figure | Median ratio | 95% interval | Pairs | Target | Note |\n|---|---|---|---|---|---|", flush=True)
for name, settings in RUNS:
    if name in (sys.argv[1:] or [name]):
        environment = os.environ | settings | {"PYTHONPATH": str(Path(__file__).parents[1])}
        # The frameworks' chatter is shown only if a benchmark fails. MLflow writes under the working directory.
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", f"benchmarks.{name}"]
            result = subprocess.run(command, env=environment, cwd=scratch, stderr=subprocess.PIPE, text=True)
        if result.returncode:
            sys.exit(result.stderr)
