"""Brings one MLflow run into line with a log. Every call can be interrupted and made again."""

import contextlib
import getpass
import hashlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

import oscilloscope as osc
from reporters._format import encode
from reporters._mlflow_keys import Keys
from reporters._params import flatten
from reporters._points import Points
from reporters._read import read_run
from reporters._receipt import Receipt, receipt_for, write_receipt
from reporters._run import ARTIFACTS
from reporters._scan import Scan

_TOKEN_TAG = "oscilloscope.replica"
_REWOUND_TAG = "oscilloscope.rewound"
_SUCCESSOR_TAG = "oscilloscope.superseded_by"
_PARENT_TAG = "mlflow.parentRunId"
_MAX_TEXT = 6000
_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}


class Refusal(Exception):
    """MLflow answered, and asking again cannot help."""


def _json(data: Any, option: int = 0) -> str:
    return orjson.dumps(encode(data), option=option).decode()


class Delivery:
    """`attach` comes first, and again after a failure or a rewind.

    `local` marks work that needs no answer from MLflow, and so is no sign of an outage however long it takes.
    """

    def __init__(
        self,
        scan: Scan,
        store: str,
        connect: Callable[[], Any],
        warn: Callable[[str], None],
        local: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._scan = scan
        self._connect = connect
        self._client: Any = None
        self._warn = warn
        self._local = local
        self._entities = osc.require("mlflow.entities", "mlflow", "An MLflow replica")
        self.receipt = receipt_for(scan.path, store)
        self._param_keys, self._tag_keys = Keys(), Keys()
        self._params: dict[str, str] = {}
        self._tags: dict[str, str] = {}
        self._status = ""
        self._described: object = None
        self._rewinds = 0
        self.points = self._points_left()

    def _points_left(self) -> Points:
        with self._local():
            return Points(self._scan, self.receipt.mark, self._warn)

    def _save(self) -> None:
        write_receipt(self._scan.path, self.receipt)

    @property
    def _is_borrowed(self) -> bool:
        """Whether the MLflow run is the user's, who then names it and ends it."""
        return self.receipt.run_id is not None and self.receipt.run_id == self._scan.about.get("mlflow_run_id")

    @property
    def was_rewound(self) -> bool:
        return self._rewinds != len(self._scan.rewinds)

    def attach(self) -> None:
        """Finds or creates the MLflow run, moving to a new one if it holds points that are superseded."""
        self._client = self._client or self._connect()
        if self.receipt.run_id is None and self.receipt.previous is None:
            self.receipt.run_id = self._scan.about.get("mlflow_run_id")
        run = self._fetch() if self.receipt.run_id else self._newest(self._find_or_create())
        times = [repr(at) for _, _, at in self._scan.rewinds]
        agreed = times.index(tag) + 1 if (tag := run.data.tags.get(_REWOUND_TAG)) in times else 0
        steps = [step for _, step, at in self._scan.rewinds[agreed:] if at not in self.receipt.rewinds]
        # MLflow's latest point of a key is the one with the highest step.
        held = [metric.step for metric in run.data.to_proto().metrics if not metric.key.startswith("system/")]
        if steps and held and max(held) > min(steps):
            self.receipt = Receipt(self.receipt.store, previous=self.receipt.run_id)
            self.points = self._points_left()
            run = self._find_or_create()
        elif self.was_rewound:
            self.points = self._points_left()
        self.receipt.rewinds = [at for _, _, at in self._scan.rewinds]
        self._save()
        self._rewinds = len(self._scan.rewinds)
        self._params, self._tags, self._status = dict(run.data.params), dict(run.data.tags), run.info.status
        self._described = None
        if times and self._tags.get(_REWOUND_TAG) != times[-1]:  # In MLflow too, since a receipt can be lost.
            self._client.set_tag(self.receipt.run_id, _REWOUND_TAG, times[-1])
        if self.receipt.previous and "oscilloscope.continues" not in self._tags:
            self._link(self.receipt.previous)

    def _fetch(self) -> Any:
        run = self._client.get_run(self.receipt.run_id)
        if run.info.lifecycle_stage != "active":
            raise Refusal(f"the run {self.receipt.run_id} was deleted")
        return run

    def _newest(self, run: Any) -> Any:
        """A log without its receipt finds its first MLflow run, which others may have replaced."""
        while successor := run.data.tags.get(_SUCCESSOR_TAG):
            query = f"attributes.run_id = '{successor}'"
            if not (found := self._client.search_runs([run.info.experiment_id], query, max_results=1)):
                break
            self.receipt = Receipt(self.receipt.store, run_id=successor, previous=run.info.run_id)
            run = found[0]
        return run

    def _experiment_id(self) -> str:
        about = self._scan.about
        if self.receipt.previous:
            return str(self._client.get_run(self.receipt.previous).info.experiment_id)
        name = about.get("experiment")
        if name is None:
            return str(about.get("experiment_id", "0") if about.get("tracking_uri") == self.receipt.store else "0")
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return str(self._client.create_experiment(name))
            except Exception:
                if (experiment := self._client.get_experiment_by_name(name)) is None:  # Else a rival was first.
                    raise
        if experiment.lifecycle_stage != "active":
            raise Refusal(f"the experiment {name!r} was deleted")
        return str(experiment.experiment_id)

    def _find_or_create(self) -> Any:
        receipt, scan = self.receipt, self._scan
        if receipt.token is None:
            last_rewind = scan.rewinds[-1][2] if receipt.previous else None
            origin = (scan.about.get("id", scan.started), receipt.previous, last_rewind)
            receipt.token = hashlib.sha256(repr(origin).encode()).hexdigest()[:32]
            self._save()
        experiment = self._experiment_id()
        found = self._client.search_runs([experiment], f"tags.`{_TOKEN_TAG}` = '{receipt.token}'", max_results=1)
        if found:
            run = found[0]
        else:
            tags = {_TOKEN_TAG: receipt.token}
            with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
                tags["mlflow.user"] = getpass.getuser()
            start = int(scan.started * 1000) if scan.started else None
            run = self._client.create_run(experiment, start, tags, scan.about.get("name"))
        receipt.run_id = run.info.run_id
        return run

    def _link(self, previous: str) -> None:
        self._client.set_tag(previous, _SUCCESSOR_TAG, self.receipt.run_id)
        borrowed = previous == self._scan.about.get("mlflow_run_id")
        if not borrowed and self._client.get_run(previous).info.status == "RUNNING":
            self._client.set_terminated(previous, "KILLED")
        self._client.set_tag(self.receipt.run_id, "oscilloscope.continues", previous)

    def parent_is_pending(self) -> bool:
        """Whether the parent run is on its way to this store, and has no id there yet."""
        log = self._scan.about.get("parent_log")
        if log is None or self._parent_id() is not None or not Path(log).exists():
            return False
        parent = Scan(Path(log), quiet=True).advance()
        return parent.status() == "running" and parent.about.get("tracking_uri") == self.receipt.store

    def _parent_id(self) -> str | None:
        about = self._scan.about
        if "parent_log" in about:
            return receipt_for(Path(about["parent_log"]), self.receipt.store).run_id
        return about.get("parent_run_id")

    def _text(self, name: str, value: Any) -> str:
        text = str(value).replace("\0", "\\0")  # PostgreSQL holds no NUL.
        if len(text) > _MAX_TEXT:
            self._warn(f"MLflow holds only the first {_MAX_TEXT:,} characters of {name!r}. The log has them all.")
        return text[:_MAX_TEXT]

    def _labels(self) -> Iterator[tuple[str, Any]]:
        about = self._scan.about
        yield from about.get("tags", {}).items()
        yield "oscilloscope.directory", self._scan.path.parent
        if parent := self._parent_id():
            yield _PARENT_TAG, parent
        counts: dict[str, int] = {}
        latest = {}
        for event in self._scan.events:
            counts[event["name"]] = counts.get(event["name"], 0) + 1
            latest[event["name"]] = event
        for name, event in latest.items():
            summary = {"step": event["step"], "count": counts[name], "details": event["details"]}
            yield f"events/{name}", _json(summary)

    def describe(self) -> None:
        """Sends the params and tags that MLflow lacks. They go apart from the points, which a bad one would cost."""
        scan = self._scan
        version = (scan.sessions, len(scan.events), scan.params, self._parent_id())
        if version == self._described:
            return
        params, labels = {}, list(self._labels())
        for name, value in flatten(scan.params).items():
            key, text = self._param_keys.of(name), self._text(name, value)
            if key not in self._params:
                params[key] = text
            elif self._params[key] != text:
                self._warn(f"MLflow cannot change the param {name!r}. Its new value is the tag 'changed/{name}'.")
                labels.append((f"changed/{name}", value))
            elif self._tag_keys.of(f"changed/{name}") in self._tags:
                labels.append((f"changed/{name}", value))
        tags = {self._tag_keys.of(name): self._text(name, value) for name, value in labels}
        tags = {key: text for key, text in tags.items() if self._tags.get(key) != text}
        if params or tags:
            self._client.log_batch(
                self.receipt.run_id,
                params=[self._entities.Param(*item) for item in params.items()],
                tags=[self._entities.RunTag(*item) for item in tags.items()],
                synchronous=True,
            )
        self._params |= params
        self._tags |= tags
        self._described = version

    def send_points(self) -> int:
        """Sends one batch, and returns its size."""
        if batch := self.points.peek():
            metrics = [self._entities.Metric(*point) for point in batch]
            self._client.log_batch(self.receipt.run_id, metrics=metrics, synchronous=True)
            self.points.confirm(len(batch))
            self.receipt.mark = self.points.mark
            self._save()
        return len(batch)

    def send_artifact(self) -> bool:
        """Uploads one artifact, if one is waiting."""
        folder = self._scan.path.parent / ARTIFACTS
        for name, logged in self._scan.artifacts.items():
            if self.receipt.artifacts.get(name) != logged:
                file = folder / name
                # A log from elsewhere must not get other files of this machine uploaded.
                if file.is_file() and file.resolve().is_relative_to(folder.resolve()):
                    self._client.log_artifact(self.receipt.run_id, str(file), name.rpartition("/")[0] or None)
                else:
                    self._warn(f"The artifact {name!r} is not in {folder}, and is not uploaded.")
                self.receipt.artifacts[name] = logged
                self._save()
                return True
        return False

    def set_status(self, status: str) -> None:
        wanted = _STATUSES.get(status, "KILLED")
        if self._is_borrowed or (wanted == "RUNNING" == self._status):
            return
        if wanted == "RUNNING":
            self._client.update_run(self.receipt.run_id, status=wanted)
        else:
            updated = self._scan.updated
            self._client.set_terminated(self.receipt.run_id, wanted, int(updated * 1000) if updated else None)
        self._status = wanted

    def summarize(self) -> None:
        """Gives a run that was closed its config and a plot, unless the user logged artifacts of those names."""
        scan = self._scan
        if scan.end is None or self._is_borrowed or self.receipt.summarized == scan.end["time"]:
            return
        with tempfile.TemporaryDirectory() as scratch:
            config, plot = Path(scratch, "config.json"), Path(scratch, "overview.png")
            if scan.params:
                config.write_text(_json(scan.params, orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE), "utf-8")
            if scan.first_steps and self.receipt.mark and importlib.util.find_spec("matplotlib") is not None:
                self._plot(plot)
            for file in (config, plot):
                if file.exists() and file.name not in scan.artifacts:
                    self._client.log_artifact(self.receipt.run_id, str(file))
        self.receipt.summarized = scan.end["time"]
        self._save()

    def _plot(self, file: Path) -> None:
        try:
            with self._local():
                read_run(self._scan.path).plot().savefig(file)
        except Exception as error:
            self._warn(f"The overview plot for MLflow could not be drawn: {error!r}")
