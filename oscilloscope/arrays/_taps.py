"""The values inside a model: `tap` marks one, and measurements read them all from a `Taps`.

An adapter supplies the state entries "activations" and "activation_grads", each in four steps:

    sites = [Site("block/out", (32, 64), x.dtype, loops=(Loop(0, 48),)), ...]    # 1. In forward order.
    recording = Recording(sites, jnp.zeros)      # 2. Trace the compiled measurements with this as the entry.
    requests = recording.requests                #    For each site, what they want of it: often nothing.
    captured[i] = capture(requests[i], x)        # 3. In the step, where the value of site i arises.
    taps = fill(sites, requests, captured)       # 4. The entry for the measurements.

`join` makes one entry of those of several micro-batches or replicas. A measurement that cannot be traced needs
`everything(sites)` as the requests.

To `split`, `pack`, `snapshot` and `arrays.jit`, a filled `Taps` is a tree of what was captured, and a `Recording` one
with no arrays, so both cross the boundary of a compiled function that way. To `leaves`, `map_arrays` and JAX's own
tree functions, either is a dict, and all its arrays are asked for whole.
"""

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from oscilloscope._util.checks import as_name, did_you_mean
from oscilloscope.arrays._arithmetic import concatenate, ops_for, scaled
from oscilloscope.arrays._skeleton import Compact, Opened
from oscilloscope.arrays._tap_sites import Layout, Site, layout_of
from oscilloscope.arrays._trees import leaves, map_arrays, split
from oscilloscope.arrays._types import Array, DType, Tree
from oscilloscope.arrays.backends._keras_symbolic import is_symbolic, tap_symbolic
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._objects import is_ragged
from oscilloscope.arrays.backends._ops import Ops
from oscilloscope.arrays.backends._registry import backend_of, is_array, loaded_backends

TAP_KEYS = ("activations", "activation_grads")
_Value = TypeVar("_Value")
Reducer: TypeAlias = Callable[[Ops, Array], Tree]
# What is wanted of one site: the results of some functions, and for None the whole array.
Wanted: TypeAlias = tuple[Reducer | None, ...]
Requests: TypeAlias = tuple[Wanted, ...]


def tap(name: str, x: _Value) -> _Value:
    """Returns `x`, and shows it to the measurements as `activations[name]`, with its gradient in `activation_grads`.

    Unless a due measurement wants it, it compiles to nothing. The leaves of a tree are "name/path". A tap that runs
    several times in a step gives "name/0", "name/1", in forward order.

    Examples:
        >>> import jax
        >>> from oscilloscope.adapters.jax import instrument
        >>> memory = reporters.MemoryReporter()
        >>> scope = osc.MetricCallback(reporter=memory)
        >>> scope.add_measurement("hidden", osc.every(1), measurements.norm("activations"))
        >>> step = instrument(lambda w, x: (w, {"loss": osc.tap("hidden", w * x).sum()}), scope)
        >>> _ = step(2.0, jax.numpy.array([3.0, 4.0]))
        >>> memory.store["hidden"]
        [10.0]
    """
    name = as_name(name, "name of a tap")
    found = split(x, lambda leaf: is_array(leaf) or is_ragged(leaf) or is_symbolic(leaf))[0]
    if any(map(is_symbolic, found)):
        return tap_symbolic(name, x)  # type: ignore[no-any-return]
    owners = (backend_of(leaf.flat_values if is_ragged(leaf) else leaf) for leaf in found)
    if (backend := next((owner for owner in owners if owner is not None and owner is not NUMPY), None)) is not None:
        return backend.tap(name, x)  # type: ignore[no-any-return]
    for backend in loaded_backends():  # NumPy arrays and Python numbers may be in any framework's step.
        backend.tap(name, x)
    return x


vars(tap)["autograph_info__"] = None  # A `tf.function` then calls it as it is, without rewriting its source.


class Reduced(NamedTuple):
    """What `Taps.reduce` gives for the paths that arise in one place, such as the layers of a scan.

    Attributes:
        paths: In forward order.
        results: The function's tree. Each array has two more axes in front, which count the paths and the parts.
        factors: For each part, what its values are still to be multiplied by. It is never negative, and is 1 except
            for gradients. A part whose factor is 0 counts as zeros, whatever it holds.
    """

    paths: tuple[str, ...]
    results: Tree
    factors: Array


