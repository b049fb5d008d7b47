"""How long a `Future` is waited for."""

import concurrent.futures
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

# The seconds after which any wait ends: for the device, for a reporter's call, or for a Future that is being run.
LONGEST_WAIT = 3600.0
# Nothing shows that a Future which no executor is running will ever resolve.
_IDLE_FUTURE_WAIT = 30.0


def patience_for(futures: Iterable[Future[Any]]) -> float:
    """The seconds to wait for the next of these Futures to resolve."""
    return LONGEST_WAIT if any(future.running() for future in futures) else _IDLE_FUTURE_WAIT


def result_of(future: Future[Any]) -> Any:
    """Its result, or TimeoutError once patience has run out."""
    began = time.monotonic()
    while not future.done() and time.monotonic() - began < patience_for([future]):
        concurrent.futures.wait([future], timeout=1)
    return future.result(timeout=0)
