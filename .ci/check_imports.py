"""Checks who may import what and name a framework, that there are no import circles, and that importing is light."""

import ast
import graphlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLUG_INS = ("measurements", "reporters")
PUBLIC = ("oscilloscope", "oscilloscope.arrays")
HEAVY = {"tensorflow", "keras", "jax", "mlflow", "pandas", "matplotlib", "plotly"}
FRAMEWORKS = {"jax", "jaxlib", "flax", "equinox", "optax", "tensorflow", "keras", "tf_keras", "torch"}
LOOK_UPS = ("sys.modules.get", "is_a", "import_module", "require")
MAY_NAME_FRAMEWORKS = (
    "oscilloscope/arrays/backends/",
    *("oscilloscope/adapters/", "oscilloscope/auto/_keras.py"),
    *("oscilloscope/cli/_demo.py", "oscilloscope/cli/_digits.py"),  # An example program.
    "reporters/_archive/frameworks.py",  # Archives hold JAX's random keys and Flax's modules.
)
# A folder may import only those before it. The files beside them may import all.
LAYERS = {
    "oscilloscope": [
        "_util",
        "arrays",
        "_values",
        "_reporting",
        "_triggers",
        "alarms",
        "_replay",
        "_scope",
        "adapters",
        "auto",
        "cli",
    ],
    "reporters": [
        *("_common", "_log", "_bucket", "_archive", "_console", "_tensorboard", "_diagnosis", "_views", "_mlflow"),
        *("_memory", "_incident", "_read", "_sweep", "_run", "_amend", "_mlflow_reporter", "_config", "_commands"),
    ],
}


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


def layer(module: str) -> int:
    package, _, rest = module.partition(".")
    folders, folder = LAYERS.get(package, []), rest.partition(".")[0]
    return folders.index(folder) if folder in folders else len(folders)


def fault(importer: str, module: str, name: str | None) -> str | None:
    own, other = importer.partition(".")[0], module.partition(".")[0]
    is_top = importer.startswith(("oscilloscope.auto", "oscilloscope.cli"))
    if other in PLUG_INS and other != own:
        if not is_top:
            return f"only oscilloscope.auto and oscilloscope.cli may import {other}"
        # The bare package is refused too, since what is then taken from it would go unchecked.
        public = module == other and name in importlib.import_module(other).__all__
        return None if public else f"use only public names, as in `from {other} import name`"
    if own in PLUG_INS and other == "oscilloscope":
        public = module in PUBLIC and name in (None, *importlib.import_module(module).__all__)
        return None if public else f"a plug-in may use only the core's public names, not {module}.{name}"
    if own == other and not is_top and layer(module) > layer(importer):
        return f"{module} is in a later layer"
    return None


def is_adapter(module: str) -> bool:
    return module.startswith("oscilloscope.adapters.") and not module.endswith("_driver")


def driver_fault(importer: str, module: str) -> str | None:
    """Of the scope and what it is made of, an adapter knows only `MetricCallback` and the types of state."""
    inside = module.startswith(
        tuple(f"oscilloscope.{name}" for name in ("_scope", "alarms", "_triggers", "_reporting"))
    )
    known = module.endswith(("_scope.callback", "_scope.state", "_reporting.processes"))
    return (
        f"an adapter reaches {module} only through its driver"
        if is_adapter(importer) and inside and not known
        else None
    )


def source_faults() -> Iterator[str]:
    paths = [path for package in ("oscilloscope", *PLUG_INS) for path in sorted((ROOT / package).rglob("*.py"))]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    imports: dict[str, set[str]] = {module: set() for module in modules}
    for importer, path in modules.items():
        for line, source, name in uses(path):
            if f"{source}.{name}" in modules:
                source, name = f"{source}.{name}", None
            imports[importer] |= {source} & modules.keys()
            if why := fault(importer, source, name) or driver_fault(importer, source):
                yield f"{path.relative_to(ROOT)}:{line}: {why}"
        if is_adapter(importer) and "._engine" in path.read_text(encoding="utf-8"):
            yield f"{path.relative_to(ROOT)}: an adapter reaches a scope's engine only through its driver"
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        yield "these modules import in a circle: " + " <- ".join(error.args[1])


def named_modules(node: ast.AST) -> list[str]:
    """The modules that a node imports, looks up in `sys.modules`, or hands by name to `is_a` and its like."""
    given: list[ast.expr] = []
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [node.module or ""]
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "sys.modules":
        given = [node.slice]
    elif isinstance(node, ast.Compare) and ast.unparse(node.comparators[0]) == "sys.modules":
        given = [node.left]
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(LOOK_UPS):
        given = node.args
    return [x.value for x in given if isinstance(x, ast.Constant) and isinstance(x.value, str)]


def framework_faults() -> Iterator[str]:
    for path in (path for package in ("oscilloscope", *PLUG_INS) for path in sorted((ROOT / package).rglob("*.py"))):
        if not (where := path.relative_to(ROOT).as_posix()).startswith(MAY_NAME_FRAMEWORKS):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if named := FRAMEWORKS & {module.partition(".")[0] for module in named_modules(node)}:
                    yield f"{where}:{node.lineno}: only backends and adapters may name {named.pop()}"


def loading_faults() -> Iterator[str]:
    for package in ("oscilloscope", *PLUG_INS):
        module = importlib.import_module(package)
        for name in module.__all__:  # Some load their module only now.
            getattr(module, name)
        if loaded := HEAVY & set(sys.modules):
            yield f"importing {package} loads {sorted(loaded)}"


def main() -> int:
    sys.path.insert(0, str(ROOT))
    faults = [*loading_faults(), *source_faults(), *framework_faults()]
    print("\n".join(faults) or "The import rules hold.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
