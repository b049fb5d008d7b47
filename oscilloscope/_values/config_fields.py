"""Reads the fields of the objects that configs are made of, without importing their libraries."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from oscilloscope._util.classes import is_a
from oscilloscope.arrays.backends._objects import FRAMEWORKS_WITH_FLAGS

# Whatever a user has put in a config, which is read by what it offers.
Setting: TypeAlias = Any
# Each key, with a function that reads its value: one field that cannot be read must not cost the others.
Fields = list[tuple[Setting, Callable[[], Setting]]]


def _attributes(item: object, names: Iterable[str]) -> Fields:
    return [(name, functools.partial(getattr, item, name)) for name in names]


def _items(mapping: Setting, keys: Iterable[object]) -> Fields:
    return [(key, functools.partial(read_item, mapping, key)) for key in keys]


def read_item(container: Setting, key: Setting) -> Setting:
    """Returns `container[key]`. OmegaConf's missing values and unresolved interpolations stay as written."""
    try:
        return container[key]
    except Exception:
        if not is_a(container, "omegaconf", "Container"):
            raise
        from omegaconf import OmegaConf

        written: Setting = OmegaConf.to_container(container, resolve=False, enum_to_str=False)
        return written[key]


def _own_flags(flags: Setting) -> list[str]:
    """Returns the long names of the program's flags. Those of libraries depend on what has been imported."""
    theirs = {
        flag.name
        for module, defined in flags.flags_by_module_dict().items()
        if module.partition(".")[0] in ("absl", *FRAMEWORKS_WITH_FLAGS)
        for flag in defined
    }
    return sorted({flags[name].name for name in flags} - theirs)


def declared_fields(item: Setting) -> Fields | None:
    """Returns the fields of a mapping or of an object that is made to hold settings, and None for all else."""
    if is_a(item, "absl.flags", "FlagValues"):
        return [(name, functools.partial(getattr, item[name], "value")) for name in _own_flags(item)]
    if isinstance(item, types.SimpleNamespace) or is_a(item, "argparse", "Namespace"):
        return _attributes(item, vars(item))
    if is_a(item, "omegaconf", "DictConfig") or is_a(item, "ml_collections", "ConfigDict"):
        return _items(item, item.keys())
    if dataclasses.is_dataclass(item):
        return _attributes(item, [field.name for field in dataclasses.fields(item)])
    if callable(getattr(type(item), "to_dict", None)):
        return None
    if is_a(item, "pydantic", "BaseModel") or is_a(item, "pydantic.v1", "BaseModel"):
        declared = getattr(type(item), "model_fields", {})
        return _attributes(item, [name for name, _ in item if not getattr(declared.get(name), "exclude", False)])
    if hasattr(type(item), "__attrs_attrs__"):
        return _attributes(item, [field.name for field in item.__attrs_attrs__])
    return _items(item, item) if isinstance(item, Mapping) else None


def public_attributes(item: Setting) -> Fields:
    """Returns the data that any object, class or module holds under public names, its class's included."""
    owners = reversed(item.__mro__) if isinstance(item, type) else (*reversed(type(item).__mro__), item)
    found = {name: x for owner in owners for name, x in getattr(owner, "__dict__", {}).items()}
    names = [
        name
        for name, x in found.items()
        if isinstance(name, str) and not name.startswith("_") and not isinstance(x, types.ModuleType)
        # Methods are no settings, and a property may do anything.
        if isinstance(x, types.MemberDescriptorType)
        or not hasattr(x, "__get__")
        or name in getattr(item, "__dict__", ())
    ]
    return _attributes(item, names)
