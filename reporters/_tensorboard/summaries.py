"""Turns values into the fields of TensorBoard's summaries."""

import itertools
import math
import re
import struct

import numpy as np

import oscilloscope as osc

# The fields of one value in an event's summary. The first holds the content.
Fields = dict[str, object]

_PLAIN_TEXT = re.compile(r"[^\W\d_]([^\W_]|[ ,.?!'%-])*")
# TensorBoard's server renders each cell as Markdown, on every request.
_MAX_CELLS = 5000


def _markdown(text: str) -> str:
    """TensorBoard reads text as Markdown, so any with markup goes in a code block."""
    if _PLAIN_TEXT.fullmatch(text):
        return text
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _texts(texts: list[str], *shape: int) -> Fields:
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": size} for size in shape]},
        "string_val": [text.encode() for text in texts],
    }
    return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def text_summary(text: str) -> Fields:
    return _texts([_markdown(text)])


def table_summary(table: osc.Table) -> Fields:
    """Returns a matrix of texts, which TensorBoard shows as a table. A last row counts any that are left out."""
    length, width = table.shape
    if not width:
        return _texts([""])
    shown = min(length, max(1, _MAX_CELLS // width))
    rows = [list(table.columns), *itertools.islice(zip(*table.columns.values(), strict=True), shown)]
    rows += [[f"And {length - shown:,} more rows.", *[None] * (width - 1)]] if shown < length else []
    cells = [_markdown(x) if x and isinstance(x, str) else "" if x is None else str(x) for row in rows for x in row]
    return _texts(cells, len(rows), width)


def caption_summary(image: osc.Image) -> Fields | None:
    if image.caption is None or isinstance(image.caption, str):
        return None if image.caption is None else text_summary(image.caption)
    return _texts([_markdown(text) for text in image.caption], len(image.caption))


def image_summary(image: osc.Image) -> Fields:
    png = image.to_bytes()
    width, height = struct.unpack_from(">II", png, 16)
    channels = image.shape[-1] if len(image.shape) > 2 else 1
    return {"image": {"height": height, "width": width, "colorspace": channels, "encoded_image_string": png}}


def audio_summary(audio: osc.Audio) -> Fields:
    sizes = {"sample_rate": audio.rate, "num_channels": math.prod(audio.shape[1:]), "length_frames": audio.shape[0]}
    return {"audio": {**sizes, "encoded_audio_string": audio.to_bytes(), "content_type": audio.media_type}}


def histogram_summary(histogram: osc.Histogram) -> Fields:
    summary = histogram.summary()
    fields = {key: summary.get(key, 0.0) for key in ("min", "max")} | {"num": summary["count"]}
    if "mean" in summary and "std" in summary:
        mean, std, count = summary["mean"], summary["std"], summary["count"]
        fields |= {"sum": mean * count, "sum_squares": (mean * mean + std * std) * count}
    counts, edges = (np.asarray(array, dtype=float).tolist() for array in (histogram.counts, histogram.edges))
    return {"histo": {**fields, "bucket": counts, "bucket_limit": edges[1:]}}
