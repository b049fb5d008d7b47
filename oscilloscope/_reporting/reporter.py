"""The contract between a scope and a store, and the reporter that its combinators return."""

import abc
import weakref
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Protocol, Self

from oscilloscope._reporting import transforms
from oscilloscope._reporting.processes import current_process
from oscilloscope._reporting.shutdown import halt_if_terminating
from oscilloscope._util.checks import as_name
from oscilloscope._util.failures import Failures
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.plain import as_plain
from oscilloscope._values.snapshot import Snapshot
from oscilloscope._values.steps import as_step


class ReportRefused(ValueError):
    """A reporter was misused, such as after `close`. Unlike a store's failure, this reaches the caller."""


class Upstream(Protocol):
    """Something upstream of a reporter that holds reports back, or that must hear of a rewind."""

    def _drain(self) -> None: ...

    def _rewound(self, step: int) -> None: ...


class Reporter(abc.ABC):
    """Stores measured values. Subclass it and write `report_all`; the other methods are optional.

    A scope calls `report_all` in order, with host values, on the training thread, which therefore waits for the
    device. `BackgroundReporter` moves any reporter off that thread.

    Attributes:
        per_worker: Whether a scope reports to it on every process of a job, not on the chief alone.
    """

    per_worker: bool = False
    # Set by a class whose own `report_all` can pass device values on without waiting for them.
    _takes_snapshots = False
    _closed = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "report_all" in vars(base))
        cls._takes_snapshots = vars(owner).get("_takes_snapshots", False)

    @abc.abstractmethod
    def report_all(self, step: int, values: Mapping[str, Value]) -> None:
        """Stores the values of one step. From a scope, they are a `Values`."""

    def report(self, step: int, name: str, value: Value) -> None:
        """Stores one value."""
        send_snapshot(self, as_step(step), Snapshot.of({name: value}))

    def report_params(self, params: Mapping[str, Any]) -> None:  # noqa: B027
        """Stores the settings of the run. By default they are ignored."""

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:  # noqa: B027
        """Stores something that happened, such as an alarm. By default it is ignored."""

    @property
    def last_step(self) -> int | None:
        """The highest step stored or finished at, if the reporter knows. Adapters continue from it."""
        return None

    def rewind(self, step: int) -> None:
        """Declares that training went back to `step`, which supersedes what was stored after it."""
        for upstream in self._upstreams():
            upstream._rewound(step)

    def idle(self) -> None:  # noqa: B027
        """Called by a `BackgroundReporter` after each batch of reports, and some 10 times a second without any."""

    def flush(self) -> None:
        """Returns once all that was reported is stored."""
        self._drain_upstreams()

    def close(self) -> None:
        """Flushes, and ends reporting."""
        if not self._closed:
            self.flush()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._drain_upstreams()
        self.close()
        self._closed = True

    def plus(self, *others: "Reporter") -> "Reporter":
        """A reporter that passes every call to this one and the others. One that fails stops no other."""
        return ForwardingReporter(self, *others)

    def with_prefix(self, prefix: str) -> "Reporter":
        """A reporter that stores values and events as `prefix/name`. Params keep their names."""
        prefix = as_name(as_name(prefix, "prefix").rstrip("/"), "prefix") + "/"
        return _Transformed(self, transforms.prefixing(prefix), event_prefix=prefix)

    def map_values(self, function: Callable[[int, Value], Value]) -> "Reporter":
        """A reporter that stores `function(step, value)` for each host value, nested ones one by one."""
        return _Transformed(self, transforms.mapping_values(function))

    def filter_step(self, predicate: Callable[[int], bool]) -> "Reporter":
        """A reporter that stores the values of only those steps for which `predicate(step)` holds."""
        return _Transformed(self, transforms.filtering_steps(predicate))

    def filter_values(self, predicate: Callable[[int, Value], bool]) -> "Reporter":
        """A reporter that stores only the host values for which `predicate(step, value)` holds."""
        return _Transformed(self, transforms.filtering_values(predicate))

    def _reached(self, step: int) -> None:  # noqa: B027
        """Hears where training ended, which may be after the last step with a value."""

    def _save_incident(self, step: int, about: Mapping[str, Any], arguments: Mapping[str, Any]) -> str | None:
        """Saves the trees that a replay has found, if it keeps files. Returns their folder, relative to its own."""
        return None

    def _upstreams(self) -> list[Upstream]:
        return [upstream for ref in vars(self).get("_upstream_refs", ()) if (upstream := ref()) is not None]

    def _add_upstream(self, upstream: Upstream) -> None:
        others = [known for known in self._upstreams() if known is not upstream]
        vars(self)["_upstream_refs"] = [weakref.ref(known) for known in (*others, upstream)]

    def _drain_upstreams(self) -> None:
        for upstream in self._upstreams():
            upstream._drain()


