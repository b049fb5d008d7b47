"""Taps a symbolic tensor of a Keras model that is being built.

The tap becomes one of Keras's own `Identity` layers, whose name holds the tap's. So it is saved and cloned with the
model, which still loads without this library.
"""

import itertools
import re
import sys
import weakref
from typing import Any
from urllib.parse import quote, unquote

from oscilloscope._util.classes import cached_by_type, is_a
from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays._types import Tree

_LAYER_NAME = re.compile(r"tap\.\d+\.(.+)")
_numbers = itertools.count()
_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()


@cached_by_type
def is_symbolic(x: object) -> bool:
    return is_a(x, "keras", "KerasTensor")


def tap_symbolic(name: str, x: Tree) -> Tree:
    if (opened := open_container(x)) is not None:
        keys, children, (build, argument) = opened
        return build(argument, [tap_symbolic(f"{name}/{key}", one) for key, one in zip(keys, children, strict=True)])
    if not is_symbolic(x):
        return x
    # TensorFlow allows few characters in a name, and a model no name twice.
    escaped = quote(name, safe="").replace("~", "%7E").replace("%", ">")
    dtype = x.dtype if x.dtype in ("float16", "bfloat16", "float64") else "float32"
    layer = sys.modules["keras"].layers.Identity(name=f"tap.{next(_numbers)}.{escaped}", dtype=dtype, autocast=False)
    _layers.add(layer)
    return layer(x)


def tap_name(layer: Any) -> str | None:
    """Returns the name of the tap that a layer stands for, if it does."""
    return unquote(match[1].replace(">", "%")) if (match := _LAYER_NAME.fullmatch(layer.name)) else None


def unused_taps(model: Any) -> list[str]:
    """Returns the taps of a Functional model's tensors whose results were thrown away, so that it never runs them."""
    own = set(getattr(model, "operations", ())) if _layers else set()
    unused = (x for x in _layers if not (x in own or x._outbound_nodes) and x.input._keras_history.operation in own)
    return sorted(filter(None, map(tap_name, unused)))
