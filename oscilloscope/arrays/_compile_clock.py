"""Counts the time this process spends compiling, so that rates and budgets can leave it out."""

import contextlib
import threading
import time
from collections.abc import Iterator

from oscilloscope.arrays.backends._registry import loaded_backends

_lock = threading.Lock()
_total = 0.0
_spans: list[tuple[float, float]] = []
_MAX_SPANS = 4096
# About what a program's first dispatch takes. Any more may be the step itself, which some devices run at once.
_FIRST_DISPATCH = 0.005


def note_compilation(seconds: float, end: float | None = None) -> None:
    """Counts the `seconds` before `end`, or now, as compilation. Time that was counted already is not counted again."""
    global _total
    with _lock:
        end = time.perf_counter() if end is None else end
        start = end - seconds
        # Compilations nest, and the inner ones end first.
        while _spans and _spans[-1][1] > start:
            inner_start, inner_end = _spans.pop()
            _total -= inner_end - inner_start
            start, end = min(start, inner_start), max(end, inner_end)
        _spans.append((start, end))
        del _spans[:-_MAX_SPANS]
        _total += end - start


@contextlib.contextmanager
def first_call() -> Iterator[None]:
    """Counts what a call spends around compiling too: some milliseconds, as long as many short steps."""
    start = time.perf_counter()
    yield
    with _lock:
        compiled = _spans[-1][1] if _spans else start
    if compiled > start:
        end = min(time.perf_counter(), compiled + _FIRST_DISPATCH)
        note_compilation(end - start, end)


def compile_seconds() -> float:
    """Returns a running total of compilation time; only differences mean anything.

    It covers the TensorFlow functions that this library traces, and all that JAX compiles from the first reading
    after JAX was imported.
    """
    loaded_backends()  # A backend starts counting when it is loaded.
    return _total
