"""The contract between a scope and a store."""

import abc
import weakref
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Protocol, Self


class ReportRefused(ValueError):
    """A reporter was misused, such as after `close`. Unlike a store's failure, this reaches the caller."""


class Feeder(Protocol):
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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "report_all" in vars(base))
        cls._takes_snapshots = vars(owner).get("_takes_snapshots", False)

    @abc.abstractmethod
    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        """Stores the values of one step. From a scope, they are a `Values`."""

    def report(self, step: int, name: str, value: Any) -> None:
        """Stores one value."""
        from oscilloscope._combinators import send_values

        send_values(self, step, {name: value})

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
        for feeder in self._feeders():
            feeder._rewound(step)

    def idle(self) -> None:  # noqa: B027
        """Called by a `BackgroundReporter` after each batch of reports, and some 10 times a second without any."""

    def flush(self) -> None:
        """Returns once all that was reported is stored."""
        self._drain_feeders()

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
        self._drain_feeders()
        self.close()
        self._closed = True

    def plus(self, *others: "Reporter") -> "Reporter":
        """A reporter that passes every call to this one and the others. One that fails stops no other."""
        from oscilloscope._combinators import ForwardingReporter

        return ForwardingReporter(self, *others)

    def with_prefix(self, prefix: str) -> "Reporter":
        """A reporter that stores values and events as `prefix/name`. Params keep their names."""
        from oscilloscope._combinators import Prefixed

        return Prefixed(self, prefix)

    def map_values(self, function: Callable[[int, Any], Any]) -> "Reporter":
        """A reporter that stores `function(step, value)` for each host value, nested ones one by one."""
        from oscilloscope._combinators import mapped

        return mapped(self, function)

    def filter_step(self, predicate: Callable[[int], bool]) -> "Reporter":
        """A reporter that stores the values of only those steps for which `predicate(step)` holds."""
        from oscilloscope._combinators import StepFiltered

        return StepFiltered(self, predicate)

    def filter_values(self, predicate: Callable[[int, Any], bool]) -> "Reporter":
        """A reporter that stores only the host values for which `predicate(step, value)` holds."""
        from oscilloscope._combinators import filtered

        return filtered(self, predicate)

    def _reached(self, step: int) -> None:  # noqa: B027
        """Hears where training ended, which may be after the last step with a value."""

    def _feeders(self) -> list[Feeder]:
        return [feeder for ref in vars(self).get("_feeder_refs", ()) if (feeder := ref()) is not None]

    def _add_feeder(self, feeder: Feeder) -> None:
        vars(self)["_feeder_refs"] = [weakref.ref(known) for known in (*self._feeders(), feeder)]

    def _drain_feeders(self) -> None:
        for feeder in self._feeders():
            feeder._drain()


def as_reporter(reporter: Any) -> Reporter:
    if not isinstance(reporter, Reporter):
        raise TypeError(
            f"Expected an instance of oscilloscope.Reporter, not {reporter!r}. To use several, join them with plus()."
        )
    return reporter
