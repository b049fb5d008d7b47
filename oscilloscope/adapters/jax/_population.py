"""A population of models trained together under `vmap`, each measured on its own."""

import functools
from collections.abc import Iterable

from oscilloscope import arrays
from oscilloscope._scope.state import Entries, Lazy, Members, Unavailable
from oscilloscope._util.checks import as_name
from oscilloscope._values.steps import as_count
from oscilloscope.arrays import Tree, transfers_allowed

Population = tuple[str, ...] | None


def as_population(population: int | Iterable[object] | None) -> Population:
    """The names of the members."""
    if population is None:
        return None
    if isinstance(population, str):
        raise TypeError(f"population must be a count or a list of names, not {population!r}.")
    members = population if isinstance(population, Iterable) else range(as_count(population, "population"))
    names = tuple(as_name(str(member), "member name") for member in members)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"The members of a population need distinct names, not {list(names)}.")
    return names


def check_stacked(state: Entries, names: tuple[str, ...]) -> None:
    for path, x in arrays.leaves(state).items():
        if x.shape[:1] != (len(names),):
            raise ValueError(
                f"With a population of {len(names)}, each array of the state needs a first axis of that length, as "
                f"jax.vmap(train_step) gives. {path!r} has shape {x.shape}."
            )


def check_own_batch(state: Entries) -> None:
    if "batch" not in state:
        raise ValueError('With a population, `size` needs each member\'s own batch. Return it in the state as "batch".')


def member(tree: Tree, index: int) -> Tree:
    tree = tree.compute() if type(tree) is Lazy else tree
    with transfers_allowed():
        return arrays.map_arrays(lambda x: x[index], tree)


def per_member(state: Entries, names: Population) -> Entries:
    """One state for each member, sliced only where it is read."""
    if names is None:
        return state
    return Members(
        {
            name: {
                key: entry if type(entry) is Unavailable else Lazy(functools.partial(member, entry, index))
                for key, entry in state.items()
            }
            for index, name in enumerate(names)
        }
    )
