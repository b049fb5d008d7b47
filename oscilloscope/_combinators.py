"""Reporters made from other reporters."""

from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from oscilloscope._checks import as_name, as_step
from oscilloscope._failures import Failures
from oscilloscope._plain import as_plain
from oscilloscope._processes import current_process
from oscilloscope._reporter import Feeder, Reporter, ReportRefused, as_reporter
from oscilloscope._shutdown import halt_if_terminating
from oscilloscope._storable import Point, points_of
from oscilloscope._values import Snapshot, on_host


def send_values(reporter: Reporter, step: int, values: Mapping[str, Any]) -> None:
    """Hands values over in the form that the reporter takes."""
    step, snapshot = as_step(step), Snapshot.of(values)
    if reporter._closed:
        halt_if_terminating()
        raise ReportRefused(f"Cannot report step {step}: the {type(reporter).__name__} is closed.")
    if reporter._takes_snapshots:
        reporter.report_all(step, snapshot)
    else:
        snapshot.send_to(lambda host_values: reporter.report_all(step, host_values))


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

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        step, snapshot = as_step(step), Snapshot.of(values)
        self._each_here(lambda reporter: send_values(reporter, step, snapshot))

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
        self._drain_feeders()
        self._each(lambda reporter: reporter.rewind(step))
        super().rewind(step)

    def idle(self) -> None:
        self._each(lambda reporter: reporter.idle())

    def flush(self) -> None:
        self._drain_feeders()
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
            self._drain_feeders()
            self._closed = True
            self._each(call)
            self._failures.summarize()

    def _reached(self, step: int) -> None:
        self._each(lambda reporter: reporter._reached(step))

    def _add_feeder(self, feeder: Feeder) -> None:
        super()._add_feeder(feeder)
        for reporter in self._reporters:
            reporter._add_feeder(feeder)


class Prefixed(ForwardingReporter):
    _takes_snapshots = True

    def __init__(self, reporter: Reporter, prefix: str) -> None:
        super().__init__(reporter)
        self._prefix = as_name(as_name(prefix, "prefix").rstrip("/"), "prefix") + "/"

    def _rename(self, points: list[Point]) -> list[Point]:
        prefix = self._prefix
        return [(prefix + name, (prefix + keys[0], *keys[1:]), value) for name, keys, value in points]

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        super().report_all(step, Snapshot.of(values).then(self._rename))

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:
        super().report_event(step, self._prefix + as_name(name), details)


class StepFiltered(ForwardingReporter):
    _takes_snapshots = True

    def __init__(self, reporter: Reporter, predicate: Callable[[int], bool]) -> None:
        super().__init__(reporter)
        self._predicate = _as_callable(predicate, "filter_step")

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        if self._predicate(as_step(step)):
            super().report_all(step, values)


class _Changed(ForwardingReporter):
    """Changes each point where its value reaches the host: on the store's thread, if that has one."""

    _takes_snapshots = True

    def __init__(self, reporter: Reporter, label: str, change: Callable[[int, Point], list[Point]]) -> None:
        super().__init__(reporter)
        self._label = label
        self._change = change

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        step = as_step(step)

        def change_all(points: list[Point]) -> list[Point]:
            changed = []
            for point in points:
                try:
                    changed += self._change(step, point)
                except Exception as error:
                    self._failures.add(f"The function given to {self._label}, on {point[0]!r},", error)
            return changed

        super().report_all(step, Snapshot.of(values).then(change_all))


def mapped(reporter: Reporter, function: Callable[[int, Any], Any]) -> Reporter:
    _as_callable(function, "map_values")

    def change(step: int, point: Point) -> list[Point]:
        name, keys, value = point
        return [(full, keys + rest[1:], x) for full, rest, x in on_host(points_of(name, function(step, value)))]

    return _Changed(reporter, "map_values", change)


def filtered(reporter: Reporter, predicate: Callable[[int, Any], bool]) -> Reporter:
    _as_callable(predicate, "filter_values")
    return _Changed(reporter, "filter_values", lambda step, point: [point] if predicate(step, point[2]) else [])


def _as_callable(function: Any, method: str) -> Any:
    if not callable(function):
        raise TypeError(f"{method} takes a function, not {function!r}.")
    return function