class Taps(Mapping[str, Array], Compact):
    """The state entries "activations" and "activation_grads": a read-only mapping from path to array, in forward order.

    The paths cost nothing to read. Reading an item makes the step keep that whole array, and `reduce` spares it that.
    An update may be made of several parts: micro-batches, replicas or shards. Their arrays are joined along the first
    axis.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def reduce(self, function: Reducer, paths: Iterable[str] | None = None) -> list[Reduced]:
        """Applies `function(ops, x)` to each part of these paths' values, or of all, where they arise.

        The function gives a tree of small arrays, or None to leave the part out. Its results are found again by the
        function itself, so make it once. The caller merges the parts.
        """
        rows: dict[int, dict[str, int]] = {}
        for path in self if paths is None else paths:
            index, row = self._place(path)
            rows.setdefault(index, {})[path] = row
        return [self._reduced(function, index, chosen) for index, chosen in rows.items()]

    def computed(self, path: str) -> Array | None:
        """Returns None, unless only some branches of a `cond` compute a path: then whether each part of the update did.

        A part that did not reads as NaN, so return what comes of it as a `Conditional`.
        """
        index, row = self._place(path)
        if not self._layout.sites[index].may_be_skipped:
            return None
        return self._reduced(_is_computed, index, {path: row}).results[0]

    def unit_axis(self, path: str) -> int:
        """Returns the axis that counts a path's units, from the end: -1, unless a Keras model has channels first."""
        return self._layout.sites[self._place(path)[0]].unit_axis

    def is_rectified(self, path: str) -> bool:
        """Returns whether an activation goes into a ReLU and nothing else, so that only its positive entries count."""
        return self._layout.sites[self._place(path)[0]].is_rectified

    def is_repeat(self, path: str) -> bool:
        """Returns whether a path's last part numbers the runs of one tap."""
        return path in self._layout.repeats

    def __getitem__(self, path: str) -> Array:
        index, row = self._place(path)
        parts = [part.whole(row) for part in self._parts(None, index, path)]
        if len(shapes := {tuple(x.shape[1:]) for x in parts}) > 1:
            raise ValueError(
                f"The parts of the update cannot be joined into one {path!r}, since their rows have the shapes "
                f"{sorted(shapes, key=str)}. Pad them alike, or use a measurement that reduces each part, such as norm."
            )
        return parts[0] if len(parts) == 1 else concatenate([x if len(x.shape) else x[None] for x in parts])

    def __contains__(self, path: object) -> bool:
        return path in self._layout.places

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.places)

    def __len__(self) -> int:
        return len(self._layout.places)

    def __repr__(self) -> str:
        return f"Taps({list(self)})"

    # A mapping would compare its values.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def _place(self, path: str) -> tuple[int, int]:
        if path not in self:
            raise KeyError(f"Nothing was tapped at {path!r}. {did_you_mean(path, self)}")
        if path in self._layout.lost:
            raise ValueError(f"The value at {path!r} cannot be had: it is {self._layout.lost[path]}")
        return self._layout.places[path]

    def _reduced(self, function: Reducer, index: int, rows: dict[str, int]) -> Reduced:
        parts = self._parts(function, index, next(iter(rows)))
        parts = [part for part in parts if part.tree is not None] or parts[:1]
        results = [part.rows(list(rows.values())) for part in parts]
        factors = [part.each_factor() for part in parts]
        if len(parts) > 1:
            ops = ops_for(results, factors)
            if len({tuple(tuple(x.shape[2:]) for x in leaves(own).values()) for own in results}) > 1:
                raise ValueError(
                    f"The parts of the update give results of different shapes for {next(iter(rows))!r}. Pad them "
                    "alike, or leave it out with `paths`."
                )
            results, factors = [map_arrays(lambda *xs: ops.concat(xs, 1), *results)], [ops.concat(ops.floats(factors))]
        return Reduced(tuple(rows), results[0], factors[0])

    @abc.abstractmethod
    def _parts(self, function: Reducer | None, index: int, path: str) -> list["_Stacked"]:
        """Returns what was captured of one site, in each call that the update is made of."""


def _is_computed(ops: Ops, x: Array) -> Array:
    return ops.asarray(True)


