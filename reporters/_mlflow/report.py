"""Makes the report of a run that `auto` recorded, in a process of its own, so that no failure there ends the feeder."""

import io
import os
import sys
from pathlib import Path

from reporters._common.params import Params, flatten
from reporters._common.processes import start_python

_MAX_SECONDS = 300


def wants_report(params: Params) -> bool:
    return flatten(params).get("environment/recorded_by") == "oscilloscope.auto"


def report_of(log: Path) -> bytes:
    """Returns the page, or raises RuntimeError with the reason."""
    import subprocess

    with start_python(__name__, variables={}, piped=True) as process:
        try:
            output = process.communicate(os.fsencode(log), _MAX_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            raise RuntimeError(f"it took over {_MAX_SECONDS} s") from None
    # What comes before was printed while Python started.
    _, started, result = output.partition(b"\0")
    if process.returncode:
        is_told = started and process.returncode > 0
        raise RuntimeError(result.decode(errors="replace") if is_told else f"it ended with {process.returncode}")
    return result


def main() -> None:
    page = io.BytesIO()
    try:
        from reporters._log.reader import LogReader
        from reporters._views.curves import Comparison
        from reporters._views.report.page import write_report

        write_report(page, Comparison([LogReader(os.fsdecode(sys.stdin.buffer.read()))]))
        result, status = page.getvalue(), 0
    except Exception as error:
        result, status = repr(error).encode(errors="replace"), 1
    sys.stdout.flush()
    sys.stdout.buffer.write(b"\0" + result)
    sys.exit(status)
