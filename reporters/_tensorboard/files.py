"""Writes event files in which every tag's steps ascend, in whatever order they arrive.

To change the past of a tag, its points are written again from the step of the change. That is enough for the data
server, in which a point drops those of the same tag at or after its step. The Python readers do so only in files of
version 1; in version 2 they wait for a START, which drops every tag, those of other writers in the folder too. So the
first point of each change is written between two version events, which have the readers go by tag for that moment.
"""

import bisect
import os
import re
import struct
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import oscilloscope as osc
from reporters._common.files import open_descriptor

_FEATURE = "TensorBoardReporter"
_SUFFIX = ".oscilloscope"
_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.[0-9]+\.oscilloscope")
_BOOKMARK_BYTES = 2**13
# Far above the largest value that can be recorded, a sound of 64 MiB.
_MAX_RECORD_BYTES = 2**28
_MAX_STEP = 2**63 - 1

_Event = Any  # TensorBoard's protocol buffer, which is imported only on use.
# A tag and a step, and the serialised event that holds its value.
EventsByTagAndStep = dict[tuple[str, int], bytes]
# A file's index, and an offset in it.
Place = tuple[int, int]
# For each tag, steps in ascending order, each with its serialised event.
_Curves = dict[str, list[tuple[int, bytes]]]


