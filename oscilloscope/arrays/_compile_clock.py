"""Counts the time this process spends compiling, so that rates and budgets can leave it out."""

import threading
import time

from oscilloscope.arrays.backends._registry import loaded_backends

_lock = threading.Lock()
_total = 0.0
_spans: list[tuple[float, float]] = []
_MAX_SPANS = 4096


def note_compilation(seconds: float) -> None:
    """Counts the last `seconds` as compilation. Time that was counted already is not counted again."""
    global _total
    with _lock:
        end = time.perf_counter()
        start = end - seconds
        # Compilations nest, and the inner ones end first.
        while _spans and _spans[-1][1] > start:
            inner_start, inner_end = _spans.pop()
            _total -= inner_end - inner_start
            start = min(start, inner_start)
        _spans.append((start, end))
        del _spans[:-_MAX_SPANS]
        _total += end - start


def compile_seconds() -> float:
    """Returns a running total of compilation time; only differences mean anything.

    It covers the TensorFlow functions that this library traces, and all that JAX compiles from the first reading
    after JAX was imported.
    """
    loaded_backends()  # A backend starts counting when it is loaded.
    return _total
