"""A MkDocs hook that adds the pages from outside docs/: the README, the changelog, the examples and the reference."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
TOP = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}


def _public_names() -> dict[str, list[str]]:
    """Returns the names in the list that the tests keep, by module."""
    lines = (ROOT / "tests/project/public_api.txt").read_text(encoding="utf-8").splitlines()
    classes = {line[len("class ") :].partition("(")[0] for line in lines if line.startswith("class ")}
    names = [line.removeprefix("class ").partition("(")[0] for line in lines]
    modules: dict[str, list[str]] = {}
    for name in names:
        if (owner := name.rpartition(".")[0]) not in classes:
            modules.setdefault(owner, []).append(name)
    return {module: [name for name in own if name not in modules] for module, own in modules.items()}


def on_config(config):
    config.nav.append({"Reference": [{module: f"reference/{module}.md"} for module in _public_names()]})


def on_files(files, config):
    for name, uri in TOP.items():
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, uri, content=text))
    for example in (ROOT / "examples").glob("*.py"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))
    for module, names in _public_names().items():
        text = "\n\n".join([f"# {module}", *(f"::: {name}" for name in names)])
        files.append(File.generated(config, f"reference/{module}.md", content=text))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./([^)#]+)", lambda link: f"]({TOP.get(link[1], link[1])}", markdown)
