"""Lists every public name with its signature. Run as a module, it rewrites public_api.txt."""

import importlib
import inspect
import re
import typing
from pathlib import Path

LISTING = Path(__file__).with_suffix(".txt")
MODULES = [
    "oscilloscope",
    "oscilloscope.alarms",
    "oscilloscope.arrays",
    "oscilloscope.adapters",
    "oscilloscope.adapters.jax",
    "oscilloscope.adapters.keras",
    "oscilloscope.adapters.tensorflow",
    "oscilloscope.auto",
    "oscilloscope.cli",
    "measurements",
    "reporters",
]


def _signature(function):
    """Without annotations, which callers do not depend on."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def _members(name, cls):
    ours = [base for base in reversed(cls.__mro__) if base.__module__.partition(".")[0] in MODULES]
    listed_elsewhere = [base for base in ours[:-1] if base.__name__ in importlib.import_module("oscilloscope").__all__]
    members = {key: member for base in ours if base not in listed_elsewhere for key, member in vars(base).items()}
    yield f"class {name}({', '.join(base.__name__ for base in listed_elsewhere)})"
    for key, member in sorted(members.items()):
        if not key.startswith("_") or key in ("__init__", "__call__"):
            member = getattr(member, "__func__", member)
            yield f"{name}.{key}{_signature(member) if inspect.isfunction(member) else ''}"


def listing():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for key in sorted(module.__all__):
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            if item is typing.Any:  # A type alias.
                lines.append(name)
            elif inspect.isclass(item):
                lines += _members(name, item)
            else:
                lines.append(name + (_signature(item) if callable(item) else ""))
    return lines


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
