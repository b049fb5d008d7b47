"""Keeps a run's saved view up to date."""

import math
import time
from collections.abc import Mapping

from reporters._mlflow.errors import is_outage
from reporters._mlflow.lanes import MetricPoints
from reporters._mlflow.remote_run import RemoteRun
from reporters._mlflow.saved_view import is_unchanged, page_of, view_tag, view_text
from reporters._mlflow.senders import Sender

_INTERVAL = 15.0
# Every client that opens the experiment fetches all its tags.
MAX_VIEWS = 100


class ViewSender(Sender):
    """Saves the view, and tells the training process the link. Without a view, that leads to the run's own charts.

    Args:
        images: For each key of the image grid, its last step. The mapping grows as they are uploaded.
    """

    noun = "view"

    def __init__(self, remote: RemoteRun, points: MetricPoints, images: Mapping[str, int]) -> None:
        super().__init__(remote)
        self._points, self._images = points, images
        self._version: object = None
        self._sent_at = -math.inf

    def send(self, finishing: bool) -> bool:
        keys, remote = self._points.keys, self._remote
        version = (len(keys), dict(self._images))
        if version != self._version and (finishing or (keys and time.monotonic() - self._sent_at > _INTERVAL)):
            info = remote.run.info
            tag, text = view_tag(info.run_id, info.start_time), view_text(info.run_id, keys, self._images)
            try:
                is_saved = text is not None and self._save(tag, text)
            except Exception as error:
                if is_outage(error):
                    raise
                is_saved = False  # As for a user who may write runs, and not change the experiment.
            remote.receipt.page = page_of(info.experiment_id, info.run_id, tag if is_saved else None)
            remote.save_receipt()
            self._link.send(page=remote.receipt.page)
            self._version, self._sent_at = version, time.monotonic()
        return False

    def _save(self, tag: str, text: str) -> bool:
        """Saves the view unless the user has saved over it, and returns whether the experiment now has one."""
        client, experiment = self._remote.store.client, self._remote.run.info.experiment_id
        tags = client.get_experiment(experiment).tags
        if tag not in tags:
            for oldest in sorted(key for key in tags if is_unchanged(key, tags[key]))[: 1 - MAX_VIEWS]:
                if not hasattr(client, "delete_experiment_tag"):
                    return False
                client.delete_experiment_tag(experiment, oldest)
        if tag not in tags or (tags[tag] != text and is_unchanged(tag, tags[tag])):
            client.set_experiment_tag(experiment, tag, text)
        return True
