"""Turns names, values and times into text that is safe to show."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import orjson

import oscilloscope as osc

Media = osc.Image | osc.Audio | osc.Table

_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-=+*#"


def escaped(text: object) -> str:
    """Returns one line in which control characters are spelled out, so that a terminal obeys none of them."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spreadsheet_safe(cell: str) -> str:
    """Returns a text for CSV. One that a spreadsheet would take for a formula, even in quotes, gets an apostrophe."""
    return "'" * (cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))) + cell


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def short_text(value: object, width: int = 40) -> str:
    """Formats a value in a few characters."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, osc.Histogram):
        summary = value.summary()
        span = f" in [{summary['min']:.3g}, {summary['max']:.3g}]" if "min" in summary else ""
        broken = f", {summary['nonfinite']:,.0f} non-finite" if summary["nonfinite"] else ""
        return f"{summary['count']:,.0f} values{span}{broken}"
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.size <= 4:
            return f"[{', '.join(map(short_text, value))}]"
        return f"array of {'x'.join(map(str, value.shape))}"
    if isinstance(value, Media):
        return _media_text(value)
    return shortened(escaped(str(value)[: width + 1]), width)


def _media_text(value: Media) -> str:
    """Describes a value without reading its file."""
    shape = value.shape
    if isinstance(value, osc.Audio):
        return f"{shape[0] / value.rate:.3g} s of audio"
    if isinstance(value, osc.Table):
        return f"table of {shape[0]}x{shape[1]}"
    return f"{shape[0]} images of {shape[1]}x{shape[2]}" if len(shape) == 4 else f"image of {shape[0]}x{shape[1]}"


def _nested(item: object) -> str:
    if isinstance(item, Mapping):
        return "{" + ", ".join(f"{key}: {_nested(child)}" for key, child in item.items()) + "}"
    return f"[{', '.join(map(_nested, item))}]" if isinstance(item, list) else short_text(item, 200)


def story_of(details: Mapping[str, object] | None) -> list[str]:
    """Returns the sentences in which a replay tells what it found, or none for any other event."""
    story = (details or {}).get("story")
    is_story = isinstance(story, list) and "reproduced" in (details or {}) and all(isinstance(x, str) for x in story)
    return [shortened(line, 600) for line in story[:20]] if is_story and isinstance(story, list) else []


def event_details(details: Mapping[str, object] | None) -> str:
    if story := story_of(details):
        return " ".join(story)
    fields = " ".join(f"{key}={_nested(item)}" for key, item in (details or {}).items() if item not in ([], {}))
    return shortened(fields, 400)


def event_line(step: int, name: str, details: Mapping[str, object] | None) -> str:
    if story := story_of(details):
        return "\n  ".join(map(escaped, [f"step {step:,}: {name}", *story]))
    return escaped(f"step {step:,}: {name}  {event_details(details)}".rstrip())


def indented_json(data: Mapping[str, object]) -> bytes:
    """Returns plain data as JSON for people to read, with values spelled as in the log."""
    return orjson.dumps(osc.encode_value(dict(data)), option=orjson.OPT_INDENT_2)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def sparkline(numbers: Sequence[float], ascii_only: bool = False) -> str:
    """Returns a character for each number, scaled from the least to the greatest. "!" is one that is not finite."""
    blocks = _ASCII_BLOCKS if ascii_only else _BLOCKS
    halves = [x / 2 for x in numbers]  # The difference of two halves cannot overflow.
    finite = [x for x in halves if math.isfinite(x)]
    low = min(finite, default=0.0)
    span = max(finite, default=0.0) - low or 1.0
    return "".join(blocks[round((x - low) / span * (len(blocks) - 1))] if math.isfinite(x) else "!" for x in halves)
