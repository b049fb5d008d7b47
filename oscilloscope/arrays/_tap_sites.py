"""Describes where tapped values arise in a step, and gives each run of each a path."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oscilloscope.arrays._inspect import holds_numbers
from oscilloscope.arrays._types import DType


class Loop(NamedTuple):
    """A compiled loop or map around a site, such as a `scan`, which stacks what is captured inside it.

    Attributes:
        key: Tells it from the step's other loops. It should be the same whenever the step is traced.
        length: How often its body runs.
        over_parts: Whether it runs over micro-batches or shards of one value, and not over repeats such as layers.
    """

    key: int
    length: int
    over_parts: bool = False


class Site(NamedTuple):
    """One place in a step where one array arises. A tapped tree has a site for each leaf, named "name/path".

    Attributes:
        name: Sites may share one. They are then repeats, as the runs of a loop are.
        shape: That of one run. A dimension may be None.
        dtype: The framework's. A site that holds no numbers, such as a random key, gets no path.
        loops: The loops around it, outermost first.
        lost: Why its value cannot be had, and what to do; raised when it is asked for. It continues "it is ...".
        is_listed: If false, it is counted among the repeats but gets no path. So the gradients, of which an integer has
            none, keep the paths of the activations.
        may_be_skipped: Whether only some branches of a `cond` compute it. When another is taken, what is captured of
            it is NaN, zero or false, by its type.
        unit_axis: The axis that counts its units or channels, from the end.
        is_rectified: Whether it goes into a ReLU and nothing else.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: DType
    loops: tuple[Loop, ...] = ()
    lost: str | None = None
    is_listed: bool = True
    may_be_skipped: bool = False
    unit_axis: int = -1
    is_rectified: bool = False


def _runs(sites: Sequence[Site], indices: Sequence[int], depth: int = 0) -> Iterator[int]:
    """Yields the index of a site each time that it runs."""
    for loop, group in itertools.groupby(indices, lambda index: sites[index].loops[depth : depth + 1]):
        if loop:
            yield from list(_runs(sites, list(group), depth + 1)) * (1 if loop[0].over_parts else loop[0].length)
        else:
            yield from group


class Layout:
    """The paths of a step's sites. A name that runs several times gives "name/0", "name/1", in forward order.

    Attributes:
        places: For each path, in forward order, the index of its site and which of that site's runs it is.
        repeats: The paths that end in the number of a repeat.
        lost: For each path whose value cannot be had, the reason.
    """

    def __init__(self, sites: tuple[Site, ...]) -> None:
        self.sites = sites
        self.places: dict[str, tuple[int, int]] = {}
        self.lost: dict[str, str] = {}
        self.repeats: set[str] = set()
        runs = list(_runs(sites, range(len(sites))))
        totals = collections.Counter(sites[index].name for index in runs)
        repeats = collections.defaultdict[str, Iterator[int]](itertools.count)
        rows = collections.defaultdict[int, Iterator[int]](itertools.count)
        for index in runs:
            site = sites[index]
            # A scan over one layer is named as one over many is.
            is_repeated = totals[site.name] > 1 or not all(loop.over_parts for loop in site.loops)
            path, row = f"{site.name}/{next(repeats[site.name])}" if is_repeated else site.name, next(rows[index])
            if not site.is_listed or not holds_numbers(site.dtype):
                continue
            if path in self.places:
                self.lost[path] = "the path of two values, one of them a repeat. Rename one of the taps."
            elif site.lost is not None:
                self.lost[path] = site.lost
            self.places.setdefault(path, (index, row))
            if is_repeated:
                self.repeats.add(path)


# Equal sites give the same object, so that a layout is quick to compare, and compiled code is shared.
layout_of = functools.lru_cache(64)(Layout)