def _with_flag(site: Site, wanted: Iterable[Reducer | None]) -> Wanted:
    """Whether a site was computed cannot be told from its array afterwards, so that is captured with anything else."""
    wanted = tuple(wanted)
    return (*wanted, _is_computed) if wanted and site.may_be_skipped and _is_computed not in wanted else wanted


class _Stacked(NamedTuple):
    """What one call captured of one site. Each array has an axis in front for each of the site's loops."""

    site: Site
    tree: Tree
    factor: Array | None

    def _count(self, over_parts: bool) -> int:
        return math.prod(loop.length for loop in self.site.loops if loop.over_parts == over_parts)

    def _arranged(self, x: Array) -> Array:
        """Turns the axes of the loops into two, which count the repeats and the parts."""
        ops, loops = ops_for(x), self.site.loops
        if not loops:
            return ops.asarray(x)[None, None]
        own = range(len(loops), len(x.shape))
        moved = ops.transpose(x, [*sorted(range(len(loops)), key=lambda axis: loops[axis].over_parts), *own])
        return ops.reshape(moved, [self._count(False), self._count(True), *(ops.size(x, axis) for axis in own)])

    def rows(self, rows: list[int]) -> Tree:
        arranged = map_arrays(self._arranged, self.tree)
        if rows == list(range(self._count(False))):
            return arranged
        return map_arrays(lambda x: ops_for(x).take(x, np.array(rows, np.int32)), arranged)

    def each_factor(self) -> Array:
        ones = np.ones(self._count(True), np.float32)
        if self.factor is None:
            return ones
        ops = ops_for(self.factor)
        factor, ones = ops.floats([self.factor, ones])
        return factor * ones

    def whole(self, row: int) -> Array:
        x = self.tree
        if self.site.loops:
            x = self._arranged(x)[row]
            x = x[0] if self._count(True) == 1 else x
        if self._count(True) == 1:
            return x if self.factor is None else scaled(x, self.each_factor()[0])
        x, ops = x if self.factor is None else scaled(x, self.each_factor()), ops_for(x)
        sizes = [ops.size(x, axis) for axis in range(len(x.shape))]
        return ops.reshape(x, [math.prod(sizes[:2]), *sizes[2:]])

    def reduced(self, function: Reducer) -> "_Stacked":
        """Returns the results of a function, given whole arrays."""

        def apply(x: Array, depth: int) -> Tree:
            return ops_for(x).map_rows(lambda row: apply(row, depth - 1), x) if depth else capture((function,), x)[0]

        return self._replace(tree=apply(self.tree, len(self.site.loops)))


class Recording(Taps):
    """A `Taps` with no values, which notes what measurements ask of it while they are traced.

    Args:
        sites: The step's sites, in forward order.
        blank: Makes a stand-in from a shape and a dtype, inside the trace: `jnp.zeros` under `jax.eval_shape`, or a
            placeholder in a `tf.function` that is never run.
    """

    def __init__(self, sites: Iterable[Site], blank: Callable[[tuple[int | None, ...], DType], Array]) -> None:
        super().__init__(layout_of(tuple(sites)))
        self._blank = blank
        self._wanted: list[dict[Reducer | None, None]] = [{} for _ in self._layout.sites]

    @property
    def requests(self) -> Requests:
        """For each site, what has been asked of it so far. It is hashable, and holds for other batch sizes too."""
        return tuple(map(_with_flag, self._layout.sites, self._wanted))

    @property
    def unguarded(self) -> set[str]:
        """The names that have been read, and may be skipped, though nothing has asked whether they were `computed`."""
        pairs = zip(self._layout.sites, self._wanted, strict=True)
        return {site.name for site, wanted in pairs if wanted and site.may_be_skipped and _is_computed not in wanted}

    def _parts(self, function: Reducer | None, index: int, path: str) -> list[_Stacked]:
        self._wanted[index][function] = None
        site = self._layout.sites[index]
        lengths = tuple(loop.length for loop in site.loops)
        if function is None:
            return [_Stacked(site, self._blank((*lengths, *site.shape), site.dtype), None)]
        [results] = capture((function,), self._blank(site.shape, site.dtype))
        return [_Stacked(site, map_arrays(lambda x: self._blank((*lengths, *x.shape), x.dtype), results), None)]

    def _open(self) -> Opened:
        return (), (), (_itself, self)


