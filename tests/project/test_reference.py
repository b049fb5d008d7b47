"""The docstrings that `make docs` makes the reference of."""

import doctest
import importlib
import inspect

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from tests.project import public_api

pytestmark = pytest.mark.slow

WITH_EXAMPLES = [
    *(f"oscilloscope.{name}" for name in ("MetricCallback", "MetricCallback.add_alarm", "every", "tap")),
    *(f"oscilloscope.adapters.{name}" for name in ("jax.watch", "keras.KerasCallback", "tensorflow.watch")),
    *(f"measurements.{name}" for name in ("evaluate", "norm", "window")),
    *(f"reporters.{name}" for name in ("read_runs", "save_dict", "start_run")),
]


def found(name):
    """Returns a public name's owner, and what it stands for."""
    module = max((x for x in public_api.MODULES if name.startswith(f"{x}.")), key=len)
    owner = item = importlib.import_module(module)
    for part in name.removeprefix(f"{module}.").split("."):
        owner, item = item, getattr(item, part)
    return owner, item


def names():
    listed = (line.removeprefix("class ").partition("(")[0] for line in public_api.LISTING.read_text().splitlines())
    return [name for name in listed if not name.endswith("__")]


def test_every_public_name_is_described():
    def is_described(name):
        owner, item = found(name)
        if callable(item) or isinstance(item, property) or not inspect.isclass(owner):
            return bool(inspect.getdoc(item))
        return any(name.rpartition(".")[2] in (base.__doc__ or "") for base in owner.__mro__)

    assert [name for name in names() if not is_described(name)] == []


def test_no_example_is_left_untested():
    assert {name for name in names() if "Examples:\n" in (found(name)[1].__doc__ or "")} == set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_gives_what_it_says(name):
    owner, item = found(name)
    given = {"np": np, "osc": osc, "measurements": measurements, "reporters": reporters}
    given |= {item.__name__: item} if "adapters" in owner.__name__ else {}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(item), given, name, None, 0)
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples))
