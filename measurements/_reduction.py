"""Makes a measurement of a formula over one state entry, be it a tree or tapped values."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import oscilloscope as osc
from measurements._define import Measurement, check_key, compiled, jit_formula, pure
from measurements._layers import Layers
from measurements._parts import ONE_PART, Group, Mergeable, merge
from oscilloscope.arrays import Array, Conditional, Ops, Taps, Tree

Summarize = Callable[[Ops, Array], Array | None]
# For each path that only some branches of a `cond` compute, whether this step did.
Computed = Mapping[str, Array]
# Takes the summaries, all the chosen paths in order, and which were computed. The others' summaries are zeros.
Finish = Callable[[list[Group], list[str], Computed], Tree]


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


def _flags(chosen: _Chosen) -> dict[str, Array]:
    """Returns, by name, whether each part was computed, for those that may not be."""
    return {name: x for path, name in sorted(chosen.names) if (x := chosen.taps.computed(path)) is not None}


def _of_taps(summarize_of: Callable[[Taps, str], Summarize], finish: Finish) -> Callable[[_Chosen], Tree]:
    def run(ops: Ops, chosen: _Chosen) -> Tree:
        names, flags, groups = dict(chosen.names), _flags(chosen), list[Group]()
        paths = [path for path in chosen.taps if path in names]
        alike: dict[Summarize, list[str]] = {}
        for path in paths:
            alike.setdefault(summarize_of(chosen.taps, path), []).append(path)
        for own, results, factors in itertools.chain(*itertools.starmap(chosen.taps.reduce, alike.items())):
            if results is None:
                continue
            if names[own[0]] in flags:
                were_computed = ops.stack([flags[names[path]] for path in own])[:, :, None]
                results = ops.where(were_computed, results, ops.zeros_like(results))
            groups.append(([names[path] for path in own], results, factors))
        return finish(groups, [names[path] for path in paths], {name: x.any() for name, x in flags.items()})

    return jit_formula(run)


def _by_path_if(computed: Computed, result: Tree) -> Tree:
    return {path: Conditional(computed[path], x) if path in computed else x for path, x in result.items()}


def unless_skipped(key: str, layers: Layers, measurement: Measurement) -> Measurement:
    """Makes one that reads whole arrays give no value for which any part was in a branch that was not taken."""

    @compiled
    def measure(state: osc.State) -> Tree:
        result, chosen = measurement(state), _chosen_taps(state, key, layers)
        if chosen is None or not (flags := _flags(chosen)):
            return result
        if layers.per_layer and "" not in flags:
            return _by_path_if({name: x.all() for name, x in flags.items()}, result)
        return Conditional(functools.reduce(operator.and_, (x.all() for x in flags.values())), result)

    return measure if key.startswith("activation") else compiled(measurement)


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

    def finish(groups: list[Group], order: list[str], computed: Computed) -> Tree:
        if not groups and needs is not None:
            raise ValueError(f"{needs}, and none of these is: {order[:12]}. Choose others with `paths`.")
        if not groups:
            return None
        if layers.per_layer and order != [""]:
            result = merge(formula, groups, order)
            return _by_path_if(computed, result) if computed else result
        result, paths = merge(formula, groups, None), [path for own, _, _ in groups for path in own]
        if all(path in computed for path in paths):
            return Conditional(functools.reduce(operator.or_, map(computed.get, paths)), result)
        return result

    return finish


def has_factors(key: str) -> bool:
    """Returns whether an entry's parts may be scaled afterwards, so that a count made where they arise is wrong."""
    return key.startswith("activation_grads")


def summarized(
    key: str,
    layers: Layers,
    summarize: Summarize,
    finish: Finish,
    in_place: bool = True,
    by_entry: bool = False,
    by_path: Callable[[Taps, str], Summarize] | None = None,
) -> Measurement:
    """Returns the measurement that summarises each array of an entry, and finishes the summaries.

    With `in_place`, each part of a tapped value is summarised where it arises. Otherwise it is read whole.
    `by_entry` says that shapes do not matter, so that masked entries can be left out. `by_path` gives the
    summary of a tapped value in place of `summarize`.
    """
    check_key(key)
    of_taps = _of_taps(by_path or (lambda *_: summarize), finish)
    of_tree = jit_formula(lambda ops, found: finish(summaries(ops, summarize, layers, found), layers.split(found), {}))

    @compiled
    def measure(state: osc.State) -> Tree:
        if in_place and (chosen := _chosen_taps(state, key, layers)) is not None:
            return of_taps(chosen)
        found = layers.select(state[key], key)
        return of_tree(layers.without_masked(found) if by_entry else found)

    return measure if in_place else unless_skipped(key, layers, measure)


def reduction(
    key: str, layers: Layers, formula: Callable[[Ops, list[Array]], Tree], by_parts: Mergeable | None = None
) -> Measurement:
    """Returns the measurement that applies `formula` to the arrays of one state entry, or `by_parts` to its taps."""
    check_key(key)

    def select(tree: Tree) -> dict[str, Array]:
        return layers.without_masked(layers.select(tree, key))

    of_chosen, of_tree = layers.jit(formula), layers.jit(formula, select)
    of_taps = None if by_parts is None else _of_taps(lambda *_: by_parts.summarize, merged(layers, by_parts.merge))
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

    return pure(measure if by_parts else unless_skipped(key, layers, measure), unless=layers.may_change)
