"""Chooses the operations that suit some arrays."""

import functools
from typing import Any

from oscilloscope.arrays._jit import framework_of
from oscilloscope.arrays._kinds import Framework
from oscilloscope.arrays._ops import Ops
from oscilloscope.arrays._trees import split


@functools.cache
def _ops(framework: Framework) -> Ops:
    if framework == "jax":
        from oscilloscope.arrays._ops_jax import JaxOps

        return JaxOps()
    if framework == "tensorflow":
        from oscilloscope.arrays._ops_tensorflow import TensorFlowOps

        return TensorFlowOps()
    return Ops()


def ops_for(*trees: Any) -> Ops:
    """The operations of the framework that the arrays of these trees belong to; NumPy's if there is no other."""
    return _ops(framework_of(split(trees)[0]))
