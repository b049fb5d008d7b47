"""Lets other threads use a scope between the steps of its training loop."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

from oscilloscope._util.failures import Failures
from oscilloscope._util.logging import logging

_MAX_WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.01
_Result = TypeVar("_Result")


class CallQueue:
    """Makes each call while no other thread is in the middle of a step.

    The loop takes no lock for the length of a step. It marks the step as begun, and takes `lock` only to plan one on
    which something may be due. A caller holds `lock`, makes sure that the loop will ask for it, and only then looks at
    the marks: so either the caller sees the step, or the step waits for the caller.

    Attributes:
        in_step: Whether a step has begun and has not been counted.
        open_plan: The latest plan, until it has run.
        compiled_loop_id: The thread that is inside a loop compiled whole, which goes on between its calls to the host.
        waiting: The calls that the loop is to make after its next step.

    Args:
        wake: Makes the loop plan its next step, even if nothing is due.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.in_step = False
        self.open_plan: object = None
        self.waiting: collections.deque[Callable[[], None]] = collections.deque()
        self.loop_id: int | None = None
        self.compiled_loop_id: int | None = None
        self._depth = 0
        self.failures = Failures()
        self._loop: threading.Thread | None = None
        self._wake = wake

    def note_loop(self) -> None:
        """Notes that this thread runs the training loop."""
        self.loop_id, self._loop = threading.get_ident(), threading.current_thread()

    def begin_step(self) -> None:
        """Marks a step as begun, and returns once no other thread's call is under way."""
        self.in_step = True
        if self._depth:
            with self.lock:
                pass

    def end_step(self) -> None:
        self.in_step, self.open_plan = False, None

    def loop_is_elsewhere(self) -> bool:
        loop = self._loop
        return loop is not None and threading.get_ident() != self.loop_id and loop.is_alive()

    def call(self, name: str, function: Callable[[], _Result], insist: bool) -> _Result | None:
        """Returns `function()`, from this thread if no other is in a step, and else from the loop's after that step.

        A step may be long, or have failed and so never end. After a while the call is left to the loop, or, with
        `insist`, made here all the same.
        """
        with self._exclusively():
            if self._is_free():
                return function()
        answer: futures.Future[_Result] = futures.Future()
        abandoned = False

        def respond() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(function())
                except BaseException as error:
                    answer.set_exception(error)
                    if abandoned or not isinstance(error, Exception):
                        raise

        self.defer(name, respond)
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while not futures.wait([answer], _POLL_SECONDS).done:
            with self._exclusively():  # The loop holds it while it responds.
                late = time.monotonic() > deadline
                if (self._is_free() or (late and insist)) and answer.cancel():
                    return function()
                if late and not answer.done():
                    abandoned = True
                    logging.warning("%s has not been done yet: it follows a step that another thread is in.", name)
                    return None
        return answer.result()

    def defer(self, name: str, function: Callable[[], object]) -> None:
        """Leaves a call to the loop's next step, without waiting. Its failure is logged."""

        def attempt() -> None:
            try:
                function()
            except Exception as error:
                self.failures.add(f"{name}, called from another thread,", error)

        self.waiting.append(attempt)
        self._wake()

    def serve(self) -> None:
        """Makes the calls that are waiting now. Those that they lead to wait for another step."""
        with self._exclusively():
            for _ in range(len(self.waiting)):
                if self.waiting:  # One of them may be `finish`, which serves the rest.
                    self.waiting.popleft()()

    def _is_free(self) -> bool:
        if self._depth > 1:  # This thread is inside such a call already.
            return True
        self._wake()
        if self.compiled_loop_id is not None and threading.get_ident() not in (self.compiled_loop_id, self.loop_id):
            return False
        return not (self.in_step or self.open_plan is not None) or not self.loop_is_elsewhere()

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self.lock:
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                self._wake()  # The call may have planned a step, and so have taken the loop's place.
