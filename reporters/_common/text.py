"""Turns names, values and times into text that is safe to show."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import orjson

import oscilloscope as osc

_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-=+*#"


def escaped(text: object) -> str:
    """Returns one line in which control characters are spelled out, so that a terminal obeys none of them."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
    return shortened(escaped(str(value)[: width + 1]), width)


def _nested(item: object) -> str:
    if isinstance(item, Mapping):
        return "{" + ", ".join(f"{key}: {_nested(child)}" for key, child in item.items()) + "}"
    return f"[{', '.join(map(_nested, item))}]" if isinstance(item, list) else short_text(item, 200)


def event_line(step: int, name: str, details: Mapping[str, object] | None) -> str:
    fields = " ".join(f"{key}={_nested(item)}" for key, item in (details or {}).items() if item not in ([], {}))
    return escaped(f"step {step:,}: {name}  {shortened(fields, 400)}".rstrip())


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
