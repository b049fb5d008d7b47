"""Describes how the program was started: its command line, its commit and its packages."""

import importlib.metadata
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from oscilloscope._util.logging import logging
from oscilloscope._values.plain import SECRET_NAME

_GIT_SECONDS = 5


def describe_environment() -> dict[str, object]:
    described: dict[str, object] = {"command": _command_line(), "python": platform.python_version()}
    described["recorded_by"] = "oscilloscope.auto"  # By this, the MLflow replica knows to add the report.
    return described | _commit() | {"packages": _loaded_packages()}


def _command_line() -> str:
    """Returns the command, with the values of options that are named like credentials as "***"."""
    words, hides_next = [], False
    for word in sys.orig_argv:
        name, equals, _ = word.partition("=")
        plain = name.lstrip("-").replace("-", "_")
        is_secret = bool(SECRET_NAME.search(plain)) or plain.lower().endswith(("hf_token", ".token"))
        words.append("***" if hides_next else f"{name}=***" if is_secret and equals else word)
        hides_next = is_secret and not equals and word.startswith("-")
    return shlex.join(words)


def _commit() -> dict[str, object]:
    """Returns the commit of the repository that holds the script, and whether tracked files differ from it."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    command = ["git", "--no-optional-locks", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        folder = Path(script).resolve().parent if script else None
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_GIT_SECONDS, stdin=subprocess.DEVNULL
        )
    except FileNotFoundError:  # Without git, the script is in no repository that its author uses.
        return {}
    except (OSError, subprocess.TimeoutExpired) as error:
        logging.warning("The git commit is not recorded: %r.", error)
        return {}
    commit, _, dirty = result.stdout.strip().partition("-")
    return {"git_commit": commit, "git_dirty": bool(dirty)} if result.returncode == 0 else {}


def _loaded_packages() -> dict[str, str]:
    """Returns the version of each package that the program has imported, and that states one."""
    versions = {"oscilloscope-metrics": _own_version()}
    for name, module in sorted(sys.modules.copy().items()):
        is_package = "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names
        if is_package and isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str):
            versions[name] = version
    return versions


def _own_version() -> str:
    try:
        return importlib.metadata.version("oscilloscope-metrics")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
