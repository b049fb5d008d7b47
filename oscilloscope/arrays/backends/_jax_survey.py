"""Finds the marks in the jaxpr of a whole step, pairs each value with its gradient, and describes them as sites."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from oscilloscope.arrays._tap_sites import Loop, Site
from oscilloscope.arrays._types import DType
from oscilloscope.arrays.backends._jax_flow import Address, Frame, Place, follow
from oscilloscope.arrays.backends._jax_marks import Kind, Mark, Root, mark_p
from oscilloscope.arrays.backends._jax_relu import rectified_in
from oscilloscope.arrays.backends._jax_scales import Other, Scale, Scales
from oscilloscope.arrays.backends._jax_shards import Shards, shards_in
from oscilloscope.arrays.backends._jaxprs import inner_jaxprs

_SKIP = "Leave it out with paths=."
_CLOSED = "out of which it cannot be brought. Use a scan of fixed length, or leave it out with paths=."
_UNUSED = "the gradient of a tap whose result is not used, which JAX does not compute. Write `x = osc.tap(name, x)`."
_REMOVED = (
    "in code that JAX traced and then dropped: its result is unused, or a custom derivative took its place. Write "
    "`x = osc.tap(name, x)`, in the function that the training pass runs."
)
_UNMATCHED = f"differentiated more or less often than it is computed, so it has no one gradient. {_SKIP}"
_BYPASSED = f"differentiated twice under jax.checkpoint, which splits its gradient in two. {_SKIP}"
_REPLICATED = f"the same on several devices of an unchecked shard_map, which each hold a part of its gradient. {_SKIP}"
_BY_UNIT = (
    "split among the devices of a shard_map by weights that are sharded on their last axis, so its shards are no rows "
    "of a batch. Tap it after the psum or all_gather, or leave it out with paths=."
)
_UNKNOWN_SHARE = (
    "the gradient of one micro-batch or device, whose share in the update is unknown, since the gradients of the "
    'weights reach no optax optimizer. Return them as "grads", and use `instrument`.'
)
_STILL_SCALED = (
    "the gradient of a scaled loss, and the unscaled gradients of the weights cannot be seen. Give those to an optax "
    'optimizer, or return them as "grads" and use `instrument`.'
)
_UNKNOWN_SCALE = (
    "a gradient whose scale is unknown, since the step rescales the gradients of the weights unevenly before the "
    "optimizer gets them. Sum them, and multiply them all by the same scalars, outside any cond."
)

# The address of a marked value, or for a link those of the values that it may come from.
_Origin = Address | frozenset[Address] | None


class Found(NamedTuple):
    """One mark in the step. `weight` is the path of the argument that its second operand comes from."""

    place: Place
    equation: JaxprEqn
    weight: str | None

    @property
    def mark(self) -> Mark:
        return self.equation.params["mark"]  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.equation.invars[0].aval.shape
        return tuple(shape[axis] for axis in self.mark.order or range(len(shape)))

    @property
    def is_trained(self) -> bool:
        """Whether it is in a training pass. What JAX moves out of a scan loses its transforms, but not its mark."""
        is_differentiated = self.mark.token is not None or self.mark.is_split_off
        return self.place.is_forward or (is_differentiated and not self.place.is_backward)

    @property
    def dtype(self) -> DType:
        return self.equation.invars[0].aval.dtype


@dataclasses.dataclass
class Source:
    """A marked value and its cotangent.

    Attributes:
        axes: Those of a `shard_map` along which the value differs.
        frames: The loops that it runs in.
        no_gradient: Why its gradient cannot be had. Without this or a cotangent, the step computes none.
    """

    value: Found
    cotangent: Found | None = None
    axes: tuple[str, ...] = ()
    is_split_by_unit: bool = False
    frames: tuple[Frame, ...] = ()
    scale: Scale = Scale()  # noqa: RUF009
    no_gradient: str | None = None

    def loops_at(self, place: Place) -> tuple[Frame, ...]:
        return tuple(x for x in place.frames if x.is_scan or self.axes)

    def lengths(self, frames: Iterable[Frame]) -> tuple[int, ...]:
        return tuple(
            x.equation.params["length"]
            if x.is_scan
            else math.prod(x.equation.params["mesh"].shape[axis] for axis in self.axes)
            for x in frames
        )

    def frames_of_pass(self) -> list[Address]:
        """Returns the frames that hold both the value and its cotangent, and so a whole forward and backward pass."""
        others = [] if self.cotangent is None else [x.address for x in self.cotangent.place.frames]
        return [x.address for x in self.value.place.frames if x.address in others]


def _find(jaxpr: Jaxpr, paths: Sequence[str | None]) -> list[Found]:
    found: dict[Address, Found] = {}

    def rule(place: Place, equation: JaxprEqn, origins: list[str | None]) -> str | None:
        if equation.primitive is mark_p:
            found[place.address] = Found(place, equation, origins[1] if origins[1:] else None)
            return origins[0]
        # A weight that was cast, sliced, gathered or updated is still that weight.
        sizes = [math.prod(getattr(x.aval, "shape", ())) for x in equation.invars]
        return next(
            (origin for origin, size in zip(origins, sizes, strict=True) if origin and size == max(sizes)), None
        )

    follow(jaxpr, paths, rule, lambda a, b: a or b)
    return list(found.values())


def _links(jaxpr: Jaxpr) -> dict[Address, frozenset[Address]]:
    """Returns, for each cotangent, the values that its link may come from. The branches of a `cond` share theirs."""
    found: dict[Address, frozenset[Address]] = {}

    def join(*facts: _Origin) -> frozenset[Address]:
        return frozenset().union(*(x for x in facts if isinstance(x, frozenset)))

    def rule(place: Place, equation: JaxprEqn, facts: list[_Origin]) -> _Origin:
        if (kind := _kind_of(equation)) is Kind.VALUE:
            return place.address
        if kind is Kind.LINK:
            return frozenset(x for x in facts if isinstance(x, tuple))
        if kind is Kind.COTANGENT:
            found[place.address] = join(*facts[1:])
        return join(*facts) if kind is None else None

    follow(jaxpr, [None] * len(jaxpr.invars), rule, join)
    return found


def _kind_of(equation: JaxprEqn) -> Kind | None:
    return equation.params["mark"].kind if equation.primitive is mark_p else None


def _pair(jaxpr: Jaxpr, found: Sequence[Found]) -> list[Source]:
    """A function that is traced once and called twice has the same token twice, so only links tell its calls apart."""
    sources = [Source(x) for x in found if x.mark.kind is Kind.VALUE]
    by_token = collections.defaultdict[object, list[Source]](list)
    for source in (x for x in sources if x.value.mark.token is not None):
        by_token[source.value.mark.token].append(source)
    links = _links(jaxpr) if any(len(alike) > 1 for alike in by_token.values()) else {}
    for x in (x for x in found if x.mark.kind is Kind.COTANGENT):
        alike = by_token[x.mark.token]
        linked = [one for one in alike if one.value.place.address in links.get(x.place.address, ())] or alike
        choices = [branch[-1] for branch in x.place.branches]
        own = [one for one in linked if [branch[-1] for branch in one.value.place.branches] == choices]
        for source in own or linked:
            is_sole = len(own) == 1 and source.cotangent is None and source.no_gradient is None
            source.cotangent, source.no_gradient = (x, None) if is_sole else (None, _UNMATCHED)
    return sources


def _module_paths(values: Sequence[Found]) -> list[str]:
    """Returns the path of each module's root. Where there are several models, it begins with the model's name."""
    by_weight = [
        tuple(x.weight.removesuffix(f"/{root.weight}").split("/"))
        if (root := x.mark.label.root) and x.weight and x.weight.endswith(f"/{root.weight}")
        else None
        for x in values
    ]
    columns = zip(*(x for x in by_weight if x is not None), strict=False)
    start = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    known = {x.mark.label.root: path for x, path in zip(values, by_weight, strict=True) if path is not None}
    unknown = {root.kind for x in values if (root := x.mark.label.root) and root not in known and not root.parent}

    def path_of(root: Root, own: tuple[str, ...] | None) -> str:
        if own is not None:
            return "/".join(part for index, part in enumerate(own[start:]) if (index, part) != (1, "params"))
        if root.parent is not None:
            return _joined(path_of(root.parent[0], known.get(root.parent[0])), root.parent[1])
        return root.kind if known or len(unknown) > 1 else ""

    return [path_of(root, own) if (root := x.mark.label.root) else "" for x, own in zip(values, by_weight, strict=True)]


def root_paths(jaxpr: Jaxpr, paths: Sequence[str | None]) -> dict[object, str]:
    """Returns the path of each root that has marks in the step. The arguments are as for a `Survey`."""
    values = [x for x in _find(jaxpr, paths) if x.mark.kind is Kind.VALUE]
    return {x.mark.label.root: path for x, path in zip(values, _module_paths(values), strict=True)}


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _named(sources: list[Source]) -> list[tuple[str, Source]]:
    """Names the sources. Of a name that runs in the training pass, other runs, as for evaluation, are left out."""
    named = []
    for source, start in zip(sources, _module_paths([x.value for x in sources]), strict=True):
        label = source.value.mark.label
        named.append(
            (_joined(_joined(start, label.path) or (label.root.kind if label.root else ""), label.leaf), source)
        )
    trained = {name for name, source in named if source.value.is_trained}
    return [(name, source) for name, source in named if source.value.is_trained or name not in trained]


def _are_exclusive(a: Source, b: Source) -> bool:
    """Returns whether two values are alike, and lie in different branches of one `cond`."""
    looks = [(x.value.shape, x.value.dtype, x.lengths(x.frames), x.value.place.closed) for x in (a, b)]
    pairs = zip(a.value.place.branches, b.value.place.branches, strict=False)
    return looks[0] == looks[1] and any(x[:-1] == y[:-1] and x != y for x, y in pairs)


class Survey:
    """The activations of a step.

    Args:
        paths: For each argument, its path among the weights, or None. They give NNX modules their paths.
        tapped: The shape and dtype of each name and leaf that `tap` was called with, whether or not the jaxpr shows it.

    Attributes:
        sources: For each site, its marks: one, or one for each branch of a `cond`.
        values: The sites of the activations, and `gradients` those of their gradients.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        paths: Sequence[str | None],
        tapped: Mapping[tuple[str, str], tuple[tuple[int, ...], DType]],
    ) -> None:
        self._jaxpr, self.scales = jaxpr, Scales(jaxpr)
        self._rectified = rectified_in(jaxpr)
        self._shards: dict[Address, dict[Address, Shards]] = {}
        named = _named(_pair(jaxpr, _find(jaxpr, paths)))
        self._parts = self._micro_batch_loops([source for _, source in named])
        self._keys: dict[Address, int] = {}
        groups: list[tuple[str, list[Source]]] = []
        for name, source in named:
            self._describe(source)
            others = (x for own, x in groups if own == name) if source.value.place.branches else ()
            if group := next((x for x in others if all(_are_exclusive(source, other) for other in x)), None):
                group.append(source)
            else:
                groups.append((name, [source]))
        self.sources = [group for _, group in groups]
        seen = {name for name, _ in groups}
        removed = [Site(name, *x, lost=_REMOVED) for key, x in tapped.items() if (name := _joined(*key)) not in seen]
        values = [self._site(name, group) for name, group in groups]
        self.values = (*values, *removed)
        self.gradients = (*map(self._gradient_site, values, self.sources), *removed)

    def _micro_batch_loops(self, sources: list[Source]) -> set[Address]:
        """Returns the loops that hold whole passes, none of which depends on the gradient of an earlier one."""
        loops = {address for source in sources for address in source.frames_of_pass()}
        inputs = [(value, cotangent) for value, own in self.scales.inputs.items() for cotangent in own] if loops else []
        return {x for x in loops if not any(a[: len(x)] == x == b[: len(x)] for a, b in inputs)}

    def _is_over_parts(self, frame: Frame) -> bool:
        return not frame.is_scan or frame.address in self._parts

    def _site(self, name: str, sources: list[Source]) -> Site:
        source = sources[0]
        loops = tuple(
            Loop(self._keys.setdefault(frame.address, len(self._keys)), length, self._is_over_parts(frame))
            for frame, length in zip(source.frames, source.lengths(source.frames), strict=True)
        )
        closed = source.value.place.closed
        if sum(not frame.is_scan for frame in source.value.place.frames) > 1:
            closed = "inside two nested calls of shard_map"
        lost = _BY_UNIT if source.is_split_by_unit else closed and f"{closed}, {_CLOSED}"
        value, may_be_skipped = source.value, self._may_be_skipped(sources)
        axis, is_rectified = value.mark.label.unit_axis, all(x.value.place.address in self._rectified for x in sources)
        return Site(name, value.shape, value.dtype, loops, lost, True, may_be_skipped, axis, is_rectified)

    def _gradient_site(self, site: Site, sources: list[Source]) -> Site:
        """A value that nothing is differentiated through, such as an input or an integer, has no gradient to list."""
        computed = [x for x in sources if x.cotangent is not None]
        lost = next((x.no_gradient for x in sources if x.no_gradient), None)
        if len({x.scale[:2] for x in computed}) > 1:
            lost = _UNKNOWN_SCALE
        return site._replace(
            lost=site.lost or lost,
            is_listed=bool(computed or lost),
            may_be_skipped=self._may_be_skipped(computed),
            is_rectified=False,
        )

    def _describe(self, source: Source) -> None:
        value, cotangent = source.value, source.cotangent
        is_divided = False
        for frame in [x for x in value.place.frames if not x.is_scan][:1]:
            if frame.address not in self._shards:
                self._shards[frame.address] = shards_in(frame)
            source.axes, source.is_split_by_unit, is_divided = self._shards[frame.address][value.place.address]
        source.frames = source.loops_at(value.place)
        if value.mark.label.is_bypassed:
            source.no_gradient = _BYPASSED
            return
        if cotangent is None:
            if value.mark.token is not None and value.mark.label.root is None and not self._is_used(value):
                source.no_gradient = _UNUSED
            return
        frames = source.loops_at(cotangent.place)
        fits = cotangent.shape == value.shape[max(0, len(value.shape) - len(cotangent.shape)) :]
        if not fits or source.lengths(frames)[: len(source.frames)] != source.lengths(source.frames):
            source.no_gradient = _UNMATCHED
            return
        # JAX moves a value that is the same in each run of a scan out of it, but not its gradient.
        source.frames += frames[len(source.frames) :]
        if is_divided:
            source.no_gradient = _REPLICATED
        elif cotangent.place.closed:
            source.no_gradient = f"a gradient that arises {cotangent.place.closed}. {_SKIP}"
        else:
            source.no_gradient = self._find_scale(source, cotangent)

    def _find_scale(self, source: Source, cotangent: Found) -> str | None:
        """Sets the scale of a source's cotangent, or returns why it is unknown."""
        place = cotangent.place
        scale, frames = self.scales.of(place.address), [x.address for x in place.frames]
        has_parts = any(self._is_over_parts(x) and x.address in source.frames_of_pass() for x in source.frames)
        is_as_it_arose = scale is Other.DERIVED or (isinstance(scale, Scale) and scale[:2] == Scale()[:2])
        if is_as_it_arose and self.scales.is_unscaled_somewhere(place.address):
            return _STILL_SCALED
        if scale is Other.DERIVED:
            return _UNKNOWN_SHARE if has_parts else None
        if (
            isinstance(scale, Other)
            or scale.is_unclear
            or (scale.is_uneven and (has_parts or cotangent.mark.is_per_example))
        ):
            return _UNKNOWN_SCALE
        if any(x.is_scan and self._is_over_parts(x) and x.address in (scale.clipped_in or ()) for x in place.frames):
            return _UNKNOWN_SCALE
        for number, _ in scale.terms:
            at = self.scales.operands[number][0]
            is_around = [x.address for x in at.frames] == frames[: len(at.frames)]
            if not is_around or at.branches or at.closed or not all(map(self._is_over_parts, at.frames)):
                return _UNKNOWN_SCALE
        source.scale = scale
        return None

    def _may_be_skipped(self, sources: list[Source]) -> bool:
        """Returns whether some choice of branches computes none of these."""

        def count(branch: Address) -> int:
            return len(self._jaxpr_at(branch[:-2]).eqns[branch[-2]].params["branches"])

        return sum(Fraction(1, math.prod(map(count, x.value.place.branches))) for x in sources) < 1

    def _jaxpr_at(self, address: Address) -> Jaxpr:
        jaxpr = self._jaxpr
        for index, number in zip(address[::2], address[1::2], strict=True):
            jaxpr = list(inner_jaxprs(jaxpr.eqns[index].params))[number]
        return jaxpr

    def _is_used(self, value: Found) -> bool:
        jaxpr, [result] = self._jaxpr_at(value.place.address[:-1]), value.equation.outvars
        operands = (x for equation in jaxpr.eqns if _kind_of(equation) is not Kind.LINK for x in equation.invars)
        return any(x is result for x in [*jaxpr.outvars, *operands])
