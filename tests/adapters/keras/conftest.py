"""These tests run on the backend that KERAS_BACKEND selects; test_processes.py runs them again on JAX."""

import pathlib

import pytest


def pytest_collection_modifyitems(items):
    here = pathlib.Path(__file__).parent
    for item in items:
        if here in item.path.parents:
            item.add_marker(pytest.mark.slow)
