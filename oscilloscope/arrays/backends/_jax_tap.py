"""Marks values inside a JAX program with a tap: an identity primitive, which is bound only while they are collected."""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, mlir

from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, DType, Tree
from oscilloscope.arrays.backends import _jax_internals as internals
from oscilloscope.arrays.backends._jax_internals import Params
from oscilloscope.arrays.backends._jaxprs import inner_jaxprs


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One call of `tap`.

    Attributes:
        label: What the caller said about it.
        parts: For each tree that was tapped, its structure, and which of the tap's operands are its leaves.
        shapes: The shape of each operand.
        max_repeats: How many runs under `scan` are worth keeping.
        lost: Why its values cannot be had, or None.
        function: If given, the tap has one operand and no result, and what it shows is this function of the operand,
            as the part "value".
        axes: Those of a `shard_map` along which each device's value is wanted. They become one further axis.
    """

    label: object
    parts: Mapping[str, tuple[Skeleton, slice]]
    shapes: Sequence[tuple[int, ...]]
    max_repeats: int | None
    lost: str | None = None
    function: Callable[[Array], Tree] | None = None
    axes: tuple[str, ...] = ()

    def zeros(self, part: str) -> Tree:
        """Returns a tree that is shaped like a tapped one, and takes no memory."""
        skeleton, own = self.parts[part]
        return skeleton.fill([np.broadcast_to(0.0, shape) for shape in self.shapes[own]])


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for a leaf that could not be brought out. The reason continues "it is ..."."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Tapped:
    """What a tap saw. A leaf that is also an argument or a result of the program is the very same object.

    Attributes:
        leaves: Arrays, or `Lost`.
        repeats: The lengths of the scans around it, outermost first. Each leaf has these as further axes, in the order
            in which the steps ran.
        zeroed: The leaves that arise in a branch of a `cond`, and are zero when another is taken.
    """

    site: Site
    leaves: Sequence[Array]
    repeats: tuple[int, ...] = ()
    zeroed: frozenset[int] = frozenset()

    def why_lost(self, part: str) -> str | None:
        lost = (x.reason for x in self.leaves[self.site.parts[part][1]] if type(x) is Lost)
        return next(lost, None)

    def is_zeroed(self, part: str) -> bool:
        return not self.zeroed.isdisjoint(range(len(self.leaves))[self.site.parts[part][1]])

    def tree(self, part: str, convert: Callable[[Array], Array] = lambda x: x) -> Tree:
        skeleton, own = self.site.parts[part]
        return skeleton.fill([convert(x) for x in self.leaves[own]])

    def map(self, function: Callable[[Array], Array]) -> "Tapped":
        return dataclasses.replace(self, leaves=[x if type(x) is Lost else function(x) for x in self.leaves])


# The primitive.


def _results(*leaves: Array, site: Site) -> Sequence[Array]:
    return leaves if site.function is None else ()


tap_p = Primitive("oscilloscope_tap")
tap_p.multiple_results = True
tap_p.def_impl(_results)
tap_p.def_abstract_eval(_results)
mlir.register_lowering(tap_p, lambda context, *leaves, site: _results(*leaves, site=site))
# A value that is differentiated through, as an inner update of meta-learning is, counts as part of the model.
ad.primitive_jvps[tap_p] = lambda primals, tangents, site: (primals, tangents)


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], site: Site) -> tuple[list[Array], Sequence[int | None]]:
    is_mapped = any(axis is not None for axis in axes)
    return tap_p.bind(*leaves, site=dataclasses.replace(site, lost="under jax.vmap") if is_mapped else site), axes


internals.define_batching(tap_p, _batch)


@dataclasses.dataclass(frozen=True)
class Marking:
    """One occasion on which activations are marked too. No trace from another is reused, so that all `tap`s are seen.

    Attributes:
        tapped: The shape and dtype of each name and leaf that was tapped.
        layers: If given, each layer is traced under a name scope that ends in its place in this list.
    """

    number: int = dataclasses.field(default_factory=itertools.count().__next__)
    tapped: dict[tuple[str, str], tuple[tuple[int, ...], DType]] = dataclasses.field(default_factory=dict)
    layers: list[tuple[object, str]] | None = None


class _Thread(threading.local):
    is_collecting = False
    marking: Marking | None = None


_thread = _Thread()


def is_collecting() -> bool:
    return _thread.is_collecting


def current_marking() -> Marking | None:
    return _thread.marking


@contextlib.contextmanager
def collecting(is_on: bool, marking: Marking | None = None) -> Iterator[None]:
    """Turns taps on or off. A function that was traced with other settings is traced again."""
    before = _thread.is_collecting, _thread.marking
    _thread.is_collecting, _thread.marking = is_on, marking
    try:
        with internals.trace_cache(f"oscilloscope{marking.number if marking else ''}" if is_on else None):
            yield
    finally:
        _thread.is_collecting, _thread.marking = before


def tap(label: object, trees: Mapping[str, Tree], max_repeats: int | None = None) -> dict[str, Tree]:
    """Returns the trees, and shows them to the enclosing `collect`, if there is one."""
    if not _thread.is_collecting:
        return dict(trees)
    leaves: list[Array] = []
    parts = {}
    for name, tree in trees.items():
        own, skeleton = split(tree, lambda x: isinstance(x, jax.Array))
        parts[name] = skeleton, slice(len(leaves), len(leaves) + len(own))
        leaves += own
    site = Site(label, parts, [x.shape for x in leaves], max_repeats)
    same = Tapped(site, tap_p.bind(*leaves, site=site))
    return {name: same.tree(name) for name in trees}


# Finding taps.

_sites: "weakref.WeakKeyDictionary[Jaxpr, list[Site]]" = weakref.WeakKeyDictionary()


def sites_in(jaxpr: Jaxpr) -> list[Site]:
    if jaxpr not in _sites:
        _sites[jaxpr] = [site for equation in jaxpr.eqns for site in sites_of(equation.primitive, equation.params)]
    return _sites[jaxpr]


def sites_of(primitive: Primitive, params: Params) -> list[Site]:
    return [params["site"]] if primitive is tap_p else [x for jaxpr in inner_jaxprs(params) for x in sites_in(jaxpr)]


def holds_taps(primitive: Primitive, params: Params) -> bool:
    return bool(sites_of(primitive, params))
