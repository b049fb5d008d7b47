"""Finds or creates the MLflow run that a log belongs in, and sets its status. Every call can be made again."""

import contextlib
import getpass
import hashlib
import importlib
import os
from pathlib import Path

from reporters._log.index.summary import scan_log
from reporters._log.scan import Scan
from reporters._mlflow.errors import Refusal, is_refusal
from reporters._mlflow.parent_link import ParentLink
from reporters._mlflow.receipt import Receipt, receipt_for, write_receipt
from reporters._mlflow.store import MlflowRun, Store

REWOUND_TAG = "oscilloscope.rewound"
DIRECTORY_TAG = "oscilloscope.directory"
MEDIA_STEP_TAG = "oscilloscope.media_step"
_TOKEN_TAG = "oscilloscope.replica"
_SUCCESSOR_TAG = "oscilloscope.superseded_by"
# Without this, the dashboard shows an experiment with its pages for language-model applications.
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}


class RemoteRun:
    """The MLflow run of one log. Call `attach` first, and again after an outage or a rewind.

    Attributes:
        run: The MLflow run as `attach` found it.
    """

    def __init__(self, scan: Scan, store: Store, link: ParentLink, receipt: Receipt | None = None) -> None:
        self.scan, self.store, self.link = scan, store, link
        self.receipt = receipt or receipt_for(scan.path, store.name)
        self.run: MlflowRun = None
        self._status = ""
        self._rewinds = 0

    @property
    def is_users_own(self) -> bool:
        """Whether the MLflow run is the user's, who then names it and ends it."""
        return self.receipt.run_id is not None and self.receipt.run_id == self.scan.metadata.get("mlflow_run_id")

    @property
    def was_rewound(self) -> bool:
        return self._rewinds != len(self.scan.rewinds)

    def save_receipt(self) -> None:
        """Writes the receipt, or warns: without it, only time is lost."""
        try:
            if self.scan.path.exists():
                write_receipt(self.scan.path, self.receipt)
        except OSError as error:
            self.link.warn(f"How far MLflow has been fed cannot be noted beside {self.scan.path}: {error.strerror}.")

    def attach(self) -> None:
        """Finds or creates the MLflow run, moving to a new one if it holds points that are superseded."""
        with self.store.exclusively():
            run = self._known_run()
        times = [repr(at) for _, _, at in self.scan.rewinds]
        applied = times.index(tag) + 1 if (tag := run.data.tags.get(REWOUND_TAG)) in times else 0
        steps = [step for _, step, at in self.scan.rewinds[applied:] if at not in self.receipt.rewinds]
        # MLflow's latest point of a key is the one with the highest step.
        held = [metric.step for metric in run.data.to_proto().metrics if not metric.key.startswith("system/")]
        if (media_step := run.data.tags.get(MEDIA_STEP_TAG, "")).isdecimal():
            held.append(int(media_step))
        if steps and held and max(held) > min(steps):
            self.receipt = Receipt(self.receipt.store, previous=self.receipt.run_id)
            run = self._find_or_create()
        self.receipt.rewinds = [at for _, _, at in self.scan.rewinds]
        self.save_receipt()
        self._rewinds = len(self.scan.rewinds)
        self.run, self._status, self.store.run_id = run, run.info.status, run.info.run_id

    def fetch(self) -> MlflowRun:
        run = self.store.client.get_run(self.receipt.run_id)
        if run.info.lifecycle_stage != "active":
            raise Refusal(f"the run {self.receipt.run_id} was deleted")
        return run

    def check_writable(self) -> None:
        """Raises unless the run accepts a harmless batch, which tells a refused item from a refused run."""
        self.store.log_batch(tags=[(DIRECTORY_TAG, ascii(str(self.scan.path.parent))[1:-1])])

    def set_status(self, status: str) -> bool:
        """Sets the MLflow run's status from the log's, and returns whether that changed it."""
        wanted, before = _STATUSES.get(status, "KILLED"), self._status
        if self.is_users_own or (wanted == "RUNNING" == before):
            return False
        if wanted == "RUNNING":
            self.store.client.update_run(self.receipt.run_id, status=wanted)
        else:
            updated = self.scan.updated
            self.store.client.set_terminated(self.receipt.run_id, wanted, int(updated * 1000) if updated else None)
        self._status = wanted
        return wanted != before

    def retire_previous(self) -> None:
        """Tags the MLflow run that this one replaces with its successor, and ends it."""
        client, previous = self.store.client, self.receipt.previous
        run = client.get_run(previous)
        if run.info.lifecycle_stage == "active":
            client.set_tag(previous, _SUCCESSOR_TAG, self.receipt.run_id)
            if run.info.status == "RUNNING" and previous != self.scan.metadata.get("mlflow_run_id"):
                client.set_terminated(previous, "KILLED")

    def parent_id(self) -> str | None:
        metadata = self.scan.metadata
        if "parent_log" in metadata:
            return receipt_for(Path(metadata["parent_log"]), self.receipt.store).run_id
        return metadata.get("parent_run_id")

    def parent_is_pending(self) -> bool:
        """Returns whether the parent run is on its way to this store, and has no id there yet."""
        log = self.scan.metadata.get("parent_log")
        if log is None or self.parent_id() is not None or not Path(log).exists():
            return False
        parent = scan_log(Path(log), quiet=True)
        return parent.status() == "running" and parent.metadata.get("tracking_uri") == self.receipt.store

    def _known_run(self) -> MlflowRun:
        metadata, receipt = self.scan.metadata, self.receipt
        if receipt.run_id is None and receipt.previous is None:
            receipt.run_id = metadata.get("mlflow_run_id")
            if receipt.run_id is None and metadata.get("adopted_in") == receipt.store:
                receipt.run_id = metadata.get("adopted_run_id")
        return self.fetch() if receipt.run_id else self._last_successor(self._find_or_create())

    def _last_successor(self, run: MlflowRun) -> MlflowRun:
        """Returns the last successor of a run. A log that has lost its receipt finds only its first."""
        seen = {run.info.run_id}
        while (successor := run.data.tags.get(_SUCCESSOR_TAG)) and successor not in seen:
            seen.add(successor)
            query = f"attributes.run_id = '{successor}'"
            if not (found := self.store.client.search_runs([run.info.experiment_id], query, max_results=1)):
                break
            self.receipt = Receipt(self.receipt.store, run_id=successor, previous=run.info.run_id)
            run = found[0]
        return run

    def _experiment_id(self) -> str:
        metadata, client = self.scan.metadata, self.store.client
        if self.receipt.previous:
            return str(client.get_run(self.receipt.previous).info.experiment_id)
        name = metadata.get("experiment")
        if name is None:
            if (
                "experiment_id" in metadata
                and metadata.get("experiment_in", metadata.get("tracking_uri")) == self.store.name
            ):
                return str(metadata["experiment_id"])
            return self._default_experiment_id()
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return str(client.create_experiment(name, tags=_FOR_TRAINING))
            except Exception:
                if (experiment := client.get_experiment_by_name(name)) is None:  # Else another process was first.
                    raise
        if experiment.lifecycle_stage != "active":
            raise Refusal(f"the experiment {name!r} was deleted")
        return str(experiment.experiment_id)

    def _default_experiment_id(self) -> str:
        """Returns the default experiment, which a plug-in may choose. In a workspace, "Default" has its own id."""
        chosen = importlib.import_module("mlflow.tracking.default_experiment.registry").get_experiment_id()
        if chosen is None:
            raise Refusal("this store has no default experiment; pass experiment_name")
        if chosen == "0" and os.environ.get("MLFLOW_WORKSPACE"):
            default = self.store.client.get_experiment_by_name("Default")
            return str(default.experiment_id if default else self.store.client.create_experiment("Default"))
        return str(chosen)

    def _find_or_create(self) -> MlflowRun:
        receipt, scan, client = self.receipt, self.scan, self.store.client
        if receipt.token is None:
            last_rewind = scan.rewinds[-1][2] if receipt.previous else None
            origin = (scan.metadata.get("id", scan.started), receipt.previous, last_rewind)
            receipt.token = hashlib.sha256(repr(origin).encode()).hexdigest()[:32]
            self.save_receipt()
        experiment = self._experiment_id()
        found = client.search_runs([experiment], f"tags.`{_TOKEN_TAG}` = '{receipt.token}'", max_results=1)
        run = found[0] if found else self._create(experiment, {_TOKEN_TAG: receipt.token})
        receipt.run_id = run.info.run_id
        return run

    def _create(self, experiment: str, tags: dict[str, str]) -> MlflowRun:
        client, name = self.store.client, self.scan.metadata.get("name")
        start = int(self.scan.started * 1000) if self.scan.started else None
        user = {}
        with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
            user["mlflow.user"] = os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
        try:
            return client.create_run(experiment, start, tags | user, name)
        except Exception as error:
            if not is_refusal(error) or (name or "").isascii():
                raise
            run = client.create_run(experiment, start, tags)  # A database may not hold every character.
            self.link.warn(f"MLflow refuses the name {name!r} ({self.link.describe(error)}), and has chosen another.")
            return run
