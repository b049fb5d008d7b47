"""The work queue that keeps reporters and alarms off the training thread.

A caller takes no lock, so a signal handler can use the queue whatever it has interrupted.
"""

import collections
import contextlib
import dataclasses
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from oscilloscope._util.failures import Failures
from oscilloscope._util.futures import LONGEST_WAIT, patience_for
from oscilloscope._util.logging import THREAD_PREFIX, logging, messenger

_PERIOD = 0.1
_POLL = 0.002
_MAX_BYTES = 64 * 2**20
# How long a Future may hold up the values behind it. With _PERIOD, it must stay within the bound on kill -9.
_FUTURE_GRACE = 0.2
# How long a thread without a reporter waits for more work before it ends.
_IDLE_SECONDS = 0.5
# In a hurry: how long the device or a Future may take over a value, and the thread over a call.
_HURRIED_VALUE_WAIT = 2.0
_HURRIED_WAIT = 3.0


class Pending(Protocol):
    """Values that a device or a Future may still be computing. `time` is when they were recorded."""

    time: float

    @property
    def has_more(self) -> bool:
        """Whether a call has left some of them, which were not computed yet, for a further call."""

    def is_ready(self) -> bool: ...

    def size(self) -> int: ...

    def pending(self) -> dict[str, Future[Any]]: ...

    def split(self) -> Sequence["Pending"]: ...


class Store(Protocol):
    """What a worker needs of the reporter that it runs."""

    def idle(self) -> None: ...

    def flush(self) -> None: ...


# What to call, the values to call it with, their step, and the bytes that they hold.
_Task = tuple[Callable[..., object], Pending | None, int, int]


class _Thread(threading.Thread):
    retired = False


@dataclasses.dataclass(eq=False)
class _SlowFuture:
    """A value that is still a Future, set aside so that it holds up no other."""

    call: Callable[[Pending], object]
    value: Pending
    step: int
    overdue: bool = False


