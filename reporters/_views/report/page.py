"""Writes the page."""

import importlib.resources
import math
from collections.abc import Iterable
from typing import IO, Any

from reporters._common.patterns import as_patterns
from reporters._common.text import duration, escaped, event_details, short_text
from reporters._diagnosis.diagnosis import diagnose
from reporters._views.axis import Axis, first_captured, is_alarm
from reporters._views.curves import Comparison
from reporters._views.params import differing, keys_of, param_text, params_of
from reporters._views.report.cards import SECTIONS, Cards
from reporters._views.report.packing import Chunks, packed
from reporters._views.report.reduce import Data
from reporters._views.scores import Scoring
from reporters._views.series import check_smoothing

MEDIA_MEGABYTES = 6.0
_SCRIPTS = ("data.js", "chart.js", "curves.js", "heatmaps.js", "media.js", "tables.js", "findings.js", "page.js")
_MOST_EVENTS = 500
_MOST_SCORES = 6
_MOST_DIAGNOSED = 200


def _asset(name: str) -> bytes:
    return (importlib.resources.files(__package__) / "assets" / name).read_bytes()


def _events(comparison: Comparison) -> list[Data]:
    """Returns the events of each run, or if there are too many, the first alarms and then the first of the others."""
    return [
        {
            "run": run,
            "name": event["name"],
            "isAlarm": is_alarm(event),
            "step": event["step"],
            "firstStep": first_captured(event),
            "x": event["x"],
            "x0": event["x0"],
            "details": event_details(event["details"]),
        }
        for run in range(len(comparison.runs))
        for event in sorted(comparison.events(run), key=lambda event: not is_alarm(event))[:_MOST_EVENTS]
    ]


def _diagnosis(comparison: Comparison, run: int) -> Data:
    diagnosis = diagnose(comparison.runs[run])

    def placed(items: list[Data]) -> list[Data]:
        texts = ({key: _storable(x) for key, x in item.items()} for item in items)
        return [item | {"x": item["step"] if type(comparison.axis) is Axis else None} for item in texts]

    return {
        "run": run,
        "findings": placed(diagnosis),
        "replays": placed(diagnosis.replays[:_MOST_EVENTS]),
        "verdict": diagnosis._verdict(),
        "gaps": _storable(diagnosis._gaps()),
        "hasFailed": bool(diagnosis.failed),
    }


def _storable(x: Any) -> Any:
    return list(map(_storable, x)) if isinstance(x, list) else escaped(x) if isinstance(x, str) else x


def _cell(text: str, value: object = None) -> list[object]:
    """Returns a cell's text, and the number that it sorts by if it has one."""
    return [text, float(value) if isinstance(value, int | float) and abs(value) < 1e308 else None]


def _tables(comparison: Comparison, scores: dict[str, dict[int, float]], value: str) -> Data:
    """Returns the table of runs, with the params that differ, and the params that do not."""
    params = params_of(comparison.runs)
    keys, shown = differing(params), list(scores.items())[:_MOST_SCORES]
    # These tell how a run was started, not what was tried.
    keys.sort(key=lambda key: key.startswith("environment/"))
    rows = []
    for index, (run, own) in enumerate(zip(comparison.runs, params, strict=True)):
        seconds = max(0, (run.updated or 0) - (run.started or 0))
        rows.append(
            [
                _cell(comparison.labels[index]),
                *(_cell(short_text(x[index]), x[index]) if index in x else _cell("") for _, x in shown),
                *(_cell(param_text(own[key]), own[key]) if key in own else _cell("") for key in keys),
                _cell(run.status),
                _cell("" if run.last_step is None else f"{run.last_step:,}", run.last_step),
                _cell(duration(seconds), seconds),
            ]
        )
    header = ["run", *(f"{value} {name}" for name, _ in shown), *keys, "status", "last step", "duration"]
    shared = [[key, param_text(params[0][key])] for key in keys_of(params) if key not in keys]
    return {"header": header, "rows": rows, "shared": shared}


def _heading(comparison: Comparison) -> tuple[str, list[str]]:
    runs, experiments = comparison.runs, {run.experiment for run in comparison.runs}
    experiment = experiments.pop() if len(experiments) == 1 else None
    if len(runs) == 1:
        title, facts = runs[0].name, [experiment or "", runs[0].status, f"{runs[0].last_step or 0:,} steps"]
    else:
        title, facts = experiment or f"{len(runs):,} runs", [f"{len(runs):,} runs" if experiment else ""]
    facts.append(f"mean and {comparison.band} of each group" * comparison.is_grouped)
    for count, what in (
        (sum(len(x.damaged_lines) for x in runs), "damaged lines"),
        (sum(x.dropped for x in runs), "dropped records"),
    ):
        facts.append(f"{count:,} {what}" if count else "")
    return title, list(filter(None, facts))


def write_report(
    file: IO[bytes],
    comparison: Comparison,
    scoring: Scoring | None = None,
    names: str | Iterable[str] | None = None,
    smoothing: float = 0.0,
    log_x: bool = False,
    log_y: bool = False,
    media_megabytes: float = MEDIA_MEGABYTES,
) -> None:
    """Writes the page. Nothing of the runs is in its markup: it is all in the chunks, and reaches the page as text."""
    from plotly.offline import get_plotlyjs

    check_smoothing(smoothing)
    if not 0 <= media_megabytes < math.inf:
        raise ValueError(f"The megabytes for media must be finite and not negative, not {media_megabytes}.")
    scoring, chunks = scoring or Scoring(), Chunks(file)
    cards = Cards(comparison, scoring, None if names is None else as_patterns(names), chunks, 1e6 * media_megabytes)
    file.write(_asset("page.html").replace(b"<style></style>", b"<style>\n%b</style>" % _asset("page.css")))
    made, (title, facts) = cards.make(), _heading(comparison)
    contents = {
        "title": title,
        "facts": facts,
        "axis": comparison.axis.label,
        "runs": comparison.labels,
        "groups": [{"label": group.label, "members": group.members} for group in comparison.groups],
        "sections": [(key, heading.format(param=comparison.param)) for key, heading in SECTIONS.items()],
        "cards": made,
        "diagnoses": [_diagnosis(comparison, run) for run in range(min(len(comparison.runs), _MOST_DIAGNOSED))],
        "events": _events(comparison),
        "eventCount": sum(len(run.events) for run in comparison.runs),
        "table": _tables(comparison, cards.scores, scoring.value),
        "options": {"smoothing": smoothing, "logX": log_x, "logY": log_y},
    }
    chunks.add(packed(contents), "contents")
    for script in (get_plotlyjs().encode(), b'"use strict";\n' + b"\n".join(map(_asset, _SCRIPTS))):
        file.write(b"<script>\n%b\n</script>\n" % script)
    file.write(b"</body>\n</html>\n")
