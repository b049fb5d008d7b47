"""Chooses the operations that suit some arrays."""

import functools
from typing import Any

from oscilloscope.arrays._jit import framework_of
from oscilloscope.arrays._kinds import Framework
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._numpy import Ops


@functools.cache
def _ops(framework: Framework) -> Ops:
    if framework == "jax":
        from oscilloscope.arrays.backends._jax import JaxOps

        return JaxOps()
    if framework == "tensorflow":
        from oscilloscope.arrays.backends._tensorflow import TensorFlowOps

        return TensorFlowOps()
    return Ops()


def ops_for(*trees: Any) -> Ops:
    """The operations of the framework that the arrays of these trees belong to; NumPy's if there is no other."""
    return _ops(framework_of(split(trees)[0]))
