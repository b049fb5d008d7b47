"""Tells how each marked value inside a `shard_map` is spread over the devices."""

from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from oscilloscope.arrays.backends import _jax_internals as internals
from oscilloscope.arrays.backends._jax_flow import Address, Frame, Place, follow
from oscilloscope.arrays.backends._jax_marks import mark_p
from oscilloscope.arrays.backends._jaxprs import JOINING, PARTING

# Each axis of the mesh along which a value varies, and whether that comes from an argument's last axis being split.
_Varies = frozenset[tuple[str, bool]] | None


class Shards(NamedTuple):
    """How one value is spread.

    Attributes:
        axes: Those of the mesh along which it differs.
        is_split_by_unit: Whether the devices hold different units of it, or terms of a sum, and not different examples.
        is_gradient_split: Whether devices that hold the same value may each hold a part of its gradient.
    """

    axes: tuple[str, ...]
    is_split_by_unit: bool
    is_gradient_split: bool


def _join(a: _Varies, b: _Varies) -> _Varies:
    return a | b if a and b else a or b


def shards_in(frame: Frame) -> dict[Address, Shards]:
    params, found = frame.equation.params, {}
    mapped = internals.shard_map_of(params)
    sizes = {axis: size for axis, size in params["mesh"].shape.items() if axis in mapped.axes}

    def rule(place: Place, equation: JaxprEqn, facts: list[_Varies]) -> _Varies:
        name, varies = equation.primitive.name, frozenset().union(*filter(None, facts))
        over = jax.tree.leaves(equation.params.get("axis_name", equation.params.get("axes")))
        if equation.primitive is mark_p:
            own = facts[0] or frozenset()
            along = internals.varying_axes(equation.invars[0].aval) if mapped.is_checked else {axis for axis, _ in own}
            found[place.address] = Shards(
                tuple(axis for axis in sizes if axis in along),
                any((axis, True) in own and size > 1 for axis, size in sizes.items()),
                not mapped.is_checked and any(size > 1 for axis, size in sizes.items() if axis not in along),
            )
            return own
        if name.startswith(JOINING) and equation.params.get("axis_index_groups") is None:
            return frozenset(x for x in varies if x[0] not in over)
        return varies | {(axis, False) for axis in over} if name in PARTING else varies

    arguments: list[_Varies] = [
        frozenset(
            (axis, 0 < index == x.aval.ndim - 1) for index, entry in enumerate(spec) for axis in jax.tree.leaves(entry)
        )
        for spec, x in zip(mapped.in_specs, params["jaxpr"].invars, strict=True)
    ]
    follow(params["jaxpr"], arguments, rule, _join, Place((*frame.address, 0)))
    return found
