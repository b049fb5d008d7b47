"""Makes a measurement of a formula over one state entry, be it a tree or tapped values."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import oscilloscope as osc
from measurements._define import Measurement, check_key, compiled, jit_formula
from measurements._layers import Layers
from measurements._parts import ONE_PART, Group, Mergeable, merge
from oscilloscope.arrays import Array, Ops, Taps, Tree

Summarize = Callable[[Ops, Array], Array | None]
# Takes the summaries, and all the chosen paths in order.
Finish = Callable[[list[Group], list[str]], Tree]


class _Chosen(NamedTuple):
    """Tapped values, and the name in the result of each chosen path: as one leaf, which is quick to compare."""

    taps: Taps
    names: frozenset[tuple[str, str]]


def _chosen_taps(state: osc.State, key: str, layers: Layers) -> _Chosen | None:
    """Returns None unless the key names tapped values. It may reach into them, as "activations/logits" does."""
    head, _, prefix = key.partition("/")
    if head not in ("activations", "activation_grads") or not isinstance(taps := state.get(head), Taps):
        return None
    if not prefix:
        paths = {path: path for path in taps}
    elif prefix in taps:
        paths = {"": prefix}
    else:
        paths = {path[len(prefix) + 1 :]: path for path in taps if path.startswith(f"{prefix}/")}
        if not paths:
            return None  # Reading the key says what there is instead.
    return _Chosen(taps, frozenset((paths[name], name) for name in layers.choose_taps(taps, paths, key)))


def _of_taps(summarize: Summarize, finish: Finish) -> Callable[[_Chosen], Tree]:
    def run(_: Ops, chosen: _Chosen) -> Tree:
        names = dict(chosen.names)
        paths = [path for path in chosen.taps if path in names]
        groups: list[Group] = [
            ([names[path] for path in own], results, factors)
            for own, results, factors in chosen.taps.reduce(summarize, paths)
            if results is not None
        ]
        return finish(groups, [names[path] for path in paths])

    return jit_formula(run)


def summaries(ops: Ops, summarize: Summarize, layers: Layers, found: Mapping[str, Array]) -> list[Group]:
    """Summarises whole arrays, and each layer of those that are stacked."""
    single = [path for path in found if not layers.is_stacked(path)]
    each = dict(zip(single, ops.each(lambda x: summarize(ops, x), [found[path] for path in single]), strict=True))
    groups: list[Group] = []
    for path, x in found.items():
        results = each[path] if path in each else ops.map_rows(lambda row: summarize(ops, row), ops.asarray(x))
        if results is not None:
            groups.append(
                (layers.split({path: x}), results[None, None] if path in each else results[:, None], ONE_PART)
            )
    return groups


def merged(layers: Layers, formula: Callable[..., Tree], needs: str | None = None) -> Finish:
    """Returns what merges summaries into a value. Given none, it raises what the built-in `needs`, or gives None."""

    def finish(groups: list[Group], order: list[str]) -> Tree:
        if not groups and needs is not None:
            raise ValueError(f"{needs}, and none of these is: {order[:12]}. Choose others with `paths`.")
        return merge(formula, groups, order if layers.per_layer and order != [""] else None) if groups else None

    return finish


def has_factors(key: str) -> bool:
    """Returns whether an entry's parts may be scaled afterwards, so that a count made where they arise is wrong."""
    return key.startswith("activation_grads")


def summarized(
    key: str, layers: Layers, summarize: Summarize, finish: Finish, in_place: bool = True, by_entry: bool = False
) -> Measurement:
    """Returns the measurement that summarises each array of an entry, and finishes the summaries.

    With `in_place`, each part of a tapped value is summarised where it arises. Otherwise it is read whole.
    `by_entry` says that shapes do not matter, so that masked entries can be left out.
    """
    check_key(key)
    of_taps = _of_taps(summarize, finish)
    of_tree = jit_formula(lambda ops, found: finish(summaries(ops, summarize, layers, found), layers.split(found)))

    @compiled
    def measure(state: osc.State) -> Tree:
        if in_place and (chosen := _chosen_taps(state, key, layers)) is not None:
            return of_taps(chosen)
        found = layers.select(state[key], key)
        return of_tree(layers.without_masked(found) if by_entry else found)

    return measure


def reduction(
    key: str, layers: Layers, formula: Callable[[Ops, list[Array]], Tree], by_parts: Mergeable | None = None
) -> Measurement:
    """Returns the measurement that applies `formula` to the arrays of one state entry, or `by_parts` to its taps."""
    check_key(key)

    def select(tree: Tree) -> dict[str, Array]:
        return layers.without_masked(layers.select(tree, key))

    of_chosen, of_tree = layers.jit(formula), layers.jit(formula, select)
    of_taps = None if by_parts is None else _of_taps(by_parts.summarize, merged(layers, by_parts.merge))
    may_be_tapped = key.startswith("activation")  # Asked once, since `norm` may run on every step.

    @compiled
    def measure(state: osc.State) -> Tree:
        if of_taps and may_be_tapped and (chosen := _chosen_taps(state, key, layers)) is not None:
            return of_taps(chosen)
        tree = state[key]
        if layers.may_change:
            return of_chosen(select(tree))
        layers.refuse_copies(tree, key)  # A `select` that is compiled does not see the devices.
        return of_tree(tree)

    return measure
