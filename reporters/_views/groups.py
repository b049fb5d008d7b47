"""Names runs, and groups them by their params."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reporters._common.params import Params
from reporters._log.reader import LogReader
from reporters._views.params import as_typed, find_param, order_key, param_text, params_of

GroupBy = str | Iterable[str] | None


class Group(NamedTuple):
    """The indices of runs that agree in `params`, or of one run."""

    label: str
    members: list[int]
    params: Params


def labels_of(runs: Sequence[LogReader]) -> list[str]:
    """Returns the runs' names, with as much of their paths as tells apart those of one name."""
    paths = collections.defaultdict(list)
    for run in runs:
        paths[run.name].append(run.path.parts)
    labels: dict[str, None] = {}
    for index, run in enumerate(runs):
        parts = run.path.parts
        namesakes = [other for other in paths[run.name] if other != parts]
        depth = next(n for n in range(1, len(parts) + 1) if all(parts[-n:] != namesake[-n:] for namesake in namesakes))
        label = f"{run.name} ({parts[-depth]})" if namesakes else run.name
        labels[label if label not in labels else f"{label} #{index + 1}"] = None
    return list(labels)


def groups_of(runs: Sequence[LogReader], group_by: GroupBy) -> list[Group]:
    """Returns the groups in order of their params, or without `group_by` one for each run."""
    names = [group_by] if isinstance(group_by, str) else list(group_by or ())
    if not names:
        return [Group(label, [index], {}) for index, label in enumerate(labels_of(runs))]
    params = params_of(runs)
    keys = {name.removeprefix("params/"): key for name in names for key in [find_param(name, params)]}
    found: dict[tuple[tuple[int, float, str], ...], Group] = {}
    for index, own in enumerate(params):
        shared = {key: as_typed(own[key]) for key in keys.values() if key in own}
        label = ", ".join(f"{n}={param_text(shared[key])}" if key in own else f"no {n}" for n, key in keys.items())
        identity = tuple(order_key(own[key]) if key in own else (2, 0, "") for key in keys.values())
        found.setdefault(identity, Group(label, [], shared)).members.append(index)
    return [found[identity] for identity in sorted(found)]
