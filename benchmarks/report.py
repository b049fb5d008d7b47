"""The size of the report of a run with 1,000 series and 20,000 records, and how soon Chromium shows it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import orjson

from benchmarks import harness
from tests.cli.browser import open_page

QUANTITIES = ("grad_norm", "param_norm", "update_ratio", "activation_rms")
# Notes the time of the frame after the one in which a curve is first painted.
_WATCH = """
new MutationObserver((_, observer) => {
  if (!document.querySelector(".scatterlayer path.js-line")) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => (window.firstChart = performance.now())));
}).observe(document, {childList: true, subtree: true});
"""


def write_log(path: Path, records: int) -> None:
    """Writes every series on every step. The values are float32 noise, which neither thins nor compresses well."""
    names = ["loss", "val/loss", "val/accuracy", "learning_rate"]
    names += [f"{quantity}/block_{layer}/kernel" for quantity in QUANTITIES for layer in range(249)]
    random = np.random.default_rng(0)
    with open(path, "wb") as file:
        file.write(b'{"kind":"start","time":0,"format":1}\n')
        for step in range(1, records + 1):
            values = (random.lognormal(0, 0.3, len(names)) * step**-0.3).astype(np.float32).tolist()
            record = {"kind": "values", "time": step / 3, "step": step, "values": dict(zip(names, values, strict=True))}
            file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
        file.write(b'{"kind":"end","time":1e4,"status":"finished"}\n')


def seconds_to_first_chart(report: Path) -> float:
    """Opens the file in a new browser, and returns the time since the navigation began."""
    with open_page() as page:
        page.add_init_script(_WATCH)
        page.goto(report.absolute().as_uri(), wait_until="commit")
        return float(page.wait_for_function("() => window.firstChart").json_value()) / 1000


def main() -> None:
    log, report, records = Path("log.jsonl"), Path("report.html"), harness.scaled(20_000)
    write_log(log, records)
    subprocess.run([sys.executable, "-m", "oscilloscope", "report", log], stdout=subprocess.DEVNULL, check=True)
    label = f"The report of 1,000 series × {records:,} records"
    harness.report(f"{label}: megabytes", [report.stat().st_size / 1e6], at_most=15)
    times = [seconds_to_first_chart(report) for _ in range(7)]
    harness.report(f"{label}: seconds to the first chart", times, at_most=3)


if __name__ == "__main__":
    main()