class Worker:
    """Makes calls in order on a background thread. With `capacity` calls or 64 MiB waiting, the caller blocks.

    With a `reporter`, the thread runs until `stop`, and calls the reporter's `idle` between batches. Without one, it
    runs only while there is work. `on_start` hears of the first thread, so that the queue can be drained at exit.

    Attributes:
        failures: The calls that raised, and the values that were given up.
    """

    def __init__(self, capacity: int, on_start: Callable[["Worker"], None], reporter: Store | None = None) -> None:
        self._capacity = capacity
        self._on_start = on_start
        self._reporter = reporter
        self._source = "Background work" if reporter is None else f"The reporter {type(reporter).__name__}"
        self.failures = Failures()
        self._reset()
        if reporter is not None:
            self._start()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._tasks: collections.deque[_Task] = collections.deque()
        self._slow_futures: list[_SlowFuture] = []
        self._bytes_in = self._bytes_out = self._extra_in = self._extra_out = 0
        self._newest = 0
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiting: list[object] = []
        self._thread: _Thread | None = None
        self._running = threading.Lock()
        self._ident: int | None = None
        self._progressed = time.monotonic()
        self._hurried_at = self._deadline = math.inf
        self._stopped = False

    @property
    def is_current(self) -> bool:
        """Whether the caller is running on this worker's thread."""
        return self._ident == threading.get_ident()

    @property
    def can_wait(self) -> bool:
        """Whether there is a thread to wait for, other than the caller's."""
        running = self._thread is not None and (not self._thread.retired or bool(self._tasks))
        return running and not self._stopped and self._pid == os.getpid() and not self.is_current

    def submit(self, call: Callable[..., object], values: Pending | None = None, step: int = 0) -> None:
        """Queues `call()`, or `call(values)` for when the device has computed them.

        A Future among the values that is slow to resolve is left out, and gets a later call of its own.
        """
        if self._pid != os.getpid():
            self._reset()
        size = 0 if values is None else values.size()
        if self._is_filling():
            self._make_room()
        self._bytes_in += size
        self._enqueue((call, values, step, size))

    def can_grow(self, values: Pending) -> bool:
        """Returns whether a step may be added to queued values: nothing is behind them, and there is room."""
        return self._newest == id(values) and self._pid == os.getpid() and not (self._stopped or self._is_filling())

    def count_added(self, steps: int, size: int) -> None:
        """Counts each such step as one more call."""
        self._extra_in += steps
        self._bytes_in += steps * size

    def count_removed(self, steps: int, size: int) -> None:
        self._extra_out += steps
        self._bytes_out += steps * size

    def _is_filling(self) -> bool:
        return self._taken * 4 >= self._capacity * 3 or self._bytes_in - self._bytes_out > _MAX_BYTES

    @property
    def _taken(self) -> int:
        return len(self._tasks) + self._extra_in - self._extra_out

    def drop_after(self, step: int) -> None:
        """Forgets the Futures of later steps, which a rewind has superseded."""

        def drop() -> None:
            self._slow_futures = [slow for slow in self._slow_futures if slow.step <= step]

        self.submit(drop)

    def drain(self, then: Callable[[], object] = lambda: None) -> None:
        """Waits for all that is queued, Futures included, and for `then` after it."""
        if self.can_wait:
            self._run_and_wait(then)
            if self._slow_futures and self._wait_for_futures():
                self._run_and_wait(then)
        messenger.wait()

    def flush_by(self, deadline: float) -> None:
        """Stores what the device has finished, waiting no later than `deadline` on the monotonic clock."""
        if self.can_wait:
            self._run_and_wait(self._reporter.flush if self._reporter else lambda: None, deadline)

    def stop(self, last: Callable[[], object] | None = None) -> None:
        """Ends the thread after all that is queued. `last` is its last call for good; without one it can go on."""

        def finish() -> None:
            if last is None:
                thread = threading.current_thread()
                assert isinstance(thread, _Thread)
                thread.retired = not self._slow_futures
                return
            for slow in self._slow_futures:
                self._give_up(slow.value, slow.step, "Future")
            self._slow_futures = []
            self._attempt(last)
            self._stopped = True

        if last is None:
            self.drain()
        if self.can_wait:
            self._run_and_wait(finish)
        messenger.wait()

    def hurry(self, seconds: float = math.inf) -> None:
        """Ends every wait from now on once it stalls, or after `seconds`. Values not yet computed are given up."""
        self._hurried_at = min(self._hurried_at, time.monotonic())
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _enqueue(self, task: _Task) -> None:
        self._newest = id(task[1])
        self._tasks.append(task)
        if self._thread is None or self._thread.retired:
            self._start()

    def _wake_up(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    def _start(self) -> None:
        if self._stopped:
            return
        if self._thread is None:
            self._on_start(self)
        self._progressed = time.monotonic()
        thread = _Thread(target=self._work, name=f"{THREAD_PREFIX}reporter", daemon=True)
        thread.start()
        self._thread = thread

    def _is_stalled(self) -> bool:
        now = time.monotonic()
        hurried = now - max(self._progressed, self._hurried_at) > _HURRIED_WAIT
        return hurried or now > self._deadline or now - self._progressed > LONGEST_WAIT

    def _make_room(self) -> None:
        self._wake_up()
        while self._tasks and (self._taken >= self._capacity or self._bytes_in - self._bytes_out > _MAX_BYTES):
            if not self.can_wait:
                return
            if self._is_stalled():
                raise TimeoutError(f"{self._source} is stuck, and its queue is full.")
            time.sleep(_POLL)
            self._wake_up()

    def _run_and_wait(self, call: Callable[[], object], deadline: float = math.inf) -> None:
        # An Event will not do: a signal handler may interrupt the holder of its inner lock.
        done = threading.Lock()
        done.acquire()

        def call_and_tell() -> None:
            self._attempt(call)
            done.release()

        self._waiting.append(done)
        try:
            self._enqueue((call_and_tell, None, 0, 0))
            self._wake.put(None)
            while not done.acquire(timeout=_PERIOD) and not self._stopped and time.monotonic() < deadline:
                if self._is_stalled():
                    self.failures.add_message(
                        self._source, f"{self._source} is stuck or too slow, and is not waited for."
                    )
                    return
        finally:
            self._waiting.remove(done)

    def _wait_for_futures(self) -> bool:
        """Waits for as long as they keep resolving. True if any did."""
        before = awaited = [slow for slow in self._slow_futures if not slow.overdue]
        since, said = time.monotonic(), False
        while awaited and not self._is_stalled():
            waited = time.monotonic() - since
            patience = patience_for([future for slow in awaited for future in slow.value.pending().values()])
            if waited > patience or time.monotonic() - self._hurried_at > _HURRIED_VALUE_WAIT:
                for slow in awaited:
                    slow.overdue = True
                break
            if waited > 5 and not said:
                said = True
                names = {name for slow in awaited for name in slow.value.pending()}
                logging.warning("Waiting for the Futures of %s. All other values are stored.", sorted(names))
            time.sleep(10 * _POLL)
            if len(left := [slow for slow in awaited if not slow.value.is_ready()]) < len(awaited):
                awaited, since = left, time.monotonic()
        return len(awaited) < len(before)

    def _work(self) -> None:
        thread = threading.current_thread()
        assert isinstance(thread, _Thread)
        # Two callers may each start a thread. They then run one after the other.
        with self._running:
            self._ident, busy_at = threading.get_ident(), time.monotonic()
            while not self._stopped and not thread.retired:
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=_POLL if self._waiting and self._tasks else _PERIOD)
                if self._tasks or self._slow_futures:
                    self._run_tasks()
                    busy_at = time.monotonic()
                if self._reporter is None:
                    thread.retired = thread.retired or time.monotonic() - busy_at > _IDLE_SECONDS
                elif not self._stopped:
                    self._attempt(self._reporter.idle)
                if not self._tasks:
                    self._progressed = time.monotonic()
            self._ident, thread.retired = None, True
        # What was queued while this thread was ending.
        if self._stopped:
            self._run_tasks()
        elif self._tasks:
            self._start()

    def _run_tasks(self) -> None:
        tasks, count = self._tasks, len(self._tasks)
        for slow in [slow for slow in self._slow_futures if slow.value.is_ready()]:
            self._attempt(slow.call, slow.value)
            self._slow_futures.remove(slow)
        for _ in range(count):
            call, values, step, size = tasks[0]
            if self._stopped:
                self._refuse(values)
            elif values is None:
                self._attempt(call)
            elif values.is_ready():
                self._attempt(call, values)
                if values.has_more:
                    self._progressed = time.monotonic()
                    return
            elif not self._run_ready_part(call, values, step):
                return
            tasks.popleft()
            self._bytes_out += size
            self._progressed = time.monotonic()

    def _run_ready_part(self, call: Callable[[Pending], object], values: Pending, step: int) -> bool:
        """Deals with values that are not all computed, or returns False if they deserve more time."""
        if values.pending():
            if 0 <= time.time() - values.time < _FUTURE_GRACE:
                return False
            values, *futures = values.split()
        else:
            futures = []
        if values.is_ready():
            self._attempt(call, values)
            if values.has_more:
                return False
        elif time.monotonic() - self._hurried_at > _HURRIED_VALUE_WAIT:
            self._give_up(values, step, "device")
        else:
            return False
        self._slow_futures += [_SlowFuture(call, future, step) for future in futures]
        return True

    def _refuse(self, values: Pending | None) -> None:
        if values is not None:
            self.failures.add_message(self._source, f"{self._source} was closed by another thread during a report.")

    def _give_up(self, values: Pending, step: int, what: str) -> None:
        names = f" of {list(values.pending())}" if what == "Future" else ""
        self.failures.add_message(
            "Waiting for a value", f"The {what}{names} had not finished step {step} when reporting ended."
        )

    def _attempt(self, call: Callable[..., object], *args: object) -> None:
        try:
            call(*args)
        except BaseException as error:  # Even SystemExit: with this thread gone, nothing more would be stored.
            self.failures.add(self._source, error)
