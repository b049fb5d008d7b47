"""Turns images, audio, tables and text into the artifacts that the dashboard can show."""

import csv
import dataclasses
import functools
import hashlib
import importlib.util
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import oscilloscope as osc
from reporters._common.text import spreadsheet_safe
from reporters._mlflow.keys import KeyMapper
from reporters._mlflow.previews import chart_png, preview_png

# A text on every step must not cost a file on every step.
_TEXTS_PER_PAGE, _PAGE_CHARACTERS = 1000, 2**18
_MAX_KEY_BYTES = 150


class MediaFile(NamedTuple):
    """An artifact. Its path follows from the name and the step, so a retry or a later value replaces it."""

    path: str
    content: Callable[[], bytes]


class _AnyDisk:
    """What the artifacts may be kept on."""

    def ignores_case(self) -> bool:
        return True

    def uses_files(self) -> bool:
        return False


@dataclasses.dataclass
class _Page:
    path: str
    texts: dict[int, str] = dataclasses.field(default_factory=dict)
    size: int = 0

    def content(self) -> bytes:
        return "".join(f"[step {step}]\n{text}\n\n" for step, text in sorted(self.texts.items())).encode()


def _short(key: str) -> str:
    if len(spelled := key.encode()) <= _MAX_KEY_BYTES:
        return key
    return f"{spelled[: _MAX_KEY_BYTES - 9].decode(errors='ignore')}-{hashlib.sha256(spelled).hexdigest()[:8]}"


def _csv(table: osc.Table) -> bytes:
    file = io.StringIO()
    rows = [table.columns, *zip(*table.columns.values(), strict=True)]
    csv.writer(file).writerows([spreadsheet_safe(x) if isinstance(x, str) else x for x in row] for row in rows)
    return file.getvalue().encode()


class MediaFiles:
    """Names the files of a log's values, which it must be given in order from the first.

    Attributes:
        images: For each key of the dashboard's image grid, its last step.
    """

    def __init__(self) -> None:
        self.images: dict[str, int] = {}
        self._keys, self._image_keys = KeyMapper(_AnyDisk()), KeyMapper(_AnyDisk())
        self._pages: dict[str, _Page] = {}
        self._page_paths: set[str] = set()
        self._can_draw = importlib.util.find_spec("matplotlib") is not None

    def of(self, name: str, step: int, value: object) -> Iterator[MediaFile]:
        if isinstance(value, str):
            yield self._text(f"text/{self._key(name)}", step, value)
        elif isinstance(value, osc.Image):
            yield from self._image(name, step, value.to_bytes, functools.partial(preview_png, value))
            if (caption := value.caption) is not None:
                text = caption if isinstance(caption, str) else "\n".join(f"{i}: {x}" for i, x in enumerate(caption))
                yield self._text(f"captions/{self._key(name)}", step, text)
        elif isinstance(value, osc.Audio):
            yield MediaFile(f"audio/{self._key(name)}/step-{step:08}.wav", value.to_bytes)
        elif isinstance(value, osc.Table):
            yield MediaFile(f"tables/{self._key(name)}/step-{step:08}.csv", functools.partial(_csv, value))
            if value.chart is not None and self._can_draw:
                drawn = functools.cache(functools.partial(chart_png, value))
                yield from self._image(name, step, drawn, drawn)

    def _key(self, name: str) -> str:
        return _short(self._keys.key_for(name))

    def _image(self, name: str, step: int, whole: Callable[[], bytes], preview: Callable[[], bytes]) -> list[MediaFile]:
        """Returns the pair of files that the image grid reads. It has no use for the time or the id in their names."""
        # With a slash, an image would get a section on every tab, that of the system's metrics too.
        key = _short(self._image_keys.key_for(name.replace("/", "."), name))
        self.images[key] = max(step, self.images.get(key, 0))
        stem = f"images/{key}+step+{step}+timestamp+0+oscilloscope"
        return [MediaFile(f"{stem}+compressed.png", preview), MediaFile(f"{stem}.png", whole)]

    def _text(self, folder: str, step: int, text: str) -> MediaFile:
        page = self._pages.get(folder)
        is_full = page is not None and (len(page.texts) >= _TEXTS_PER_PAGE or page.size > _PAGE_CHARACTERS)
        if page is None or (is_full and step not in page.texts):
            path = f"{folder}/from-step-{step:08}"
            while path in self._page_paths:  # A late value, at a step that began an earlier page.
                path += "-again"
            self._page_paths.add(path)
            page = self._pages[folder] = _Page(f"{path}.txt")
        page.texts[step] = text
        page.size += len(text)
        return MediaFile(page.path, page.content)
