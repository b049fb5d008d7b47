"""State that a TensorFlow `ClusterCoordinator` is still computing."""

from collections.abc import Callable, Mapping

from oscilloscope._reporting.shutdown import register_worker
from oscilloscope._scope.state import Deferred, Entries
from oscilloscope._util.failures import Failures
from oscilloscope._util.worker import Worker
from oscilloscope.arrays._types import Tree
from oscilloscope.arrays.backends._objects import is_remote_type

_MAX_STEPS = 10_000


def is_remote(x: Tree) -> bool:
    return is_remote_type(x.__class__)


def holds_remote(state: Tree) -> bool:
    state = state.ready if type(state) is Deferred else state
    return any(map(is_remote_type, set(map(type, state.values())))) if type(state) is dict else is_remote(state)


def fetched(state: Tree) -> Entries:
    """Returns the state once the workers have computed it."""
    if is_remote(state):
        state = state.get()
    if not isinstance(state, Mapping):
        raise TypeError(f"The scheduled function must return a mapping of state, not a {type(state).__name__}.")
    return {key: entry.get() if is_remote(entry) else entry for key, entry in state.items()}


class RemoteSteps:
    """Measures such states on a thread, so that the coordinator goes on scheduling.

    Args:
        failures: Where their errors are logged.
        raises: Whether `raise_error` passes the first of them on.
    """

    def __init__(self, failures: Failures, raises: bool) -> None:
        self._failures, self._raises = failures, raises
        self.worker: Worker | None = None
        self._error: Exception | None = None

    def submit(self, measure: Callable[[Entries], object], state: Entries) -> None:
        state = dict(state) if type(state) is dict else state

        def run() -> None:
            try:
                measure(fetched(state))
            except Exception as error:
                self._failures.add("Measuring remote values", error)
                self._error = self._error or (error if self._raises else None)

        self.worker = self.worker or Worker(_MAX_STEPS, register_worker)
        self.worker.submit(run)

    def raise_error(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error

    def drain(self) -> None:
        if self.worker is not None:
            self.worker.drain()

    def stop(self) -> None:
        if self.worker is not None:
            self.worker.stop()
