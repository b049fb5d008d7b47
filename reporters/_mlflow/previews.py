"""Draws what the dashboard's image grid shows: pictures with their captions, and the charts of tables."""

import io
import math
import textwrap
import warnings
from typing import Any

import numpy as np

import oscilloscope as osc
from reporters._common.text import escaped, shortened

_SIZE, _GAP = 512, 8
_CAPTION_LINES = 2
# Below this width a picture has no room for a caption, and above this count a matrix has none for its numbers.
_MIN_CAPTIONED, _MAX_LABELLED = 90, 20


def _png(picture: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def preview_png(image: osc.Image) -> bytes:
    """Returns an image at the size of a card. Small pictures are enlarged without blurring."""
    from PIL import Image, ImageDraw, ImageFont

    pixels = np.asarray(image)
    batch = pixels if pixels.ndim == 4 else np.atleast_3d(pixels)[None]
    columns, (height, width) = math.isqrt(len(batch) - 1) + 1, batch.shape[1:3]
    scale = (_SIZE / columns - _GAP) / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    captions = [image.caption] if isinstance(image.caption, str) else list(image.caption or ())
    is_shared = len(captions) == 1
    room = columns * (size[0] + _GAP) - _GAP if is_shared else size[0]
    font = ImageFont.load_default(18)
    wrapped = [
        textwrap.wrap(escaped(text[:200]), room // 9, max_lines=_CAPTION_LINES, placeholder="...")
        for text in (captions if room >= _MIN_CAPTIONED else ())
    ]
    strip = 21 * max(map(len, wrapped), default=0)
    across, down = size[0] + _GAP, size[1] + _GAP + (0 if is_shared else strip)
    bottom = math.ceil(len(batch) / columns) * down - _GAP
    sheet = Image.new("RGB", (columns * across - _GAP, bottom + (strip + 2 if is_shared else 0)), "white")
    for index, one in enumerate(batch):
        picture = Image.fromarray(one[..., 0] if one.shape[2] == 1 else one).convert("RGBA")
        picture = picture.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS)
        left, top = index % columns * across, index // columns * down
        sheet.paste(picture, (left, top), picture)
        for row, line in enumerate(wrapped[index] if index < len(wrapped) else ()):
            ImageDraw.Draw(sheet).text((left, (bottom if is_shared else top + size[1]) + 21 * row), line, "black", font)
    square = Image.new("RGB", (max(sheet.size),) * 2, "white")  # The dashboard cuts off what is taller than wide.
    square.paste(sheet, ((square.width - sheet.width) // 2, 0))
    return _png(square)


def _label(text: object, width: int) -> str:
    return shortened(escaped(text), width)


def _numbers(column: list[Any]) -> Any:
    numbers = np.array(column, dtype=float)
    return np.where(np.abs(numbers) <= 1e150, numbers, np.nan)


def _draw_heatmap(axes: Any, table: osc.Table) -> None:
    (title, rows), *columns = table.columns.items()
    matrix = np.array([_numbers(cells) for _, cells in columns]).T
    picture = axes.imshow(matrix, cmap="Blues", aspect="auto", interpolation="nearest")
    axes.set_title(_label(title, 40))
    if max(matrix.shape) > _MAX_LABELLED:
        axes.figure.colorbar(picture)
        return
    names = [_label(name, 12) for name, _ in columns]
    axes.set_xticks(range(len(names)), names, rotation=90 * (sum(map(len, names)) > 24))
    axes.set_yticks(range(len(rows)), [_label(row, 12) for row in rows])
    for (row, column), x in np.ndenumerate(matrix):
        if x:
            text = f"{x:.0f}" if x % 1 == 0 and abs(x) < 1e6 else f"{x:.2g}"
            color, size = "white" if picture.norm(x) > 0.6 else "black", min(12, 120 / max(matrix.shape))
            axes.text(column, row, text, ha="center", va="center", color=color, size=size)


def chart_png(table: osc.Table) -> bytes:
    """Returns the chart that a table asks for."""
    import matplotlib
    from matplotlib.figure import Figure

    file = io.BytesIO()
    with (
        matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 12}),
        warnings.catch_warnings(action="ignore"),
    ):
        figure = Figure((4, 4), dpi=_SIZE / 4, layout="constrained")
        axes = figure.subplots()
        if table.chart == "heatmap" and table.shape[0]:
            _draw_heatmap(axes, table)
        else:
            (x_name, xs), (y_name, ys) = list(table.columns.items())[:2]
            axes.plot(_numbers(xs), _numbers(ys), marker="o" if len(xs) <= _MAX_LABELLED else None)
            axes.set(xlabel=_label(x_name, 40), ylabel=_label(y_name, 40))
            axes.grid(alpha=0.3)
        figure.savefig(file, format="png")
    return file.getvalue()
