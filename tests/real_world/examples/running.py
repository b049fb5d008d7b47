import subprocess
import sys
from pathlib import Path

import reporters

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(name, *flags):
    """Runs an example as a user would. Returns what it printed, and the run that it names on its last line."""
    result = subprocess.run([sys.executable, EXAMPLES / name, *flags], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout, reporters.read_run(result.stdout.splitlines()[-1].removeprefix("run: "))