def as_reporter(reporter: object) -> Reporter:
    if not isinstance(reporter, Reporter):
        raise TypeError(
            f"Expected an instance of oscilloscope.Reporter, not {reporter!r}. To use several, join them with plus()."
        )
    return reporter


def send_snapshot(reporter: Reporter, step: int, snapshot: Snapshot) -> None:
    """Hands values over in the form that the reporter takes."""
    if reporter._closed:
        halt_if_terminating()
        raise ReportRefused(f"Cannot report step {step}: the {type(reporter).__name__} is closed.")
    if reporter._takes_snapshots:
        reporter.report_all(step, snapshot)
    else:
        snapshot.send_to(reporter.report_all, step)


class ForwardingReporter(Reporter):
    """Passes every call on to other reporters. Subclass it to change some calls and keep the rest.

    A failure of one of them is logged and counted, and stops neither the others nor the caller. `ReportRefused`
    does reach the caller, after the others have had the call.

    A subclass's own `report_all` gets `Values`, as any reporter's does, so the caller waits for the device unless
    the subclass is inside a `BackgroundReporter`.
    """

    _takes_snapshots = True

    def __init__(self, *reporters: Reporter) -> None:
        self._reporters = tuple(dict.fromkeys(map(as_reporter, reporters)))
        self._failures = Failures()
        self.per_worker = any(reporter.per_worker for reporter in reporters)

    def _each(self, call: Callable[[Reporter], object]) -> None:
        refusal = None
        for reporter in self._reporters:
            try:
                call(reporter)
            except ReportRefused as error:
                refusal = refusal or error
            except Exception as error:
                self._failures.add(f"The reporter {type(reporter).__name__}", error)
        if refusal:
            raise refusal

    def _each_here(self, call: Callable[[Reporter], object]) -> None:
        """Like `_each`, but leaves out the chief's reporters on the other processes of a job."""
        if not self._reporters or current_process().is_chief:
            self._each(call)
        else:
            self._each(lambda reporter: reporter.per_worker and call(reporter))

    def report_all(self, step: int, values: Mapping[str, Value]) -> None:
        step, snapshot = as_step(step), Snapshot.of(values)
        self._each_here(lambda reporter: send_snapshot(reporter, step, snapshot))

    def report_params(self, params: Mapping[str, Any]) -> None:
        plain = as_plain(params)
        self._each_here(lambda reporter: reporter.report_params(plain))

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:
        step, name, plain = as_step(step), as_name(name), as_plain(details)
        self._each_here(lambda reporter: reporter.report_event(step, name, plain))

    @property
    def last_step(self) -> int | None:
        return max((step for reporter in self._reporters if (step := reporter.last_step) is not None), default=None)

    def rewind(self, step: int) -> None:
        step = as_step(step)
        self._drain_upstreams()
        self._each(lambda reporter: reporter.rewind(step))
        super().rewind(step)

    def idle(self) -> None:
        self._each(lambda reporter: reporter.idle())

    def flush(self) -> None:
        self._drain_upstreams()
        self._each(lambda reporter: reporter.flush())
        self._failures.summarize()

    def close(self) -> None:
        self._end(lambda reporter: reporter.close())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A subclass that overrides close decides what is closed; otherwise a run must hear how the block ended.
        if type(self).close is ForwardingReporter.close:
            self._end(lambda reporter: reporter.__exit__(kind, error, traceback))
        else:
            super().__exit__(kind, error, traceback)

    def _end(self, call: Callable[[Reporter], object]) -> None:
        if not self._closed:
            self._drain_upstreams()
            self._closed = True
            self._each(call)
            self._failures.summarize()

    def _reached(self, step: int) -> None:
        self._each(lambda reporter: reporter._reached(step))

    def _save_incident(self, step: int, about: Mapping[str, Any], arguments: Mapping[str, Any]) -> str | None:
        return next(filter(None, (x._save_incident(step, about, arguments) for x in self._reporters)), None)

    def _add_upstream(self, upstream: Upstream) -> None:
        super()._add_upstream(upstream)
        for reporter in self._reporters:
            reporter._add_upstream(upstream)


class _Transformed(ForwardingReporter):
    _takes_snapshots = True

    def __init__(self, reporter: Reporter, transform: transforms.Transform, event_prefix: str = "") -> None:
        super().__init__(reporter)
        self._transform, self._event_prefix = transform, event_prefix

    def report_all(self, step: int, values: Mapping[str, Value]) -> None:
        step = as_step(step)
        if (changed := self._transform(step, Snapshot.of(values), self._failures)) is not None:
            super().report_all(step, changed)

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:
        super().report_event(step, self._event_prefix + as_name(name), details)
