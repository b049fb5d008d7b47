"""`oscilloscope diagnose`."""

import argparse
import importlib
import runpy

import oscilloscope as osc
from reporters._commands.output import add_json, as_json
from reporters._commands.runs import RUN_HELP, open_run, shown_path
from reporters._common.text import escaped
from reporters._diagnosis.finding import Rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    add_json(parser)
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="FILE:FUNCTION",
        help="a rule of your own, in a Python file or a module; may be repeated",
    )


def _rule(text: str) -> Rule:
    place, _, name = text.rpartition(":")
    if not place or not name:
        raise ValueError(f"--rule takes a file or a module and a function, as in rules.py:my_rule, not {text!r}.")
    defined = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    functions: dict[str, Rule] = {key: x for key, x in defined.items() if callable(x)}
    if name not in functions:
        raise ValueError(f"{place} has no function {name!r}. {osc.did_you_mean(name, functions)}")
    return functions[name]


def run(arguments: argparse.Namespace) -> None:
    """Say what is wrong with a run, with the evidence, the likely cause and what to try."""
    log = open_run(arguments.run)
    diagnosis = log.diagnose(map(_rule, arguments.rule))
    if arguments.json:
        head = {"name": log.name, "path": shown_path(log), "status": log.status, "last_step": log.last_step}
        print(as_json(head | diagnosis._as_data(), indent=2))
    else:
        print(escaped(f"{log.name}: {log.status}, {log.last_step or 0:,} steps"), diagnosis, sep="\n\n")
