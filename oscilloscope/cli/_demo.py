"""`oscilloscope demo`."""

import argparse
import functools
import importlib.util
import os
import shlex
import shutil
import sysconfig
from pathlib import Path

import oscilloscope as osc
from oscilloscope.auto._session import Session
from oscilloscope.cli import _digits
from oscilloscope.cli._text import escaped
from reporters import ConsoleReporter, add_commands, read_run, start_run

_HEADLINES = ("loss", "test_loss", "train_accuracy", "test_accuracy", "grad_norm", "param_norm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", choices=list(_digits.LOOPS), default="numpy", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=0.03, metavar="RATE", help="default: %(default)s")
    parser.add_argument("--directory", help="the run's directory; default: a new one under runs/")
    parser.add_argument("--tracking-uri", metavar="URI", help="the store; default: the one MLflow itself would use")
    parser.add_argument("--no-mlflow", dest="mlflow", action="store_false", help="keep only the local log")


def _extend(data: _digits.Digits, console: osc.Reporter, session: Session) -> None:
    """Adds to `auto`'s panel what only the user can: measurements on data that the model is not trained on."""
    from measurements import confusion_matrix, evaluate, histogram, worst_examples

    session.echo, scope = console, session.scope
    often, seldom = (osc.at(1) | osc.every(period) | osc.at_end() for period in (50, 500))
    worst = worst_examples(_digits.classify, [data.test], from_logits=True, show=lambda x: 1 - x[0].reshape(-1, 8, 8))
    scope.add_measurement("test_loss", often, evaluate(_digits.losses, [data.test]))
    scope.add_measurement("train_accuracy", often, evaluate(_digits.is_right, [data.train]))
    scope.add_measurement("test_accuracy", often, evaluate(_digits.is_right, [data.test]))
    scope.add_measurement("weights", osc.at(1) | osc.every(100), histogram("params"))
    scope.add_measurement("confusion", seldom, confusion_matrix(_digits.classify, [data.test]))
    scope.add_measurement("worst_digits", seldom, worst)


def run(arguments: argparse.Namespace) -> None:
    """Train a small network on handwritten digits, and record it."""
    framework, steps, rate = arguments.framework, arguments.steps, arguments.learning_rate
    if steps < 1 or not rate > 0:
        raise ValueError("--steps and --learning-rate must be positive.")
    if arguments.directory and Path(arguments.directory, "log.jsonl").expanduser().exists():
        raise FileExistsError(f"{arguments.directory} already holds a run. Choose another --directory.")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if framework == "tensorflow":
        os.environ["KERAS_BACKEND"] = "tensorflow"
    elif importlib.util.find_spec("tensorflow") is None:
        os.environ.setdefault("KERAS_BACKEND", "jax")
    osc.require(framework, framework, f"--framework {framework}")
    data = _digits.load()
    with start_run(
        arguments.directory,
        experiment_name="oscilloscope-demo",
        run_name=f"digits-{framework}",
        params={"framework": framework, "steps": steps, "learning_rate": rate, **_digits.SETTINGS},
        tracking_uri=arguments.tracking_uri,
        mlflow=arguments.mlflow,
    ) as recording:
        with ConsoleReporter(steps, names=_HEADLINES) as console:
            extend = functools.partial(_extend, data, console)
            _digits.LOOPS[framework](extend, _digits.initial_weights(), *data.batches(steps), rate)
        if arguments.mlflow:
            print("Waiting for MLflow to catch up ...", flush=True)
    _print_results(recording.directory)


def _shell_word(path: Path) -> str:
    """Returns a path as a user would type it: quoted, and relative if it is below the working directory."""
    return escaped(shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)))


def _program() -> str:
    """Returns how to type this command. `make demo` runs it from an environment that is not on the path."""
    script = shutil.which("oscilloscope", path=sysconfig.get_path("scripts"))
    return "oscilloscope" if script is None or script == shutil.which("oscilloscope") else _shell_word(Path(script))


def _print_results(path: Path) -> None:
    """Prints what `oscilloscope show` does, and the commands to try next."""
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    show = parser.parse_args(["show", str(path), "--names", *_HEADLINES, "confusion", "worst_digits"])
    print()
    show.command(show)
    log, program, directory = read_run(path), _program(), _shell_word(path)
    print(f"\nTest accuracy: {log.series('test_accuracy')[1][-1]:.4f}")
    print(f"Run directory: {directory}")
    print(f"Plot it:       {program} plot {directory} --out plot.png")
    delivery = "" if log.mlflow_run_id else f"{program} sync {directory} && "
    print(f"Dashboard:     {delivery}{program} ui {directory}")
