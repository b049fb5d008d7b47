"""Uploads a log's images, audio, tables and text, as artifacts by step."""

import functools
import tempfile
from pathlib import Path

from reporters._mlflow.media_files import MediaFile, MediaFiles
from reporters._mlflow.points import end_of_line, line_digest
from reporters._mlflow.remote_run import MEDIA_STEP_TAG, RemoteRun
from reporters._mlflow.uploads import FileSender

_BATCH = 50
# Only a run with this tag is searched for images.
_IMAGES_TAG = "mlflow.loggedImages"


class MediaSender(FileSender):
    """Uploads in batches, and notes the last line of each. A refused file is tried again at the end and by `sync`.

    Attributes:
        images: For each key of the dashboard's image grid, its last step.
    """

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(remote)
        self.images: dict[str, int] = {}
        self._tags = dict(remote.run.data.tags)
        self._retried = self._lacks_files = False
        self._start_at_mark()

    def _start_at_mark(self) -> None:
        with self._link.slow_work():
            self._delivered = end_of_line(self._remote.scan, self._receipt.media_mark)
        self._files, self._offset = MediaFiles(), 0
        self._batch: dict[str, MediaFile] = {}
        self._mark, self._last_step = self._receipt.media_mark, -1

    def send(self, finishing: bool) -> bool:
        if self._is_uploading():
            return True
        if not self._batch:
            if self._mark != self._receipt.media_mark and not self.refused and not self._lacks_files:
                self._receipt.media_mark = self._mark
                self._remote.save_receipt()
            if finishing and not self._retried:
                self._retried = True
                if self.refused:
                    self.refused.clear()
                    self._start_at_mark()
        if len(self._batch) < _BATCH:  # So that a file which always meets an outage holds up no later one.
            self._read_batch()
        if not self._batch:
            return False
        self._set_tags()
        self._start({path: functools.partial(self._deliver, file) for path, file in self._batch.items()}, finishing)
        return True

    def _read_batch(self) -> None:
        scan, seen = self._remote.scan, [self._offset]

        def has_advanced() -> bool:
            seen.append(self._offset)
            return seen.pop(0) < self._offset

        with self._link.slow_work(advances=has_advanced):
            for end, line, record in scan.records(self._offset):
                # Names and pages of text depend on what came before, so delivered lines are read too.
                values, self._offset = record.get("values", {}).items(), end
                files = [
                    f for name, x in values if type(x) is not float for f in self._files.of(name, record["step"], x)
                ]
                if files and end > self._delivered:
                    self._batch |= {file.path: file for file in files}
                    self._mark, self._last_step = line_digest(line), max(self._last_step, record["step"])
                if len(self._batch) >= _BATCH:
                    break
            else:
                self._offset = scan.offset
        self.images |= self._files.images

    def _set_tags(self) -> None:
        """Notes the highest step before its files go, so that a rewind knows whether this run holds superseded ones."""
        noted = self._tags.get(MEDIA_STEP_TAG, "")
        tags = {MEDIA_STEP_TAG: str(max(self._last_step, int(noted) if noted.isdecimal() else 0))}
        tags |= {_IMAGES_TAG: "True"} if self.images else {}
        if new := [(key, text) for key, text in tags.items() if self._tags.get(key) != text]:
            self._remote.store.log_batch(tags=new)
            self._tags |= tags

    def _deliver(self, file: MediaFile) -> None:
        try:
            with self._link.slow_work(advances=lambda: file.path not in self._tried):
                content = file.content()
        except Exception as error:
            self._lacks_files |= isinstance(error, OSError)  # The user may put it back, and `sync` again.
            text = f"MLflow does not get {file.path!r}, which could not be made: {self._link.describe(error)}"
            self._link.send(progress=True, topic_warning=(f"media {type(error).__name__}", text))
        else:
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, file.path.rpartition("/")[2])
                copy.write_bytes(content)
                self._upload(copy, file.path)
            if file.path not in self.refused:  # There is no end to these, and a page of text is sent again as it grows.
                self._forget(file.path)
        del self._batch[file.path]
