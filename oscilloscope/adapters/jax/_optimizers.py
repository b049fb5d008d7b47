"""Turns the updates that were tapped in a step into state entries."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from oscilloscope import arrays
from oscilloscope._scope.state import Unavailable
from oscilloscope.adapters._watching import is_below
from oscilloscope.adapters.jax._observe import MAX_UPDATES, Update
from oscilloscope.adapters.jax._places import Paths, join, paths_of, root_of, roots_like
from oscilloscope.adapters.jax._stages import Rates
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._jax_tap import Tapped

KEYS = ("grads", "updates", "params", "opt_state", "learning_rate", "learning_rates")

_NO_OPTIMIZER = Unavailable(
    "the step calls no optax optimizer that can be seen. Make it with `optimizer = observe(optimizer)`, from "
    "oscilloscope.adapters.jax; or, for an update written by hand, return the state and use `instrument`."
)
_NO_RATE = Unavailable("it cannot be told from the optimizer. Make that with `observe(optimizer, learning_rate=...)`.")
_NO_PARAMS = Unavailable(
    "the weights cannot be told from the step's other outputs. Pass them to `optimizer.update(grads, state, params)`."
)
_IN_BRANCH = Unavailable("it arises in one branch of a cond, which a step need not take.")


class Optimizers(NamedTuple):
    """What the optimizers of one call give.

    Attributes:
        entries: The state entries, by `KEYS`.
        roots: The paths of the weights and the optimizers' states, before and after the call.
        calls_per_update: How many calls make one update, or None if only `opt_state` can tell.
        rates_left: Gives the entries of the learning rates from that of `opt_state`, if they can be told from it.
    """

    entries: dict[str, Tree]
    roots: frozenset[str]
    calls_per_update: int | None
    rates_left: Callable[[Tree], dict[str, Tree]] | None = None


def _is_missing(*entries: Tree) -> Unavailable | None:
    return next((entry for entry in entries if type(entry) is Unavailable), None)


def _part(tapped: Tapped, name: str) -> Tree:
    """Returns a tapped tree. Under a scan it is that of the last update, but for the sum of `updates`."""
    if (reason := tapped.why_lost(name)) is not None:
        if "vmap" in reason:
            advice = "Use `instrument` with population=."
        elif "scan" in reason:
            advice = f"Make at most {MAX_UPDATES} updates a call, or use oscilloscope.adapters.jax.scan."
        else:
            advice = "Return it from the step, and read it in `outputs`."
        return Unavailable(f"the optimizer's update is {reason}. {advice}")
    if name != "updates" and tapped.is_zeroed(name):
        return _IN_BRANCH
    if not (depth := len(tapped.repeats)):
        return tapped.tree(name)
    if name == "updates":
        return tapped.tree(name, lambda x: x.sum(tuple(range(depth))))
    return tapped.tree(name, lambda x: x[(0 if name.startswith("old_") else -1,) * depth])


def _identities(tree: Tree) -> list[int]:
    return [id(x) for x in paths_of(tree).values()]


def _is_same(a: Tree, b: Tree) -> bool:
    return bool(own := _identities(a)) and own == _identities(b)


def _shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    return {path: x.shape for path, x in paths_of(tree).items()}


@dataclasses.dataclass
class _Optimizer:
    """One optimizer, over all its updates in a call."""

    label: Update
    count: int
    grads: Tree
    updates: Tree
    old_params: Tree
    params: Tree
    old_state: Tree
    opt_state: Tree
    rates: Rates | Unavailable

    @staticmethod
    def of(tapped: Tapped) -> "_Optimizer":
        assert isinstance(tapped.site.label, Update)
        parts = {name: _part(tapped, name) for name in tapped.site.parts}
        return _Optimizer(tapped.site.label, functools.reduce(operator.mul, tapped.repeats, 1), **parts)

    def feeding(self, later: "_Optimizer") -> "_Optimizer":
        """Joins two transformations that are chained by hand, as when clipping is called first."""
        main = self if self.label.is_optimizer and not later.label.is_optimizer else later
        rates = {"": None} if self.label.is_optimizer else later.rates
        return dataclasses.replace(main, grads=self.grads, updates=later.updates, params=later.params, rates=rates)

    def is_continued_by(self, later: "_Optimizer") -> bool:
        if _is_same(self.opt_state, later.old_state):
            return True
        # Without a state to follow, it is known by its function and the shapes of its weights.
        is_alike = self.label.function == later.label.function and _shapes(self.updates) == _shapes(later.updates)
        return is_alike and not paths_of(later.old_state) and type(later.old_state) is not Unavailable

    def followed_by(self, later: "_Optimizer") -> "_Optimizer":
        total = _is_missing(self.updates, later.updates) or arrays.map_arrays(operator.add, self.updates, later.updates)
        count = self.count + later.count
        return dataclasses.replace(
            later, count=count, updates=total, old_params=self.old_params, old_state=self.old_state
        )


def _optimizers_in(taps: Iterable[Tapped], before: Paths) -> list[_Optimizer]:
    chained: list[_Optimizer] = []
    for one in (_Optimizer.of(tapped) for tapped in taps if isinstance(tapped.site.label, Update)):
        source = next((i for i, x in enumerate(chained) if _is_same(x.updates, one.grads)), None)
        chained.append(one if source is None else chained.pop(source).feeding(one))
    found: list[_Optimizer] = []
    for one in (x for x in chained if x.label.is_optimizer):
        is_first = root_of(one.old_params, before) is not None
        earlier = next((i for i, x in enumerate(found) if not is_first and x.is_continued_by(one)), None)
        if earlier is None:
            found.append(one)
        else:
            found[earlier] = found[earlier].followed_by(one)
    return found


def _shared_ending(a: str, b: str) -> int:
    pairs = list(zip(reversed(a.split("/")), reversed(b.split("/")), strict=False))
    return next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))


def _best(roots: Sequence[str], old_root: str | None) -> str | None:
    """Returns the only root, or the only one that is named most like the argument that it replaces."""
    scores = [_shared_ending(root, old_root or "") for root in roots]
    best = [root for root, score in zip(roots, scores, strict=True) if score == max(scores)]
    return best[0] if len(best) == 1 else None


def _at(root: str, like: Tree, paths: Paths) -> Tree:
    return arrays.with_leaves(like, {path: paths[join(root, path)] for path in paths_of(like)})


def _name(*roots: str | None) -> str | None:
    root = next((root for root in roots if root is not None), None)
    if root is None:
        return None
    name = root.removeprefix("args/").removeprefix("self/")
    return name.removesuffix("/params").removesuffix("/opt_state")


def _distinct(names: list[str | None]) -> list[str]:
    is_usable = None not in names and len(set(names)) == len(names)
    return [str(name if is_usable else index) for index, name in enumerate(names)]


def _by_name(names: list[str], entries: list[Tree]) -> Tree:
    return _is_missing(*entries) or (entries[0] if len(entries) == 1 else dict(zip(names, entries, strict=True)))


def _rate_entries(names: list[str], each: list[Rates | Unavailable]) -> dict[str, Tree]:
    rates: Rates = {}
    for name, own in zip(names, each, strict=True):
        if isinstance(own, Unavailable):
            return dict.fromkeys(("learning_rate", "learning_rates"), own)
        for label, rate in own.items():
            rates[label if label and len(names) == 1 else join(name, label)] = rate
    known = {name: rate for name, rate in rates.items() if rate is not None}
    several = Unavailable(f"there are several, for {sorted(rates)}. Read 'learning_rates'.")
    only = _NO_RATE if not known else several if len(rates) > 1 else next(iter(known.values()))
    return {"learning_rate": only, "learning_rates": known or _NO_RATE}


def _fixed_rates(rates: Rates | Unavailable, state: Tree) -> Rates | Unavailable:
    return rates


def _rates_left(
    names: list[str], readers: list[Callable[[Tree], Rates | Unavailable]], opt_state: Tree
) -> dict[str, Tree]:
    states = [opt_state] if len(names) == 1 else [opt_state[name] for name in names]
    return _rate_entries(names, [read(state) for read, state in zip(readers, states, strict=True)])


def read_optimizers(taps: Sequence[Tapped], before: Paths, after: Paths) -> Optimizers:
    """Returns the optimizers' entries, given the arrays of the arguments before the call, and all that it left."""
    optimizers = _optimizers_in(taps, before)
    if not optimizers:
        return Optimizers(dict.fromkeys(KEYS, _NO_OPTIMIZER), frozenset(), 1)
    old_ids = set(map(id, before.values()))
    changed = {path: x for path, x in after.items() if id(x) not in old_ids}
    # Even where the values are lost or zeroed, the structure is known.
    like = {tapped.site.label: tapped.site for tapped in taps}
    old_states = [root_of(x.old_state, before) for x in optimizers]
    old_weights = [root_of(x.old_params, before) for x in optimizers]
    roots = {root for root in (*old_states, *old_weights) if root is not None}

    # Only the very state that an optimizer gave tells its rate: the step may have put back the old one.
    readers: list[Callable[[Tree], Rates | Unavailable]] = [
        (paths_of(x.rates) and x.label.rates_from_state) or functools.partial(_fixed_rates, x.rates)
        for x in optimizers
        if not paths_of(x.rates) or (x.label.rates_from_state and root_of(x.opt_state, after))
    ]

    # The step may have gone on to change what the optimizer gave, so what it left counts first.
    for optimizer, old_root in zip(optimizers, old_states, strict=True):
        shaped = like[optimizer.label].zeros("opt_state")
        root = root_of(optimizer.opt_state, after)
        if root is None and (root := _best(_fresh(shaped, after, changed), old_root)) is not None:
            optimizer.opt_state = _at(root, shaped, after)
        roots |= {root} if root is not None else set()
    taken = {x for one in optimizers for tree in (one.grads, one.updates) for x in _identities(tree)}
    free = {path: x for path, x in changed.items() if id(x) not in taken and not is_below(path, roots - {*old_weights})}
    for optimizer, old_root in zip(optimizers, old_weights, strict=True):
        shaped = like[optimizer.label].zeros("updates")
        # The loss has the shape of a model with one weight.
        is_own_name = (old_root or "").endswith("/loss")
        found = [root for root in roots_like(shaped, free) if is_own_name or not root.endswith("/loss")]
        has_rival = sum(_shapes(like[x.label].zeros("updates")) == _shapes(shaped) for x in optimizers) > len(found)
        if not has_rival and (root := _best(found, old_root)) is not None:
            optimizer.params = _at(root, shaped, after)
        elif optimizer.params is None:
            optimizer.params = _NO_PARAMS
        roots |= set(found)

    weight_names = _distinct([_name(*pair) for pair in zip(old_weights, old_states, strict=True)])
    names = _distinct([_name(*pair) for pair in zip(old_states, old_weights, strict=True)])
    entries = {key: _by_name(weight_names, [getattr(x, key) for x in optimizers]) for key in KEYS[:3]}
    entries["opt_state"] = _by_name(names, [x.opt_state for x in optimizers])
    # Unless all optimizers move together, each call is a step, and its values are those of that call.
    periods = {x.label.calls_per_update if x.count == 1 else 1 for x in optimizers}
    together = len(periods) == 1 and (len(optimizers) == 1 or None not in periods)
    period = periods.pop() if together and type(entries["opt_state"]) is not Unavailable else 1
    entries |= _rate_entries(names, [x.rates for x in optimizers])
    rates_left = functools.partial(_rates_left, names, readers) if len(readers) == len(names) else None
    return Optimizers(entries, frozenset(roots), period, rates_left)


def _fresh(like: Tree, after: Paths, changed: Paths) -> list[str]:
    """Returns the roots of the trees like this one of which the call has made some part."""
    return [root for root in roots_like(like, after) if any(join(root, path) in changed for path in paths_of(like))]
