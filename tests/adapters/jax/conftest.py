import functools

import jax
import pytest

from tests.adapters.jax.steps import LOOPS


@pytest.fixture(params=LOOPS)
def loop(request):
    return LOOPS[request.param]


@functools.cache
def _compilations():
    """One listener serves all tests, since JAX 0.6 has no public way to remove one."""
    seen = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    return seen


@pytest.fixture
def compilations():
    """A list that grows by one with each XLA compilation."""
    _compilations().clear()
    return _compilations()
