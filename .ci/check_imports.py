"""Checks which package may import which, and that importing them loads nothing heavy."""

import ast
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLUG_INS = ("measurements", "reporters")
PUBLIC = ("oscilloscope", "oscilloscope.arrays")
HEAVY = {"tensorflow", "keras", "jax", "mlflow", "pandas", "matplotlib"}


def uses(path: Path) -> Iterator[tuple[int, str, str | None]]:
    """The line, the module and the name taken from it, for each import and each attribute of an imported module."""
    tree, bound = ast.parse(path.read_text(encoding="utf-8")), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                bound[alias.asname or alias.name] = alias.name
                yield node.lineno, alias.name, None
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                bound[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.lineno, node.module or "", alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and bound.get(ast.unparse(node.value)) in PUBLIC:
            yield node.lineno, bound[ast.unparse(node.value)], node.attr


def fault(importer: tuple[str, ...], module: str, name: str | None) -> str | None:
    own, other = importer[0], module.partition(".")[0]
    if other in PLUG_INS and other != own and importer[:2] != ("oscilloscope", "cli"):
        return f"only oscilloscope.cli may import {other}"
    if own in PLUG_INS and other == "oscilloscope":
        public = module in PUBLIC and name in (None, *importlib.import_module(module).__all__)
        return None if public else f"a plug-in may use only the core's public names, not {module}.{name}"
    return None


def main() -> int:
    sys.path.insert(0, str(ROOT))
    faults = []
    for package in ("oscilloscope", *PLUG_INS):
        module = importlib.import_module(package)
        for name in module.__all__:  # Some load their module only now.
            getattr(module, name)
        if loaded := HEAVY & set(sys.modules):
            faults.append(f"importing {package} loads {sorted(loaded)}")
        for path in sorted((ROOT / package).rglob("*.py")):
            relative = path.relative_to(ROOT)
            for line, source, name in uses(path):
                if why := fault(relative.parts, source, name):
                    faults.append(f"{relative}:{line}: {why}")
    print("\n".join(faults) or "The import rules hold.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