class EventFiles:
    """Reads the event files that this library has written in a folder, and appends to a new one.

    Attributes:
        last_steps: For each tag, its highest step that is not superseded.
        kinds: For each tag, the field that its first value was stored in.
    """

    def __init__(self, folder: Path) -> None:
        self.event = osc.require("tensorboard.compat.proto.event_pb2", "tensorboard", _FEATURE).Event
        self._crc = osc.require("google_crc32c", "tensorboard", _FEATURE).value
        self._undecodable = osc.require("google.protobuf.message", "tensorboard", _FEATURE).DecodeError
        self._folder = folder
        self._paths = sorted(path for path in folder.glob(f"*{_SUFFIX}") if _NAME.fullmatch(path.name))
        self._appending = False
        self.last_steps: dict[str, int] = {}
        self.kinds: dict[str, str] = {}
        # Places to read from, each with an upper bound on the steps of the current points before it.
        self._bookmarks: list[tuple[int, Place]] = [(-1, (0, 0))]
        self._highest = -1
        # So that replacing a tag's last point needs no reading.
        self._last_events: dict[str, bytes] = {}
        for place, event, data in self._events((0, 0)):
            self._add_bookmark(place)
            self._index_event(event, data)

    def write(self, points: EventsByTagAndStep) -> None:
        """Adds points, each in place of any other of its tag and step."""
        curves: _Curves = {}
        for (tag, step), data in sorted(points.items(), key=lambda item: item[0][1]):
            curves.setdefault(tag, []).append((step, data))
        late = {tag: curve[0][0] for tag, curve in curves.items() if curve[0][0] < self.last_steps.get(tag, -1)}
        current = self._current_points(late, min(late.values())) if late else {}
        first_points, others = [], []
        for tag, curve in curves.items():
            last = self.last_steps.get(tag, -1)
            if curve[0][0] <= last:
                old = dict(current.get(tag, ())) if tag in late else {last: self._last_events[tag]}
                # A final measurement often repeats the last periodic one.
                curve = [(step, data) for step, data in curve if step > last or not self._same(old.get(step), data)]
                if curve and curve[0][0] <= last:
                    start = curve[0][0]
                    first, *curve = sorted(point for point in (old | dict(curve)).items() if point[0] >= start)
                    first_points.append(first)
            others += curve
        if first_points or others:
            self._append(first_points, sorted(others, key=lambda point: point[0]))

    def rewind(self, step: int) -> None:
        """Supersedes the steps after `step`."""
        pending = {tag for tag, last in self.last_steps.items() if last > step}
        anchors, span = [], 1
        # Each such tag's last point up to `step` is written again, which drops what follows it. Most are near.
        while pending and span <= 8 * (step + 1):
            found = self._current_points(pending, max(0, step + 1 - span), step)
            anchors += [curve[-1] for curve in found.values()]
            pending, span = pending - found.keys(), span * 8
        # A tag that is left with no point gets one without a value.
        anchors += [(0, self._serialized(step=0, summary={"value": [{"tag": tag}]})) for tag in sorted(pending)]
        if anchors:
            self._append(anchors, [])

    def _serialized(self, **fields: object) -> bytes:
        return bytes(self.event(wall_time=time.time(), **fields).SerializeToString())

    def _same(self, old: bytes | None, new: bytes) -> bool:
        events = [self.event.FromString(data) for data in (old or b"", new)]
        return len({(event.step, event.summary.SerializeToString()) for event in events}) == 1

    def _index_event(self, event: _Event, data: bytes) -> None:
        """Updates the index for an event that is in the files."""
        for value in event.summary.value:
            if (kind := value.WhichOneof("value")) is None:
                self.last_steps.pop(value.tag, None)
            else:
                self.kinds.setdefault(value.tag, kind)
                self.last_steps[value.tag], self._last_events[value.tag] = event.step, data
                self._highest = max(self._highest, event.step)
        if event.HasField("session_log"):  # A tag that it cuts keeps an upper bound, until it is written again.
            self.last_steps = {tag: min(last, event.step - 1) for tag, last in self.last_steps.items() if event.step}
        if event.HasField("session_log") or event.file_version:
            self._highest = max(self.last_steps.values(), default=-1)
            while self._bookmarks[-1][0] > self._highest:
                self._bookmarks.pop()

    def _add_bookmark(self, place: Place) -> None:
        index, offset = self._bookmarks[-1][1]
        if place[0] > index or place[1] - offset >= _BOOKMARK_BYTES:
            self._bookmarks.append((self._highest, place))

    def _current_points(self, tags: Collection[str], first: int, last: int = _MAX_STEP) -> _Curves:
        """Returns the points of these tags from step `first` to `last` that nothing later has dropped."""
        curves: _Curves = {tag: [] for tag in tags}
        _, place = self._bookmarks[bisect.bisect_left(self._bookmarks, first, key=lambda bookmark: bookmark[0]) - 1]
        for _, event, data in self._events(place):
            own = [value for value in event.summary.value if value.tag in curves]
            # Earlier releases changed the past with a START.
            for tag in curves if event.HasField("session_log") else [value.tag for value in own]:
                while curves[tag] and curves[tag][-1][0] >= event.step:
                    curves[tag].pop()
            for value in own:
                if first <= event.step <= last and value.WhichOneof("value"):
                    curves[value.tag].append((event.step, data))
        return {tag: curve for tag, curve in curves.items() if curve}

    def _with_crc(self, data: bytes) -> bytes:
        crc = self._crc(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def _events(self, start: Place) -> Iterator[tuple[Place, _Event, bytes]]:
        """Yields each event from a place on. As for TensorBoard, a file ends at its first torn or damaged record."""
        for index in range(start[0], len(self._paths)):
            with open(self._paths[index], "rb") as file:
                offset, length = file.seek(start[1] if index == start[0] else 0), os.fstat(file.fileno()).st_size
                while len(head := file.read(12)) == 12 and self._with_crc(head[:8]) == head:
                    size = struct.unpack("<Q", head[:8])[0]
                    if size > min(length - offset, _MAX_RECORD_BYTES):
                        break
                    body = file.read(size + 4)
                    if self._with_crc(data := body[:size]) != body:
                        break
                    try:
                        event = self.event.FromString(data)
                    except self._undecodable:
                        break
                    if not event.session_log.msg:  # Earlier releases began a file with a START that drops nothing.
                        yield (index, offset), event, data
                    offset += size + 16

    def _begin_file(self) -> None:
        """Creates a file whose name sorts after the others, since readers go by name."""
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in self._paths[-1:])])
        path = self._folder / f"events.out.tfevents.{stamp:010}.{os.getpid()}{_SUFFIX}"
        path.touch()
        self._paths.append(path)

    def _append(self, changes: list[tuple[int, bytes]], points: list[tuple[int, bytes]]) -> None:
        """Writes `changes`, each of which drops its tag's points from its step on, and then `points`."""
        events = []
        if not self._appending:
            self._begin_file()
            events.append(self._serialized(file_version="brain.Event:2"))
        if changes:
            events.append(self._serialized(file_version="brain.Event:1"))
            for step, data in changes:
                # A reader drops points only when the step falls, so an empty summary raises it first.
                events += [self._serialized(step=min(step + 1, _MAX_STEP), summary={}), data]
            events.append(self._serialized(file_version="brain.Event:2"))
        events += [data for _, data in points]
        self._appending = False  # If this write is torn, the next needs a new file.
        with open(self._paths[-1], "ab", opener=open_descriptor) as file:
            offset = file.tell()
            file.write(b"".join(self._with_crc(struct.pack("<Q", len(data))) + self._with_crc(data) for data in events))
        self._appending = True
        self._add_bookmark((len(self._paths) - 1, offset))
        for data in events:
            self._index_event(self.event.FromString(data), data)
