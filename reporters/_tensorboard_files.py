"""Event files in which every tag's steps ascend, however they arrive.

TensorBoard's readers differ. The Python ones drop all points from a step on when they meet a START at that step. The
data server ignores START, but a point makes it drop those of the same tag at or after its step. So to change the past
for both, a START is written, and after it, in order, all that still stands from its step on.
"""

import bisect
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import oscilloscope as osc

_FEATURE = "TensorBoardReporter"
_SUFFIX = ".oscilloscope"
_MARK_BYTES = 2**16

# A tag and a step, and the serialised event that holds its value.
Points = dict[tuple[str, int], bytes]
# A file's index, and an offset in it.
Place = tuple[int, int]


class EventFiles:
    """The files that this library has written in a folder, and one more.

    Attributes:
        last_steps: For each tag, its highest step that stands.
        kinds: For each tag, the field that its first value was stored in.
    """

    def __init__(self, folder: Path) -> None:
        self.event = osc.require("tensorboard.compat.proto.event_pb2", "tensorboard", _FEATURE).Event
        self._crc = osc.require("google_crc32c", "tensorboard", _FEATURE).value
        self._folder = folder
        self._paths = sorted(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
        self._appending = False
        self.last_steps: dict[str, int] = {}
        self.kinds: dict[str, str] = {}
        # Places to read from, each after the highest step written before it.
        self._marks: list[tuple[int, Place]] = [(-1, (0, 0))]
        self._highest = -1
        for place, event, _ in self._events((0, 0)):
            self._mark(place)
            if event.HasField("session_log"):
                self._forget(event.step)
            for value in event.summary.value:
                self.kinds.setdefault(value.tag, value.WhichOneof("value"))
                self._note(value.tag, event.step)

    def write(self, points: Points) -> None:
        """Adds points, each in place of any other of its tag and step."""
        late = [step for tag, step in points if step <= self.last_steps.get(tag, -1)]
        if late:
            standing = self._standing(min(late))
            late = [
                step
                for (tag, step), data in points.items()
                if step <= self.last_steps.get(tag, -1) and not self._same(standing.get((tag, step)), data)
            ]
            # A final measurement often repeats the last periodic one.
            points = {key: data for key, data in points.items() if not self._same(standing.get(key), data)}
        if late:
            start = min(late)
            self._append({key: data for key, data in standing.items() if key[1] >= start} | points, start)
        elif points:
            self._append(points, None)

    def rewind(self, step: int) -> None:
        """Supersedes the steps after `step`."""
        if not (tags := {tag for tag, last in self.last_steps.items() if last > step}):
            return
        # Each such tag's last point that stands is written again, for the data server to drop what follows it.
        anchors = dict.fromkeys(tags, step + 1)
        for _, event, _ in self._events((0, 0)):
            if event.HasField("session_log"):
                anchors = {tag: at if at < event.step else step + 1 for tag, at in anchors.items()}
            anchors |= {x.tag: event.step for x in event.summary.value if x.tag in tags and event.step <= step}
        start = min(anchors.values())
        self._append(self._standing(start, step), start)

    def _same(self, old: bytes | None, new: bytes) -> bool:
        summaries = {self.event.FromString(data).summary.SerializeToString() for data in (old or b"", new)}
        return len(summaries) == 1

    def _note(self, tag: str, step: int) -> None:
        self.last_steps[tag] = step
        self._highest = max(self._highest, step)

    def _forget(self, start: int) -> None:
        """A tag that is cut keeps an upper bound, until its points are written again."""
        self.last_steps = {tag: min(last, start - 1) for tag, last in self.last_steps.items() if start > 0}
        self._highest = min(self._highest, start - 1)
        while self._marks[-1][0] >= start:
            self._marks.pop()

    def _mark(self, place: Place) -> None:
        index, offset = self._marks[-1][1]
        if place[0] > index or place[1] - offset >= _MARK_BYTES:
            self._marks.append((self._highest, place))

    def _standing(self, first: int, last: int = 2**63) -> Points:
        """The points from step `first` to `last` that no START has dropped."""
        points: Points = {}
        _, place = self._marks[bisect.bisect_left(self._marks, first, key=lambda mark: mark[0]) - 1]
        for _, event, data in self._events(place):
            if event.HasField("session_log"):
                points = {key: kept for key, kept in points.items() if key[1] < event.step}
            if first <= event.step <= last:
                points |= {(value.tag, event.step): data for value in event.summary.value}
        return points

    def _checked(self, data: bytes) -> bytes:
        crc = self._crc(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def _events(self, start: Place) -> Iterator[tuple[Place, Any, bytes]]:
        """Each event from a place on. As for TensorBoard, a file ends at its first torn record."""
        for index in range(start[0], len(self._paths)):
            with open(self._paths[index], "rb") as file:
                offset = file.seek(start[1] if index == start[0] else 0)
                while len(head := file.read(12)) == 12 and self._checked(head[:8]) == head:
                    size = struct.unpack("<Q", head[:8])[0]
                    body = file.read(size + 4)
                    if self._checked(data := body[:size]) != body:
                        break
                    event = self.event.FromString(data)
                    if offset and not (event.HasField("session_log") and event.session_log.msg):
                        yield (index, offset), event, data
                    offset += size + 16

    def _start(self, step: int, message: str = "") -> bytes:
        event = self.event(wall_time=time.time(), step=step, session_log={"status": "START", "msg": message})
        return bytes(event.SerializeToString())

    def _begin_file(self) -> list[bytes]:
        """Names a file that sorts after the others, as readers go by name, and returns its first events."""
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in self._paths[-1:])])
        path = self._folder / f"events.out.tfevents.{stamp:010}.{os.getpid()}{_SUFFIX}"
        path.touch()
        self._paths.append(path)
        # One reader ignores the first START that it meets, so that one must drop nothing.
        version = self.event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        return [version, self._start(min(self._highest + 1, 2**63 - 1), "opened")]

    def _append(self, points: Points, start: int | None) -> None:
        events = [] if self._appending else self._begin_file()
        keys = sorted(points, key=lambda key: key[1])
        events += ([] if start is None else [self._start(start)]) + [points[key] for key in keys]
        self._appending = False  # If this write is torn, the next needs a new file.
        with open(self._paths[-1], "ab") as file:
            offset = file.tell()
            file.write(b"".join(self._checked(struct.pack("<Q", len(data))) + self._checked(data) for data in events))
        self._appending = True
        self._mark((len(self._paths) - 1, offset))
        if start is not None:
            self._forget(start)
        for key in keys:
            self._note(*key)
