"""The saved view that sets a run's charts in the dashboard, and the links to it.

A view is a tag of the experiment, in a format that is MLflow's own. This is the form that its "Share" button has
written since MLflow 2, which later dashboards open too and leave out of the user's list of views.
"""

import base64
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence

import orjson

from reporters._mlflow.layout import OTHER_SCALARS, Chart, sections_of

_TAG_PREFIX = "mlflow.sharedViewState."
_OUR_TAG = re.compile(re.escape(_TAG_PREFIX) + r"oscilloscope-\d{13}-\w+")
_COMPRESSED = "deflate;"
# The dashboard drops this field when the user saves over a view.
_SIGNATURE = b'{"oscilloscope":1,'
# The most that MLflow 2 takes.
_MAX_LENGTH = 5000
_IMAGES, _MAX_IMAGES = "Images", 12
# Without this, the dashboard opens in its mode for language-model applications.
_FOR_TRAINING = "?workflowType=machine_learning"
EXPERIMENTS_PAGE = f"#/experiments{_FOR_TRAINING}"

# The dashboard of MLflow 2 fails on a view that lacks a field.
_DEFAULTS: dict[str, object] = {
    "orderByKey": "attributes.start_time",
    "orderByAsc": False,
    "startTime": "ALL",
    "lifecycleFilter": "Active",
    "modelVersionFilter": "All Runs",
    "datasetsFilter": [],
    "selectedColumns": [],
    "hideEmptyCharts": True,
    "runsExpanded": {},
    "runsPinned": [],
    "runsHidden": [],
    "runsHiddenMode": "FIRST_10_RUNS",
    "groupBy": None,
    "runsVisibilityMap": {},
    "groupsExpanded": {},
    "autoRefreshEnabled": True,
    "useGroupedValuesInCharts": True,
    "globalLineChartConfig": {"xAxisKey": "step", "lineSmoothness": 0, "selectedXAxisMetricKey": ""},
}

# The name of a section, and the fields of a chart in it.
_Card = tuple[str, dict[str, object]]


def view_tag(run_id: str, start_time: int | None) -> str:
    """Returns the key of a run's view. The keys sort by when their runs started."""
    return f"{_TAG_PREFIX}oscilloscope-{start_time or 0:013}-{run_id}"


def is_unchanged(tag: str, text: str) -> bool:
    """Returns whether a tag holds a view that this library wrote, and that no one has saved over."""
    if not _OUR_TAG.fullmatch(tag) or not text.startswith(_COMPRESSED):
        return False
    try:
        return (
            zlib.decompressobj().decompress(base64.b64decode(text[len(_COMPRESSED) :]), len(_SIGNATURE)) == _SIGNATURE
        )
    except (ValueError, zlib.error):
        return False


def run_page(experiment_id: str, run_id: str, tab: str = "") -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}{tab}{_FOR_TRAINING}"


def page_of(experiment_id: str, run_id: str, tag: str | None) -> str:
    """Returns what follows the dashboard's address in the link to a view, or without one to the run's own charts."""
    if tag is None:
        return run_page(experiment_id, run_id, "/model-metrics")
    view = f"compareRunsMode=CHART&viewStateShareKey={tag.removeprefix(_TAG_PREFIX)}"
    return f"#/experiments/{experiment_id}/runs{_FOR_TRAINING}&{view}"


def view_text(run_id: str, keys: Sequence[str], images: Mapping[str, int]) -> str | None:
    """Returns the view of a run with these metric keys, and these images with their last steps, if it fits in a tag.

    The dashboard adds a chart for each key that has none. So the other keys get theirs in a closed section, if there is
    room. Failing that, the last charts are left out.
    """
    charts = [(section, _line(chart)) for section, found in sections_of(keys).items() for chart in found]
    for key, step in list(images.items())[:_MAX_IMAGES]:
        charts.append((_IMAGES, {"type": "IMAGE", "imageKeys": [key], "step": step, "showRunParams": False}))
    charts.sort(key=lambda card: card[0] == OTHER_SCALARS)
    charted = {fields["metricKey"] for _, fields in charts if fields["type"] == "LINE"}
    singles: list[_Card] = [("", {"type": "LINE", "metricKey": key}) for key in keys if key not in charted]
    for chosen in (charts + singles[:_MAX_LENGTH], *(charts[:count] for count in range(len(charts), 0, -1))):
        if len(text := _encoded(run_id, chosen)) <= _MAX_LENGTH:
            return text
    return None


def _line(chart: Chart) -> dict[str, object]:
    fields: dict[str, object] = {"type": "LINE", "metricKey": chart.keys[0], "selectedMetricKeys": chart.keys}
    fields["displayName"] = chart.title
    if len(chart.keys) > 1:
        fields["scaleType"] = "log" if chart.is_log else "linear"
        # Only with this does a chart of several keys show its name, in place of "a vs b vs c".
        fields["nodeLevelSystemMetricConfiguration"] = {"type": "node"}
        fields["displayPoints"] = False  # They would hide the dashes that tell its lines apart.
    return fields


def _section(name: str, uuid: str) -> dict[str, object]:
    size = (
        {"columns": 3, "cardHeight": 540} if name == _IMAGES else {"columns": 2}
    )  # An image is as tall as it is wide.
    return {"uuid": uuid, "name": name or "Every other series", "display": bool(name), "isReordered": True, **size}


def _encoded(run_id: str, charts: Iterable[_Card]) -> str:
    """Returns the text of a view. The section "" is the closed one."""
    sections: dict[str, str] = {}
    cards = []
    for index, (section, fields) in enumerate(charts):
        place = sections.setdefault(section, f"s{len(sections)}")
        scales = {"scaleType": "linear", "xAxisKey": "step", "useGlobalXaxisKey": True, "useGlobalLineSmoothing": True}
        cards.append({**scales, **fields, "uuid": f"c{index}", "metricSectionId": place})
    state = {
        **_DEFAULTS,
        "searchFilter": f"attributes.run_id = '{run_id}'",
        "compareRunSections": [_section(name, place) for name, place in sections.items()],
        "compareRunCharts": cards,
        "isAccordionReordered": True,
        "runListHidden": True,
    }
    return _COMPRESSED + base64.b64encode(zlib.compress(_SIGNATURE + orjson.dumps(state)[1:], 9)).decode()