def _itself(recording: Recording, children: list[Tree]) -> Tree:
    return recording


def everything(sites: Iterable[Site]) -> Requests:
    """Returns the requests for all whole arrays, from which any measurement can be served."""
    layout = layout_of(tuple(sites))
    needed = {index for path, (index, _) in layout.places.items() if path not in layout.lost}
    return tuple(_with_flag(site, [None] if index in needed else []) for index, site in enumerate(layout.sites))


def capture(wanted: Wanted, x: Array) -> list[Tree]:
    """Returns what is wanted of one value, as a tree of arrays. Out of a loop, stack each of them on a first axis."""
    ops = ops_for(x)
    with np.errstate(all="ignore"):
        return [x if function is None else map_arrays(ops.asarray, function(ops, x)) for function in wanted]


# For each site: what `capture` gave, and the factor.
_Call: TypeAlias = list[tuple[list[Tree], Array | None]]


class Filled(Taps):
    """A `Taps` that holds what was captured in one call of a step, or in several. `fill` and `join` make one."""

    def __init__(self, plans: tuple[tuple[Layout, Requests], ...], calls: list[_Call]) -> None:
        super().__init__(plans[0][0])
        self._plans, self._calls = plans, calls

    def _parts(self, function: Reducer | None, index: int, path: str) -> list[_Stacked]:
        parts = []
        for (layout, requests), call in zip(self._plans, self._calls, strict=True):
            if layout is not self._layout and (layout.places, layout.lost) != (self._layout.places, self._layout.lost):
                raise ValueError(
                    f"The parts of the update tapped different values, so {path!r} cannot be put together. These came "
                    f"or went: {sorted(layout.places.keys() ^ self.keys())[:12]}. Tap the same in each part."
                )
            wanted, (captured, factor) = requests[index], call[index]
            if function not in wanted and None not in wanted:
                raise ValueError(
                    f"The step did not keep this of {path!r}, since no measurement asked for it when the step was "
                    "traced. Register the measurement with compiled=True, and have it read the same paths, and pass "
                    "the same function object to `reduce`, on every call. To return all the arrays, return dict(taps)."
                )
            part = _Stacked(
                layout.sites[index], captured[wanted.index(function if function in wanted else None)], factor
            )
            parts.append(part if function is None or function in wanted else part.reduced(function))
        return parts

    def _open(self) -> Opened:
        return range(len(self._calls)), self._calls, (Filled, self._plans)


def fill(
    sites: Iterable[Site],
    requests: Requests,
    captured: Sequence[list[Tree]],
    factors: Sequence[Array | None] | None = None,
) -> Filled:
    """Returns the state entry of one call of a step.

    Args:
        sites: As for the `Recording`, though the shapes may differ.
        requests: What was wanted of each.
        captured: For each, what `capture` gave, stacked by its loops; an empty list if nothing was wanted.
        factors: For each, what its values are still to be multiplied by, such as the inverse of a loss scale: None, a
            number, or a vector with an entry for each run of its loops over parts.
    """
    layout = layout_of(tuple(sites))
    rows = zip(requests, captured, [None] * len(layout.sites) if factors is None else factors, strict=True)
    call = [(list(own), _as_array(factor)) if wanted else ([], None) for wanted, own, factor in rows]
    return Filled(((layout, requests),), [call])


def _as_array(factor: Array | None) -> Array | None:
    """A Python number would be fixed in compiled code, and each new one compile again."""
    return np.float32(factor) if isinstance(factor, int | float) else factor


def join(parts: Sequence[Filled], shares: Sequence[Array] | None = None) -> Filled:
    """Returns the entry of an update, given those of its micro-batches or replicas. No captured array is touched.

    For gradients, `shares` has what each part's loss counts for in the update's.
    """

    def times(factor: Array | None, share: Array | None) -> Array | None:
        if factor is None or share is None:
            return share if factor is None else factor
        return math.prod(ops_for(factor, share).floats([factor, share]))

    calls = [
        [(own, times(factor, _as_array(share)) if own else None) for own, factor in call]
        for part, share in zip(parts, [None] * len(parts) if shares is None else shares, strict=True)
        for call in part._calls
    ]
    return Filled(tuple(plan for part in parts for plan in part._plans), calls)
