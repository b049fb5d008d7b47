"""Decides which series share a panel."""

import re
from collections.abc import Sequence

from reporters._common.patterns import select

# A log does not say which names are per layer, and "train/loss" must not share an axis with "train/accuracy".
_OF_LAYERS = re.compile(
    r"(?i)(?<![a-z])(norm|ratio|grad|gradient|weight|param|update|nonfinite|zero|activation|rms|unit)s?(?![a-z])"
    r"|^(per_)?layer_[a-z]"
)
_A_LAYER = re.compile(r"(?i)kernel|bias|weights?|embeddings?|gamma|beta|scale|[wb]\d*|\d+|(dense|conv|layer|block).*")


def _family(name: str) -> str:
    """Returns the measurement of which this name is one layer, or else the name itself."""
    parts = name.split("/")
    for end in range(1, len(parts)):
        if _OF_LAYERS.search(parts[end - 1]):
            return "/".join(parts[:end])
    for end in range(1, len(parts)):
        if _A_LAYER.fullmatch(parts[end]):
            return "/".join(parts[:end])
    return name


def families_of(names: Sequence[str]) -> dict[str, str]:
    """Returns each name's measurement. A path that is a layer in one measurement is taken for one in the others."""
    families = {name: _family(name) for name in names}
    paths = {name[len(family) + 1 :] for name, family in families.items() if family != name}
    # One path in common may be chance, as with "grad_norm/total" and "loss/total".
    candidates: dict[str, list[str]] = {}
    for name in names:
        cuts = (slash.start() for slash in re.finditer("/", name) if name[slash.end() :] in paths)
        if cut := next(cuts, 0):
            candidates.setdefault(name[:cut], []).append(name)
    for family, members in candidates.items():
        if len(members) > 1:
            families |= {name: family for name in members if len(family) < len(families[name])}
    return families


def panels_of(names: Sequence[str], patterns: list[str] | None) -> dict[str, list[str]]:
    """Returns the names in each panel, by its title, in order of first appearance."""
    families = families_of(names)
    titles = list(families.items()) if patterns is None else []
    for pattern, chosen in select(patterns or [], names).items():
        titles += [(name, families[name] if name.startswith(pattern.rstrip("/") + "/") else pattern) for name in chosen]
    panels: dict[str, list[str]] = {}
    for name, title in dict.fromkeys(titles):
        panels.setdefault(title, []).append(name)
    return panels
